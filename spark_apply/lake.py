"""A lake table and the progress that it records. Delta is the truth about what has been applied."""

import json
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from pyspark.sql import SparkSession

from schemas.control import Pipeline, Position, Table
from schemas.control_state import dump_record, load_record
from schemas.lsn import format_lsn
from schemas.problems import Code, Problem
from spark_apply.data_files import DataFile, count_rows
from spark_apply.delta_table import DeltaTable
from spark_apply.errors import BrokenGenerationError
from spark_apply.table_folder import WORK_FOLDER, TableFolder

_VACUUMED = f"{WORK_FOLDER}/vacuumed"


@dataclass(frozen=True)
class Progress:
    pipeline_id: str
    table_oid: int
    generation: int
    position: Position
    version: int  # of the commit that stored this
    rows: int


class LakeTable:
    def __init__(
        self,
        spark: SparkSession,
        folder: TableFolder,
        pipeline: Pipeline,
        history_hours: float,
        heir_of: str | None,
        *,
        was_ours: bool,
    ) -> None:
        self.pipeline = pipeline
        self.folder = folder
        # Whoever deletes a table while it is written leaves the newest files behind.
        is_ours = WORK_FOLDER in folder.names_in() or (was_ours and self.folder.has_only_table_files)
        if is_ours:
            self.folder.mend_log()
        self.delta = DeltaTable(spark, self.folder, pipeline.owner, history_hours)
        self._require_ours(heir_of, is_marked=is_ours)
        self.folder.claim()
        stored = self.delta.stored_progress()
        self._progress = load_record(Progress, stored) if stored else None
        was_changed = self._progress and self.folder.was_changed_by_others(self._progress.version)
        self._damage = "someone else changed the lake table" if was_changed else None
        if not folder.has(_VACUUMED):
            folder.create(_VACUUMED).close()
        self._vacuumed_at: float = folder.info(_VACUUMED).mtime_ns / 1e9

    def _require_ours(self, heir_of: str | None, *, is_marked: bool) -> None:
        path, cause, remedy = self.folder.path, None, "move it away, or give another --lake."
        if self.delta.exists and self.delta.owner not in (self.pipeline.owner, heir_of or self.pipeline.owner):
            maker = f"the pipeline {self.delta.owner}" if self.delta.owner else "another program"
            cause = f"{path} is a Delta table of {maker}"
            if self.delta.owner:
                remedy = "use `tables move`, or another --lake or lake_folder. If that pipeline is gone, move it away."
        elif not self.delta.exists and not is_marked and self.folder.names_in():
            cause = f"{path} holds files that are not Walbrook's"
        if cause:
            raise Problem(Code.FOREIGN_TABLE, f"{cause}, so it is left alone", remedy).error()

    def is_current(self) -> bool:
        return self.delta.is_current() and self.folder.has(_VACUUMED)

    def has_all(self, files: Collection[DataFile]) -> bool:
        return all(file.exists_in(self.folder) for file in files)

    def check_files(self) -> None:
        if not self.has_all(self.delta.files):
            self._damage = "some files of the lake table are gone"

    def progress_of(self, table: Table) -> Progress | None:
        """None if the lake holds nothing of the table's present generation."""
        progress = self._progress
        current = (self.pipeline.id, table.oid, table.generation)
        if progress is None or (progress.pipeline_id, progress.table_oid, progress.generation) != current:
            return None
        if self.pipeline.has_lost(progress.position.cut):
            raise BrokenGenerationError("Kafka lost cuts that the lake table already had")
        if self._damage:
            raise BrokenGenerationError(self._damage)
        return progress

    def commit(self, table: Table, position: Position, files: Collection[DataFile]) -> None:
        position = replace(position, layouts={}, backlog=())
        progress = Progress(
            self.pipeline.id, table.oid, table.generation, position, self.delta.version + 1, count_rows(files)
        )
        note = json.dumps({"pipeline": self.pipeline.name, "cut": position.cut, "lsn": format_lsn(position.lsn)})
        app = f"walbrook/{self.pipeline.id}/{table.oid}"
        self.delta.commit(table.shape, files, app, position.cut, dump_record(progress).decode(), note)
        self._progress, self._damage = progress, None

    def commit_same_rows(self, files: Collection[DataFile]) -> None:
        assert self._progress is not None and self._damage is None
        progress = replace(self._progress, version=self.delta.version + 1)
        self.delta.commit_compaction(files, dump_record(progress).decode())
        self._progress = progress

    @property
    def largest_row(self) -> int:
        return self._progress.position.largest_row if self._progress else 0

    @property
    def is_vacuum_due(self) -> bool:
        """Once in each span of the history, until the last commit has left it."""
        span = self.delta.history_seconds
        return self._vacuumed_at + span < min(time.time(), self.delta.committed_at + 2 * span)

    def vacuum(self) -> None:
        self.folder.create(_VACUUMED).close()
        self._vacuumed_at = time.time()
        # Others' commits will leave the log, and could then no longer be shown to be harmless.
        if self._progress and self._progress.version < self.delta.version:
            self.commit_same_rows(self.delta.files)
        self.delta.vacuum()
