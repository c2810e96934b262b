"""Writes a copy's rows into the table's folder as they arrive. No reader sees them until a commit names the files."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from schemas.control import Copy, Staged
from schemas.control_state import dump_record, load_record
from spark_apply.copy_reading import COPY_GAP, copied_rows
from spark_apply.copy_writing import write_files
from spark_apply.data_files import DataFile, count_rows
from spark_apply.errors import BrokenGenerationError
from spark_apply.lake import LakeTable
from spark_apply.reading import KafkaReader
from spark_apply.table_folder import sync

_STEP_BYTES = 64 << 20


@dataclass(frozen=True)
class Manifest:
    """Kept on disk, since Kafka drops what has been staged."""

    staged: Staged
    files: tuple[DataFile, ...] = ()


def is_worth_staging(copy: Copy, staged: Staged | None) -> bool:
    waiting = copy.size - (staged.size if staged else 0)
    return waiting >= _STEP_BYTES or (copy.done and waiting > 0)


def stage(lake: LakeTable, reader: KafkaReader, copy_id: str, copy: Copy) -> Manifest:
    path = _manifest_path(lake, copy_id)
    manifest = load_record(Manifest, path.read_bytes()) if path.exists() else Manifest(Staged(copy.first_offset))
    if not lake.delta.has_all(manifest.files):
        raise BrokenGenerationError("some files of its copy are gone")
    if copy.rows <= manifest.staged.rows:
        return manifest
    rows = copied_rows(reader.address, lake.pipeline.name, copy, manifest.staged.end_offset, lake.folder.work)
    written = list(write_files(lake.folder.path, copy.shape, rows))
    lake.folder.sync_data(file.path for file in written)
    if manifest.staged.rows + count_rows(written) != copy.rows:
        raise BrokenGenerationError(COPY_GAP)
    manifest = Manifest(Staged(copy.end_offset, copy.rows, copy.size), (*manifest.files, *written))
    draft = path.with_suffix(".draft")
    draft.write_bytes(dump_record(manifest))
    sync([draft])
    sync([draft.replace(path)])
    return manifest


def forget_manifests(lake: LakeTable, *, keep: Collection[str]) -> None:
    for path in lake.folder.work.glob("copy-*.json"):
        if path not in [_manifest_path(lake, copy_id) for copy_id in keep]:
            path.unlink()


def _manifest_path(lake: LakeTable, copy_id: str) -> Path:
    return lake.folder.work / f"copy-{copy_id}.json"
