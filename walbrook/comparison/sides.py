"""Reads the rows of chosen ranges from either side. The source's go through the pipeline's own encoder."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa
from psycopg import sql

from producer.conditions import condition_sql
from producer.encoding.encoder import Encoder
from producer.postgres import Connection, copy_out, copy_query
from producer.source import Name
from producer.subject import Subject
from schemas.arrow_rows import Rows
from schemas.columns import Column, ColumnType, Kind, Shape
from schemas.decoding import Mask
from schemas.kernel import Ints
from walbrook.comparison.lake import Lake
from walbrook.comparison.ranges import Ranges
from walbrook.comparison.rows import arrow_schema
from walbrook.comparison.scanner import Scanner

_BATCH_BYTES = 1 << 20
_RANGE = Column(0, "range", ColumnType(Kind.INTEGER))

type Reduce[T] = Callable[[Rows, Ints], T]


class Side(Protocol):
    def read[T](self, chosen: Mask, reduce: Reduce[T]) -> Iterator[T]:
        """What `reduce` makes of each batch and its rows' ranges. It must be small, and have no side effects."""


class LakeSide:
    def __init__(self, lake: Lake, ranges: Ranges) -> None:
        self._lake, self._ranges = lake, ranges

    def read[T](self, chosen: Mask, reduce: Reduce[T]) -> Iterator[T]:
        for rows in self._lake.rows():
            numbers = self._ranges.in_arrow(rows)
            if (kept := chosen[numbers]).any():
                yield reduce(rows.filter(kept), numbers[kept])


class SourceSide:
    def __init__(self, subject: Subject, scanner: Scanner, ranges: Ranges) -> None:
        self._subject, self._scanner, self._ranges = subject, scanner, ranges
        self._schema = arrow_schema(subject.shape)
        self._encoder = Encoder(Shape((*subject.shape.columns, _RANGE), ()), subject.dialect)

    def read[T](self, chosen: Mask, reduce: Reduce[T]) -> Iterator[T]:
        for heap in self._subject.source.heaps.values():
            for results in self._scanner.scan(heap.name, partial(self._copy, heap.name, chosen, reduce)):
                yield from results

    def _copy[T](
        self, heap: Name, chosen: Mask, reduce: Reduce[T], connection: Connection, pages: sql.Composable
    ) -> list[T]:
        names = [sql.Identifier("t", column.name) for column in self._subject.shape.columns]
        query = sql.SQL("select {} from only {} t where ({}) and {} and {} = any({}::int[])")
        number, numbers, condition = (
            self._ranges.in_sql,
            np.flatnonzero(chosen).tolist(),
            condition_sql(self._subject.condition),
        )
        select = query.format(sql.SQL(", ").join([*names, number]), heap.identifier, pages, condition, number, numbers)
        command = copy_query(select, self._subject.dialect.codec)
        batches = copy_out(connection, command, _BATCH_BYTES, threading.Event())
        return [reduce(*self._decode(heap, text, count)) for text, count in batches]

    def _decode(self, heap: Name, text: bytearray, count: int) -> tuple[Rows, Ints]:
        *columns, numbers, rescued = self._encoder.in_arrow(self._encoder.lines(text, count)).columns
        partition = [pa.repeat(heap.oid, count)] if self._subject.shape.partitioned else []
        return pa.record_batch([*columns, rescued, *partition], schema=self._schema), numbers.to_numpy()
