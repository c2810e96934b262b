"""A lake table's files on a local disk: what Delta leaves to an object store, such as durability."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

DOMAIN = "walbrook"  # each of our commits stores its progress there
_WORK_FOLDER, _LOG_FOLDER = "_walbrook", "_delta_log"
_OUR_NAMES = re.compile(r"_delta_log|_partition=\d+|\.?(part-.*\.parquet|deletion_vector_.*\.bin)(\.crc)?")
_LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint\..*parquet)")


def sync(paths: Iterable[Path]) -> None:
    """Puts files, the checksums that Hadoop keeps beside them, and their names on the disk."""
    paths = list(paths)
    checksums = filter(Path.exists, map(_checksum_of, paths))
    for path in (*paths, *checksums, *{path.parent for path in paths}):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _checksum_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.crc")


class TableFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / _WORK_FOLDER
        self._log = path / _LOG_FOLDER

    @property
    def has_only_table_files(self) -> bool:
        return all(_OUR_NAMES.fullmatch(each.name) for each in self.path.glob("*"))

    def claim(self) -> None:
        missing = [folder for folder in (self.work, *self.work.parents) if not folder.exists()]
        self.work.mkdir(parents=True, exist_ok=True)
        sync(missing)

    def stamp(self, version: int) -> tuple[int, int] | None:
        """Tells one file of that commit from another, or from none."""
        with suppress(FileNotFoundError, NotADirectoryError):
            status = self._commit(version).stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def sync_data(self, names: Iterable[str]) -> None:
        paths = [self.path / name for name in names]
        sync({*paths, *(path.parent for path in paths)})

    def sync_version(self, version: int) -> None:
        sync([*filter(Path.exists, self._files_of(version)), self._log])

    def was_changed_by_others(self, since: int) -> bool:
        """Whether a later commit than that, and not Walbrook's, changes rows. OPTIMIZE and VACUUM do not."""
        newest = max((int(path.stem) for path in self._log.glob(f"{'[0-9]' * 20}.json")), default=since)
        return any(map(self._is_foreign_change, range(since + 1, newest + 1)))

    def _is_foreign_change(self, version: int) -> bool:
        if not self._commit(version).exists():
            return True  # it may have been
        actions = self._actions(version)
        if any(action.get("domainMetadata", {}).get("domain") == DOMAIN for action in actions):
            return False
        return any(action[kind].get("dataChange") for action in actions for kind in ("add", "remove") if kind in action)

    def mend_log(self) -> None:
        """Clears away a commit that a power cut tore, which was never acked, or a log that was partly deleted."""
        found = [match for each in self._log.glob("*") if (match := _LOG_FILE.fullmatch(each.name))]
        commits = {int(match[1]) for match in found if match[2] == "json"}
        if commits and self._remove_if_torn(max(commits)):
            self.mend_log()
        elif found:
            start = max((int(match[1]) for match in found if match[2] != "json"), default=0)
            if not commits.issuperset(range(start, max(*commits, start, 0) + 1)):
                shutil.rmtree(self._log)

    def _remove_if_torn(self, version: int) -> bool:
        try:
            is_torn = not self._actions(version)
        except ValueError:
            is_torn = True
        torn = [path for path in self._files_of(version) if path.exists() and (is_torn or not path.stat().st_size)]
        for path in torn:
            _checksum_of(path).unlink(missing_ok=True)
            path.unlink()
        return bool(torn)

    def _commit(self, version: int) -> Path:
        return self._log / f"{version:020}.json"

    def _actions(self, version: int) -> list[dict[str, dict[str, object]]]:
        return [json.loads(line) for line in self._commit(version).read_bytes().splitlines()]

    def _files_of(self, version: int) -> Iterator[Path]:
        yield from (self._commit(version).with_suffix(suffix) for suffix in (".json", ".crc"))
        if (checkpoint := self._commit(version).with_suffix(".checkpoint.parquet")).exists():
            yield from (checkpoint, self._log / "_last_checkpoint")
