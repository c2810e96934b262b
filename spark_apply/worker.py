"""Writes one lake table for the source tables of a pipeline that feed it. It is never run twice at once."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from pyspark.sql import SparkSession

from schemas.control import Staged, Table
from schemas.control_state import ControlState
from schemas.errors import WalbrookError
from schemas.settings import Settings
from spark_apply.apply import apply_table, staging_form
from spark_apply.catalog import register
from spark_apply.compaction import rewritten, with_deleted_rows, worth_merging
from spark_apply.diagnosis import cause_of
from spark_apply.errors import BrokenGenerationError
from spark_apply.feed import LARGE_ROW_BYTES, Feed, Step
from spark_apply.lake import LakeTable
from spark_apply.reading import KafkaReader
from spark_apply.staging import forget_manifests, is_being_staged, stage
from spark_apply.table_folder import folder_at

log = logging.getLogger(__name__)

type Plan = list[tuple[Table, Step]]

_large_rows = threading.Lock()
# By lake table. One that has shards of several pipelines, or moves between them, has a worker in each.
_turns = defaultdict[str, threading.Lock](threading.Lock)
_REGISTER_SECONDS = 60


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
        self._wants_compaction = False
        self._was_overtaken = False
        self.feeds = defaultdict[int, Feed](lambda: Feed(self._path))

    def notice_outside_changes(self, *, is_pinned: bool) -> None:
        """Nothing vouches for a table that someone else has touched, until it has been opened again."""
        if time.monotonic() < self._looked_at + self._folder.look_seconds and not is_pinned:
            return
        self._looked_at = time.monotonic()
        try:
            is_touched = self._lake is not None and not (self._lake.is_current() or self._lake.is_only_behind())
        except OSError, ValueError:  # opening it will report that
            is_touched = True
        if is_touched:
            self._lake, self._is_suspect = None, True
            for feed in self.feeds.values():
                feed.doubt()

    def plan(self, control: ControlState, tables: Sequence[Table]) -> Plan:
        steps = [(table, self.feeds[table.id].next_step(control, table, self._lake)) for table in tables]
        ready = [table for table, step in steps if step is not Step.OPEN and not self.feeds[table.id].is_resting]
        flowing = [table for table in ready if self.feeds[table.id].is_flowing(table)]
        if flowing and self._chore(control, tables):
            return [(flowing[0], Step.UPKEEP)]
        return [(table, step) for table, step in steps if step]

    def _chore(self, control: ControlState, tables: Sequence[Table]) -> Callable[[LakeTable], None] | None:
        lake, is_paused = self._lake, any(table.is_paused for table in tables)
        if lake is None:
            return None
        if (self._wants_compaction or lake.is_purge_due) and not is_paused:
            return self._compact
        # No commit names a copy's files yet, so they would look like litter.
        is_in_use = (
            is_paused or any(table.live_copies for table in tables) or (control.cut and control.cut.keeps_history)
        )
        if lake.is_vacuum_due and not is_in_use:
            return lambda lake: lake.vacuum(is_safe=not (tables[0].policy.shard and is_being_staged(lake)))
        return self._register if time.monotonic() > self._register_at else None

    def take(self, control: ControlState, tables: Sequence[Table], plan: Plan) -> None:
        """The changes of all shards go into one commit."""
        for table, _ in plan:
            self.feeds[table.id].begin(table)
        unfailed = {table.id: (table, step) for table, step in plan}
        try:
            with self._turn(control, plan):
                lake = self._open(control, tables)
                if self._is_overtaken(lake, control):
                    return
                self._take(lake, control, tables, unfailed)
        except Exception as error:
            self._lake, self._is_suspect = None, True
            for table, _ in unfailed.values():
                self.feeds[table.id].note_failure(table, error)
            return
        for table, step in unfailed.values():
            # Opening the table again does not yet show that the step which failed will work.
            if step is not Step.OPEN or not self.feeds[table.id].next_step(control, table, self._lake):
                self.feeds[table.id].note_success()

    @contextmanager
    def _turn(self, control: ControlState, plan: Plan) -> Iterator[None]:
        slow = [table for table, step in plan if step.is_slow]
        sizes = [control.positions[table.id].largest_row for table in slow]
        sizes += [copy.largest_row for table in slow for copy in table.live_copies.values()]
        with _turns[self._path], ExitStack() as stack:
            if any(table.policy.shard for table, _ in plan):
                stack.enter_context(self._folder.exclusively())
            if max(sizes, default=0) > LARGE_ROW_BYTES:
                stack.enter_context(_large_rows)
            yield

    def _open(self, control: ControlState, tables: Sequence[Table]) -> LakeTable:
        assert control.pipeline is not None
        if self._lake and not self._lake.is_current() and self._lake.is_only_behind():
            self._lake.catch_up()
        if self._lake and self._lake.is_current():
            self._lake.pipeline = control.pipeline
            return self._lake
        self._lake, self._is_suspect = None, self._is_suspect or bool(self._lake)
        acks = (ack for table in tables for ack in (self.feeds[table.id].ack, control.acks.get(table.id)))
        was_ours = any(ack and ack.path == self._path and ack.version is not None for ack in acks)
        lake = LakeTable(self._spark, self._folder, control.pipeline, self._history_hours, was_ours=was_ours)
        if self._is_suspect:
            lake.check_files()
        self._lake, self._is_suspect = lake, False
        return lake

    def _is_overtaken(self, lake: LakeTable, control: ControlState) -> bool:
        """Any step towards our older cut would take the table back, so it waits until we have read on."""
        assert control.cut is not None
        is_overtaken = lake.is_past(control.cut.number)
        if is_overtaken and not self._was_overtaken:
            self._was_overtaken = True
            log.warning("%s is ahead of what this job has read. If a second apply job runs, stop one.", self._path)
        return is_overtaken

    def _take(
        self, lake: LakeTable, control: ControlState, tables: Sequence[Table], unfailed: dict[int, tuple[Table, Step]]
    ) -> None:
        contents, applied, staged, is_in_doubt = None, [], dict[int, dict[str, Staged]](), False

        @contextmanager
        def on_its_own(table: Table) -> Iterator[None]:
            """One shard's failure does not stop the others."""
            nonlocal is_in_doubt
            try:
                yield
            except Exception as error:
                unfailed.pop(table.id, None)
                self.feeds[table.id].note_failure(table, error)
                is_in_doubt |= not isinstance(error, BrokenGenerationError | WalbrookError)

        for table, step in list(unfailed.values()):
            with on_its_own(table):
                lake.require_ours(table)
                progress = lake.progress_of(table)
                if step is Step.STAGE:
                    staged[table.id] = {
                        key: stage(lake, self._reader, key, copy, staging_form(lake, table, copy)).staged
                        for key, copy in table.live_copies.items()
                    }
                elif step is Step.UPKEEP:
                    if progress and (chore := self._chore(control, tables)):
                        chore(lake)
                elif step is not Step.OPEN and not (
                    progress and progress.position.cut == control.positions[table.id].cut
                ):
                    contents = apply_table(lake, contents or lake.contents, self._reader, control, table)
                    applied.append(table)
                    staged[table.id] = {}
        if contents:
            lake.commit(contents, applied)
            self._wants_compaction = any(map(worth_merging, contents.files.values()))
        for table in applied:
            self.feeds[table.id].committed_at = time.monotonic()
        for table in tables:
            feed, (_, taken) = self.feeds[table.id], unfailed.get(table.id, (table, None))
            if taken or (feed.is_flowing(table) and not feed.is_resting):
                with on_its_own(table):
                    if taken not in (None, Step.APPLY):
                        forget_manifests(lake, table.policy.shard, keep=table.live_copies)
                    feed.note_state(lake, table, staged.get(table.id, {} if taken is Step.OPEN else feed.ack.staged))
        if is_in_doubt:
            self._lake, self._is_suspect = None, True

    def _compact(self, lake: LakeTable) -> None:
        choose = with_deleted_rows if lake.is_purge_due else worth_merging
        self._wants_compaction &= choose is not worth_merging
        if (contents := rewritten(lake.contents, self._folder, choose)).files != lake.contents.files:
            lake.commit(contents, ())
        if choose is with_deleted_rows:
            lake.purged_at = time.time()

    def _register(self, _: LakeTable) -> None:
        """The table flows whether or not the catalog answers."""
        try:
            register(self._spark, self._folder, self._below_root)
            self._register_at = math.inf
        except Exception as error:
            self._register_at = time.monotonic() + _REGISTER_SECONDS
            log.warning("Registering %s failed, and is tried again in a minute: %s", self._path, cause_of(error))
