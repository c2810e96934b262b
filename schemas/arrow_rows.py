"""Rows in Arrow, with the lake's names and types. Copies travel in this form."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import IO

import pyarrow as pa

from schemas.columns import Column, ColumnType, Kind
from schemas.names import RESCUED_COLUMN, delta_field_names

type Rows = pa.RecordBatch

_PART = b"relation_oid"
_TYPES = {
    Kind.BOOLEAN: pa.bool_(),
    Kind.SHORT: pa.int16(),
    Kind.INTEGER: pa.int32(),
    Kind.LONG: pa.int64(),
    Kind.FLOAT: pa.float32(),
    Kind.DOUBLE: pa.float64(),
    Kind.DATE: pa.date32(),
    Kind.TIMESTAMP_NTZ: pa.timestamp("us"),
    Kind.TIMESTAMP: pa.timestamp("us", "UTC"),
    Kind.BINARY: pa.large_binary(),
    Kind.STRING: pa.large_string(),
}


def arrow_type(kind: ColumnType) -> pa.DataType:
    element = pa.decimal128(kind.precision, kind.scale) if kind.kind is Kind.DECIMAL else _TYPES[kind.kind]
    return pa.list_(element) if kind.array else element


@lru_cache(4096)
def stored_schema(columns: tuple[Column, ...]) -> pa.Schema:
    """What a data file holds."""
    names = delta_field_names([column.name for column in columns])
    own = zip(names, (arrow_type(column.type) for column in columns), strict=True)
    return pa.schema([*own, (RESCUED_COLUMN, pa.large_string())])


def rescued_json(texts: Mapping[str, str]) -> str | None:
    return json.dumps(texts, ensure_ascii=False, separators=(",", ":")) if texts else None


def range_writer(file: IO[bytes], schema: pa.Schema, part: int) -> pa.RecordBatchStreamWriter:
    """One range of a copy is one Arrow stream."""
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    return pa.ipc.new_stream(file, schema.with_metadata({_PART: str(part)}), options=options)


def range_reader(file: IO[bytes]) -> tuple[int, pa.RecordBatchStreamReader]:
    """The part's OID, and the rows."""
    reader = pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    return int(reader.schema.metadata[_PART]), reader
