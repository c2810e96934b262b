"""Decides what one lake table needs, does it, and says how that went. It is never run twice at once."""

import logging
import time
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from pyspark.sql import SparkSession

from schemas.control import Ack, Position, Table
from schemas.control_state import ControlState
from spark_apply.apply import apply_table
from spark_apply.compaction import compact, worth_merging
from spark_apply.lake import BrokenGenerationError, ForeignTableError, LakeTable
from spark_apply.lake_schema import files_stay_valid
from spark_apply.memory import LARGE_ROW_BYTES, TooLittleMemoryError
from spark_apply.reading import KafkaReader
from spark_apply.staging import forget_manifests, is_worth_staging, stage

log = logging.getLogger(__name__)

_FAILURES_BEFORE_ERROR = 3
_LONGEST_PAUSE = 60


class Step(Enum):
    OPEN = auto()
    APPLY = auto()
    # These can take long, so batches do not wait for them.
    STAGE = auto()
    REBUILD = auto()
    COMPACT = auto()

    @property
    def is_slow(self) -> bool:
        return self not in (Step.OPEN, Step.APPLY)


class TableWorker:
    def __init__(self, spark: SparkSession, reader: KafkaReader, path: Path) -> None:
        self._spark = spark
        self._reader = reader
        self._path = path
        self._lake: LakeTable | None = None
        self._subject: tuple[int, int] | None = None  # the table and generation that `ack` speaks of
        self._wants_compaction = False
        self._failures = 0
        self._retry_at = 0.0
        self.ack = Ack(str(path))

    def has_applied(self, table: Table, position: Position) -> bool:
        is_about_it = self._subject == (table.oid, table.generation) and self.ack.generation == table.generation
        is_sound = is_about_it and self.ack.broken_generation is None
        return is_sound and not position.held and self.ack.cut == position.cut

    def next_step(self, table: Table, position: Position) -> Step | None:
        if self._subject != (table.oid, table.generation):
            return Step.OPEN
        if time.monotonic() < self._retry_at:
            return None
        if self._lake is None:
            return Step.OPEN
        if self.ack.broken_generation is not None:
            return None
        if self._wants_compaction:
            return Step.COMPACT
        is_new = self.ack.generation != table.generation
        awaited = {
            part.copy for part in table.parts.values() if is_new or part.floor is None or part.since > self.ack.cut
        }
        copies = {key: copy for key, copy in table.live_copies.items() if key in awaited}
        if position.held or table.paused:
            return (
                Step.STAGE if any(is_worth_staging(c, self.ack.staged.get(key)) for key, c in copies.items()) else None
            )
        if self.has_applied(table, position):
            return None
        stored = self._lake.delta.shape
        rewrites = stored is not None and stored != table.shape and not files_stay_valid(stored, table.shape)
        is_long = is_new or copies or rewrites or position.largest_row > LARGE_ROW_BYTES
        return Step.REBUILD if is_long else Step.APPLY

    def take(self, step: Step, control: ControlState, table: Table) -> None:
        error = self.ack.error
        if self._subject != (table.oid, table.generation):
            self._failures, self._retry_at = 0, 0.0
        self._subject = (table.oid, table.generation)
        try:
            largest = (
                control.positions[table.oid].largest_row,
                *(c.largest_message for c in table.live_copies.values()),
            )
            with self._reader.memory.room_for(0 if step is Step.OPEN else max(largest)):
                self._take(step, control, table)
            # Opening the table again does not yet show that the step which failed will work.
            if step is Step.OPEN and self._failures and self.next_step(table, control.positions[table.oid]):
                self.ack = replace(self.ack, error=error)
            else:
                self._failures = 0
        except BrokenGenerationError as broken:
            log.warning("Asking for a new copy of %s, since %s", self._path, broken)
            self.ack = replace(self.ack, error=None, broken_generation=table.generation, broken_because=str(broken))
        except Exception as error:
            self._note_failure(error)

    def _take(self, step: Step, control: ControlState, table: Table) -> None:
        assert control.pipeline is not None
        if self._lake is None or not self._lake.delta.is_current():
            self._lake = None
            self._lake = LakeTable(self._spark, self._path, control.pipeline)
        lake, staged = self._lake, {}
        progress = lake.progress_of(table)
        if step is Step.STAGE:
            staged = {key: stage(lake, self._reader, key, copy).staged for key, copy in table.live_copies.items()}
        elif step is Step.COMPACT:
            self._wants_compaction = False
            compact(lake)
        elif step is not Step.OPEN and not (progress and progress.position.cut == control.positions[table.oid].cut):
            apply_table(lake, self._reader, control, table)
            self._wants_compaction = bool(worth_merging(lake.delta.files))
        if step is not Step.APPLY:
            forget_manifests(lake, keep=table.live_copies)

        self.ack = Ack(str(self._path), staged=staged)
        if progress := lake.progress_of(table):
            at = progress.position
            self.ack = Ack(
                str(self._path),
                table.generation,
                at.cut,
                at.lsn,
                at.offsets,
                at.events,
                lake.delta.version,
                progress.rows,
                staged,
            )

    def _note_failure(self, error: Exception) -> None:
        self._lake = None
        if isinstance(error, ForeignTableError):
            self._retry_at = time.monotonic() + 2
            self.ack = Ack(str(self._path), error=str(error))
            return
        self._failures += 1
        self._retry_at = time.monotonic() + min(2 ** min(self._failures, 10) / 4, _LONGEST_PAUSE)
        if isinstance(error, TooLittleMemoryError):
            self.ack = replace(self.ack, error=str(error))
            return
        log.warning("Writing %s failed", self._path, exc_info=error)
        if self._failures >= _FAILURES_BEFORE_ERROR:
            lines = str(error).splitlines() or [type(error).__name__]
            cause = next((line for line in reversed(lines) if line.startswith(("Caused by", ": "))), lines[0])
            cause = cause.strip(": ")[:300]
            message = f"Writing the lake table failed ({cause}), and is tried again: see the apply job's log."
            self.ack = replace(self.ack, error=message)
