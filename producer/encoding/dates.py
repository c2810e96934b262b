"""Dates and timestamps, as `DateStyle=ISO` and `TimeZone=UTC` print them."""

from datetime import date

from schemas.kernel import EXACT, NEAREST, UNFIT, Bytes, compiled, is_digit, is_word, put_long

_MINUS, _PLUS, _POINT, _SPACE, _COLON = b"-+. :"
_INFINITY, _BEFORE_CHRIST = tuple(b"infinity"), tuple(b" BC")
_DAY_MICROS = 86_400_000_000
_FIRST_DAY = (date.min - date(1970, 1, 1)).days
_LAST_DAY = (date.max - date(1970, 1, 1)).days


@compiled
def _number_after(text: Bytes, at: int, end: int, separator: int, limit: int) -> int:
    """Reads a separator and two digits. Negative if they are not there."""
    if at + 3 > end or text[at] != separator or not (is_digit(text[at + 1]) and is_digit(text[at + 2])):
        return -1
    number = int(text[at + 1] - 48) * 10 + int(text[at + 2] - 48)
    return number if number <= limit else -1


@compiled
def _days_since_1970(year: int, month: int, day: int) -> int:
    # In a year that starts in March the leap day comes last, and month lengths repeat in fives.
    year, month = (year - 1, month + 9) if month <= 2 else (year, month - 3)
    return year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469


@compiled
def _micros_of_day(text: Bytes, at: int, end: int) -> int:
    """Reads ` HH:MM:SS[.ffffff][+00]`. Negative for anything else."""
    hour = _number_after(text, at, end, _SPACE, 23)
    minute = _number_after(text, at + 3, end, _COLON, 59)
    second = _number_after(text, at + 6, end, _COLON, 59)
    if min(hour, minute, second) < 0:
        return -1
    micros = ((hour * 60 + minute) * 60 + second) * 1_000_000
    at += 9
    if at < end and text[at] == _POINT:
        at, weight = at + 1, 100_000
        while at < end and weight and is_digit(text[at]):
            micros += (text[at] - 48) * weight
            at, weight = at + 1, weight // 10
    if _number_after(text, at, end, _PLUS, 0) == 0:
        at += 3
    return micros if at == end else -1


@compiled
def put_moment(out: Bytes, at: int, text: Bytes, start: int, end: int, with_time: bool) -> tuple[int, int]:
    unit = _DAY_MICROS if with_time else 1
    first, last = _FIRST_DAY * unit, (_LAST_DAY + 1) * unit - 1
    if start < end and is_word(text, start + (text[start] == _MINUS), end, _INFINITY):
        return put_long(out, at, first if text[start] == _MINUS else last), NEAREST

    year, index = 0, start
    while index < end and index - start < 8 and is_digit(text[index]):
        year, index = year * 10 + text[index] - 48, index + 1
    month = _number_after(text, index, end, _MINUS, 12)
    day = _number_after(text, index + 3, end, _MINUS, 31)
    if min(year, month, day) < 1 or index - start < 4:
        return at, UNFIT
    before_christ = is_word(text, end - 3, end, _BEFORE_CHRIST)
    if before_christ or year > 9999:
        return put_long(out, at, first if before_christ else last), NEAREST

    index += 6
    micros = 0 if index == end else _micros_of_day(text, index, end)
    days = _days_since_1970(year, month, day)
    if micros < 0 or (day > 28 and days >= _days_since_1970(year + month // 12, month % 12 + 1, 1)):
        return at, UNFIT
    if with_time:
        return put_long(out, at, days * unit + micros), EXACT
    return put_long(out, at, days), NEAREST if micros else EXACT
