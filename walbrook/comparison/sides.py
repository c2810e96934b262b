"""Reads the rows of chosen ranges from either side. The source's go through the pipeline's own encoder."""

import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

import fastavro
import numpy as np
import pyarrow as pa
from psycopg import sql

from producer.encoding.encoder import Encoder, avro_long
from producer.encoding.kernel import Ints
from producer.postgres import Connection, copy_out
from producer.source import Name
from producer.subject import Subject
from schemas.columns import MAX_PRECISION, Column, ColumnType, Kind, Shape
from schemas.events import AvroSchema, read_avro, row_schema
from walbrook.comparison.lake import Lake
from walbrook.comparison.ranges import Ranges
from walbrook.comparison.rows import Rows, arrow_schema
from walbrook.comparison.scanner import Scanner
from walbrook.comparison.screening import Mask

_BATCH_BYTES = 1 << 20
_RANGE = Column(0, "range", ColumnType(Kind.INTEGER))
# Arrow takes these as numbers, which spares making a Python object of each.
_AS_NUMBER = {Kind.DATE: Kind.INTEGER, Kind.TIMESTAMP: Kind.LONG, Kind.TIMESTAMP_NTZ: Kind.LONG}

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
        columns = (*subject.shape.columns, _RANGE)
        self._encoder = Encoder(Shape(columns, ()), subject.dialect)
        row = row_schema(list(map(_as_decoded, columns)))
        self._avro = cast(AvroSchema, fastavro.parse_schema({"type": "array", "items": row}))

    def read[T](self, chosen: Mask, reduce: Reduce[T]) -> Iterator[T]:
        for heap in self._subject.source.heaps.values():
            for results in self._scanner.scan(heap.name, partial(self._copy, heap.name, chosen, reduce)):
                yield from results

    def _copy[T](
        self, heap: Name, chosen: Mask, reduce: Reduce[T], connection: Connection, pages: sql.Composable
    ) -> list[T]:
        names = [sql.Identifier("t", column.name) for column in self._subject.shape.columns]
        unconverted = " (encoding 'SQL_ASCII')" if self._subject.dialect.codec else ""
        query = sql.SQL("copy (select {} from only {} t where ({}) and {} = any({}::int[])) to stdout" + unconverted)
        number, numbers = self._ranges.in_sql, np.flatnonzero(chosen).tolist()
        command = query.format(sql.SQL(", ").join([*names, number]), heap.identifier, pages, number, numbers)
        batches = copy_out(connection, command, _BATCH_BYTES, threading.Event())
        return [reduce(*self._decode(heap, text, count)) for text, count in batches]

    def _decode(self, heap: Name, text: bytearray, count: int) -> tuple[Rows, Ints]:
        body = b"".join((avro_long(count), self._encoder.lines(text, count).data, avro_long(0)))
        *columns, numbers, rescued = zip(*map(dict.values, read_avro(self._avro, body)), strict=True)
        columns.append(tuple(texts and json.dumps(texts, ensure_ascii=False) for texts in rescued))
        if self._subject.shape.partitioned:
            columns.append((heap.oid,) * count)
        arrays = list(map(pa.array, columns, self._schema.types, strict=True))
        return pa.record_batch(arrays, schema=self._schema), np.array(numbers)


def _as_decoded(column: Column) -> Column:
    # One precision for all: fastavro sets it on a decimal context that every thread shares.
    kind = _AS_NUMBER.get(column.type.kind, column.type.kind)
    return replace(column, type=replace(column.type, kind=kind, precision=MAX_PRECISION))
