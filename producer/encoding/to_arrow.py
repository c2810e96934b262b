"""Turns the encoder's own Avro rows into Arrow columns. Each row has a cursor, which moves on a field at a time."""

import json
from functools import cache

import numpy as np
import pyarrow as pa

from producer.encoding.kernel import Bytes, Ints, compiled, put_raw
from schemas.arrow_rows import Rows
from schemas.events import RESCUED_SCHEMA, read_avro

# How Avro spells a value.
_NUMBER, _FIXED, _DECIMAL, _SIZED = range(4)


@compiled
def _get_long(data: Bytes, at: int) -> tuple[int, int]:
    zigzag, shift = np.uint64(0), np.uint64(0)
    while True:
        byte, at = np.uint64(data[at]), at + 1
        zigzag |= (byte & np.uint64(0x7F)) << shift
        if byte < np.uint64(0x80):
            return int(np.int64(zigzag >> np.uint64(1)) ^ -np.int64(zigzag & np.uint64(1))), at
        shift += np.uint64(7)


@compiled
def _get_value(data: Bytes, at: int, form: int, width: int) -> tuple[int, int]:
    """Gives the number, or else the size of the bytes, and where the value ends."""
    if form == _FIXED:
        return width, at + width
    number, at = _get_long(data, at)
    return number, (at if form == _NUMBER else at + number)


@compiled
def _take_scalars(data: Bytes, cursors: Ints, form: int, width: int, valid: Bytes, ends: Ints, out: Bytes) -> None:
    to = 0
    for row in range(len(cursors)):
        at = cursors[row] + 1
        if data[at - 1]:
            valid[row >> 3] |= 1 << (row & 7)
            number, at = _get_value(data, at, form, width)
            if form == _NUMBER:
                for step in range(width):
                    out[to + step] = number >> 8 * step & 0xFF
            elif form == _DECIMAL:  # big-endian and as short as can be, where Arrow's is little-endian
                sign = 0xFF * (data[at - number] >> 7)
                for step in range(width):
                    out[to + step] = data[at - 1 - step] if step < number else sign
            else:
                put_raw(out, to, data, at - number, at)
                to += number - width
        to += width
        cursors[row], ends[row + 1] = at, to


@compiled
def _find_elements(data: Bytes, cursors: Ints, form: int, width: int, valid: Bytes, ends: Ints, found: Ints) -> None:
    total = 0
    for row in range(len(cursors)):
        at = cursors[row] + 1
        if data[at - 1]:
            valid[row >> 3] |= 1 << (row & 7)
            count, at = _get_long(data, at)
            for _ in range(count):
                found[total], total = at, total + 1
                at = _get_value(data, at + 1, form, width)[1] if data[at] else at + 1
            at += count > 0  # the empty block that follows the only full one
        cursors[row], ends[row + 1] = at, total


def _spelling(kind: pa.DataType) -> tuple[int, int]:
    """The form in Avro, and the bytes that each value takes in Arrow."""
    if kind in (pa.large_string(), pa.large_binary()):
        return _SIZED, 0
    if pa.types.is_boolean(kind):
        return _FIXED, 1
    form = _FIXED if pa.types.is_floating(kind) else _DECIMAL if pa.types.is_decimal(kind) else _NUMBER
    return form, kind.byte_width


def _take_column(data: Bytes, cursors: Ints, kind: pa.DataType) -> pa.Array:
    count = len(cursors)
    valid, ends = np.zeros((count + 7) // 8, np.uint8), np.zeros(count + 1, np.int64)
    if pa.types.is_list(kind):
        found = np.empty(len(data), np.int64)
        _find_elements(data, cursors, *_spelling(kind.value_type), valid, ends, found)
        elements = _take_column(data, found[: ends[-1]], kind.value_type)
        buffers = [pa.py_buffer(valid), pa.py_buffer(ends.astype(np.int32))]
        return pa.Array.from_buffers(kind, count, buffers, children=[elements])
    form, width = _spelling(kind)
    out = np.zeros(count * width, np.uint8) if width else np.empty(len(data), np.uint8)
    _take_scalars(data, cursors, form, width, valid, ends, out)
    if pa.types.is_boolean(kind):
        out = np.packbits(out, bitorder="little")
    parts = (valid, out) if width else (valid, ends, out[: ends[-1]].copy())
    return pa.Array.from_buffers(kind, count, list(map(pa.py_buffer, parts)))


def _take_rescued(data: Bytes, starts: Ints, ends: Ints) -> pa.Array:
    @cache  # a whole column may be 'infinity'
    def as_json(stored: bytes) -> str:
        return json.dumps(read_avro(RESCUED_SCHEMA, stored), ensure_ascii=False, separators=(",", ":"))

    has_any = data[starts] != 0
    spans = zip(starts[has_any].tolist(), ends[has_any].tolist(), strict=True)
    texts = pa.array([as_json(data[start + 1 : end].tobytes()) for start, end in spans], pa.large_string())
    return texts.take(pa.array(np.cumsum(has_any) - 1, mask=~has_any))


def to_arrow(data: Bytes, ends: Ints, schema: pa.Schema) -> Rows:
    """The nth row lies between `ends[n]` and `ends[n + 1]`."""
    cursors = ends[:-1].copy()
    columns = [_take_column(data, cursors, kind) for kind in schema.types[:-1]]
    return pa.record_batch([*columns, _take_rescued(data, cursors, ends[1:])], schema=schema)
