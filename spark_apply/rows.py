"""Brings rows of any origin and age to a table's present columns. Rows end with their rescued texts, as JSON."""

import json
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from schemas.arrow_rows import Rows, rescued_json, stored_schema
from schemas.columns import Column, Fill, Kind, Shape
from schemas.decoding import Records
from spark_apply.added_columns import UNCHANGED

type Texts = dict[str, str]  # by source name


def concat(batches: Sequence[Rows]) -> Rows:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def fixed_bytes(shape: Shape) -> int:
    """What a row can take in Arrow beyond its stored size: a NULL takes a value's room, and a fill is added."""
    fills = sum(len(column.fill.row) // 2 for column in shape.all_columns if column.fill)
    return 8 + fills + sum(16 if column.type.kind is Kind.DECIMAL else 8 for column in shape.all_columns)


def rescued_of(rows: Rows) -> pa.Array:
    return rows.column(rows.num_columns - 1)


def map_rescued(rescued: pa.Array, change: Callable[[Texts], Texts]) -> pa.Array:
    coded = pc.dictionary_encode(rescued, null_encoding="encode")
    texts = (rescued_json(change(json.loads(text or "{}"))) for text in coded.dictionary.to_pylist())
    return pa.array(texts, pa.large_string()).take(coded.indices)


def conform(rows: Rows, have: tuple[Column, ...], want: tuple[Column, ...]) -> Rows:
    if have == want:
        return rows
    places, schema = {column.id: place for place, column in enumerate(have)}, stored_schema(want)
    values, former_names, filled = [], {}, {}
    taken = {column.id for column in want if column.id in places and column.takes(have[places[column.id]])}
    for column, kind in zip(want, schema.types, strict=False):
        value, place = None, places.get(column.id)
        if place is None and column.former_id and column.former_id not in taken:
            place = places.get(column.former_id)
        # Values that no longer stand are from before the table's copy.
        if place is not None and column.takes(have[place]):
            value, former_names[column.name] = rows.column(place), have[place].name
        elif place is None and column.fill:
            value, filled[column.name] = _fill(column.fill, len(rows))
        values.append(pa.nulls(len(rows), kind) if value is None else value.cast(kind))
    if UNCHANGED in have and UNCHANGED in want:
        values[want.index(UNCHANGED)] = _renamed_in(rows.column(have.index(UNCHANGED)), former_names)

    def renamed(texts: Texts) -> Texts:
        found = filled | {name: texts.get(former) for name, former in former_names.items()}
        return {c.name: text for c in want if c.can_rescue and (text := found.get(c.name)) is not None}

    return pa.record_batch([*values, map_rescued(rescued_of(rows), renamed)], schema=schema)


def _renamed_in(lists: pa.Array, former_names: dict[str, str]) -> pa.Array:
    """Lists of column names. That of a column which is gone becomes NULL."""
    now, before = (pa.array(side, pa.large_string()) for side in (former_names, former_names.values()))
    ends = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0)))
    return pa.ListArray.from_arrays(ends, now.take(pc.index_in(lists.flatten(), before)), mask=lists.is_null())


def _fill(fill: Fill, count: int) -> tuple[pa.Array, str | None]:
    schema = stored_schema((Column(0, "value", fill.type),))
    value, rescued = Records(bytes.fromhex(fill.row), np.zeros(1, np.int64)).rows(schema).columns
    return value.take(np.zeros(count, np.int64)), next(iter(json.loads(rescued[0].as_py() or "{}").values()), None)
