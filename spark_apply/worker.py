"""Decides what one lake table needs, does it, and says how that went. It is never run twice at once."""

import logging
import math
import threading
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum, auto

from pyspark.sql import SparkSession

from schemas.control import Ack, Position, Table
from schemas.control_state import ControlState
from schemas.problems import Backoff, Code
from schemas.settings import Settings
from spark_apply.apply import apply_table
from spark_apply.catalog import register
from spark_apply.compaction import compact, worth_merging
from spark_apply.diagnosis import cause_of, diagnose
from spark_apply.errors import BrokenGenerationError
from spark_apply.lake import LakeTable
from spark_apply.lake_schema import files_stay_valid
from spark_apply.reading import KafkaReader
from spark_apply.staging import forget_manifests, is_worth_staging, stage
from spark_apply.table_folder import folder_at

log = logging.getLogger(__name__)

# Each takes several times its size in memory, so tables that have one take turns.
_LARGE_ROW_BYTES = 32 << 20
_large_rows = threading.Lock()
# By lake table. While one moves between pipelines, it has a worker in each.
_turns = defaultdict[str, threading.Lock](threading.Lock)
_REGISTER_SECONDS = 60


class Step(Enum):
    OPEN = auto()
    APPLY = auto()
    # These can take long, so batches do not wait for them.
    STAGE = auto()
    REBUILD = auto()
    COMPACT = auto()
    VACUUM = auto()
    REGISTER = auto()

    @property
    def is_slow(self) -> bool:
        return self not in (Step.OPEN, Step.APPLY)


