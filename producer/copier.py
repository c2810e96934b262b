"""Copies tables under one exported snapshot, over several connections, beside the stream.

The snapshot shows exactly the commits before its slot's consistent point, and the tables were published before the
slot was made. So the copy, followed by the events from that point on, has no gap and no overlap.

A range goes to Kafka in one run and counts only whole, so a later snapshot can read the ranges that are left. A row
that nobody touched between the snapshots is then read exactly once. Any other has an event from the first point on,
which replaces whatever the copy has under its key. But an event may leave out a large value, which the copy must then
have: so a heap with large values is read by key, where an update cannot move a row out of an unread range.

Under triggers a snapshot has no exact position, and lies between the last cut and a barrier, like a resumed copy's.
"""

import threading
import time
from bisect import insort_left
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from psycopg import sql

from producer.conditions import condition_sql
from producer.copy_job import ConditionError, CopyJob, NumberTooLargeError, TooLargeForAutomaticCopyError, new_id
from producer.limits import check_row_sizes
from producer.postgres import (
    Connection,
    StoppingError,
    barrier,
    connect,
    copy_out,
    copy_query,
    is_about_a_row,
    one_row,
    without_values,
)
from producer.ranges import LARGEST_RANGE, Extent
from producer.sink import COPIES, Sink
from producer.slots import create_slot
from producer.snapshots import GaveWayError, SnapshotReaders
from schemas.arrow_rows import range_writer, stored_schema
from schemas.control import Range
from schemas.events import MAX_MESSAGE_BYTES
from schemas.kafka import Cluster
from schemas.lsn import Lsn
from schemas.names import copy_topic
from schemas.settings import Settings

_BATCH_BYTES = 1 << 20
# These keep what a crash loses to a small share of the table.
_SMALLEST_RANGE, _RANGES_PER_CONNECTION, _MOST_UNDELIVERED = 512 << 10, 48, 3


class Throttle:
    def __init__(self, bytes_per_second: int | None) -> None:
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._paid_until = 0.0

    def pause_after(self, size: int, began: float) -> float:
        if self._rate is None:
            return 0
        with self._lock:
            self._paid_until = max(self._paid_until, began) + size / self._rate
            return self._paid_until - time.monotonic()


@dataclass
class _Plan:
    job: CopyJob
    extents: dict[int, Extent]
    size: int
    range_size: int
    unread: list[Range]  # until Kafka has their rows
    can_resume: bool


type _Task = CopyJob | tuple[_Plan, Range]


@dataclass
class _Read:
    """The rows of one range, in a file. They go to Kafka in pieces, and an empty message ends them."""

    file: IO[bytes]
    size: int = 0
    offsets: list[int] = field(default_factory=list)
    largest_row: int = 0
    rows: int = 0
    rescued: int = 0
    source_bytes: int = 0


