"""Rows of either side as Arrow batches, whose columns are the lake's."""

import json
from typing import Any

import pyarrow as pa

from schemas.columns import ColumnType, Kind, Shape
from schemas.names import RESCUED_COLUMN
from spark_apply.lake_schema import field_names, partition_columns

type Rows = pa.RecordBatch

_ARROW_TYPES = {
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


def _arrow_type(kind: ColumnType) -> pa.DataType:
    element = pa.decimal128(kind.precision, kind.scale) if kind.kind is Kind.DECIMAL else _ARROW_TYPES[kind.kind]
    return pa.list_(element) if kind.array else element


def arrow_schema(shape: Shape) -> pa.Schema:
    own = zip(field_names(shape), (_arrow_type(column.type) for column in shape.columns), strict=True)
    partition = ((name, pa.int64()) for name in partition_columns(shape))
    return pa.schema([*own, (RESCUED_COLUMN, pa.large_string()), *partition])


def rescued_texts(text: str | None) -> dict[str, Any]:
    """By source name. Nothing if the lake holds something else than a JSON object."""
    try:
        texts = json.loads(text) if text else None
    except ValueError:
        return {}
    return texts if isinstance(texts, dict) else {}
