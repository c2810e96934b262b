"""Rows as a lake table holds them, and back: under its fields' names and types, and with partition values."""

import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from schemas.arrow_rows import Rows, arrow_type, stored_schema
from schemas.columns import Column
from schemas.names import RESCUED_COLUMN
from spark_apply.lake_schema import Form
from spark_apply.rows import map_rescued

_TEXT = pa.large_string()


def to_stored(rows: Rows, form: Form) -> Rows:
    *values, rescued = rows.columns
    stored = {}
    for column, field, each in zip(form.shape.all_columns, form.fields, values, strict=True):
        stored[field.name] = each = convert(each, arrow_type(field.type))
        # Delta reads an empty partition value as NULL.
        if field.name in form.partition_by and each.type == _TEXT and (is_empty := pc.equal(each, "")).true_count:
            noted = map_rescued(rescued, lambda texts, name=column.name: texts | {name: ""})  # type: ignore[misc]
            stored[field.name] = pc.if_else(is_empty, None, each)
            rescued = pc.if_else(is_empty.fill_null(False), noted, rescued)
    return pa.record_batch(stored | {RESCUED_COLUMN: rescued})


def from_stored(stored: Sequence[pa.Array], form: Form, columns: tuple[Column, ...]) -> Rows:
    """`stored` has the fields of these columns, and then the rescued texts."""
    *values, rescued = stored
    schema, rescued = stored_schema(columns), rescued.cast(_TEXT)
    for place, column in enumerate(columns):
        if form.field_of[column.id].name in form.partition_by and rescued.null_count < len(rescued):
            values[place], rescued = _with_empty_texts(values[place], rescued, column.name)
    return pa.record_batch([*map(convert, values, schema.types[:-1], strict=True), rescued], schema=schema)


def _with_empty_texts(values: pa.Array, rescued: pa.Array, name: str) -> tuple[pa.Array, pa.Array]:
    is_empty = map_rescued(rescued, lambda texts: {name: ""} if texts.get(name) == "" else {}).is_valid()
    if not is_empty.true_count:
        return values, rescued
    rest = map_rescued(rescued, lambda texts: {key: text for key, text in texts.items() if (key, text) != (name, "")})
    return pc.if_else(is_empty, "", values.cast(_TEXT)), rest


def convert(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Between a shard's own type and the one that it shares with others, either way and without loss."""
    if values.type == kind:
        return values
    is_text = values.type in (pa.string(), _TEXT, pa.string_view())
    if pa.types.is_list(values.type) and kind == _TEXT:
        texts = (each.is_valid and json.dumps(convert(each.values, _TEXT).to_pylist()) for each in values)
        return pa.array((text or None for text in texts), _TEXT)
    if pa.types.is_list(kind) and is_text:
        lists = pa.array((text and json.loads(text) for text in values.to_pylist()), pa.list_(_TEXT))
        return pa.ListArray.from_arrays(lists.offsets, convert(lists.values, kind.value_type), mask=lists.is_null())
    if values.type == pa.large_binary() and kind == _TEXT:
        return pa.array((None if each is None else f"\\x{each.hex()}" for each in values.to_pylist()), kind)
    if kind == pa.large_binary() and is_text:
        return pa.array((text and bytes.fromhex(text[2:]) for text in values.to_pylist()), kind)
    return values.cast(kind)
