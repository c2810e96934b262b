"""The type map, written a second time with the standard library. Tests hold the encoder and the lake against it."""

import math
import re
import struct
from datetime import UTC, date, datetime
from decimal import ROUND_HALF_UP, Context, Decimal

_BITS = {"short": 16, "integer": 32, "long": 64}
_WIDE = Context(prec=2000)


def lake_value(text, kind, delimiter=","):
    """What the lake must hold for PostgreSQL's text under a Delta type, and whether that is exact."""
    if text is None:
        return None, True
    if kind.startswith("array<"):
        return _array(text, kind[6:-1], delimiter)
    if kind.startswith("decimal"):
        return _decimal(Decimal(text), *map(int, re.findall(r"\d+", kind)))
    if kind in _BITS:
        nearest = min(max(int(text), -(1 << _BITS[kind] - 1)), (1 << _BITS[kind] - 1) - 1)
        return nearest, nearest == int(text)
    if kind in ("date", "timestamp", "timestamp_ntz"):
        return _moment(text, kind)
    if kind == "float":
        return struct.unpack("f", struct.pack("f", float(text)))[0], True
    readers = {"string": str, "double": float, "boolean": "t".__eq__, "binary": lambda each: bytes.fromhex(each[2:])}
    return readers[kind](text), True


def comparable(value):
    """Hashable, with NaN equal to itself and -0.0 apart from 0.0."""
    if isinstance(value, list):
        return tuple(map(comparable, value))
    return ("float", "nan" if math.isnan(value) else value.hex()) if isinstance(value, float) else value


def _decimal(number, precision, scale):
    if number.is_nan():
        return None, False
    largest = Decimal("9" * precision).scaleb(-scale, _WIDE)
    clamped = min(max(number, largest.copy_negate()), largest)
    nearest = clamped.quantize(Decimal(1).scaleb(-scale), ROUND_HALF_UP, _WIDE)
    return nearest, nearest == number


def _moment(text, kind):
    python = date if kind == "date" else datetime
    if text == "-infinity" or text.endswith("BC"):
        value, exact = python.min, False
    elif text == "infinity" or text.index("-") > 4:
        value, exact = python.max, False
    else:
        value, exact = python.fromisoformat(text), True
    return (value if kind == "date" else value.replace(tzinfo=UTC if kind == "timestamp" else None)), exact


def _array(text, kind, delimiter):
    bounds, body = re.fullmatch(r"((?:\[-?\d+:-?\d+\])+=)?[{[](.*)[}\]]", text, re.DOTALL).groups()
    if body.startswith("{"):
        return None, False
    elements = [
        None if item == "NULL" else re.sub(r"\\(.)", r"\1", item[1:-1], flags=re.DOTALL) if item[0] == '"' else item
        for item in re.findall(rf'"(?:[^"\\]|\\.)*"|[^{delimiter}]+', body, re.DOTALL)
    ]
    values = [lake_value(element, kind) for element in elements]
    return [value for value, _ in values], not bounds and all(exact for _, exact in values)
