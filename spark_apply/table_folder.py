"""A lake table's files, by their names below its folder, on S3 or on a disk."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock
from pyarrow import fs

from schemas.names import S3_SCHEME
from schemas.settings import Settings
from spark_apply.s3 import S3

DOMAIN = "walbrook"  # each of our commits stores its progress there, or below it for a shard
WORK_FOLDER, _LOG_FOLDER = "_walbrook", "_delta_log"
_OUR_NAMES = re.compile(r"_delta_log|_change_data|.+=.+|\.?(part-.*\.parquet|deletion_vector_.*\.bin)(\.crc)?")
_LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint\..*parquet)")


def folder_at(path: str, settings: Settings) -> TableFolder:
    return TableFolder(path, S3.of(settings).files) if path.startswith(S3_SCHEME) else DiskFolder(path)


def is_our_domain(name: str) -> bool:
    return name.partition("/")[0] == DOMAIN


def are_table_files(names: Iterable[str]) -> bool:
    return all(map(_OUR_NAMES.fullmatch, names))


def _in_log(version: int, suffix: str = "json") -> str:
    return f"{_LOG_FOLDER}/{version:020}.{suffix}"


class TableFolder:
    """In an object store, where a file is whole and durable as soon as it shows."""

    look_seconds = 30.0  # between looks for outside changes to an idle table, which are billed requests

    def __init__(self, path: str, files: fs.FileSystem) -> None:
        self.path = path
        self._root = path.removeprefix(S3_SCHEME)
        self._files = files
        self.scratch: str | None = None  # for temporary files

    @property
    def hadoop_parts(self) -> tuple[str, str | None, str]:
        """Scheme, authority and path."""
        bucket, _, key = self._root.partition("/")
        return "s3a", bucket, f"/{key}"

    def info(self, name: str) -> fs.FileInfo:
        return self._files.get_file_info(self._full(name))

    def has(self, name: str) -> bool:
        return bool(self.info(name).type != fs.FileType.NotFound)

    def names_in(self, folder: str = "") -> list[str]:
        selector = fs.FileSelector(self._full(folder).rstrip("/"), allow_not_found=True)
        return [each.base_name for each in self._files.get_file_info(selector)]

    def open(self, name: str) -> pa.NativeFile:
        return self._files.open_input_file(self._full(name))

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

    def create(self, name: str) -> pa.NativeFile:
        return self._files.open_output_stream(self._full(name), compression=None)

    def store(self, name: str, content: bytes) -> None:
        """In one step, and durably."""
        with self.create(name) as file:
            file.write(content)

    def delete(self, name: str) -> None:
        self._files.delete_file(self._full(name))

    def claim(self) -> None:
        """Makes the work folder, where folders exist."""

    def exclusively(self) -> AbstractContextManager[object]:
        """Keeps other processes from committing, where the store itself does not refuse the second of two commits."""
        return nullcontext()

    def sync(self, names: Iterable[str]) -> None:
        """Returns once these files, and their names, would outlast a power cut."""

    def sync_version(self, version: int) -> None:
        """Likewise."""

    def stamp(self, version: int) -> tuple[int, int] | None:
        """Tells one file of that commit from another, or from none. It ends with the file's time in nanoseconds."""
        info = self.info(_in_log(version))
        return (info.size, info.mtime_ns) if info.is_file else None

    def was_changed_by_others(self, since: int) -> bool:
        """Whether a later commit than that, and not Walbrook's, changes rows. OPTIMIZE and VACUUM do not."""
        commits, _ = self._log_listing()
        return any(map(self._is_foreign_change, range(since + 1, max(commits, default=since) + 1)))

    def mend_log(self) -> None:
        """Clears away what is left of a log that was deleted in part, or while it was written."""
        commits, checkpoints = self._log_listing()
        start, names = max(checkpoints, default=0), self.names_in(_LOG_FOLDER)
        newest = max(commits | {start})
        if names and not commits.issuperset(range(start, newest + 1)):
            self._files.delete_dir(self._full(_LOG_FOLDER))
            return
        # Readers would take it for the state of a later commit.
        for name in names:
            if (
                (found := re.fullmatch(r"(\d{20})\.crc", name))
                and int(found[1]) > newest
                and not self.stamp(int(found[1]))
            ):
                self.delete(f"{_LOG_FOLDER}/{name}")

    def _full(self, name: str) -> str:
        """Delta's log may name a file by its whole address."""
        return name.partition("://")[2] or (name if name.startswith("/") else f"{self._root}/{name}")

    def _log_listing(self) -> tuple[set[int], set[int]]:
        """The versions of commits, and of checkpoints."""
        found = list(filter(None, map(_LOG_FILE.fullmatch, self.names_in(_LOG_FOLDER))))
        commits = {int(match[1]) for match in found if match[2] == "json"}
        return commits, {int(match[1]) for match in found if match[2] != "json"}

    def _is_foreign_change(self, version: int) -> bool:
        if not self.has(_in_log(version)):
            return True  # it may have been
        actions = self.actions(version)
        if any(is_our_domain(action.get("domainMetadata", {}).get("domain", "")) for action in actions):
            return False
        return any(action[kind].get("dataChange") for action in actions for kind in ("add", "remove") if kind in action)

    def actions(self, version: int) -> list[dict[str, dict[str, Any]]]:
        return [json.loads(line) for line in self.read(_in_log(version)).splitlines()]


