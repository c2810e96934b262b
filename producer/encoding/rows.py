"""Whole rows: pgoutput's tuples and COPY's lines are split into fields, which one function then writes as Avro."""

from typing import NamedTuple

from producer.encoding.values import HASHED, READER, put_rescued, put_value
from producer.pgoutput import COMMIT_TIME, DELETE, END, INSERT, KIND, LSN, ORDINAL, START, UPDATE, XID
from schemas.kernel import (
    EXACT,
    TOO_LARGE,
    Bytes,
    Ints,
    compiled,
    put_long,
    put_raw,
    put_string,
    read_unsigned,
)

# A field is its start and end in the text. These stand in place of the end.
NULL, UNCHANGED = -1, -2
LINE = ord("L")  # the kind of a change that is a line of COPY
HASH_SIZE = 64
MOVES_KEY, HAS_OLD_TUPLE, LACKS_VALUES = range(3)  # what `locate` tells of a change

_NEW, _OLD, _KEY, _NULL_TAG, _UNCHANGED_TAG, _TEXT_TAG = b"NOKnut"
_TAB, _NEWLINE, _BACKSLASH = b"\t\n\\"
_ESCAPES, _ESCAPED = tuple(b"bfnrtv\\"), tuple(b"\b\f\n\r\t\v\\")


class Plan(NamedTuple):
    """How to write one table."""

    columns: Ints  # a row for each column, as `values` describes
    every: Ints  # the indexes of all columns that are written
    key: Ints
    identity: Ints
    names: Bytes
    name_ends: Ints  # column n's name lies between entries n and n + 1


class Work(NamedTuple):
    """Scratch space, and what a batch reports besides its bytes."""

    new: Ints
    old: Ints
    fits: Ints
    too_large: Ints  # by column: a finite number lost its leading digits
    rescued: Ints  # one count
    words: Ints
    element: Bytes
    hashes: Ints  # for each that is left to fill in: its place in the output, and its field
    hash_count: Ints


@compiled
def _put_name(out: Bytes, at: int, plan: Plan, column: int) -> int:
    return put_string(out, at, plan.names, plan.name_ends[column], plan.name_ends[column + 1])


@compiled
def _put_row(out: Bytes, at: int, text: Bytes, fields: Ints, columns: Ints, plan: Plan, work: Work) -> tuple[int, int]:
    """Gives the next position, and the number of values rescued."""
    rescued = 0
    for column in columns:
        start, end = fields[column, 0], fields[column, 1]
        if plan.columns[column, READER] == HASHED and end >= 0:
            at, note = put_long(out, put_long(out, at, 1), HASH_SIZE), work.hashes[work.hash_count[0]]
            note[0], note[1], note[2] = at, start, end
            work.hash_count[0] += 1
            at, fit = at + HASH_SIZE, EXACT
        else:
            at, fit = put_value(out, at, text, start, end, plan.columns[column], work.words, work.element)
        work.fits[column] = fit
        rescued += fit != EXACT
    if rescued:
        out[at] = 2
        at = put_long(out, at + 1, rescued)
        for column in columns:
            if work.fits[column] != EXACT:
                at = _put_name(out, at, plan, column)
                at = put_rescued(out, at, text, fields[column, 0], fields[column, 1], plan.columns[column])
                work.too_large[column] |= work.fits[column] == TOO_LARGE
    out[at] = 0
    return at + 1, rescued


@compiled
def _split_tuple(text: Bytes, at: int, end: int, fields: Ints) -> int:
    """Reads a TupleData. Gives the position after it, or -1 if it is damaged."""
    if at + 2 > end or read_unsigned(text, at, 2) != len(fields):
        return -1
    at += 2
    for column in range(len(fields)):
        if at >= end:
            return -1
        tag = text[at]
        if tag == _TEXT_TAG and at + 5 <= end:
            fields[column, 0] = at + 5
            at = fields[column, 1] = at + 5 + read_unsigned(text, at + 1, 4)
        elif tag in (_NULL_TAG, _UNCHANGED_TAG):
            fields[column, 1] = NULL if tag == _NULL_TAG else UNCHANGED
            at += 1
        else:
            return -1
    return at if at <= end else -1


@compiled
def _same_fields(text: Bytes, left: Ints, right: Ints, columns: Ints) -> bool:
    for column in columns:
        size = left[column, 1] - left[column, 0]
        if min(left[column, 1], right[column, 1]) < 0 or size != right[column, 1] - right[column, 0]:
            return False
        for step in range(size):
            if text[left[column, 0] + step] != text[right[column, 0] + step]:
                return False
    return True


@compiled
def _split_change(text: Bytes, kind: int, at: int, end: int, plan: Plan, work: Work) -> int:
    """Fills `work.old` and `work.new`. Gives 1 if the event needs the old identity, 0 if not, -1 for damage."""
    if kind == LINE:
        return 0 if _split_line(text, at, work.new) == end else -1
    has_old = kind != INSERT and at < end and text[at] in (_OLD, _KEY)
    if has_old:
        at = _split_tuple(text, at + 1, end, work.old)
    if kind == DELETE:
        return 1 if has_old and at == end else -1
    if not 0 <= at < end or text[at] != _NEW or _split_tuple(text, at + 1, end, work.new) != end:
        return -1
    if not has_old:
        return 0
    # A large value that is part of the replica identity is left out of the new tuple, but stands in the old.
    for column in range(len(work.new)):
        if work.new[column, 1] == UNCHANGED and work.old[column, 1] >= 0:
            work.new[column, 0], work.new[column, 1] = work.old[column, 0], work.old[column, 1]
    return 0 if len(plan.key) and _same_fields(text, work.old, work.new, plan.key) else 1