class CopyRound(threading.Thread):
    """One snapshot, and the jobs that share it."""

    def __init__(
        self,
        settings: Settings,
        kafka: Cluster,
        jobs: list[CopyJob],
        last_cut: Lsn,
        throttle: Throttle,
        lake_is_behind: Callable[[CopyJob], bool],
    ) -> None:
        super().__init__(name="copy", daemon=True)
        self.jobs = jobs
        self.stop = threading.Event()
        self._settings = settings
        self._last_cut = last_cut
        self._throttle = throttle
        self._lake_is_behind = lake_is_behind
        self._sink = Sink(kafka, settings.stall_timeout, self.stop, COPIES)
        # Guards the sink, and through its reports the jobs' progress and the plans.
        self._sending = threading.Lock()
        self._undelivered = 0
        self._work: deque[_Task] = deque(jobs)
        self._queueing = threading.Lock()

    def run(self) -> None:
        try:
            with closing(self._sink), closing(self._share_snapshot()) as readers:
                count = self._settings.copy_connections
                with ThreadPoolExecutor(count, "copy") as pool:
                    list(pool.map(self._work_off, [readers] * count))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        for job in self.jobs:
            if not job.is_over:
                job.error = error
        self.stop.set()

    def _share_snapshot(self) -> SnapshotReaders:
        def note_wait(transaction: str) -> None:
            for job in self.jobs:
                job.waits_for = transaction

        settings = self._settings
        # Closing this drops the temporary slot; the snapshot lives on in those who imported it.
        with closing(connect(settings.dsn, settings.stall_timeout, replication=not settings.by_triggers)) as exporter:
            (taken_at,) = one_row(exporter, "select (extract(epoch from now()) * 1000000)::int8")
            if settings.by_triggers:
                with exporter.transaction():
                    readers = SnapshotReaders(settings, one_row(exporter, "select pg_export_snapshot()")[0])
                first, last = self._last_cut, barrier(exporter)
            else:
                first, snapshot = create_slot(settings, exporter, f"walbrook_copy_{new_id()}", self.stop, note_wait)
                last, readers = first, SnapshotReaders(settings, snapshot)
        for job in self.jobs:
            job.point, points = last, ((job.progress.points or [first])[0], last)
            job.progress = replace(job.progress, points=points, taken_at=job.progress.taken_at or taken_at)
        return readers

    def _work_off(self, readers: SnapshotReaders) -> None:
        try:
            while not all(job.is_over for job in self.jobs) and not self.stop.is_set():
                try:
                    with self._queueing:
                        item = self._work.popleft()
                except IndexError:
                    self._idle(0.01)
                else:
                    self._take_on(readers, item)
        except Exception as error:
            self._fail(error)

    def _idle(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.stop.wait(min(left, 0.05))
            with self._sending:
                self._sink.poll()

    def _take_on(self, readers: SnapshotReaders, item: _Task) -> None:
        job = item if isinstance(item, CopyJob) else item[0].job
        if job.is_over:
            return
        if self._lake_is_behind(job):
            self._put_off(item)
            self._idle(0.05)
            return
        try:
            if isinstance(item, CopyJob):
                self._plan(readers, job)
            else:
                item = item[0], self._split_off(readers, *item)
                self._copy(readers, *item)
        except GaveWayError:
            self._put_off(item)
        except StoppingError:
            raise
        except Exception as error:
            job.error = ConditionError(without_values(error)) if job.condition and is_about_a_row(error) else error
            if readers.is_broken:
                raise

    def _plan(self, readers: SnapshotReaders, job: CopyJob) -> None:
        with readers.reading() as connection:
            extents = {heap.name.oid: Extent.of(connection, heap) for heap in job.heaps if job.takes_rows}
        total = sum(extent.size for extent in extents.values())
        if job.size_limit is not None and total > job.size_limit:
            raise TooLargeForAutomaticCopyError(total)
        connections, rate = self._settings.copy_connections, self._settings.max_copy_rate
        size = min(max(total // (connections * _RANGES_PER_CONNECTION), _SMALLEST_RANGE), LARGEST_RANGE)
        size = min(size, rate // connections) if rate else size
        if job.progress.unread is not None:
            plan = _Plan(job, extents, total, size, list(job.progress.unread), can_resume=True)
        else:
            needs_key = {oid for oid, extent in extents.items() if extent.has_large_values}
            can_resume = job.may_resume and all(job.can_go_by_key(extents[oid].heap) for oid in needs_key)
            whole = [Range(oid, () if can_resume and oid in needs_key else 0) for oid in extents]
            plan = _Plan(job, extents, total, size, whole, can_resume)
        with self._sending:
            self._queue(plan, plan.unread)
            _note_unread(plan)

    def _split_off(self, readers: SnapshotReaders, plan: _Plan, whole: Range) -> Range:
        extent = plan.extents[whole.heap]
        if isinstance(whole.low, int):
            first, *rest = extent.split_pages(whole, plan.range_size)
        else:
            with readers.reading(extent.heap.name) as connection:
                first, *rest = extent.split_keys(connection, whole, plan.range_size)
        with self._sending:
            plan.unread.remove(whole)
            plan.unread += [first, *rest]
        self._queue(plan, rest)
        return first

    def _queue(self, plan: _Plan, parts: Sequence[Range]) -> None:
        """A small table never waits for a large one, and the lake finds each table's rows close together."""
        with self._queueing:
            for part in reversed(parts):
                insort_left(self._work, (plan, part), key=_turn)

    def _put_off(self, item: _Task) -> None:
        with self._queueing:
            self._work.append(item)

    def _copy(self, readers: SnapshotReaders, plan: _Plan, part: Range) -> None:
        began, extent = time.monotonic(), plan.extents[part.heap]
        with SpooledTemporaryFile(2 * LARGEST_RANGE, dir=str(self._settings.state_folder)) as file:
            read = _Read(file)
            with readers.reading(extent.heap.name) as connection:
                self._read(connection, plan.job, extent, part, read)
            self._send(plan, part, read)
        self._idle(self._throttle.pause_after(read.source_bytes, began))

    def _read(self, connection: Connection, job: CopyJob, extent: Extent, part: Range, read: _Read) -> None:
        shape = job.encoder.shape
        columns = sql.SQL(", ").join(sql.Identifier(column.name) for column in shape.columns)
        select = sql.SQL("select {} from only {} where {} and {}").format(
            columns, extent.heap.name.identifier, extent.condition(part), condition_sql(job.condition)
        )
        query = copy_query(select, job.encoder.dialect.codec)
        with range_writer(read.file, stored_schema(shape.columns), part.heap) as writer:
            for text, count in copy_out(connection, query, _BATCH_BYTES, self.stop):
                read.source_bytes += len(text)
                rows = job.encoder.lines(text, count)
                if too_large := list(filter(job.can_widen, rows.too_large)):
                    raise NumberTooLargeError(too_large)
                check_row_sizes(rows, shape)
                read.rows, read.rescued = read.rows + count, read.rescued + rows.rescued
                read.largest_row = max(read.largest_row, rows.largest)
                writer.write_batch(job.encoder.in_arrow(rows))
        read.size = read.file.tell()

    def _send(self, plan: _Plan, part: Range, read: _Read) -> None:
        topic, key = copy_topic(self._settings.name), plan.job.attempt.encode()
        read.file.seek(0)
        with self._sending:
            if not read.rows:
                plan.unread.remove(part)
                _note_unread(plan)
                return
            while piece := read.file.read(MAX_MESSAGE_BYTES):
                self._sink.send(topic, key, piece, 0, read.offsets.append)
            self._sink.send(topic, key, b"", 0, partial(self._delivered, plan, part, read))
            self._undelivered += 1
            self._sink.poll()
            while self._undelivered > _MOST_UNDELIVERED:
                self._sink.poll(0.005)

    def _delivered(self, plan: _Plan, part: Range, read: _Read, offset: int) -> None:
        """Reports come in the order of offsets, so all messages before this one belong to ranges that are noted."""
        self._undelivered -= 1
        plan.unread.remove(part)
        so_far = plan.job.progress
        _note_unread(
            plan,
            attempts=so_far.attempts | {plan.job.attempt: offset + 1},
            first_offset=so_far.first_offset if so_far.rows else read.offsets[0],
            end_offset=offset + 1,
            rows=so_far.rows + read.rows,
            size=so_far.size + read.size,
            rescued=so_far.rescued + read.rescued,
            largest_row=max(so_far.largest_row, read.largest_row),
        )


def _turn(item: _Task) -> int:
    """A table that has not been measured may be small."""
    return _SMALLEST_RANGE if isinstance(item, CopyJob) else item[0].size


def _note_unread(plan: _Plan, **changes: Any) -> None:
    """In one step with the other changes, since the stream may store the progress at any moment."""
    unread = tuple(plan.unread) if plan.can_resume else None
    plan.job.progress = replace(plan.job.progress, unread=unread, done=not plan.unread, **changes)
