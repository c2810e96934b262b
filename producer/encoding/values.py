"""One value of any type, alone or in an array."""

from producer.encoding.charsets import put_converted, put_exact
from producer.encoding.dates import put_moment
from producer.encoding.numbers import put_decimal, put_float, put_integer
from schemas.kernel import EXACT, NEAREST, UNFIT, Bytes, Ints, compiled, put_long, put_string

# A column's plan is a row of integers: how to read it, two arguments for that, its array delimiter or 0, the best fit
# that a value can have, and then the character set, if there is one.
READER, FIRST, SECOND, DELIMITER, BEST_FIT, CHARSET = range(6)
STRING, BOOLEAN, INTEGER, FLOAT, DECIMAL, MOMENT, BINARY, HASHED = range(8)

_BACKSLASH, _QUOTE, _OPEN, _CLOSE, _OPEN_SQUARE, _CLOSE_SQUARE, _EQUALS = b'\\"{}[]='
_T, _F, _X, _N, _U, _L = b"tfxNUL"


@compiled
def _hex_digit(byte: int) -> int:
    return byte - 48 if 48 <= byte <= 57 else byte - 87 if 97 <= byte <= 102 else -1


@compiled
def _put_binary(out: Bytes, at: int, text: Bytes, start: int, end: int) -> tuple[int, int]:
    if end - start < 2 or (end - start) & 1 or text[start] != _BACKSLASH or text[start + 1] != _X:
        return at, UNFIT
    at = put_long(out, at, (end - start) // 2 - 1)
    for index in range(start + 2, end, 2):
        high, low = _hex_digit(text[index]), _hex_digit(text[index + 1])
        if high < 0 or low < 0:
            return at, UNFIT
        out[at] = high << 4 | low
        at += 1
    return at, EXACT


@compiled
def _put_scalar(out: Bytes, at: int, text: Bytes, start: int, end: int, plan: Ints, words: Ints) -> tuple[int, int]:
    reader = plan[READER]
    if reader == STRING:
        if len(plan) > CHARSET:
            return put_converted(out, at, text, start, end, plan[CHARSET:])
        return put_string(out, at, text, start, end), EXACT
    if reader == INTEGER:
        return put_integer(out, at, text, start, end, plan[FIRST])
    if reader == MOMENT:
        return put_moment(out, at, text, start, end, plan[FIRST] != 0)
    if reader == DECIMAL:
        return put_decimal(out, at, text, start, end, plan[FIRST], plan[SECOND], words)
    if reader == FLOAT:
        return put_float(out, at, text, start, end, plan[FIRST], plan[SECOND], words)
    if reader == BINARY:
        return _put_binary(out, at, text, start, end)
    if end - start != 1 or (text[start] != _T and text[start] != _F):
        return at, UNFIT
    out[at] = text[start] == _T
    return at + 1, EXACT


@compiled
def _read_element(text: Bytes, at: int, end: int, delimiter: int, element: Bytes) -> tuple[int, int]:
    """Unquotes one element into `element`. Gives its size, or -1 for NULL, and where the next one starts."""
    size, quoted = 0, text[at] == _QUOTE
    at += quoted
    while at < end and text[at] != (_QUOTE if quoted else delimiter):
        at += text[at] == _BACKSLASH
        element[size] = text[at]
        size, at = size + 1, at + 1
    if not quoted and size == 4 and (element[0], element[1], element[2], element[3]) == (_N, _U, _L, _L):
        size = -1
    return size, at + quoted + 1


@compiled
def _put_array(
    out: Bytes, at: int, text: Bytes, start: int, end: int, plan: Ints, words: Ints, element: Bytes
) -> tuple[int, int]:
    """Reads `{a,b}`, `[0:1]={a,b}`, whose bounds Delta cannot hold, and pgvector's `[a,b]`."""
    fit = EXACT
    if end - start < 2:
        return at, UNFIT
    if text[end - 1] == _CLOSE:
        if text[start] == _OPEN_SQUARE:
            fit = NEAREST
            while start < end - 3 and text[start] != _EQUALS:
                start += 1
            start += 1
        if text[start] != _OPEN or text[start + 1] == _OPEN:
            return at, UNFIT
    elif text[start] != _OPEN_SQUARE or text[end - 1] != _CLOSE_SQUARE:
        return at, UNFIT
    start, end = start + 1, end - 1

    count, index = 0, start
    while index < end:
        count, index = count + 1, _read_element(text, index, end, plan[DELIMITER], element)[1]
    if count:
        if index != end + 1:
            return at, UNFIT
        at = put_long(out, at, count)
    while start < end:
        size, start = _read_element(text, start, end, plan[DELIMITER], element)
        at, element_fit = _put_nullable(out, at, element, 0, size, plan, words)
        fit = max(fit, NEAREST if element_fit == UNFIT else element_fit)
    out[at] = 0
    return at + 1, fit


@compiled
def _close_union(out: Bytes, at: int, end: int, fit: int) -> tuple[int, int]:
    """Makes what was written after `at` the second branch of a union, or replaces it with NULL."""
    out[at] = 0 if fit == UNFIT else 2
    return (at + 1 if fit == UNFIT else end), fit


@compiled
def _put_nullable(out: Bytes, at: int, text: Bytes, start: int, end: int, plan: Ints, words: Ints) -> tuple[int, int]:
    if end < 0:
        out[at] = 0
        return at + 1, EXACT
    after, fit = _put_scalar(out, at + 1, text, start, end, plan, words)
    return _close_union(out, at, after, fit)


@compiled
def put_value(
    out: Bytes, at: int, text: Bytes, start: int, end: int, plan: Ints, words: Ints, element: Bytes
) -> tuple[int, int]:
    """Writes a union of NULL and the column's type. A negative `end` stands for no value."""
    if end < 0:
        return _put_nullable(out, at, text, start, end, plan, words)
    if plan[DELIMITER]:
        after, fit = _put_array(out, at + 1, text, start, end, plan, words, element)
    else:
        after, fit = _put_scalar(out, at + 1, text, start, end, plan, words)
    return _close_union(out, at, after, max(fit, plan[BEST_FIT]))


@compiled
def put_rescued(out: Bytes, at: int, text: Bytes, start: int, end: int, plan: Ints) -> int:
    if len(plan) > CHARSET:
        return put_exact(out, at, text, start, end, plan[CHARSET:])
    return put_string(out, at, text, start, end)
