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

from rich.filesize import decimal as format_size

from producer.copy_job import CopyJob, NumberTooLargeError, TooLargeForAutomaticCopyError, new_id
from producer.diagnosis import diagnose_copy
from producer.drift import disturbs_copy, heap_drift, shape_drift
from producer.encoding.encoder import Encoder
from producer.hiding import column_names, hidden_columns, refusing_hidden_key
from producer.limits import RowTooLargeError
from producer.matching import Matcher
from producer.notes import HeapNotes, Notes, Tally
from producer.shaping import ShapeBuilder
from producer.source import Heap, PgType, SourceTable
from producer.vetting import Refusal, Verdict
from schemas.columns import Column, Fill, Shape
from schemas.control import Ack, Copy, Cut, Part, Position, Table
from schemas.lsn import Lsn
from schemas.names import display_name
from schemas.problems import Backoff, Code, Problem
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
    builder: ShapeBuilder
    source: SourceTable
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
        self._jobs: list[CopyJob] = []
        self._backoff = Backoff()
        self._trusted_at = time.monotonic()
        self._acked_cut = 0
        self.matchers = {oid: Matcher(heap.settled, in_doubt=heap.in_doubt) for oid, heap in heaps.items()}
        self._forget_unresumable()

    def __str__(self) -> str:
        return display_name(self.table.schema, self.table.name)

    def observe(self, source: SourceTable, types: Mapping[int, PgType], verdict: Verdict) -> None:
        """Takes in a new reading of the catalog."""
        name = source.root.name
        overrides = self._settings.of_table(name.schema, name.name).types
        names = column_names(self._settings, source.root, self.notes.names)
        hidden = hidden_columns(self._settings, source.root, names, verdict.key)
        self.notes = replace(self.notes, names=names)
        verdict = refusing_hidden_key(verdict, source, hidden)
        self.source, self.types = source, types
        self.builder = ShapeBuilder(source, types, verdict.key, overrides, hidden)
        self.table = replace(self.table, schema=name.schema, name=name.name)
        usable = {oid: heap for oid, heap in source.heaps.items() if heap.membership}
        drifts = {oid: heap_drift(self.heaps[oid].latest, usable[oid]) for oid in usable.keys() & self.heaps.keys()}
        sound = [oid for oid, drift in drifts.items() if not drift]
        copied = {oid for oid in sound if self.table.parts[oid].floor is not None}
        self.refusals = {
            oid: refusal for oid, refusal in verdict.refusals.items() if not (refusal.only_for_copy and oid in copied)
        }
        self._take_heaps({oid: heap for oid, heap in usable.items() if oid not in self.refusals}, set(sound))
        if source.heaps and not self.heaps:
            return

        is_choice_new = (self.notes.hidden - hidden) or any(each.id in hidden for each in self.table.shape.columns)
        self.notes = replace(self.notes, hidden=hidden)
        reason = self._take_shape([usable[oid] for oid in copied & self.heaps.keys()])
        if is_choice_new:
            reason = "other columns are chosen now"
        if not sound and (drifts or not source.partitioned):
            reason = next(iter(drifts.values()), None) or "it was out of the publication for a while"
        if reason:
            self.renew(reason)
            return
        for oid, drift in drifts.items():
            if drift:
                log.info("Copying the partition %s again: %s", usable[oid].name, drift)

    def _take_heaps(self, heaps: dict[int, Heap], sound: set[int]) -> None:
        for oid in self.heaps.keys() - heaps.keys():
            self._cancel_copy_of(oid)
            del self.heaps[oid], self.matchers[oid]
            self._set_parts({oid: None})
            self._hold()
        for oid, heap in heaps.items():
            if oid not in sound or (
                self.table.parts[oid].floor is None and disturbs_copy(self.heaps[oid].latest, heap)
            ):
                self._start_over(heap)
            elif heap != self.heaps[oid].latest:
                if heap.attributes != self.heaps[oid].latest.attributes:
                    self._hold()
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
            self.table = replace(self.table, shape=shape)
            self._hold()

    def renew(self, reason: str, *, requested: bool = False) -> None:
        """Starts a generation."""
        if requested:
            self.notes = replace(self.notes, is_new=False, is_requested=True, stop=None)
            self._backoff.reset()
        if self.notes.is_new:
            reason = FIRST_COPY
        self.notes = replace(self.notes, is_complete=False)
        self.table = replace(self.table, generation=self._clock.next_cut, start=self.position, reason=reason)
        self._set_shape(self.builder.build(self.notes.widened, {}))
        for heap in list(self.heaps.values()):
            self._start_over(heap.latest)

    def resync(self) -> None:
        """Asking again before the copy has its snapshot changes nothing."""
        copies = (*self.table.live_copies.values(), *(job.progress for job in self._jobs))
        has_begun = any(part.floor for part in self.table.parts.values()) or any(copy.points for copy in copies)
        if has_begun or not self.notes.is_requested or self.notes.stop:
            self.renew("`tables resync` or `verify --repair` asked for it", requested=True)

    def column_shown_by(self, others: Settings) -> str | None:
        """A hidden column that other settings would not hide."""
        root, key = self.source.root, [column.name for column in self.table.shape.key_columns]
        shown = self.notes.hidden - hidden_columns(others, root, self.notes.names, key)
        return next((column.name for column in root.columns if column.number in shown), None)

    def retry_now(self) -> None:
        self._backoff.reset()

    def widen(self, columns: list[Column]) -> None:
        self.notes = replace(self.notes, widened=self.notes.widened.union(column.id for column in columns))
        self.renew(f"column {columns[0].name} met a number too large for {columns[0].type}, and becomes a string")

    def stop_at_row(self, error: RowTooLargeError) -> None:
        self._stop(Code.ROW_TOO_LARGE, str(error), "shrink or delete it")

    def _stop(self, code: Code, cause: str, remedy: str) -> None:
        self.notes = replace(
            self.notes, stop=Problem(code, cause, f"{remedy}, then run `walbrook tables resync {self}`.")
        )
        for heap in list(self.heaps.values()):
            self._start_over(heap.latest)

    def truncate(self, oid: int, at: tuple[Lsn, int]) -> None:
        floor = self.table.parts[oid].floor
        if floor is not None and at >= floor:
            self._set_parts({oid: Part(self._clock.next_cut, at)})

    def _start_over(self, heap: Heap) -> None:
        oid = heap.name.oid
        self._cancel_copy_of(oid)
        self.heaps[oid] = HeapNotes(self.table.oid, self._clock.barrier(), heap.attributes, heap)
        self.matchers[oid] = Matcher(heap.attributes)
        self._set_parts({oid: Part()})

    def _hold(self, until: Lsn | None = None) -> None:
        self.notes = replace(self.notes, held_until=max(self.notes.held_until, until or self._clock.barrier()))

    def _set_parts(self, changes: Mapping[int, Part | None]) -> None:
        parts = {oid: part for oid, part in {**self.table.parts, **changes}.items() if part is not None}
        in_use = {part.copy for part in parts.values()}
        live = {key: copy for key, copy in self.table.live_copies.items() if key in in_use}
        self.table = replace(self.table, parts=parts, live_copies=live)

    def _cancel_copy_of(self, oid: int) -> None:
        part = self.table.parts.get(oid)
        if part and part.floor is None and part.copy:
            self._cancel(part.copy)

    def _cancel(self, copy_id: str) -> None:
        for job in self._jobs:
            job.cancelled |= job.id == copy_id
        self._jobs = [job for job in self._jobs if not job.cancelled]
        self._set_parts({oid: Part() for oid, part in self.table.parts.items() if part.copy == copy_id})

    @property
    def _interrupted(self) -> set[str]:
        """The copies that are neither done nor under way."""
        unfinished = {part.copy for part in self.table.parts.values() if part.floor is None and part.copy}
        return unfinished.difference(job.id for job in self._jobs)

    def _forget_unresumable(self) -> None:
        for copy_id in self._interrupted:
            copy = self.table.live_copies.get(copy_id)
            if copy is None or copy.unread is None or not copy.rows:
                self._cancel(copy_id)

    def cancel_copies(self) -> None:
        for job in self._jobs:
            job.cancelled = True

    def is_busy(self, ack: Ack | None) -> bool:
        """Whether the table needs a cut although it has no events."""
        if ack and self._is_refuted_by(ack):
            return True
        if self._jobs or self.wants_copy or (ack and self._copies_awaiting_lake(ack) != self.table.live_copies):
            return True
        return self.position.held and not self.table.problem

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
    def _unpublished(self) -> bool:
        return len(self.heaps) + len(self.refusals) < len(self.source.heaps)

    @property
    def wants_copy(self) -> bool:
        if self.notes.stop or self._unpublished or self._backoff.seconds_left:
            return False
        return Part() in self.table.parts.values() or bool(self._interrupted)

    def begin_copy(self, first_offset: int) -> CopyJob:
        resumed, notes = min(self._interrupted, default=None), self.notes
        heaps = [self.heaps[oid].latest for oid, part in self.table.parts.items() if part == Part(copy=resumed)]
        progress = Copy(self.table.shape, first_offset, first_offset, sum(heap.estimated_rows for heap in heaps))
        if resumed:
            progress = replace(self.table.live_copies[resumed], done=False)
            log.info("Resuming the copy of %s after %s rows", self, f"{progress.rows:,}")
        elif not notes.is_complete and self._takes_rows:
            log.info("Copying %s, since %s", self, self.table.reason)
        automatic = not (notes.is_new or notes.is_requested or notes.is_complete or resumed)
        job = CopyJob(
            resumed or new_id(),
            heaps,
            self.types,
            Encoder(progress.shape, self.builder.dialect),
            takes_rows=self._takes_rows or bool(resumed),
            size_limit=self._settings.max_automatic_copy if automatic else None,
            can_widen=self.builder.can_widen,
            progress=progress,
        )
        self._jobs.append(job)
        self._set_parts({heap.name.oid: Part(copy=job.id) for heap in heaps})
        return job

    @property
    def _takes_rows(self) -> bool:
        is_wanted = self._settings.of_table(self.table.schema, self.table.name).first_copy
        return bool(is_wanted or self.notes.owes_copy or not self.notes.is_new)

    def ended_jobs(self) -> list[CopyJob]:
        return [job for job in self._jobs if job.is_over]

    def take_result(self, job: CopyJob) -> None:
        """Call only if the catalog was read after the job ended: a rewrite during the copy has then cancelled it."""
        if job.cancelled:
            return
        self._jobs.remove(job)
        self._note_progress(job)
        match job.error:
            case None:
                assert job.progress.points is not None
                first, last = job.progress.points
                self._backoff.reset()
                self._set_parts({heap.name.oid: Part(self._clock.next_cut, (first, 0), job.id) for heap in job.heaps})
                self._hold(last)
            case NumberTooLargeError(columns=columns):
                self.widen(columns)
            case TooLargeForAutomaticCopyError(size=size):
                cause = f"It needs a new copy of {format_size(size)}, since {self.table.reason}"
                self._stop(Code.COPY_TOO_LARGE, cause, "choose a good time")
            case RowTooLargeError():
                self.stop_at_row(job.error)
            case error:
                if job.progress.unread is not None and job.attempt in job.progress.attempts:
                    self._backoff.reset()  # it got further
                self._forget_unresumable()
                self._backoff.fail(diagnose_copy(error))
                log.warning("%s: %s", self, self._backoff.problem)

    def _note_progress(self, job: CopyJob) -> None:
        if self.table.live_copies.get(job.id) != (progress := job.progress):
            self.table = replace(self.table, live_copies=self.table.live_copies | {job.id: progress})

    def take_ack(self, ack: Ack) -> None:
        self._acked_cut = ack.cut
        if self._is_refuted_by(ack):
            self.renew(ack.broken_because or "the apply job asked for it")
        elif (live := self._copies_awaiting_lake(ack)) != self.table.live_copies:
            self.table = replace(self.table, live_copies=live)

    def _is_refuted_by(self, ack: Ack) -> bool:
        return ack.broken_generation == self.table.generation and (self.notes.is_complete or bool(self._jobs))

    def _copies_awaiting_lake(self, ack: Ack) -> dict[str, Copy]:
        if not self.table.live_copies or ack.generation != self.table.generation:
            return self.table.live_copies
        waiting = {part.copy for part in self.table.parts.values() if part.floor is None or part.since > ack.cut}
        return {key: copy for key, copy in self.table.live_copies.items() if key in waiting}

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

    def seal(self, lsn: Lsn, offsets: tuple[int, ...] | None) -> None:
        """Brings the table's records up to the cut at `lsn`."""
        for job in self._jobs:
            self._note_progress(job)
        self._explain()
        incomplete = self._unpublished or bool(self.refusals) or any(p.floor is None for p in self.table.parts.values())
        if not incomplete and not self.notes.is_complete:
            self.table = replace(self.table, copies=self.table.copies + self._takes_rows)
            self.notes = replace(self.notes, is_new=False, is_complete=True, is_requested=False)
        held = incomplete or self._in_doubt or lsn < self.notes.held_until
        if self.tally.events or held != self.position.held or _content(self.table) != _content(self._sealed):
            cut = Cut(self._clock.next_cut, lsn)
            self.position = self.tally.added_to(
                self.position, self.table, cut, offsets, held=held, acked=self._acked_cut
            )
        self._sealed, self.tally = self.table, Tally()

    def _explain(self) -> None:
        unfixed = (each.problem for oid, each in self.refusals.items() if not (each.is_passing or self.will_fix(oid)))
        is_reading = any(job.attempt in job.progress.attempts for job in self._jobs)
        failure = None if is_reading else self._backoff.problem
        problem = next(unfixed, None) or self.notes.stop or self._publishing_problem or failure
        waiting = next(
            (f"Waiting for {job.waits_for} to end, to take a snapshot." for job in self._jobs if not job.point), None
        )
        if self._unpublished or self.refusals:
            waiting = "Waiting for a lock on the table, to publish it."
        elif failure and not self._jobs:
            waiting = "Waiting to try its copy again."
        elif self.wants_copy and not self._jobs:
            waiting = "Waiting for the copies of other tables."
        waiting = None if problem and problem.is_stopping else waiting
        if (problem, waiting) != (self.table.problem, self.table.waiting):
            self.table = replace(self.table, problem=problem, waiting=waiting)

    def will_fix(self, oid: int) -> bool:
        allowed = self._settings.set_replica_identity and self.source.heaps[oid].is_owned
        return allowed and self.refusals[oid].sets_identity


def _content(table: Table) -> tuple[object, ...]:
    """What decides the rows of the lake table."""
    return table.generation, table.path, table.shape, table.parts
