"""Digests of Arrow rows, over the bytes that PostgreSQL's `record_send` gives for the fields of canonical_sql.py.

Every value and every array element has its length in front, so no two rows have the same bytes.
"""

import json
from collections.abc import Callable, Sequence
from datetime import date
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.kernel import Ints
from schemas.names import RESCUED_COLUMN
from walbrook.comparison.rows import rescued_texts

_BOOL, _BYTEA, _INT8, _TEXT, _FLOAT8, _DATE, _TIMESTAMP, _TIMESTAMPTZ = 16, 17, 20, 25, 701, 1082, 1114, 1184
_EPOCH = date(2000, 1, 1)
_DAY_MICROS = 86_400_000_000
_NOTHING = pa.scalar(b"", pa.large_binary())


def digests(columns: Sequence[pa.Array], count: int) -> Ints:
    """64 bits for each of `count` rows."""
    parts = [pa.repeat(pa.scalar(len(columns).to_bytes(4), pa.large_binary()), count)]
    for column in columns:
        oid, values = _sent(column)
        parts += _framed(values, oid)
    records = pc.binary_join_element_wise(*parts, _NOTHING).to_pylist()
    return np.frombuffer(b"".join([sha256(record).digest() for record in records]), ">i8")[::4].astype(np.int64)


def plain_columns(rows: Rows) -> list[pa.Array]:
    """All but the rescued texts, which SQL cannot mirror."""
    return list(rows.drop_columns(RESCUED_COLUMN).columns)


def exact_digests(rows: Rows, shape: Shape) -> tuple[Ints, Ints]:
    """Of each row's key, and of the whole row. Both take in rescued texts, however their JSON is spelt."""
    rescued = _respelt(rows[RESCUED_COLUMN], lambda text: sorted(rescued_texts(text).items()) or text)
    whole = digests([*plain_columns(rows), rescued], len(rows))
    if not shape.key:
        return whole, whole
    key = [rows[place] for place, column in enumerate(shape.columns) if column.id in shape.key]
    partition = rows.columns[len(shape.columns) + 1 :]
    names = [column.name for column in shape.key_columns]
    rescued = _respelt(
        rows[RESCUED_COLUMN], lambda text: sorted(pair for pair in rescued_texts(text).items() if pair[0] in names)
    )
    return digests([*key, *partition, rescued], len(rows)), whole


def _respelt(texts: pa.Array, meaning: Callable[[str], Any]) -> pa.Array:
    coded = texts.dictionary_encode()
    meanings = map(meaning, coded.dictionary.to_pylist())
    return pa.array([json.dumps(each) if each != [] else None for each in meanings], texts.type).take(coded.indices)


def _sent(values: pa.Array) -> tuple[int, pa.Array]:
    """The OID of the type that stands for these values, and their bytes."""
    kind = values.type
    if pa.types.is_list(kind):
        elements = pc.binary_join_element_wise(*_framed(_sent(values.flatten())[1]), _NOTHING)
        ends = np.append(0, np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy()))
        return _BYTEA, pc.binary_join(pa.LargeListArray.from_arrays(ends, elements, mask=values.is_null()), _NOTHING)
    if pa.types.is_decimal(kind):
        return _TEXT, values.view(pa.decimal128(kind.precision, 0)).cast(pa.large_string()).cast(pa.large_binary())
    if kind in (pa.large_string(), pa.large_binary()):
        return _BYTEA, values.cast(pa.large_binary())
    oid, numbers = _numbers(values)
    return oid, _as_binary(numbers, values.is_valid().buffers()[1] if values.null_count else None)


def _numbers(values: pa.Array) -> tuple[int, NDArray[Any]]:
    kind = values.type
    if pa.types.is_boolean(kind):
        return _BOOL, values.cast(pa.uint8()).fill_null(0).to_numpy()
    if pa.types.is_integer(kind):
        return _INT8, values.fill_null(0).to_numpy().astype(">i8")
    if pa.types.is_floating(kind):
        numbers = values.fill_null(0).to_numpy()
        return _FLOAT8, np.where(np.isnan(numbers), np.nan, numbers).astype(">f8")
    if pa.types.is_date(kind):
        return _DATE, _since_epoch(values.view(pa.int32()), 1).astype(">i4")
    return _TIMESTAMPTZ if kind.tz else _TIMESTAMP, _since_epoch(values.view(pa.int64()), _DAY_MICROS).astype(">i8")


def _since_epoch(values: pa.Array, day: int) -> NDArray[Any]:
    numbers = values.fill_null(0).to_numpy() - (_EPOCH - date(1970, 1, 1)).days * day
    fits = (numbers >= (date.min - _EPOCH).days * day) & (numbers < ((date.max - _EPOCH).days + 1) * day)
    # The lake should have clamped the others, so they get a number that PostgreSQL never sends.
    return np.where(fits, numbers, np.iinfo(numbers.dtype).min + 1)


def _framed(values: pa.Array, *leading: int) -> list[pa.Array]:
    heads = np.empty((len(values), len(leading) + 1), ">i4")
    heads[:, :-1], heads[:, -1] = leading, pc.binary_length(values).fill_null(-1).to_numpy()
    return [_as_binary(heads), values.fill_null(_NOTHING)]


def _as_binary(numbers: NDArray[Any], validity: pa.Buffer | None = None) -> pa.Array:
    """A value for each entry of the first axis."""
    ends = np.arange(len(numbers) + 1) * numbers[:1].nbytes
    return pa.Array.from_buffers(pa.large_binary(), len(numbers), [validity, pa.py_buffer(ends), pa.py_buffer(numbers)])
