"""Folds a chunk of events into the rows to take out of the lake and the rows to put in.

Each event is up to two changes: one removes its old identity, and one sets its new row. Changes are numbered with all
that remove first, in the order of `Events.old`, and then those that set, in the order of `Events.new`.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.decoding import Mask
from schemas.kernel import Ints
from schemas.lsn import Lsn
from schemas.policy import Mode
from spark_apply.added_columns import INSERT, UPDATE, mode_of
from spark_apply.events import Events
from spark_apply.identity import identities
from spark_apply.rows import concat, conform

NONE = -1


@dataclass(frozen=True)
class Wanted:
    """The identities that the lake loses."""

    changes: Ints  # the first of each
    rows: Rows
    parts: Ints
    identities: pa.Array
    counts: Ints | None  # how many rows of each; None for all
    events: Ints  # of the changes
    are_set: Mask  # those that a row among the adds has too


@dataclass(frozen=True)
class Folded:
    adds: Ints  # places in `Events.new`
    wanted: Wanted | None = None
    previous: Ints | None = None  # of each change, the one before it under the same key, or NONE
    ended_by: Ints | None = None  # of each new row, the event that replaces it, or NONE


def fold(events: Events, shape: Shape, overlaps_until: Lsn) -> Folded:
    removals, event_of = len(events.old), np.concatenate([events.old_events, events.new_events])
    # A later snapshot of a resumed copy may have seen any row.
    overlaps = events.lsns[event_of] < overlaps_until
    if (events.operations[event_of] == INSERT).all() and not overlaps.any():
        return Folded(np.arange(len(events.new)))

    rows, parts = concat([events.old, conform(events.new, shape.all_columns, shape.identity)]), events.parts[event_of]
    keys = identities(rows, parts, shape)
    group = keys.dictionary_encode().indices.to_numpy().astype(np.int64)
    sets = np.arange(len(rows)) >= removals
    order = np.argsort((group * len(events.lsns) + event_of) * 2 + sets, kind="stable")
    is_first = np.diff(group[order], prepend=NONE) != 0
    firsts, lasts = order[is_first], order[np.roll(is_first, -1)]

    counts = previous = ended_by = None
    if shape.key:
        adds, previous = lasts[sets[lasts]], np.empty_like(order)
        previous[order] = np.where(is_first, NONE, np.roll(order, 1))
        if (mode := mode_of(shape)) is not Mode.MIRROR:
            ended_by = np.empty_like(order)
            ended_by[order] = np.where(np.roll(is_first, -1), NONE, np.roll(event_of[order], -1))
            # A row that its own transaction replaced was never committed.
            adds = order[(sets & ((ended_by == NONE) | (events.lsns[ended_by] != events.lsns[event_of])))[order]]
            adds = adds if mode is Mode.HISTORY else adds[np.diff(group[adds], append=NONE) != 0]
            ended_by = ended_by[removals:]
        # A key that starts with an insert, or with a row moving in, is not in the lake.
        stays = (events.operations[event_of] == UPDATE) & ~np.isin(event_of, events.old_events)
        takes = firsts[(~sets | stays | overlaps)[firsts]]
    else:
        net = np.bincount(group, np.where(sets, 1, -1)).astype(np.int64)
        adds = removals + np.flatnonzero(first_few(group[sets], net))
        takes, counts = firsts[net < 0], -net[net < 0]
    is_set = np.zeros(len(firsts), np.bool_)
    is_set[group[adds]] = True
    wanted = Wanted(
        takes, rows.take(takes), parts[takes], keys.take(takes), counts, event_of[takes], is_set[group[takes]]
    )
    return Folded(np.sort(adds) - removals, wanted if len(takes) else None, previous, ended_by)


def first_few(groups: Ints, counts: Ints) -> Mask:
    """Chooses up to `counts[n]` members of the group `n`."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks < counts[groups]