class TableWorker:
    def __init__(self, spark: SparkSession, reader: KafkaReader, settings: Settings, path: str) -> None:
        """`path` is below the lake's root."""
        self._history_hours = settings.lake_history
        self._spark = spark
        self._reader = reader
        self._below_root = path
        self._path = f"{settings.lake_root.rstrip('/')}/{path}"
        self._folder = folder_at(self._path, settings)
        self._looked_at = 0.0
        self._register_at = 0.0 if settings.register_tables else math.inf
        self._lake: LakeTable | None = None
        self._is_suspect = False  # its files must be checked when it is opened
        self._subject: tuple[int, int] | None = None  # the table and generation that `ack` speaks of
        self._wants_compaction = False
        self._backoff = Backoff()
        self.ack = Ack(self._path)

    def has_applied(self, table: Table, position: Position) -> bool:
        is_about_it = self.speaks_of(table) and self.ack.generation == table.generation
        is_sound = is_about_it and self.ack.broken_generation is None
        return is_sound and not position.held and self.ack.cut == position.cut

    def speaks_of(self, table: Table) -> bool:
        return self._subject == (table.oid, table.generation)

    def notice_outside_changes(self, *, is_pinned: bool) -> None:
        """Nothing vouches for a table that someone else has touched, until it has been opened again."""
        if time.monotonic() < self._looked_at + self._folder.look_seconds and not is_pinned:
            return
        self._looked_at = time.monotonic()
        try:
            is_touched = self._lake is not None and not self._lake.is_current()
        except OSError:  # opening it will report that
            is_touched = True
        if is_touched:
            self._lake, self._is_suspect = None, True
            self.ack = replace(self.ack, generation=0, cut=0)

    def next_step(self, control: ControlState, table: Table) -> Step | None:
        position = control.positions[table.oid]
        if not self.speaks_of(table):
            return Step.OPEN
        if self._backoff.seconds_left or self.ack.broken_generation is not None:
            return None
        if self._lake is None:
            return Step.OPEN
        is_new = self.ack.generation != table.generation
        if self._wants_compaction and not (is_new or table.is_paused):
            return Step.COMPACT
        # No commit names a copy's files yet, so they would look like litter.
        is_in_use = table.live_copies or table.is_paused or (control.cut and control.cut.keeps_history)
        if self._lake.is_vacuum_due and not (is_new or is_in_use):
            return Step.VACUUM
        if self.ack.version is not None and time.monotonic() > self._register_at:
            return Step.REGISTER
        awaited = {
            part.copy for part in table.parts.values() if is_new or part.floor is None or part.since > self.ack.cut
        }
        copies = {key: copy for key, copy in table.live_copies.items() if key in awaited}
        if position.held or table.is_paused:
            return (
                Step.STAGE if any(is_worth_staging(c, self.ack.staged.get(key)) for key, c in copies.items()) else None
            )
        if self.has_applied(table, position):
            return None
        stored = self._lake.delta.shape
        rewrites = stored is not None and stored != table.shape and not files_stay_valid(stored, table.shape)
        is_long = is_new or copies or rewrites or position.largest_row > _LARGE_ROW_BYTES
        return Step.REBUILD if is_long else Step.APPLY

    def take(self, step: Step, control: ControlState, table: Table) -> None:
        if not self.speaks_of(table):
            self._backoff.reset()
        self._subject = (table.oid, table.generation)
        try:
            largest = (
                control.positions[table.oid].largest_row,
                *(c.largest_row for c in table.live_copies.values()),
            )
            is_large = step.is_slow and max(largest) > _LARGE_ROW_BYTES
            with _turns[self._path], _large_rows if is_large else nullcontext():
                self._take(step, control, table)
            # Opening the table again does not yet show that the step which failed will work.
            if step is Step.OPEN and self._backoff.problem and self.next_step(control, table):
                self.ack = replace(self.ack, problem=self._backoff.problem)
            else:
                self._backoff.reset()
        except BrokenGenerationError as broken:
            log.warning("Asking for a new copy of %s, since %s", self._path, broken)
            self.ack = replace(self.ack, problem=None, broken_generation=table.generation, broken_because=str(broken))
        except Exception as error:
            self._note_failure(error)

    def _open(self, control: ControlState, table: Table) -> LakeTable:
        assert control.pipeline is not None
        if self._lake and self._lake.is_current():
            self._lake.pipeline = control.pipeline
            return self._lake
        self._lake, self._is_suspect = None, self._is_suspect or bool(self._lake)
        was_ours = any(
            ack and ack.path == self._path and ack.version is not None
            for ack in (self.ack, control.acks.get(table.oid))
        )
        lake = LakeTable(
            self._spark, self._folder, control.pipeline, self._history_hours, table.heir_of, was_ours=was_ours
        )
        if self._is_suspect:
            lake.check_files()
        self._lake, self._is_suspect = lake, False
        return lake

    def _take(self, step: Step, control: ControlState, table: Table) -> None:
        lake, staged = self._open(control, table), {}
        progress = lake.progress_of(table)
        if step is Step.STAGE:
            staged = {key: stage(lake, self._reader, key, copy).staged for key, copy in table.live_copies.items()}
        elif step is Step.COMPACT:
            self._wants_compaction = False
            if progress:
                compact(lake)
        elif step is Step.VACUUM:
            if progress:
                lake.vacuum()
        elif step is Step.REGISTER:
            self._register()
        elif step is not Step.OPEN and not (progress and progress.position.cut == control.positions[table.oid].cut):
            apply_table(lake, self._reader, control, table)
            self._wants_compaction = bool(worth_merging(lake.delta.files))
        if step is not Step.APPLY:
            forget_manifests(lake, keep=table.live_copies)

        self.ack = Ack(self._path, staged=staged)
        if progress := lake.progress_of(table):
            at = progress.position
            self.ack = Ack(
                self._path,
                table.generation,
                at.cut,
                at.lsn,
                at.offsets,
                at.events,
                lake.delta.version,
                progress.rows,
                staged,
                size=at.size,
            )

    def _register(self) -> None:
        """The table flows whether or not the catalog answers."""
        try:
            register(self._spark, self._folder, self._below_root)
            self._register_at = math.inf
        except Exception as error:
            self._register_at = time.monotonic() + _REGISTER_SECONDS
            log.warning("Registering %s failed, and is tried again in a minute: %s", self._path, cause_of(error))

    def _note_failure(self, error: Exception) -> None:
        self._lake, self._is_suspect, problem = None, True, diagnose(error, self._path)
        self._backoff.fail(problem)
        is_foreign = problem.code is Code.FOREIGN_TABLE
        self.ack = replace(Ack(self._path) if is_foreign else self.ack, problem=self._backoff.problem)
        trace = error if problem.code is Code.LAKE_WRITE_FAILED else None
        log.warning("%s: %s", self._path, problem, exc_info=trace)
