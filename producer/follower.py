"""One table in the pipeline: its shape, its parts and their copies, and its position.

The catalog is ahead of the stream. So a table whose catalog entry moved takes the new shape at once, but is held:
its events go on to Kafka, and the lake leaves them until a cut lies past the change. The lake thus jumps from one
true state of the source to the next.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from producer.drift import disturbs_copy, heap_drift, shape_drift
from producer.limits import RowTooLargeError
from producer.matching import Matcher
from producer.notes import HeapNotes, Notes, Tally
from producer.open_keys import dump_keys, load_keys
from producer.rulings import Ruling
from producer.shaping import ShapeBuilder
from producer.source import Heap, PgType, SourceTable
from producer.table_copies import TableCopies
from producer.vetting import Refusal
from schemas.columns import Column, Fill, Shape
from schemas.control import Ack, Cut, Part, Position, Table
from schemas.lsn import Lsn
from schemas.names import display_name
from schemas.policy import Policy
from schemas.problems import Code, Problem
from schemas.settings import Settings

log = logging.getLogger(__name__)

FIRST_COPY = "it joined the pipeline"
# On a busy table the next event clears a doubt about its columns, and spares it a copy.
_DOUBT_SECONDS = 2


class Clock(Protocol):
    @property
    def next_cut(self) -> int: ...

    def barrier(self) -> Lsn:
        """A position past all that the newest reading of the catalog shows."""


class Follower:
    ruling: Ruling
    types: Mapping[int, PgType]

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        table: Table,
        position: Position,
        notes: Notes,
        heaps: dict[int, HeapNotes],
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._sealed = table
        self.table = table
        self.position = position
        self.notes = notes
        self.heaps = heaps
        self.tally = Tally()
        self.refusals: dict[int, Refusal] = {}
        self._publishing_problem: Problem | None = None
        self.copies = TableCopies(settings, self)
        self.has_queued_keys = settings.by_triggers and position.held
        self.open_keys = load_keys(notes.open_keys or ())
        self._trusted_at = time.monotonic()
        self._acked_cut = 0
        self.matchers = {oid: Matcher(heap.settled, in_doubt=heap.in_doubt) for oid, heap in heaps.items()}
        self.copies.forget_unresumable()

    def __str__(self) -> str:
        return str(self.table)

    @property
    def source(self) -> SourceTable:
        return self.ruling.source

    @property
    def builder(self) -> ShapeBuilder:
        return self.ruling.builder

    def observe(self, ruling: Ruling, types: Mapping[int, PgType]) -> None:
        """Takes in a new reading of the catalog, or new settings."""
        self.ruling, self.types, source = ruling, types, ruling.source
        name, before = source.root.name, self.table.shape
        self.table = replace(self.table, schema=name.schema, name=name.name, settings=ruling.settings.given)
        usable = {oid: heap for oid, heap in source.heaps.items() if heap.membership}
        drifts = {oid: heap_drift(self.heaps[oid].latest, usable[oid]) for oid in usable.keys() & self.heaps.keys()}
        has_gap = not drifts or any(self.heaps[oid].latest.membership != usable[oid].membership for oid in drifts)
        sound = [oid for oid, drift in drifts.items() if not drift]
        copied = {oid for oid in sound if self.table.parts[oid].floor is not None}
        refusals = ruling.verdict.refusals
        self.refusals = {oid: each for oid, each in refusals.items() if not (each.only_for_copy and oid in copied)}
        self._take_heaps({oid: heap for oid, heap in usable.items() if oid not in self.refusals}, set(sound))
        if ruling.fault or (source.heaps and not self.heaps):
            return

        if new_settings := self._take_settings(ruling):
            self.notes = replace(self.notes, stop=None)
        # A column that new settings show is not new, so its default says nothing of older rows.
        in_lake = set(sound) if self.table.policy.keeps_rows else copied
        reason = self._take_shape([usable[oid] for oid in in_lake & self.heaps.keys() if not new_settings])
        if not sound and (drifts or not source.partitioned):
            reason = next(iter(drifts.values()), None) or "it was out of the publication for a while"
            if has_gap and self._settings.by_triggers:
                reason = "its key or its triggers changed" if drifts else "it had no triggers for a while"
        if reason := new_settings or reason:
            after = self.table.shape
            keeps_key = before.key == after.key and all(
                map(Column.takes, after.key_columns, before.key_columns, strict=True)
            )
            self.renew(
                reason, requested=bool(new_settings) and not self.notes.is_new, unbroken=keeps_key and not has_gap
            )
            return
        for oid, drift in drifts.items():
            if drift:
                log.info("Copying the partition %s again: %s", usable[oid].name, drift)

    def _take_settings(self, ruling: Ruling) -> str | None:
        """Gives the reason for a new copy."""
        before, alive = self.table.policy, {column.number for column in ruling.source.root.columns}
        after = replace(
            ruling.policy,
            hidden={n: name for n, name in before.hidden.items() if n not in alive} | ruling.policy.hidden,
        )
        condition, was = ruling.condition.meaning if ruling.condition else None, self.notes.condition
        self.notes = replace(self.notes, condition=condition)
        if after != before:
            self.table = replace(self.table, policy=after, policy_since=self._clock.next_cut)
        if before.hidden.keys() - after.hidden.keys() or any(c.id in after.hidden for c in self.table.shape.columns):
            return "other columns are chosen now"
        if condition != was:
            return "its `where` changed"
        hashes = {column.id: column.hashed for column in self.builder.build((), {}).columns}
        if any(hashes.get(column.id, column.hashed) != column.hashed for column in self.table.shape.columns):
            return "its `hash` or the hash key changed"
        return "its mode, shard or options changed" if _of_rows(before) != _of_rows(after) else None

    def _take_heaps(self, heaps: dict[int, Heap], sound: set[int]) -> None:
        for oid in self.heaps.keys() - heaps.keys():
            self.copies.cancel_copy_of(oid)
            del self.heaps[oid], self.matchers[oid]
            self.set_parts({oid: None})
            self.hold()
        for oid, heap in heaps.items():
            if oid not in sound or (
                self.table.parts[oid].floor is None and disturbs_copy(self.heaps[oid].latest, heap)
            ):
                self._start_over(heap)
            elif heap != self.heaps[oid].latest:
                if heap.attributes != self.heaps[oid].latest.attributes:
                    self.hold()
                self.heaps[oid] = replace(self.heaps[oid], latest=heap)

    def _take_shape(self, copied: list[Heap]) -> str | None:
        before = self.table.shape
        fills: dict[int, Fill | None] = {column.id: column.fill for column in before.columns}
        after = self.builder.build(self.notes.widened, fills)
        reason = shape_drift(before, after)
        for column in (column for column in after.columns if column.id not in fills):
            fill = self.builder.fill(column, copied)
            reason, fills[column.id] = (fill, None) if isinstance(fill, str) else (reason, fill)
        self._set_shape(self.builder.build(self.notes.widened, fills))
        return reason

    def _set_shape(self, shape: Shape) -> None:
        if shape != self.table.shape:
            if self.table.policy.mode.keeps_every_change:
                gone = (column for column in self.table.shape.columns if column not in shape.columns)
                self.notes = replace(self.notes, former_columns=(*self.notes.former_columns, *gone))
            self.table = replace(self.table, shape=shape)
            self.hold()

    def renew(self, reason: str, *, requested: bool = False, unbroken: bool = False) -> None:
        """Starts a generation. With `unbroken`, the events up to its copy are right, and a history keeps them."""
        if requested:
            self.notes = replace(self.notes, is_new=False, is_requested=True, stop=None)
            self.copies.backoff.reset()
        if self.notes.is_new:
            reason = FIRST_COPY
        self.notes = replace(self.notes, is_complete=False)
        self.table = replace(self.table, generation=self._clock.next_cut, start=self.position, reason=reason)
        kept = self.table.shape.columns if self.table.policy.keeps_rows else ()
        self._set_shape(self.builder.rebuild(self.notes.widened, kept))
        self.open_keys.clear()
        if not unbroken:
            self.break_events()
        for heap in list(self.heaps.values()):
            self._start_over(heap.latest)

    def break_events(self) -> None:
        self.table = replace(self.table, unbroken_since=self._clock.next_cut)

    def resync(self) -> None:
        """Asking again before the copy has its snapshot changes nothing."""
        if self.copies.has_begun or not self.notes.is_requested or self.notes.stop:
            self.renew(
                "`tables resync` or `verify --repair` asked for it", requested=True, unbroken=not self.notes.stop
            )

    def widen(self, columns: list[Column]) -> None:
        self.notes = replace(self.notes, widened=self.notes.widened.union(column.id for column in columns))
        reason = f"column {columns[0].name} met a number too large for {columns[0].type}, and becomes a string"
        self.renew(reason, unbroken=not any(column.id in self.table.shape.key for column in columns))

    def stop_at_row(self, error: RowTooLargeError) -> None:
        self.stop(Code.ROW_TOO_LARGE, str(error), "shrink or delete it")

    def stop(self, code: Code, cause: str, remedy: str) -> None:
        remedy += f", then run `walbrook tables resync {display_name(self.table.schema, self.table.name)}`."
        self.notes = replace(self.notes, stop=Problem(code, cause, remedy))
        self.open_keys.clear()
        self.break_events()
        for heap in list(self.heaps.values()):
            self._start_over(heap.latest)

    def truncate(self, oid: int, at: tuple[Lsn, int]) -> None:
        floor = self.table.parts[oid].floor
        if floor is not None and at >= floor and not self.table.policy.keeps_rows:
            self.set_parts({oid: Part(self._clock.next_cut, at)})

    def _start_over(self, heap: Heap) -> None:
        oid, was = heap.name.oid, self.heaps.get(heap.name.oid)
        self.copies.cancel_copy_of(oid)
        earlier = was.earlier or was.settled if was else ()
        self.heaps[oid] = HeapNotes(self.table.id, self._clock.barrier(), heap.attributes, heap, earlier=earlier)
        self.matchers[oid] = Matcher(heap.attributes)
        self.set_parts({oid: Part()})

    def hold(self, until: Lsn | None = None) -> None:
        self.notes = replace(self.notes, held_until=max(self.notes.held_until, until or self._clock.barrier()))

    def set_parts(self, changes: Mapping[int, Part | None]) -> None:
        parts = {oid: part for oid, part in {**self.table.parts, **changes}.items() if part is not None}
        in_use = {part.copy for part in parts.values()}
        live = {key: copy for key, copy in self.table.live_copies.items() if key in in_use}
        self.table = replace(self.table, parts=parts, live_copies=live)

    @property
    def may_store_keys(self) -> bool:
        """In the control topic, which neither hashes nor erases them."""
        return not (self.table.policy.storage.erase_within or any(c.hashed for c in self.table.shape.key_columns))

    def is_settled_at(self, lsn: Lsn) -> bool:
        return not (self.is_unpublished or self.refusals or self.notes.stop) and self.matches_catalog_at(lsn)

    def matches_catalog_at(self, lsn: Lsn) -> bool:
        """Whether the table had at that position the columns and parts that the catalog shows."""
        return lsn >= max([self.notes.held_until, *(heap.since for heap in self.heaps.values())])

    def is_busy(self, ack: Ack | None) -> bool:
        """Whether the table needs a cut although it has no events."""
        if ack and (self._is_refuted_by(ack) or self.copies.awaiting_lake(ack) != self.table.live_copies):
            return True
        return bool(self.copies.jobs or self.copies.is_due or (self.position.held and not self.table.problem))

    def note_problems(self, problems: Mapping[int, Problem]) -> None:
        unpublished = self.source.heaps.keys() - self.heaps.keys()
        self._publishing_problem = next(filter(None, map(problems.get, unpublished)), None)

    @property
    def known_labels(self) -> dict[int, tuple[str, int]]:
        """The enum labels that were there before any event that is still to come."""
        return {
            oid: label for heap in self.heaps.values() for each in heap.settled for oid, label in each.labels.items()
        }

    @property
    def is_unpublished(self) -> bool:
        return len(self.heaps) + len(self.refusals) < len(self.source.heaps)

    def take_ack(self, ack: Ack) -> None:
        self._acked_cut = ack.cut
        if self._is_refuted_by(ack):
            self.renew(ack.broken_because or "the apply job asked for it", unbroken=True)
        elif (live := self.copies.awaiting_lake(ack)) != self.table.live_copies:
            self.table = replace(self.table, live_copies=live)

    def _is_refuted_by(self, ack: Ack) -> bool:
        return ack.broken_generation == self.table.generation and (self.notes.is_complete or bool(self.copies.jobs))

    @property
    def _in_doubt(self) -> bool:
        return any(matcher.in_doubt for matcher in self.matchers.values())

    def settle(self, lsn: Lsn) -> None:
        """Once the stream has reached the catalog, every match of columns is either proved or not."""
        if not self._in_doubt or lsn < self.notes.held_until:
            self._trusted_at = time.monotonic()
        elif time.monotonic() > self._trusted_at + _DOUBT_SECONDS:
            self.renew("columns were dropped and added, and the stream does not tell which is which")
        for oid, heap in list(self.heaps.items()):
            in_doubt = self.matchers[oid].in_doubt
            if in_doubt != heap.in_doubt:
                self.heaps[oid] = replace(heap, in_doubt=in_doubt)
            elif not in_doubt and lsn >= self.notes.held_until and heap.settled is not heap.latest.attributes:
                self.heaps[oid] = replace(heap, settled=heap.latest.attributes)
                self.matchers[oid] = Matcher(heap.latest.attributes)
            elif heap.earlier and lsn >= heap.since:
                self.heaps[oid] = replace(heap, earlier=())
        if self.notes.former_columns and self.is_settled_at(lsn):
            self.notes = replace(self.notes, former_columns=())

    def seal(self, lsn: Lsn, offsets: tuple[int, ...] | None) -> None:
        """Brings the table's records up to the cut at `lsn`."""
        self.copies.note_progress()
        self._explain()
        incomplete = (
            self.is_unpublished or bool(self.refusals) or any(p.floor is None for p in self.table.parts.values())
        )
        if not incomplete and not self.notes.is_complete:
            self.table = replace(self.table, copies=self.table.copies + self.copies.takes_rows)
            self.notes = replace(self.notes, is_new=False, is_complete=True, is_requested=False)
        if self.open_keys or self.notes.open_keys != ():
            stored = dump_keys(self.open_keys) if self.may_store_keys or not self.open_keys else None
            self.notes = replace(self.notes, open_keys=stored)
        held = (
            incomplete or self._in_doubt or lsn < self.notes.held_until or bool(self.open_keys) or self.has_queued_keys
        )
        if self.tally.events or held != self.position.held or _content(self.table) != _content(self._sealed):
            cut = Cut(self._clock.next_cut, lsn)
            self.position = self.tally.added_to(
                self.position, self.table, cut, offsets, held=held, acked=self._acked_cut
            )
        self._sealed, self.tally = self.table, Tally()

    def _explain(self) -> None:
        unfixed = (each.problem for oid, each in self.refusals.items() if not (each.is_passing or self.will_fix(oid)))
        problem = next(unfixed, None) or self.notes.stop or self._publishing_problem or self.copies.failure
        is_locked_out = self.is_unpublished or self.refusals
        purpose = "make its triggers" if self._settings.by_triggers else "publish it"
        waiting = f"Waiting for a lock on the table, to {purpose}." if is_locked_out else self.copies.delay
        waiting = None if problem and problem.is_stopping else waiting
        if (problem, waiting) != (self.table.problem, self.table.waiting):
            self.table = replace(self.table, problem=problem, waiting=waiting)

    def will_fix(self, oid: int) -> bool:
        return (
            self.refusals[oid].sets_identity and self._settings.set_replica_identity and self.source.heaps[oid].is_owned
        )


def _of_rows(policy: Policy) -> tuple[object, ...]:
    return policy.mode, policy.metadata, policy.ignore_truncate, policy.shard


def _content(table: Table) -> tuple[object, ...]:
    """What decides the files of the lake table."""
    return table.generation, table.path, table.shape, table.parts, table.policy
