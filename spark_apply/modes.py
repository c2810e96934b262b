"""What a chunk of events does to a lake table's rows, in each mode."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from schemas.arrow_rows import Rows, stored_schema
from schemas.columns import Shape
from schemas.decoding import Mask
from schemas.kernel import Ints
from schemas.lsn import Lsn
from schemas.policy import Mode
from spark_apply import added_columns as added
from spark_apply.added_columns import Facts, as_times, end_column, mode_of, same_facts, stamped
from spark_apply.data_files import DataFile
from spark_apply.draft import Draft
from spark_apply.events import Events
from spark_apply.fold import NONE, Folded, Wanted, fold
from spark_apply.identity import identities, row_digests
from spark_apply.matching import find
from spark_apply.rows import concat, conform
from spark_apply.unchanged import rows_to_add

type Moment = tuple[int, Lsn, int, int, int]  # operation, LSN, ordinal, xid and time
type Ending = tuple[DataFile, Ints, Facts]  # rows by position, and the event that ends each

EVERY_EVENT = 1 << 62  # as `overlaps_until`: the lake may have any key, also one that is being inserted


def apply_events(draft: Draft, events: Events, overlaps_until: Lsn) -> None:
    shape, mode = draft.shape, mode_of(draft.shape)
    if mode is Mode.CHANGELOG:
        draft.add_by_part(_log_entries(events, shape))
        return
    if mode is Mode.HISTORY and (events.xids[events.new_events] < 0).any():
        events = _without_idle_touches(draft, events)
    folded = fold(events, shape, EVERY_EVENT if mode is Mode.SOFT_DELETE else overlaps_until)
    matches = find(draft, folded.wanted, added.VALID_TO if mode is Mode.HISTORY else None) if folded.wanted else []
    if shape.added:
        events = replace(events, new=stamped(events.new, shape, _facts_of_new(events, folded, shape)))
    draft.add_by_part(rows_to_add(draft, events, folded, matches))
    endings = []
    for match in matches:
        assert folded.wanted
        goes = (
            folded.wanted.are_set[match.wanted]
            if mode is Mode.SOFT_DELETE
            else np.full(len(match.wanted), mode is Mode.MIRROR)
        )
        if not goes.all():
            by = folded.wanted.events[match.wanted[~goes]]
            endings.append((match.file, match.positions[~goes], events.facts(by, np.full(len(by), added.DELETE))))
        if goes.any():
            draft.remove(match.file, match.positions[goes])
    end_rows(draft, endings)


def _facts_of_new(events: Events, folded: Folded, shape: Shape) -> Facts:
    own, ended_by, end = events.new_events, folded.ended_by, end_column(shape)
    if ended_by is None or end is None:
        return events.facts(own)
    is_open = ended_by == NONE
    facts = events.facts(own)
    if end is added.DELETED_AT:
        facts = events.facts(np.where(is_open, own, ended_by), np.where(is_open, events.operations[own], added.DELETE))
    return {**facts, end: as_times(np.maximum(events.times[ended_by], events.times[own]), is_open)}


def end_rows(draft: Draft, endings: Iterable[Ending]) -> None:
    """Gives rows their `_valid_to` or `_deleted_at`. Those that have one stay as they are."""
    shape, end = draft.shape, end_column(draft.shape)
    removals: list[tuple[DataFile, Ints]] = []

    def ended() -> Iterator[tuple[int | None, Rows]]:
        for file, positions, facts in endings:
            start = 0
            for rows in draft.rows_at(file, shape.all_columns, positions):
                is_open = np.array(rows.column(shape.all_columns.index(end)).is_null())
                places, start = start + np.flatnonzero(is_open), start + len(rows)
                removals.append((file, positions[places]))
                yield file.part, _ended(rows.filter(is_open), shape, {c: v.take(places) for c, v in facts.items()})

    draft.add(ended())
    for file, positions in removals:
        if len(positions):
            draft.remove(file, positions)


def _ended(rows: Rows, shape: Shape, facts: Facts) -> Rows:
    if added.DELETED_AT in shape.added:
        return stamped(rows, shape, {**facts, added.DELETED_AT: facts[added.COMMIT_TIME]})
    since, lsns = (rows.column(shape.all_columns.index(column)) for column in (added.VALID_FROM, added.LSN))
    at = facts[added.COMMIT_TIME]
    closed = stamped(rows, shape, {added.VALID_TO: pc.if_else(pc.less(at, since), since, at)})
    # An earlier chunk of the same transaction wrote the others.
    return closed.filter(pc.not_equal(lsns, facts[added.LSN]))


def open_positions(draft: Draft, file: DataFile) -> Ints:
    """Of the rows that the source is taken to have."""
    end, positions = end_column(draft.shape), draft.positions(file)
    if end is None or not file.may_have_null(end.name):
        return positions[:0] if end else positions
    is_open: Mask = np.concatenate([rows.column(0).is_null() for _, rows in draft.scan(file, (end,))])
    return positions[is_open[positions]]


def files_of(draft: Draft, part: int | None) -> list[DataFile]:
    return [file for file in draft.files if file.part == part or not draft.shape.partitioned]


def empty_part(draft: Draft, part: int | None, moment: Moment) -> None:
    """The source no longer has any of the part's rows."""
    shape = draft.shape
    if mode_of(shape) is Mode.CHANGELOG:
        schema = stored_schema(shape.columns)
        blank = pa.record_batch([pa.nulls(1, kind) for kind in schema.types], schema=schema)
        draft.add([(part, stamped(blank, shape, same_facts(1, *moment)))])
        return
    opened = ((file, open_positions(draft, file)) for file in files_of(draft, part))
    end_rows(draft, ((file, rows, same_facts(len(rows), *moment)) for file, rows in opened if len(rows)))


