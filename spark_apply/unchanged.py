"""Fills in the large values that PostgreSQL leaves out of an update that does not touch them.

Such a value comes from the newest earlier event of the same row that has it, or else from the lake. "The same row"
survives changes of key.
"""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from schemas.arrow_rows import Rows, rescued_json
from schemas.columns import Column, Shape
from schemas.decoding import Mask
from schemas.kernel import Ints
from spark_apply.added_columns import VALID_TO
from spark_apply.data_files import ARROW_BYTES_PER_FILE
from spark_apply.draft import Draft
from spark_apply.events import Events
from spark_apply.fold import NONE, Folded
from spark_apply.matching import Match
from spark_apply.rows import rescued_of


def rows_to_add(draft: Draft, events: Events, folded: Folded, matches: list[Match]) -> Iterator[tuple[Ints, Rows]]:
    """In batches, each with its rows' parts. Small events may stand for more than fits in memory."""
    adds, columns = folded.adds, tuple(column for column in draft.shape.columns if column.id in events.unchanged)
    if not columns or folded.previous is None:
        yield (
            events.parts[events.new_events[adds]],
            events.new if len(adds) == len(events.new) else events.new.take(adds),
        )
        return
    before = _versions_before(events, folded)
    sources = {column: _follow(before, events.unchanged[column.id][events.new_events]) for column in columns}
    # In a history, one value may stand in any number of versions.
    is_history = VALID_TO in draft.shape.added
    at_once = ARROW_BYTES_PER_FILE // max(draft.largest_row, 1) + 1 if is_history else max(len(adds), 1)
    for start in range(0, len(adds), at_once):
        yield from _filled(draft, events, adds[start : start + at_once], sources, matches)


def _filled(
    draft: Draft, events: Events, adds: Ints, sources_of: dict[Column, Ints], matches: list[Match]
) -> Iterator[tuple[Ints, Rows]]:
    shape, count, columns = draft.shape, len(events.new), tuple(sources_of)
    parts, rows = events.parts[events.new_events[adds]], events.new.take(adds)
    origins, from_lake = np.full(len(adds), NONE), []
    for column in columns:
        sources = sources_of[column][adds]
        in_chunk = (sources != adds) & (sources < count)
        donors = events.new.select([shape.columns.index(column), len(shape.all_columns)])
        donors = donors.take(pa.array(sources, mask=~in_chunk))
        rows = _overlay(rows, shape, column, donors.column(0), rescued_of(donors), in_chunk)
        from_lake.append(sources > count)
        origins = np.where(from_lake[-1], sources - count - 1, origins)

    is_left = np.ones(len(adds), np.bool_)
    for match in matches:
        needed = np.sort(np.unique(match.wanted, return_index=True)[1])
        needed = needed[np.isin(match.wanted[needed], origins[is_left])]
        wanted = match.wanted[needed]
        for older in draft.rows_at(match.file, columns, match.positions[needed]) if len(needed) else ():
            places, wanted = pc.index_in(origins, pa.array(wanted[: len(older)])), wanted[len(older) :]
            chosen, older = np.flatnonzero(places.is_valid()), older.take(places.drop_null())
            filled, is_left[chosen] = rows.take(chosen), False
            for column, values, mask in zip(columns, older.columns, from_lake, strict=False):
                filled = _overlay(filled, shape, column, values, rescued_of(older), mask[chosen])
            yield parts[chosen], filled
    yield parts[is_left], rows.filter(is_left)


def _versions_before(events: Events, folded: Folded) -> Ints:
    """For each of the n new rows, the one that it replaces. Then n stands for none, and n + 1 + i for `Wanted` i."""
    assert folded.previous is not None
    removals, count = len(events.old), len(events.new)
    takes = folded.wanted.changes if folded.wanted else np.empty(0, np.int64)
    replaced = np.where(folded.previous >= removals, folded.previous - removals, count)
    replaced[takes] = count + 1 + np.arange(len(takes))
    # An event's history lies behind its old key, if it has one.
    first_change = np.empty(len(events.lsns), np.int64)
    first_change[events.new_events] = removals + np.arange(count)
    first_change[events.old_events] = np.arange(removals)
    return np.concatenate([replaced[first_change[events.new_events]], count + np.arange(len(takes) + 1)])


def _follow(before: Ints, lacks: Mask) -> Ints:
    """Each version's newest one that has the value. Each round halves the longest chain."""
    sources = np.arange(len(before))
    sources[: len(lacks)][lacks] = before[: len(lacks)][lacks]
    while ((further := sources[sources]) != sources).any():
        sources = further
    return sources


def _overlay(rows: Rows, shape: Shape, column: Column, values: pa.Array, rescued: pa.Array, mask: Mask) -> Rows:
    """Takes one column's values and rescued texts for the rows in `mask`."""
    columns, place = rows.columns, shape.columns.index(column)
    columns[place] = pc.if_else(mask, values, columns[place])
    if (has_texts := mask & np.array(rescued.is_valid())).any():

        def merged(own: str | None, theirs: str) -> str | None:
            given = {name: text for name, text in json.loads(theirs).items() if name == column.name}
            return rescued_json(json.loads(own or "{}") | given)

        texts = map(merged, *(each.filter(has_texts).to_pylist() for each in (columns[-1], rescued)), strict=True)
        columns[-1] = pc.replace_with_mask(columns[-1], has_texts, pa.array(texts, rescued.type))
    return pa.record_batch(columns, schema=rows.schema)