@compiled
def _put_unchanged(out: Bytes, at: int, plan: Plan, work: Work) -> int:
    count = 0
    for column in plan.every:
        count += work.new[column, 1] == UNCHANGED
    if count:
        at = put_long(out, at, count)
        for column in plan.every:
            if work.new[column, 1] == UNCHANGED:
                at = _put_name(out, at, plan, column)
    return at


@compiled
def put_events(
    out: Bytes, ends: Ints, text: Bytes, changes: Ints, kinds: Ints, heads: tuple[Bytes, Bytes], plan: Plan, work: Work
) -> int:
    """Writes each change's key and value, and notes in `ends` where each ends. Gives the number of sound changes.

    `kinds` says as what each is written: an update may become an insert or a delete, and a line either of those.
    """
    key_head, value_head = heads
    at = 0
    for index in range(len(changes)):
        change = changes[index]
        has_old = _split_change(text, change[KIND], change[START], change[END], plan, work)
        if has_old < 0:
            return index
        kind, old = kinds[index], work.old if has_old else work.new
        if kind != UPDATE:
            has_old = 1 if kind == DELETE else 0
        at = put_raw(out, at, key_head, 0, len(key_head))
        at = _put_row(out, at, text, old if kind == DELETE else work.new, plan.key, plan, work)[0]
        ends[2 * index + 1] = at

        at = put_raw(out, at, value_head, 0, len(value_head))
        at = put_long(out, at, 0 if kind == INSERT else 1 if kind == UPDATE else 2)
        for fact in (LSN, ORDINAL, XID, COMMIT_TIME):
            at = put_long(out, at, change[fact])
        at = put_long(out, at, has_old)
        if has_old:
            at = _put_row(out, at, text, old, plan.identity, plan, work)[0]
        at = put_long(out, at, 0 if kind == DELETE else 1)
        if kind != DELETE:
            at, rescued = _put_row(out, at, text, work.new, plan.every, plan, work)
            work.rescued[0] += rescued
            at = _put_unchanged(out, at, plan, work)
        at = ends[2 * index + 2] = put_long(out, at, 0)
    return len(changes)


@compiled
def locate(text: Bytes, changes: Ints, places: Ints, fields: Ints, flags: Ints, plan: Plan, work: Work) -> int:
    """Notes some fields of each change's old row, then of its new. With no old tuple, the new stands for both."""
    for index in range(len(changes)):
        change = changes[index]
        flags[index, MOVES_KEY] = _split_change(text, change[KIND], change[START], change[END], plan, work)
        if flags[index, MOVES_KEY] < 0:
            return index
        flags[index, HAS_OLD_TUPLE] = text[change[START]] != _NEW
        old = work.old if flags[index, HAS_OLD_TUPLE] else work.new
        for number in range(len(places)):
            for side in range(2):
                fields[0, index, number, side] = old[places[number], side]
                fields[1, index, number, side] = work.new[places[number], side]
        for column in plan.every:
            flags[index, LACKS_VALUES] |= work.new[column, 1] == UNCHANGED
    return len(changes)


@compiled
def _split_line(text: Bytes, at: int, fields: Ints) -> int:
    """Reads a line of COPY's text format, undoing escapes in place. Gives the position after it, or -1."""
    if not len(fields):
        return at + 1 if text[at] == _NEWLINE else -1
    for column in range(len(fields)):
        fields[column, 0] = written = at
        if at + 2 < len(text) and text[at] == _BACKSLASH and text[at + 1] == _NEW:
            at, written = at + 2, NULL
        else:
            while at < len(text) and text[at] != _TAB and text[at] != _NEWLINE:
                byte = text[at]
                if byte == _BACKSLASH:
                    at, escape = at + 1, 0
                    while escape < len(_ESCAPES) and (at == len(text) or text[at] != _ESCAPES[escape]):
                        escape += 1
                    if escape == len(_ESCAPES):
                        return -1
                    byte = _ESCAPED[escape]
                text[written] = byte
                at, written = at + 1, written + 1
        fields[column, 1] = written
        if at == len(text) or text[at] != (_NEWLINE if column == len(fields) - 1 else _TAB):
            return -1
        at += 1
    return at


@compiled
def put_lines(out: Bytes, ends: Ints, text: Bytes, plan: Plan, work: Work) -> int:
    """Writes `len(ends) - 1` rows, and notes in `ends` where each ends. Gives the number of sound lines."""
    read, count = 0, len(ends) - 1
    for index in range(count):
        read = _split_line(text, read, work.new) if read < len(text) else -1
        if read < 0 or (index == count - 1 and read != len(text)):
            return index
        ends[index + 1], rescued = _put_row(out, ends[index], text, work.new, plan.every, plan, work)
        work.rescued[0] += rescued
    return count


@compiled
def put_hashes(out: Bytes, hashes: Ints, digests: Bytes) -> None:
    for index in range(len(hashes)):
        put_raw(out, hashes[index, 0], digests, index * HASH_SIZE, (index + 1) * HASH_SIZE)
