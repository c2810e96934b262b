"""A shape as Delta stores it."""

from typing import Any

from schemas.columns import ColumnType, Shape
from schemas.names import PARTITION_COLUMN, RESCUED_COLUMN, delta_field_names


def field_names(shape: Shape) -> list[str]:
    return delta_field_names([column.name for column in shape.columns])


def partition_columns(shape: Shape) -> list[str]:
    return [PARTITION_COLUMN] if shape.partitioned else []


def delta_schema(shape: Shape) -> dict[str, Any]:
    def field(name: str, kind: Any, source_name: str | None = None) -> dict[str, Any]:
        metadata = {} if source_name in (None, name) else {"source_name": source_name}
        return {"name": name, "type": kind, "nullable": True, "metadata": metadata}

    def delta_type(kind: ColumnType) -> Any:
        return {"type": "array", "elementType": kind.element_name, "containsNull": True} if kind.array else str(kind)

    columns = zip(field_names(shape), shape.columns, strict=True)
    fields = [field(name, delta_type(column.type), column.name) for name, column in columns]
    fields += [field(RESCUED_COLUMN, "string"), *(field(name, "long") for name in partition_columns(shape))]
    return {"type": "struct", "fields": fields}


def files_stay_valid(stored: Shape, wanted: Shape) -> bool:
    """Whether files written under one shape read rightly under another: only columns of NULLs were added.

    Column mapping and type widening would allow more, but Polars and deltalake cannot read tables that use them.
    """

    def physical(shape: Shape) -> list[tuple[object, ...]]:
        return [(c.id, c.name, c.type, name) for c, name in zip(shape.columns, field_names(shape), strict=True)]

    count = len(stored.columns)
    return physical(wanted)[:count] == physical(stored) and not any(column.fill for column in wanted.columns[count:])
