"""Integers, floats and decimals. Each function returns the next position in `out` and how the value fits."""

import numba
import numpy as np

from schemas.kernel import (
    EXACT,
    NEAREST,
    TOO_LARGE,
    UNFIT,
    Bytes,
    Ints,
    compiled,
    is_digit,
    is_word,
    put_long,
    put_raw,
)

_MINUS, _POINT, _ZERO, _E = b"-.0e"
_INFINITY = tuple(b"Infinity")
_LIMB_MASK = 0xFFFFFFFF
# Only the C library rounds every decimal text to the nearest float.
_strtod = numba.types.ExternalFunction("strtod", numba.float64(numba.uintp, numba.uintp))
_strtof = numba.types.ExternalFunction("strtof", numba.float32(numba.uintp, numba.uintp))


@compiled
def put_integer(out: Bytes, at: int, text: Bytes, start: int, end: int, bits: int) -> tuple[int, int]:
    negative = start < end and text[start] == _MINUS
    if start + negative == end:
        return at, UNFIT
    # Summed below zero, where the range is one larger.
    limit = (-1 << (bits - 1)) + (0 if negative else 1)
    tenth = (limit + 9) // 10
    # Under an override, the text may be 007.
    value, fit = 0, NEAREST if text[start + negative] == _ZERO and end - start > 1 else EXACT
    for index in range(start + negative, end):
        if not is_digit(text[index]):
            return at, UNFIT
        digit = text[index] - _ZERO
        if value < tenth or value * 10 < limit + digit:
            value, fit = limit, NEAREST
        else:
            value = value * 10 - digit
    return put_long(out, at, value if negative else -value), fit


@compiled
def _was_rounded(text: Bytes, start: int, end: int, size: int, bits: np.int64) -> bool:
    """A normal float gives back any decimal text of up to 6 significant digits, and a double of 15."""
    count = zeros = 0
    for index in range(start, end):
        if text[index] | 0x20 == _E:
            break
        if text[index] == _ZERO:
            zeros += count > 0
        elif is_digit(text[index]):
            count, zeros = count + zeros + 1, 0
    if size == 4:
        return count > 6 or (count > 0 and not 0 < int(bits >> 23 & 0xFF) < 0xFF)
    return count > 15 or (count > 0 and not 0 < int(bits >> 52 & 0x7FF) < 0x7FF)


@compiled
def put_float(
    out: Bytes, at: int, text: Bytes, start: int, end: int, size: int, may_round: int, words: Ints
) -> tuple[int, int]:
    """`may_round` says that the text is not that of a float of this size."""
    # The C library wants a terminated string; the unused end of `out` holds it for a moment.
    out[put_raw(out, at, text, start, end)] = 0
    address = np.uintp(out.ctypes.data) + np.uintp(at)
    if size == 4:
        bits = np.uint64(np.float32(_strtof(address, words.ctypes.data)).view(np.uint32))
    else:
        bits = np.float64(_strtod(address, words.ctypes.data)).view(np.uint64)
    if start == end or words[0] - np.int64(address) != end - start:
        return at, UNFIT
    for step in range(size):
        out[at + step] = bits >> np.uint64(8 * step)
    return at + size, NEAREST if may_round and _was_rounded(text, start, end, size, np.int64(bits)) else EXACT


@compiled
def _multiply_add(limbs: Ints, factor: int, addend: int) -> None:
    """On a number in four 32-bit limbs, lowest first."""
    carry = addend
    for limb in range(4):
        total = limbs[limb] * factor + carry
        limbs[limb] = total & _LIMB_MASK
        carry = total >> 32


@compiled
def _put_limbs(out: Bytes, at: int, limbs: Ints, negative: bool) -> int:
    top = 3
    while top and not limbs[top]:
        top -= 1
    bits = 32 * top
    while limbs[top] >> (bits - 32 * top):
        bits += 1
    size = bits // 8 + 1
    if negative:
        for limb in range(4):
            limbs[limb] ^= _LIMB_MASK
        _multiply_add(limbs, 1, 1)
    at = put_long(out, at, size)
    for step in range(size):
        out[at + size - 1 - step] = limbs[step >> 2] >> (8 * (step & 3))
    return at + size


@compiled
def put_decimal(
    out: Bytes, at: int, text: Bytes, start: int, end: int, precision: int, scale: int, limbs: Ints
) -> tuple[int, int]:
    negative = start < end and text[start] == _MINUS
    start += negative
    infinite = is_word(text, start, end, _INFINITY)
    point = end
    if not infinite:
        for index in range(start, end):
            if text[index] == _POINT and point == end:
                point = index
            elif not is_digit(text[index]):
                return at, UNFIT
        if point == start:
            return at, UNFIT
        while start < point and text[start] == _ZERO:
            start += 1

    limbs[0] = limbs[1] = limbs[2] = limbs[3] = 0
    fit = NEAREST if infinite else TOO_LARGE if point - start > precision - scale else EXACT
    if fit == EXACT:
        nines, kept_end = 0, point + 1 + scale
        for index in range(start, kept_end):
            if index != point:
                digit = text[index] - _ZERO if index < end else 0
                nines += digit == 9
                _multiply_add(limbs, 10, digit)
        for index in range(kept_end, end):
            if text[index] != _ZERO:
                fit = NEAREST
        if kept_end < end and text[kept_end] >= _ZERO + 5 and nines < precision:
            _multiply_add(limbs, 1, 1)
    else:
        for _ in range(precision):
            _multiply_add(limbs, 10, 9)
    return _put_limbs(out, at, limbs, negative), fit
