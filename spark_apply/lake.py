"""A lake table and the progress that it records. Delta is the truth about what has been applied."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pyspark.sql import SparkSession

from schemas.control import Pipeline, Position, Table
from schemas.control_state import dump_record, load_record
from schemas.errors import WalbrookError
from schemas.lsn import format_lsn
from spark_apply.data_files import DataFile, count_rows
from spark_apply.delta_table import DeltaTable

WORK_FOLDER = "_walbrook"


class ForeignTableError(WalbrookError):
    pass


class BrokenGenerationError(Exception):
    """The stream cannot make this table right; a new copy can."""


@dataclass(frozen=True)
class Progress:
    pipeline_id: str
    table_oid: int
    generation: int
    position: Position
    version: int  # of the commit that stored this
    rows: int


class LakeTable:
    def __init__(self, spark: SparkSession, path: Path, pipeline: Pipeline) -> None:
        self.path = path
        self._pipeline = pipeline
        self.delta = DeltaTable(spark, path, pipeline.owner)
        self._require_ours()
        stored = self.delta.stored_progress()
        self._progress = load_record(Progress, stored) if stored else None
        since = range(self._progress.version + 1, self.delta.version + 1) if self._progress else ()
        self._was_changed = any(self._changes_data(version) for version in since)

    def _require_ours(self) -> None:
        remedy = "move it away, or give another --lake."
        if self.delta.exists and self.delta.owner != self._pipeline.owner:
            maker = f"the pipeline {self.delta.owner}" if self.delta.owner else "another program"
            raise ForeignTableError(f"{self.path} is a Delta table of {maker}, so it is left alone: {remedy}")
        if not self.delta.exists and not (self.path / WORK_FOLDER).exists() and any(self.path.glob("*")):
            raise ForeignTableError(f"{self.path} holds files that are not Walbrook's, so it is left alone: {remedy}")
        (self.path / WORK_FOLDER).mkdir(parents=True, exist_ok=True)

    def _changes_data(self, version: int) -> bool:
        """OPTIMIZE and VACUUM do not. A commit that has left the log may have."""
        commit = self.path / "_delta_log" / f"{version:020}.json"
        if not commit.exists():
            return True
        actions = [json.loads(line) for line in commit.read_bytes().splitlines()]
        return any(action[kind].get("dataChange") for action in actions for kind in ("add", "remove") if kind in action)

    def progress_of(self, table: Table) -> Progress | None:
        """None if the lake holds nothing of the table's present generation."""
        progress = self._progress
        current = (self._pipeline.id, table.oid, table.generation)
        if progress is None or (progress.pipeline_id, progress.table_oid, progress.generation) != current:
            return None
        if self._was_changed:
            raise BrokenGenerationError("someone else changed the lake table")
        return progress

    def commit(self, table: Table, position: Position, files: Collection[DataFile]) -> None:
        position = replace(position, traits={}, layouts={})
        progress = Progress(
            self._pipeline.id, table.oid, table.generation, position, self.delta.version + 1, count_rows(files)
        )
        note = json.dumps({"pipeline": self._pipeline.name, "cut": position.cut, "lsn": format_lsn(position.lsn)})
        app = f"walbrook/{self._pipeline.id}/{table.oid}"
        self.delta.commit(table.shape, files, app, position.cut, dump_record(progress).decode(), note)
        self._progress, self._was_changed = progress, False
