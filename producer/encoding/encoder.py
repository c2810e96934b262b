"""The Python face of the compiled encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from producer.encoding import values
from producer.encoding.charsets import charset_of
from producer.encoding.hashing import keyed_hash
from producer.encoding.rows import HASH_SIZE, Plan, Work, locate, put_events, put_hashes, put_lines
from producer.pgoutput import END, KIND, LSN, START, ProtocolError, message_name
from schemas.arrow_rows import Rows, stored_schema
from schemas.columns import Column, ColumnType, Kind, Shape
from schemas.decoding import Records, compile_decoder
from schemas.events import write_avro
from schemas.kernel import EXACT, NEAREST, Bytes, Ints
from schemas.lsn import format_lsn

_READERS = {
    Kind.STRING: (values.STRING, 0),
    Kind.BOOLEAN: (values.BOOLEAN, 0),
    Kind.SHORT: (values.INTEGER, 16),
    Kind.INTEGER: (values.INTEGER, 32),
    Kind.LONG: (values.INTEGER, 64),
    Kind.FLOAT: (values.FLOAT, 4),
    Kind.DOUBLE: (values.FLOAT, 8),
    Kind.DECIMAL: (values.DECIMAL, 0),
    Kind.DATE: (values.MOMENT, 0),
    Kind.TIMESTAMP: (values.MOMENT, 1),
    Kind.TIMESTAMP_NTZ: (values.MOMENT, 1),
    Kind.BINARY: (values.BINARY, 0),
}


@dataclass(frozen=True)
class Dialect:
    """What the encoder must know of the source's text beside the lake's types. Columns go by id."""

    delimiters: Mapping[int, str] = field(default_factory=dict)  # of arrays, where it is no comma
    converted: frozenset[int] = frozenset()  # overridden to another type than the map's
    always_rescued: frozenset[int] = frozenset()
    codec: str | None = None  # of text that comes as it is stored
    hash_key: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Encoded:
    """Records back to back: the nth lies between `ends[n]` and `ends[n + 1]`."""

    data: bytes
    ends: Ints
    rescued: int
    too_large: list[Column]  # columns in which a finite number lost its leading digits

    @cached_property
    def largest(self) -> int:
        return int(np.diff(self.ends).max())

    def record(self, index: int) -> bytes:
        return self.data[self.ends[index] : self.ends[index + 1]]

    def records(self) -> list[bytes]:
        ends = self.ends.tolist()
        return list(map(self.data.__getitem__, map(slice, ends, ends[1:], strict=False)))


def avro_long(value: int) -> bytes:
    return write_avro({"type": "long"}, value)


def _as_array(data: bytes | bytearray) -> Bytes:
    # Always writable: Numba would compile everything a second time for read-only arrays.
    return np.frombuffer(data if isinstance(data, bytearray) else bytearray(data), np.uint8)


def _column_plan(column: Column, dialect: Dialect) -> list[int]:
    kind = column.type
    reader, argument = (values.HASHED, 0) if column.hashed else _READERS[kind.kind]
    return [
        reader,
        argument or kind.precision,
        column.id in dialect.converted if reader == values.FLOAT else kind.scale,
        ord(dialect.delimiters.get(column.id, ",")) if kind.array else 0,
        NEAREST if column.id in dialect.always_rescued else EXACT,
    ]


class Encoder:
    """Turns rows of one shape into Avro. It keeps no state between calls, so threads can share it."""

    def __init__(self, shape: Shape, dialect: Dialect, fields: tuple[Column, ...] | None = None) -> None:
        """`fields` are those that the source sends, if some of them are to be left out."""
        self.shape, self.dialect, self.fields = shape, dialect, fields or shape.columns
        columns, charset = self.fields, charset_of(dialect.codec)
        place_of = {column.id: place for place, column in enumerate(columns)}
        names = [column.name.encode() for column in columns]
        plans = [_column_plan(column, dialect) + charset for column in columns]

        def indexes(chosen: tuple[Column, ...]) -> Ints:
            return np.array([place_of[column.id] for column in chosen], np.int64)

        self._plan = Plan(
            np.array(plans, np.int64).reshape(len(columns), values.CHARSET + len(charset)),
            indexes(shape.columns),
            indexes(shape.key_columns),
            indexes(shape.identity),
            _as_array(b"".join(names)),
            np.cumsum([0, *map(len, names)], dtype=np.int64),
        )
        # The worst case: a value and its rescued text, or "1," as 18 bytes of decimal; and each name twice.
        # Conversion can make three bytes of one.
        self._has_arrays = any(column.type.array for column in columns)
        self._growth = (11 if self._has_arrays else 2) * (3 if charset else 1)
        self._hashed = sum(bool(column.hashed) for column in columns)
        self._row_overhead = 64 + sum(48 + 2 * len(name) for name in names) + self._hashed * HASH_SIZE

    def events(
        self, text: bytearray, changes: Ints, key_head: bytes, value_head: bytes, kinds: Ints | None = None
    ) -> Encoded:
        """The key and the value of each change, in turn. `kinds` may turn some into others."""
        sizes = changes[:, END] - changes[:, START]
        # A field can stand in the key, the old row and the new row.
        out = np.empty(3 * self._bound(int(sizes.sum()), len(changes)), np.uint8)
        ends = np.zeros(2 * len(changes) + 1, np.int64)
        work = self._work(int(sizes.max()), 3 * len(changes))
        kinds = np.ascontiguousarray(changes[:, KIND] if kinds is None else kinds)
        heads = _as_array(key_head), _as_array(value_head)
        _require_sound(changes, put_events(out, ends, _as_array(text), changes, kinds, heads, self._plan, work))
        return self._result(out, ends, work, text)

    def locate(self, text: bytearray, changes: Ints, places: Sequence[int]) -> tuple[Ints, Ints, Ints]:
        """Where these fields lie in each change's old row and in its new, and the flags that `rows.locate` gives."""
        fields, flags = np.zeros((2, len(changes), len(places), 2), np.int64), np.zeros((len(changes), 3), np.int64)
        chosen = np.array(places, np.int64)
        _require_sound(changes, locate(_as_array(text), changes, chosen, fields, flags, self._plan, self._work(0, 0)))
        return fields[0], fields[1], flags

    def lines(self, text: bytearray, count: int) -> Encoded:
        """`count` lines of COPY's text format, which this overwrites."""
        out = np.empty(self._bound(len(text), count), np.uint8)
        ends = np.zeros(count + 1, np.int64)
        work = self._work(len(text), count)
        sound = put_lines(out, ends, _as_array(text), self._plan, work)
        if sound < count:
            raise ProtocolError(f"The CopyData message of row {sound + 1} in a batch is damaged.")
        return self._result(out, ends, work, text)

    def in_arrow(self, lines: Encoded) -> Rows:
        return Records(lines.data, lines.ends[:-1]).rows(stored_schema(self.shape.columns))

    def _bound(self, text_size: int, rows: int) -> int:
        return text_size * self._growth + rows * self._row_overhead

    def _work(self, longest_text: int, rows: int) -> Work:
        width = len(self.fields)
        return Work(
            new=np.zeros((width, 2), np.int64),
            old=np.zeros((width, 2), np.int64),
            fits=np.zeros(width, np.int64),
            too_large=np.zeros(width, np.int64),
            rescued=np.zeros(1, np.int64),
            words=np.zeros(4, np.int64),
            element=np.empty(longest_text if self._has_arrays else 0, np.uint8),
            hashes=np.empty((rows * self._hashed, 3), np.int64),
            hash_count=np.zeros(1, np.int64),
        )

    def _result(self, out: Bytes, ends: Ints, work: Work, text: bytearray) -> Encoded:
        if len(hashes := work.hashes[: work.hash_count[0]]):
            texts = list(map(bytes(text).__getitem__, map(slice, *hashes[:, 1:].T.tolist(), strict=True)))
            digests = keyed_hash(texts, self.dialect.hash_key, self.dialect.codec)
            put_hashes(out, hashes, _as_array(digests))
        too_large = [self.fields[index] for index in np.flatnonzero(work.too_large)]
        return Encoded(out[: ends[-1]].tobytes(), ends, int(work.rescued[0]), too_large)


def _require_sound(changes: Ints, sound: int) -> None:
    if sound < len(changes):
        kind, lsn = changes[sound, [KIND, LSN]].tolist()
        raise ProtocolError(f"The tuple of a pgoutput {message_name(kind)} at {format_lsn(lsn)} is damaged.")


def encode_value(column: Column, text: str, dialect: Dialect) -> Encoded:
    """One value, as a row of that column alone."""
    escaped = text.translate({ord("\\"): "\\\\", ord("\t"): "\\t", ord("\n"): "\\n"})
    return Encoder(Shape((column,), ()), replace(dialect, codec=None)).lines(bytearray(f"{escaped}\n".encode()), 1)


def compile_encoder() -> None:
    """Compiles the kernels, or loads them from Numba's cache, before anything waits for them."""
    encode_value(Column(1, "any", ColumnType(Kind.STRING), hashed="any"), "", Dialect())
    compile_decoder()
    insert = np.zeros((1, END + 1), np.int64)
    insert[0, [KIND, END]] = ord("I"), 3
    encoder, text = Encoder(Shape((), ()), Dialect()), bytearray(b"N\0\0")
    encoder.events(text, insert, b"", b"")
    encoder.locate(text, insert, [])
