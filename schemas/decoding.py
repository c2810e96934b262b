"""Reads many Avro records of one schema into Arrow columns. Each record has a cursor, which moves a field at a time.

It knows only what Walbrook writes: NULL is a union's first branch, and an array or a map has at most one block.
"""

from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from schemas.arrow_rows import Rows, rescued_json
from schemas.events import RESCUED_SCHEMA, read_avro
from schemas.kernel import Bytes, Ints, compiled, put_raw

type Mask = NDArray[np.bool_]

# How Avro spells a value.
_NUMBER, _FIXED, _DECIMAL, _SIZED = range(4)


class DamagedRecordError(Exception):
    pass


@compiled
def _get_long(data: Bytes, at: int) -> tuple[int, int]:
    zigzag, shift = np.uint64(0), np.uint64(0)
    while at < len(data) and shift < np.uint64(64):
        byte, at = np.uint64(data[at]), at + 1
        zigzag |= (byte & np.uint64(0x7F)) << shift
        if byte < np.uint64(0x80):
            return int(np.int64(zigzag >> np.uint64(1)) ^ -np.int64(zigzag & np.uint64(1))), at
        shift += np.uint64(7)
    raise DamagedRecordError


@compiled
def _get_value(data: Bytes, at: int, form: int, width: int) -> tuple[int, int]:
    """Gives the number, or else the size of the bytes, and where the value ends."""
    number, at = (width, at) if form == _FIXED else _get_long(data, at)
    if form == _NUMBER:
        return number, at
    if not 0 <= number <= len(data) - at:
        raise DamagedRecordError
    return number, at + number


@compiled
def _end_blocks(data: Bytes, at: int, count: int) -> int:
    """An empty block follows one of `count` items."""
    if count:
        more, at = _get_long(data, at)
        if more or count < 0:
            raise DamagedRecordError
    return at


@compiled
def _take_longs(data: Bytes, cursors: Ints, out: Ints) -> None:
    for row in range(len(cursors)):
        for field in range(len(out)):
            out[field, row], cursors[row] = _get_long(data, cursors[row])


@compiled
def _take_scalars(data: Bytes, cursors: Ints, form: int, width: int, valid: Bytes, ends: Ints, out: Bytes) -> None:
    to = 0
    for row in range(len(cursors)):
        branch, at = _get_long(data, cursors[row])
        if branch:
            valid[row >> 3] |= 1 << (row & 7)
            number, at = _get_value(data, at, form, width)
            if form == _NUMBER:
                for step in range(width):
                    out[to + step] = number >> 8 * step & 0xFF
            elif form == _DECIMAL:  # big-endian and as short as can be, where Arrow's is little-endian
                sign = 0xFF * (data[at - max(number, 1)] >> 7)
                for step in range(width):
                    out[to + step] = data[at - 1 - step] if step < number else sign
            elif to + number > len(out):
                raise DamagedRecordError
            else:
                to = put_raw(out, to, data, at - number, at) - width
        to += width
        cursors[row], ends[row + 1] = at, to


@compiled
def _find_elements(data: Bytes, cursors: Ints, form: int, width: int, valid: Bytes, ends: Ints, found: Ints) -> None:
    total = 0
    for row in range(len(cursors)):
        branch, at = _get_long(data, cursors[row])
        if branch:
            valid[row >> 3] |= 1 << (row & 7)
            count, at = _get_long(data, at)
            if count > len(found) - total:
                raise DamagedRecordError
            for _ in range(count):
                found[total], total = at, total + 1
                branch, at = _get_long(data, at)
                if branch:
                    at = _get_value(data, at, form, width)[1]
            at = _end_blocks(data, at, count)
        cursors[row], ends[row + 1] = at, total


@compiled
def _pass_texts(data: Bytes, cursors: Ints, per_item: int) -> None:
    for row in range(len(cursors)):
        count, at = _get_long(data, cursors[row])
        for _ in range(count * per_item):
            at = _get_value(data, at, _SIZED, 0)[1]
        cursors[row] = _end_blocks(data, at, count)


