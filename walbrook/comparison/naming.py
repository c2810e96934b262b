"""Reads a few of the differing rows again, to show their keys and values."""

import json
import math
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
from pydantic import JsonValue

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.kernel import Ints
from schemas.names import PARTITION_COLUMN, RESCUED_COLUMN, short_hash
from walbrook.comparison.canonical import exact_digests
from walbrook.comparison.ranges import RANGES
from walbrook.comparison.result import ColumnDifference, Difference
from walbrook.comparison.rows import rescued_texts
from walbrook.comparison.settling import COUNT, KEY, RANGE, ROW
from walbrook.comparison.sides import Side

_LONGEST_SHOWN = 200


@dataclass(frozen=True)
class _Shown:
    """A row, in little memory."""

    key: dict[str, JsonValue]
    partition: int | None
    values: dict[str, JsonValue]
    rescued: JsonValue


def name_differences(shape: Shape, source: Side, lake: Side, tally: Ints, most: int) -> list[Difference]:
    # Keys from the first ranges, so that few are read.
    keys = tally[np.argsort(tally[:, RANGE], kind="stable"), KEY]
    keys = keys[np.sort(np.unique(keys, return_index=True)[1])[:most]]
    starts = np.searchsorted(tally[:, KEY], keys)
    ends = np.searchsorted(tally[:, KEY], keys, "right")
    # The source has a key just once. If the lake has it more often, two of those rows are enough to show.
    groups = [tally[start:end] for start, end in zip(starts, ends, strict=True)]
    groups = [group[np.argsort(-np.sign(group[:, COUNT]), kind="stable")[:3]] for group in groups]
    lines = np.concatenate([tally[:0], *groups])
    shown = _fetch(shape, source, lines[lines[:, COUNT] > 0]) | _fetch(shape, lake, lines[lines[:, COUNT] < 0])

    found = []
    for group in groups:
        rows, counts = [shown[digest] for digest in group[:, ROW].tolist()], group[:, COUNT].tolist()
        if counts[0] > 0 > counts[-1]:
            columns = _differing(rows[0], rows[-1])
            found.append(Difference(kind="changed", key=rows[0].key, partition=rows[0].partition, columns=columns))
            counts[0], counts[-1] = counts[0] - 1, counts[-1] + 1
        found += [
            Difference(kind="missing" if count > 0 else "extra", key=row.key, partition=row.partition, count=abs(count))
            for row, count in zip(rows, counts, strict=True)
            if count
        ]
    return found[:most]


def _fetch(shape: Shape, side: Side, lines: Ints) -> dict[int, _Shown]:
    def show(rows: Rows, _: Ints) -> dict[int, _Shown]:
        digests = exact_digests(rows, shape)[1]
        places = {int(digests[place]): int(place) for place in np.flatnonzero(np.isin(digests, lines[:, ROW]))}
        return {digest: _show(shape, rows, place) for digest, place in places.items()}

    batches = side.read(np.isin(np.arange(RANGES), lines[:, RANGE]), show) if len(lines) else ()
    return {digest: row for batch in batches for digest, row in batch.items()}


def _differing(source: _Shown, lake: _Shown) -> list[ColumnDifference]:
    return [
        ColumnDifference(column=name, source=value, lake=lake.values[name])
        for name, value in source.values.items()
        if repr(value) != repr(lake.values[name])  # 0.0 == -0.0
    ] or [ColumnDifference(column=RESCUED_COLUMN, source=source.rescued, lake=lake.rescued)]


def _show(shape: Shape, rows: Rows, place: int) -> _Shown:
    rescued = rows[RESCUED_COLUMN][place].as_py()
    texts, key, values = rescued_texts(rescued), {}, {}
    for column, cells in zip(shape.columns, rows.columns, strict=False):
        stored = _as_json(cells[place])
        exact = texts.get(column.name, stored)
        values[column.name] = _short(stored)
        if column.name in texts:
            values[column.name] = {"stored": _short(stored), "rescued": _short(exact)}
        if column.id in shape.key or not shape.key:
            key[column.name] = exact if shape.key else _short(exact)
    return _Shown(key, rows[PARTITION_COLUMN][place].as_py() if shape.partitioned else None, values, _short(rescued))


def _as_json(cell: pa.Scalar) -> JsonValue:
    if cell.is_valid and pa.types.is_list(cell.type):
        return list(map(_as_json, cell.values))
    try:
        value: bool | int | float | str | bytes | Decimal | date | None = cell.as_py()
    except OverflowError, ValueError:
        return f"{cell.value} as {cell.type}"
    if isinstance(value, float):
        number = float(str(np.float32(value))) if cell.type == pa.float32() else value
        return number if math.isfinite(number) else json.dumps(number)
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, date) else value


def _short(value: JsonValue) -> JsonValue:
    """Values that differ only past the cut still look different."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= _LONGEST_SHOWN:
        return value
    return f"{text[:_LONGEST_SHOWN]}... ({len(text)} characters, hash {short_hash(text)})"
