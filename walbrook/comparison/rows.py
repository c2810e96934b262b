"""Rows of either side as Arrow batches, whose columns are the lake's."""

import json
from typing import Any

import pyarrow as pa

from schemas.arrow_rows import stored_schema
from schemas.columns import Shape
from schemas.names import PARTITION_COLUMN


def arrow_schema(shape: Shape) -> pa.Schema:
    return pa.schema([*stored_schema(shape.columns), *[(PARTITION_COLUMN, pa.int64())] * shape.partitioned])


def rescued_texts(text: str | None) -> dict[str, Any]:
    """By source name. Nothing if the lake holds something else than a JSON object."""
    try:
        texts = json.loads(text) if text else None
    except ValueError:
        return {}
    return texts if isinstance(texts, dict) else {}
