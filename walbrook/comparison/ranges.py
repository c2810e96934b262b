"""Divides rows into ranges by key, in the same way in SQL and in Arrow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from psycopg import sql

from producer.subject import Subject
from schemas.arrow_rows import Rows
from schemas.columns import INTEGERS
from schemas.kernel import Ints
from walbrook.comparison import canonical_sql
from walbrook.comparison.canonical import digests
from walbrook.comparison.lake import Lake

RANGES = 1 << 12


@dataclass(frozen=True)
class Ranges:
    """Each gives a row's range, as a number below `RANGES`."""

    in_sql: sql.Composable
    in_arrow: Callable[[Rows], Ints]


def plan_ranges(subject: Subject, lake: Lake) -> Ranges:
    """Ranges of the first key column if it is an integer with many values, and else of the key's digest."""
    shape = subject.shape
    places = [place for place, column in enumerate(shape.columns) if not shape.key or column.id in shape.key]
    fields = [canonical_sql.field(subject, column) for column in shape.identity]
    for first in shape.key_columns[:1]:
        is_integer = first.type.kind in INTEGERS and not first.type.array
        if is_integer and canonical_sql.is_mirrored(subject, first) and len(bounds := _quantiles(lake, places[0])):
            return Ranges(
                sql.SQL("width_bucket({}, {}::int8[])").format(fields[0], bounds.tolist()),
                lambda rows: np.searchsorted(bounds, rows[places[0]].fill_null(0).to_numpy(), "right"),
            )
    return Ranges(
        sql.SQL("({} & {})::int").format(canonical_sql.digest(fields), RANGES - 1),
        lambda rows: digests([rows[place] for place in places], len(rows)) & (RANGES - 1),
    )


def _quantiles(lake: Lake, place: int) -> Ints:
    """From an even sample of the column. Empty if its values repeat too often to make small ranges."""
    sample, stride, seen = np.empty(0, np.int64), 1, 0
    for rows in lake.rows(place):
        sample = np.append(sample, rows[0].fill_null(0).to_numpy()[-seen % stride :: stride])
        seen += len(rows)
        while len(sample) >= RANGES:
            sample, stride = sample[::2], stride * 2
    bounds = np.unique(sample)
    return bounds if 2 * len(bounds) > len(sample) else bounds[:0]
