"""What the producer keeps of a table beside the records that the apply job reads."""

import time
from dataclasses import dataclass, field, replace

from producer.source import Attribute, Heap
from schemas.columns import Column
from schemas.control import Arrival, Cut, Position, Table
from schemas.lsn import Lsn
from schemas.problems import Problem

_LONGEST_BACKLOG = 12


@dataclass(frozen=True)
class Notes:
    held_until: Lsn = 0
    is_new: bool = True  # no generation has been completed
    is_complete: bool = False  # of this generation
    is_requested: bool = False
    widened: frozenset[int] = frozenset()
    stop: Problem | None = None  # until `tables resync`
    owes_copy: bool = False  # whatever the setting `copy` says
    has_target: bool = False  # its path is not that of its name
    condition: str | None = None  # the meaning of its `where`
    open_keys: (
        tuple[tuple[int, tuple[str, ...]], ...] | None
    ) = ()  # with their heaps, in hex; None if they are not stored
    former_columns: tuple[Column, ...] = ()  # as events that are still to come may have them


@dataclass(frozen=True)
class HeapNotes:
    table: int
    since: Lsn  # earlier events precede its copy
    settled: tuple[Attribute, ...]  # as of a position that the stream has passed
    latest: Heap
    in_doubt: bool = False
    earlier: tuple[Attribute, ...] = ()  # `settled` for the events before `since`


@dataclass
class Tally:
    """The events since the last cut."""

    events: int = 0
    rescued: int = 0
    largest_row: int = 0
    layouts: set[str] = field(default_factory=set)
    size: int = 0
    first: tuple[float, float] | None = None  # when it was committed, and sent

    def count(self, events: int, header: str, commit_micros: int) -> None:
        self.events += events
        self.layouts.add(header)
        self.first = self.first or (min(commit_micros / 1e6, time.time()), time.time())

    def added_to(
        self, last: Position, table: Table, cut: Cut, offsets: tuple[int, ...] | None, *, held: bool, acked: int
    ) -> Position:
        just_done = {part.copy for part in table.parts.values() if part.since == cut.number}
        copies = [copy for key, copy in table.live_copies.items() if key in just_done]
        earlier_largest = 0 if table.generation == cut.number else last.largest_row
        backlog = [each for each in last.backlog if each.cut > max(acked, table.start.cut)]
        # A table that keeps rows reads on from where the lake is, also after a new copy.
        needed_since = min(acked, table.start.cut) if table.policy.keeps_rows else table.start.cut
        return Position(
            cut.number,
            cut.lsn,
            offsets or last.offsets,
            last.events + self.events,
            last.rescued + self.rescued + sum(copy.rescued for copy in copies),
            max(earlier_largest, self.largest_row, *(copy.largest_row for copy in copies)),
            held,
            {key: n for key, n in last.layouts.items() if n > needed_since} | dict.fromkeys(self.layouts, cut.number),
            last.size + self.size,
            _thinned([*backlog, Arrival(cut.number, *self.first)] if self.first else backlog),
        )


def _thinned(backlog: list[Arrival]) -> tuple[Arrival, ...]:
    """Merges the two that are closest in time. The lag may then show too high, but never too low."""
    if len(backlog) > _LONGEST_BACKLOG:
        place = min(range(len(backlog) - 1), key=lambda n: backlog[n + 1].committed_at - backlog[n].committed_at)
        backlog[place : place + 2] = [replace(backlog[place], cut=backlog[place + 1].cut)]
    return tuple(backlog)