def _spelling(kind: pa.DataType) -> tuple[int, int]:
    """The form in Avro, and the bytes that each value takes in Arrow."""
    if kind in (pa.large_string(), pa.large_binary()):
        return _SIZED, 0
    if pa.types.is_boolean(kind):
        return _FIXED, 1
    form = _FIXED if pa.types.is_floating(kind) else _DECIMAL if pa.types.is_decimal(kind) else _NUMBER
    return form, kind.byte_width


class Records:
    """Each method reads the next field or fields of every record."""

    def __init__(self, data: bytes | pa.Buffer | Bytes, starts: Ints) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._data.flags.writeable = False  # or Numba would compile for both
        self.cursors = starts.copy()

    def longs(self, count: int) -> Ints:
        """By field, then by record."""
        out = np.empty((count, len(self.cursors)), np.int64)
        _take_longs(self._data, self.cursors, out)
        return out

    def rows(self, schema: pa.Schema) -> Rows:
        columns = [self._column(self.cursors, kind) for kind in schema.types[:-1]]
        return pa.record_batch([*columns, self._rescued()], schema=schema)

    def optional_rows(self, schema: pa.Schema) -> tuple[Mask, Rows]:
        """Which records have a row, and those rows."""
        present, inner = self._present()
        rows = inner.rows(schema)
        self.cursors[present] = inner.cursors
        return present, rows

    def texts(self, per_item: int = 1) -> tuple[Ints, list[bytes]]:
        """Of an array or a map of strings: the records in which it is not empty, and its Avro in those."""
        starts = self.cursors.copy()
        _pass_texts(self._data, self.cursors, per_item)
        filled = np.flatnonzero(self.cursors > starts + 1)
        spans = zip(starts[filled].tolist(), self.cursors[filled].tolist(), strict=True)
        return filled, [self._data[start:end].tobytes() for start, end in spans]

    def _present(self) -> tuple[Mask, Records]:
        present = self.longs(1)[0] != 0
        return present, Records(self._data, self.cursors[present])

    def _rescued(self) -> pa.Array:
        @cache  # a whole column may be 'infinity'
        def as_json(stored: bytes) -> str | None:
            return rescued_json(read_avro(RESCUED_SCHEMA, stored))

        present, inner = self._present()
        if not present.any():
            return pa.nulls(len(present), pa.large_string())
        texts = pa.array(map(as_json, inner.texts(2)[1]), pa.large_string())
        self.cursors[present] = inner.cursors
        return texts.take(pa.array(np.cumsum(present) - 1, mask=~present))

    def _column(self, cursors: Ints, kind: pa.DataType) -> pa.Array:
        data, count = self._data, len(cursors)
        valid, ends = np.zeros((count + 7) // 8, np.uint8), np.zeros(count + 1, np.int64)
        if pa.types.is_list(kind):
            found = np.empty(len(data), np.int64)
            _find_elements(data, cursors, *_spelling(kind.value_type), valid, ends, found)
            elements = self._column(found[: ends[-1]], kind.value_type)
            buffers = [pa.py_buffer(valid), pa.py_buffer(ends.astype(np.int32))]
            return pa.Array.from_buffers(kind, count, buffers, children=[elements])
        form, width = _spelling(kind)
        out = np.zeros(count * width, np.uint8) if width else np.empty(len(data), np.uint8)
        _take_scalars(data, cursors, form, width, valid, ends, out)
        if pa.types.is_boolean(kind):
            out = np.packbits(out, bitorder="little")
        parts = (valid, out) if width else (valid, ends, out[: ends[-1]].copy())
        return pa.Array.from_buffers(kind, count, list(map(pa.py_buffer, parts)))


def compile_decoder() -> None:
    """Compiles the kernels, or loads them from Numba's cache, before anything waits for them."""
    records = Records(bytes(3), np.zeros(1, np.int64))
    records.rows(pa.schema({"any": pa.list_(pa.int8()), "rescued": pa.large_string()}))
    records.texts()