def _log_entries(events: Events, shape: Shape) -> Iterator[tuple[Ints, Rows]]:
    operations = np.where(events.operations[events.old_events] == added.DELETE, added.DELETE, added.BEFORE)
    old = conform(
        events.old, shape.identity, tuple(c if c in shape.identity else replace(c, fill=None) for c in shape.columns)
    )
    new_facts = {**events.facts(events.new_events), **_unchanged_names(events, shape)}
    rows = concat(
        [stamped(old, shape, events.facts(events.old_events, operations)), stamped(events.new, shape, new_facts)]
    )
    event_of = np.concatenate([events.old_events, events.new_events])
    order = np.argsort(event_of, kind="stable")
    yield events.parts[event_of[order]], rows.take(order)


def _unchanged_names(events: Events, shape: Shape) -> Facts:
    columns = [column for column in shape.columns if column.id in events.unchanged]
    if not columns:
        return {}
    lacks = np.column_stack([events.unchanged[column.id][events.new_events] for column in columns])
    names = pa.array([column.name for column in columns], pa.large_string()).take(np.nonzero(lacks)[1])
    ends = np.append(0, np.cumsum(lacks.sum(axis=1)))
    return {added.UNCHANGED: pa.ListArray.from_arrays(ends, names, mask=pa.array(~lacks.any(axis=1)))}


def _without_idle_touches(draft: Draft, events: Events) -> Events:
    """A touch makes a version only if the history does not end with that very row."""
    shape, own = draft.shape, events.new_events
    folded = fold(events, shape, EVERY_EVENT)
    assert folded.wanted and folded.previous is not None
    is_touch = events.xids[own] < 0
    is_idle = is_touch & (folded.previous[len(events.old) :] != NONE)
    places = np.flatnonzero(is_touch & ~is_idle)
    rows, parts = conform(events.new.take(places), shape.all_columns, shape.columns), events.parts[own[places]]
    keys = conform(rows, shape.columns, shape.identity)
    wanted = Wanted(places, keys, parts, identities(keys, parts, shape), None, own[places], is_touch[places])
    digests = row_digests(rows, parts, shape)
    for match in find(draft, wanted, added.VALID_TO) if len(places) else ():
        batches = draft.rows_at(match.file, shape.columns, match.positions)
        stored = np.concatenate(
            [row_digests(each, np.full(len(each), match.file.part or 0), shape) for each in batches]
        )
        is_idle[places[match.wanted]] |= stored == digests[match.wanted]
    return replace(events, new=events.new.filter(~is_idle), new_events=own[~is_idle])
