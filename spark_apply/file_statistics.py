"""A data file's statistics, by which readers skip it. They say what Delta's own writer would."""

import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_INDEXED_COLUMNS = 32
_LONGEST_BOUND = 32
_LAST_CHARACTER = chr(0x10FFFF)


def load_statistics(text: str) -> dict[str, Any]:
    return dict(json.loads(text, parse_float=Decimal))


def dump_statistics(value: object) -> str:
    """`json` cannot write a decimal exactly."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(name)}:{dump_statistics(each)}" for name, each in value.items()) + "}"
    return f"{value:f}" if isinstance(value, Decimal) else json.dumps(value)


def statistics_of(rows: pa.Table, also: Iterable[str] = ()) -> dict[str, Any]:
    indexed = {name: rows[name] for name in (*rows.column_names[:_INDEXED_COLUMNS], *also)}
    bounds = {name: pair for name, values in indexed.items() if (pair := _bounds(values))}
    return {
        "numRecords": len(rows),
        "minValues": {name: lowest for name, (lowest, _) in bounds.items()},
        "maxValues": {name: highest for name, (_, highest) in bounds.items()},
        "nullCount": {name: values.null_count for name, values in indexed.items()},
        "tightBounds": True,
    }


def _bounds(values: pa.ChunkedArray) -> tuple[object, object] | None:
    """None where readers must not go by them."""
    kind = values.type
    if values.null_count == len(values) or pa.types.is_list(kind) or kind in (pa.bool_(), pa.large_binary()):
        return None
    if pa.types.is_floating(kind) and not pc.all(pc.is_finite(values)).as_py():
        return None
    lowest, highest = (each.as_py() for each in pc.min_max(values).values())
    if pa.types.is_large_string(kind):
        rest = highest[_LONGEST_BOUND : _LONGEST_BOUND + 1]
        shortened = lowest[:_LONGEST_BOUND], highest[:_LONGEST_BOUND] + _LAST_CHARACTER * len(rest)
        return None if rest == _LAST_CHARACTER else shortened
    if pa.types.is_timestamp(kind):  # readers allow for the microseconds that are cut off
        lowest, highest = (each.isoformat("T", "milliseconds").replace("+00:00", "Z") for each in (lowest, highest))
    return (str(lowest), str(highest)) if pa.types.is_temporal(kind) else (lowest, highest)
