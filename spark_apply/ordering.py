"""Gives a table's events in the order of the source, a chunk at a time, so that a batch of any size fits in memory.

Each Kafka partition is in that order already. A change of key reaches from one partition into another, so they merge.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise, starmap, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Message

from schemas.control import Pipeline, Position, Table
from schemas.decoding import Records
from schemas.events import HEADER_BYTES, MAX_MESSAGE_BYTES, PieceJoiner
from schemas.kernel import Ints
from schemas.lsn import Lsn
from spark_apply.reading import KafkaReader, gap_in
from spark_apply.rows import fixed_bytes

FACTS = ("epoch", "part", "op", "lsn", "ordinal", "xid", "commit_time")  # the numbers that begin every event
_CHUNK_BYTES = 128 << 20
_HEADER_BYTES = np.array([HEADER_BYTES.get(first, 0) for first in range(256)])
_ORDER = ("lsn", "ordinal")


@dataclass(frozen=True)
class Span:
    """A table's events after one position, up to another."""

    table: Table
    start: Position
    end: Position
    overlaps_until: Lsn = 0  # earlier events may already show in a copy that was resumed
    unbroken: frozenset[int] = frozenset()  # the parts whose events all count, also those before a new copy

    @property
    def count(self) -> int:
        return self.end.events - self.start.events

    @property
    def headers(self) -> list[str]:
        """Of the layouts in use."""
        return [header for header, cut in self.end.layouts.items() if cut > self.start.cut]


def bodies(values: pa.Array) -> tuple[Records, Ints]:
    """The messages past their headers, and where each ends."""
    ends = np.frombuffer(values.buffers()[1], np.int64)[values.offset :][: len(values) + 1]
    first_bytes = np.frombuffer(values.buffers()[2], np.uint8)[ends[:-1]]
    return Records(values.buffers()[2], ends[:-1] + _HEADER_BYTES[first_bytes]), ends[1:]


def chunks(reader: KafkaReader, pipeline: Pipeline, span: Span) -> Iterator[pa.Table]:
    """Each has `value`, `layout` as a place among the span's headers, and the facts but for the epoch."""
    ranges = enumerate(starmap(range, zip_longest(span.start.offsets, span.end.offsets, fillvalue=0)))
    partitions = [_Partition(reader, pipeline, span, number, offsets) for number, offsets in ranges if offsets]
    count = 0
    while partitions:
        for partition in partitions:
            partition.fill(_CHUNK_BYTES // len(partitions))
        limit = min((partition.last_position for partition in partitions if partition.unread), default=None)
        chunk = pa.concat_tables([partition.take_until(limit) for partition in partitions])
        if len(chunk):
            lowest, highest = (each.as_py() for each in pc.min_max(chunk["lsn"]).values())
            if lowest < span.start.lsn or highest >= span.end.lsn:
                raise gap_in(span.table.topic)
            count += len(chunk)
            yield chunk.sort_by([(name, "ascending") for name in _ORDER]) if len(partitions) > 1 else chunk
        partitions = [partition for partition in partitions if partition.unread or partition.size]
    if count != span.count:
        raise gap_in(span.table.topic)


class _Partition:
    def __init__(self, reader: KafkaReader, pipeline: Pipeline, span: Span, number: int, offsets: range) -> None:
        self.unread = offsets
        self._reader, self._pipeline, self._span, self._number = reader, pipeline, span, number
        self._headers = pa.array(map(bytes.fromhex, span.headers), pa.large_binary())
        self._sizes = {len(header) // 2 for header in span.headers} or {0}
        self._waiting: list[pa.Table] = []
        self._pieces = PieceJoiner()
        self._fixed_bytes = fixed_bytes(span.table.shape)
        self.size = 0

    @property
    def last_position(self) -> tuple[Lsn, int]:
        lsn, ordinal = (self._waiting[-1][name][-1].as_py() for name in _ORDER)
        return lsn, ordinal

    def fill(self, size: int) -> None:
        if not self.unread or 2 * self.size > size:
            return
        at_once = max(1, size // min(max(self._span.end.largest_row, 1), MAX_MESSAGE_BYTES))
        with closing(self._reader.messages(self._span.table.topic, self._number, self.unread, at_once)) as batches:
            for batch in batches:
                self.unread = self.unread[len(batch) :]
                self._waiting.append(events := self._events(list(map(Message.value, batch))))
                self.size += self._size_of(events)
                if self.size >= size and len(events):
                    return

    def take_until(self, limit: tuple[Lsn, int] | None) -> pa.Table:
        events = pa.concat_tables(self._waiting)
        count = len(events)
        if limit:
            lsns, ordinals = (events[name].to_numpy() for name in _ORDER)
            count = int(np.count_nonzero((lsns < limit[0]) | (lsns == limit[0]) & (ordinals <= limit[1])))
        self._waiting = [events[count:]]
        self.size = self._size_of(events[count:])
        return events[:count]

    def _size_of(self, events: pa.Table) -> int:
        return int(events.nbytes) + len(events) * self._fixed_bytes if len(events) else 0

    def _events(self, stored: list[bytes | None]) -> pa.Table:
        if self._span.end.largest_row > MAX_MESSAGE_BYTES:
            stored = list(map(self._pieces.whole, stored))
        values = pa.array(stored, pa.large_binary())
        layouts = pc.coalesce(*(pc.index_in(pc.binary_slice(values, 0, size), self._headers) for size in self._sizes))
        if layouts.null_count:
            values, layouts = values.filter(layouts.is_valid()), layouts.drop_null()
        facts = dict(zip(FACTS, bodies(values)[0].longs(len(FACTS)), strict=True))
        events = pa.table({"value": values, "layout": layouts} | {name: facts[name] for name in FACTS[1:]})
        # What a producer sent after its last cut, its successor sent again.
        epochs = self._pipeline.epochs
        counts = facts["epoch"] == epochs[-1].number
        if counts.all():
            return events
        for epoch, successor in pairwise(epochs):
            if successor.start > max(self._span.start.lsn, epoch.start):
                counts |= (facts["epoch"] == epoch.number) & (facts["lsn"] < successor.start)
        return events.filter(counts)
