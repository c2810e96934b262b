"""What the producer keeps of a table beside the records that the apply job reads."""

from dataclasses import dataclass, field

from producer.source import Attribute, Heap
from schemas.control import Cut, Position, Table
from schemas.lsn import Lsn
from schemas.problems import Problem


@dataclass(frozen=True)
class Notes:
    held_until: Lsn = 0
    is_new: bool = True  # no generation has been completed
    is_complete: bool = False  # of this generation
    is_requested: bool = False
    widened: frozenset[int] = frozenset()
    stop: Problem | None = None  # until `tables resync`


@dataclass(frozen=True)
class HeapNotes:
    table: int
    since: Lsn  # earlier events precede its copy
    settled: tuple[Attribute, ...]  # as of a position that the stream has passed
    latest: Heap
    in_doubt: bool = False


@dataclass
class Tally:
    """The events since the last cut."""

    events: int = 0
    rescued: int = 0
    largest_row: int = 0
    layouts: set[str] = field(default_factory=set)

    def added_to(
        self, last: Position, table: Table, cut: Cut, offsets: tuple[int, ...] | None, *, held: bool
    ) -> Position:
        just_done = {part.copy for part in table.parts.values() if part.since == cut.number}
        copies = [copy for key, copy in table.live_copies.items() if key in just_done]
        earlier_largest = 0 if table.generation == cut.number else last.largest_row
        return Position(
            cut.number,
            cut.lsn,
            offsets or last.offsets,
            last.events + self.events,
            last.rescued + self.rescued + sum(copy.rescued for copy in copies),
            max(earlier_largest, self.largest_row, *(copy.largest_row for copy in copies)),
            held,
            {key: n for key, n in last.layouts.items() if n > table.start.cut}
            | dict.fromkeys(self.layouts, cut.number),
        )