class DiskFolder(TableFolder):
    """Adds what Delta leaves to an object store."""

    look_seconds = 0

    def __init__(self, path: str) -> None:
        super().__init__(path, fs.LocalFileSystem())
        self._folder = Path(path)
        self.scratch = str(self._folder / WORK_FOLDER)

    @property
    def hadoop_parts(self) -> tuple[str, str | None, str]:
        return "file", None, self.path

    def create(self, name: str) -> pa.NativeFile:
        for folder in reversed(Path(name).parents[:-1]):  # but not the table's own, if someone has deleted that
            (self._folder / folder).mkdir(exist_ok=True)
        return super().create(name)

    def store(self, name: str, content: bytes) -> None:
        (draft := self._folder / f"{name}.draft").write_bytes(content)
        _sync([draft])
        _sync([draft.replace(self._folder / name)])

    def claim(self) -> None:
        work = self._folder / WORK_FOLDER
        missing = [folder for folder in (work, *work.parents) if not folder.exists()]
        work.mkdir(parents=True, exist_ok=True)
        _sync(missing)

    def exclusively(self) -> AbstractContextManager[object]:
        return FileLock(self._folder.with_name(f".{self._folder.name}.lock"), poll_interval=0.01)

    def sync(self, names: Iterable[str]) -> None:
        _sync({self._folder / each for name in map(Path, names) for each in (name, *name.parents)})

    def sync_version(self, version: int) -> None:
        _sync([*self._files_of(version), self._folder / _LOG_FOLDER])

    def stamp(self, version: int) -> tuple[int, int] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = (self._folder / _in_log(version)).stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def mend_log(self) -> None:
        """Also clears away a commit that a power cut tore, which was never acked."""
        while (commits := self._log_listing()[0]) and (torn := self._torn_files(max(commits))):
            for path in torn:
                _checksum_of(path).unlink(missing_ok=True)
                path.unlink()
        super().mend_log()

    def _torn_files(self, version: int) -> list[Path]:
        try:
            is_torn = not self.actions(version)
        except ValueError:
            is_torn = True
        return [path for path in self._files_of(version) if is_torn or not path.stat().st_size]

    def _files_of(self, version: int) -> list[Path]:
        names = [_in_log(version), _in_log(version, "crc")]
        if self.has(checkpoint := _in_log(version, "checkpoint.parquet")):
            names += [checkpoint, f"{_LOG_FOLDER}/_last_checkpoint"]
        return [self._folder / name for name in names if self.has(name)]


def _sync(paths: Iterable[Path]) -> None:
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
