"""Gives each row bytes that are equal just where two rows have the same identity in the source."""

from dataclasses import replace
from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.kernel import Ints
from spark_apply.rows import map_rescued, rescued_of

_NOTHING = pa.scalar(b"", pa.large_binary())


def identities(rows: Rows, parts: Ints, shape: Shape) -> pa.Array:
    """`rows` have the identity's columns."""
    fields = rows.columns[:-1]
    if names := [column.name for column in shape.identity if column.can_rescue]:
        # Two values that were clamped alike differ only in their text.
        fields.append(map_rescued(rescued_of(rows), lambda texts: {n: texts[n] for n in names if n in texts}))
    if shape.partitioned or not fields:
        fields.append(pa.array(parts * shape.partitioned))
    return _joined(fields)


def row_digests(rows: Rows, parts: Ints, shape: Shape) -> NDArray[np.bytes_]:
    """Of whole rows, which have the source's columns."""
    whole = identities(rows, parts, replace(shape, key=())).to_pylist()
    return np.frombuffer(b"".join([blake2b(row, digest_size=16).digest() for row in whole]), "S16")


def _joined(fields: list[pa.Array]) -> pa.Array:
    """Each with its length in front."""
    pieces: list[pa.Array] = []
    for values in map(_as_bytes, fields):
        pieces += _as_bytes(pc.binary_length(values).fill_null(-1)), values.fill_null(_NOTHING)
    return pc.binary_join_element_wise(*pieces, _NOTHING)


def _as_bytes(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_list(kind):
        ends = np.append(0, np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy()))
        lists = pa.LargeListArray.from_arrays(ends, _joined([values.flatten()]), mask=values.is_null())
        return pc.binary_join(lists, _NOTHING)
    if pa.types.is_boolean(kind):
        values = values.cast(pa.int8())
    elif pa.types.is_floating(kind):  # NaN has many forms
        values = pc.if_else(pc.is_nan(values), pa.scalar(np.nan, kind), values)
    if kind not in (pa.large_string(), pa.large_binary()):
        values = values.view(pa.binary(values.type.byte_width))
    return values.cast(pa.large_binary())
