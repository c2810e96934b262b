"""What all compiled functions share: how they are compiled, and Avro's primitives.

A function that writes takes `out` and a position in it, and returns the next position. None checks bounds on
output: `Encoder` sizes `out` for the worst case. Each checks bounds on input.
"""

from collections.abc import Callable
from typing import cast

import numba
import numpy as np
from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]
type Ints = NDArray[np.int64]

# How a value fits its Delta type. Any but EXACT has its text rescued; UNFIT is stored as NULL.
EXACT, NEAREST, TOO_LARGE, UNFIT = range(4)


def compiled[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    # No kernel allocates. Without Numba's runtime, passing an array costs no reference counting.
    return cast(Callable[Parameters, Result], numba.njit(function, cache=True, nogil=True, _nrt=False))


@compiled
def put_long(out: Bytes, at: int, value: int) -> int:
    zigzag = np.uint64((value << 1) ^ (value >> 63))
    while zigzag > np.uint64(0x7F):
        out[at] = (zigzag & np.uint64(0x7F)) | np.uint64(0x80)
        zigzag >>= np.uint64(7)
        at += 1
    out[at] = zigzag
    return at + 1


@compiled
def put_raw(out: Bytes, at: int, source: Bytes, start: int, end: int) -> int:
    # Unsigned indexes spare Numba's check for negative ones, and let the loop be vectorised.
    to, origin = np.uint64(at), np.uint64(start)
    for step in range(end - start):
        out[to + np.uint64(step)] = source[origin + np.uint64(step)]
    return at + end - start


@compiled
def put_string(out: Bytes, at: int, source: Bytes, start: int, end: int) -> int:
    return put_raw(out, put_long(out, at, end - start), source, start, end)


@compiled
def read_unsigned(source: Bytes, at: int, size: int) -> int:
    """Big-endian, as in PostgreSQL's protocol."""
    value = 0
    for step in range(size):
        value = value << 8 | source[at + step]
    return value


@compiled
def is_digit(byte: int) -> bool:
    return 48 <= byte <= 57


@compiled
def is_word(text: Bytes, start: int, end: int, word: tuple[int, ...]) -> bool:
    if end - start != len(word):
        return False
    for step in range(len(word)):  # noqa: SIM110 - Numba compiles no generators here
        if text[start + step] != word[step]:
            return False
    return True
