"""Copies tables under one exported snapshot, over several connections, beside the stream.

The snapshot shows exactly the commits before its slot's consistent point, and the tables were published before the
slot was made. So the copy, followed by the events from that point on, has no gap and no overlap.
"""

import math
import threading
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

import numpy as np
import psycopg
from psycopg import sql

from producer.encoding.encoder import Encoded, Encoder, avro_long
from producer.limits import check_row_sizes
from producer.postgres import (
    Connection,
    StoppingError,
    connect,
    drain_copy_data,
    one_row,
    run_until_stopped,
    wait_for_data,
)
from producer.replication import create_slot
from producer.sink import Sink, into_pieces
from producer.source import Name
from schemas.columns import Column
from schemas.control import Copy
from schemas.events import MAX_MESSAGE_BYTES, copy_schema, header_of
from schemas.lsn import Lsn
from schemas.names import copy_topic
from schemas.settings import Settings

_BATCH_BYTES = 1 << 20
_MESSAGE_BYTES = MAX_MESSAGE_BYTES // 2
# A range holds its table's lock, so a short one lets a migration in soon.
_SMALLEST_RANGE, _LARGEST_RANGE = 1 << 20, 32 << 20


class TooLargeForAutomaticCopyError(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


class NumberTooLargeError(Exception):
    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns


@dataclass
class CopyJob:
    """Some heaps of one table. The copier writes the fields from `progress` on; the stream's thread reads them."""

    heaps: Sequence[Name]
    encoder: Encoder
    takes_rows: bool  # False only marks the point from which events count
    size_limit: int | None
    can_widen: Callable[[Column], bool]
    progress: Copy
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    point: Lsn | None = None
    error: Exception | None = None
    cancelled: bool = False
    unfinished_ranges: int = 0

    @property
    def is_over(self) -> bool:
        return self.cancelled or self.error is not None or self.progress.done


@dataclass(frozen=True)
class _Range:
    job: CopyJob
    heap: Name
    first_page: int
    end_page: int | None


class CopyRound(threading.Thread):
    """One snapshot, and the jobs that share it."""

    def __init__(
        self, settings: Settings, kafka: str, jobs: list[CopyJob], lake_is_behind: Callable[[CopyJob], bool]
    ) -> None:
        super().__init__(name="copy", daemon=True)
        self.jobs = jobs
        self.stop = threading.Event()
        self._settings = settings
        self._lake_is_behind = lake_is_behind
        self._sink = Sink(kafka, self.stop, reports_success=True)
        self._sending = threading.Lock()
        self._work: deque[CopyJob | _Range] = deque(jobs)

    def run(self) -> None:
        try:
            with ExitStack() as stack:
                stack.callback(self._sink.close)
                connections = self._share_snapshot(stack)
                with ThreadPoolExecutor(len(connections), "copy") as pool:
                    list(pool.map(self._work_off, connections))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        for job in self.jobs:
            if not job.is_over:
                job.error = error
        self.stop.set()

    def _share_snapshot(self, stack: ExitStack) -> list[Connection]:
        dsn = self._settings.dsn
        # Closing this drops the temporary slot; the snapshot lives on in those who imported it.
        with closing(connect(dsn, replication=True)) as exporter:
            slot = f"walbrook_copy_{uuid.uuid4().hex[:12]}"
            point, snapshot = create_slot(exporter, slot, self.stop, for_snapshot=True)
            connections = [stack.enter_context(closing(connect(dsn))) for _ in range(self._settings.copy_connections)]
            for connection in connections:
                connection.execute("set lock_timeout = '1s'; begin isolation level repeatable read, read only")
                connection.execute(sql.SQL("set transaction snapshot {}; savepoint unlocked").format(snapshot))
        for job in self.jobs:
            job.point = point
        return connections

    def _work_off(self, connection: Connection) -> None:
        try:
            while not all(job.is_over for job in self.jobs) and not self.stop.is_set():
                try:
                    item = self._work.popleft()
                except IndexError:
                    self.stop.wait(0.01)
                else:
                    self._take_on(connection, item)
        except Exception as error:
            self._fail(error)

    def _take_on(self, connection: Connection, item: CopyJob | _Range) -> None:
        job = item if isinstance(item, CopyJob) else item.job
        if job.is_over:
            return
        if self._lake_is_behind(job):
            self._work.append(item)
            self.stop.wait(0.05)
            return
        try:
            if isinstance(item, CopyJob):
                self._plan(connection, job)
            else:
                self._copy(connection, item)
            self._finish_range(job)
        except psycopg.errors.LockNotAvailable:
            self._work.append(item)
        except StoppingError:
            raise
        except Exception as error:
            job.error = error
        if connection.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
            self._abandon_copy(connection)
        connection.execute("rollback to unlocked")

    def _abandon_copy(self, connection: Connection) -> None:
        while drain_copy_data(connection, bytearray(), [], _BATCH_BYTES):
            wait_for_data(connection, 0.1)

    def _plan(self, connection: Connection, job: CopyJob) -> None:
        query = (
            "select pg_relation_size(%(oid)s::oid) / current_setting('block_size')::int, pg_table_size(%(oid)s::oid)"
        )
        sizes = {heap: one_row(connection, query, {"oid": heap.oid}) for heap in job.heaps if job.takes_rows}
        total = sum(size or 0 for _, size in sizes.values())
        if job.size_limit is not None and total > job.size_limit:
            raise TooLargeForAutomaticCopyError(total)
        range_size = min(max(total // self._settings.copy_connections, _SMALLEST_RANGE), _LARGEST_RANGE)
        ranges = []
        for heap, (pages, size) in sizes.items():
            starts = range(0, pages or 1, math.ceil((pages or 1) / math.ceil((size or 1) / range_size)))
            ranges += [_Range(job, heap, start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]
        job.unfinished_ranges = len(ranges) + 1
        # A small table goes first, so that it never waits for a large one.
        (self._work.extendleft if len(ranges) == 1 else self._work.extend)(ranges)

    def _finish_range(self, job: CopyJob) -> None:
        with self._sending:
            job.unfinished_ranges -= 1
            if not job.unfinished_ranges and not job.is_over:
                self._sink.flush()
                job.progress = replace(job.progress, done=True)

    def _copy(self, connection: Connection, part: _Range) -> None:
        job, table = part.job, part.heap.identifier
        connection.execute(sql.SQL("lock table only {} in access share mode").format(table))
        if one_row(connection, "select %s::regclass::oid", [table.as_string()])[0] != part.heap.oid:
            raise psycopg.errors.UndefinedTable(f"{part.heap} was renamed")
        bounds = [sql.SQL("ctid >= {}::tid").format(f"({part.first_page},0)")]
        if part.end_page is not None:
            bounds.append(sql.SQL("ctid < {}::tid").format(f"({part.end_page},0)"))
        columns = sql.SQL(", ").join(sql.Identifier(column.name) for column in job.encoder.shape.columns)
        unconverted = " (encoding 'SQL_ASCII')" if job.encoder.dialect.codec else ""
        query = sql.SQL("copy (select {} from only {} where {}) to stdout" + unconverted)
        run_until_stopped(connection, query.format(columns, table, sql.SQL(" and ").join(bounds)), self.stop)

        head = header_of(copy_schema(job.encoder.shape)) + avro_long(part.heap.oid)
        text, ends, more = bytearray(), list[int](), True
        while more and not job.is_over:
            if self.stop.is_set():
                raise StoppingError
            more = drain_copy_data(connection, text, ends, _BATCH_BYTES)
            if len(text) >= _BATCH_BYTES or (ends and not more):
                self._send(job, head, job.encoder.lines(text, len(ends)))
                text, ends = bytearray(), []
            elif more:
                wait_for_data(connection, 0.1)

    def _send(self, job: CopyJob, head: bytes, rows: Encoded) -> None:
        if too_large := list(filter(job.can_widen, rows.too_large)):
            raise NumberTooLargeError(too_large)
        check_row_sizes(rows, job.encoder.shape)
        first, rescued = 0, rows.rescued
        while first < len(rows.ends) - 1:
            end = max(first + 1, int(np.searchsorted(rows.ends, rows.ends[first] + _MESSAGE_BYTES)) - 1)
            body = rows.data[rows.ends[first] : rows.ends[end]]
            self._send_message(job, b"".join((head, avro_long(end - first), body, avro_long(0))), end - first, rescued)
            first, rescued = end, 0

    def _send_message(self, job: CopyJob, message: bytes, rows: int, rescued: int) -> None:
        *leading, last = into_pieces(message)
        size = len(message)

        def delivered(offset: int) -> None:
            so_far = job.progress
            job.progress = replace(
                so_far,
                end_offset=offset + 1,
                rows=so_far.rows + rows,
                size=so_far.size + size,
                rescued=so_far.rescued + rescued,
                largest_message=max(so_far.largest_message, size),
            )

        # Under the lock, pieces stay together and progress is noted in the order of offsets.
        with self._sending:
            topic, key = copy_topic(self._settings.name), job.id.encode()
            for piece in leading:
                self._sink.send(topic, key, piece, 0)
            self._sink.send(topic, key, last, 0, delivered)
            self._sink.poll()
