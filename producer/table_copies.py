"""The copies of one table: which is due, how each went, and which the lake still needs."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.filesize import decimal as format_size

from producer.copy_job import ConditionError, CopyJob, NumberTooLargeError, TooLargeForAutomaticCopyError, new_id
from producer.diagnosis import diagnose_copy
from producer.encoding.encoder import Encoder
from producer.limits import RowTooLargeError
from schemas.control import Ack, Copy, Part
from schemas.problems import Backoff, Code, Problem
from schemas.settings import Settings

if TYPE_CHECKING:
    from producer.follower import Follower

log = logging.getLogger(__name__)


class TableCopies:
    def __init__(self, settings: Settings, follower: Follower) -> None:
        self._settings = settings
        self._follower = follower
        self.jobs: list[CopyJob] = []
        self.backoff = Backoff()

    def cancel_copy_of(self, oid: int) -> None:
        part = self._follower.table.parts.get(oid)
        if part and part.floor is None and part.copy:
            self._cancel(part.copy)

    def cancel_all(self) -> None:
        for job in self.jobs:
            job.cancelled = True

    def _cancel(self, copy_id: str) -> None:
        for job in self.jobs:
            job.cancelled |= job.id == copy_id
        self.jobs = [job for job in self.jobs if not job.cancelled]
        follower = self._follower
        follower.set_parts({oid: Part() for oid, part in follower.table.parts.items() if part.copy == copy_id})

    @property
    def _interrupted(self) -> set[str]:
        """The copies that are neither done nor under way."""
        unfinished = {part.copy for part in self._follower.table.parts.values() if part.floor is None and part.copy}
        return unfinished.difference(job.id for job in self.jobs)

    def forget_unresumable(self) -> None:
        for copy_id in self._interrupted:
            copy = self._follower.table.live_copies.get(copy_id)
            if copy is None or copy.unread is None or not copy.rows:
                self._cancel(copy_id)

    @property
    def has_begun(self) -> bool:
        """Whether any of this generation has its snapshot."""
        table = self._follower.table
        copies = (*table.live_copies.values(), *(job.progress for job in self.jobs))
        return any(part.floor for part in table.parts.values()) or any(copy.points for copy in copies)

    @property
    def is_due(self) -> bool:
        follower = self._follower
        if follower.notes.stop or follower.is_unpublished or self.backoff.seconds_left:
            return False
        return Part() in follower.table.parts.values() or bool(self._interrupted)

    @property
    def takes_rows(self) -> bool:
        own, notes = self._follower.ruling.settings.first_copy, self._follower.notes
        return (self._settings.first_copy if own is None else own) or notes.owes_copy or not notes.is_new

    def begin(self, first_offset: int) -> CopyJob:
        follower, resumed = self._follower, min(self._interrupted, default=None)
        table, notes = follower.table, follower.notes
        heaps = [follower.heaps[oid].latest for oid, part in table.parts.items() if part == Part(copy=resumed)]
        progress = Copy(table.shape, first_offset, first_offset, sum(heap.estimated_rows for heap in heaps))
        if resumed:
            progress = replace(table.live_copies[resumed], done=False)
            log.info("Resuming the copy of %s after %s rows", table, f"{progress.rows:,}")
        elif not notes.is_complete and self.takes_rows:
            log.info("Copying %s, since %s", table, table.reason)
        automatic = not (notes.is_new or notes.is_requested or notes.is_complete or resumed)
        job = CopyJob(
            resumed or new_id(),
            heaps,
            follower.types,
            Encoder(progress.shape, follower.builder.dialect),
            takes_rows=self.takes_rows or bool(resumed),
            size_limit=self._settings.max_automatic_copy if automatic else None,
            can_widen=follower.builder.can_widen,
            progress=progress,
            condition=follower.ruling.condition,
            # Rows from two snapshots are put right by later events, but a history would keep them.
            may_resume=bool(table.shape.key) and not table.policy.keeps_rows,
            may_store_keys=follower.may_store_keys,
        )
        self.jobs.append(job)
        follower.set_parts({heap.name.oid: Part(copy=job.id) for heap in heaps})
        return job

    def take_result(self, job: CopyJob, cut: int) -> None:
        """Call only if the catalog was read after the job ended: a rewrite during the copy has then cancelled it."""
        follower = self._follower
        if job.cancelled:
            return
        self.note_progress()
        self.jobs.remove(job)
        match job.error:
            case None:
                assert job.progress.points is not None
                first, last = job.progress.points
                self.backoff.reset()
                follower.set_parts({heap.name.oid: Part(cut, (first, 0), job.id) for heap in job.heaps})
                follower.hold(last)
            case NumberTooLargeError(columns=columns):
                follower.widen(columns)
            case TooLargeForAutomaticCopyError(size=size):
                cause = f"It needs a new copy of {format_size(size)}, since {follower.table.reason}"
                follower.stop(Code.COPY_TOO_LARGE, cause, "choose a good time")
            case RowTooLargeError():
                follower.stop_at_row(job.error)
            case ConditionError():
                follower.stop(Code.SETTING_UNFIT, f"Its `where` fails on a row ({job.error})", "correct it or the row")
            case error:
                if job.progress.unread is not None and job.attempt in job.progress.attempts:
                    self.backoff.reset()  # it got further
                self.forget_unresumable()
                self.backoff.fail(diagnose_copy(error))
                log.warning("%s: %s", follower, self.backoff.problem)

    def note_progress(self) -> None:
        table = self._follower.table
        if news := {job.id: now for job in self.jobs if table.live_copies.get(job.id) != (now := job.progress)}:
            self._follower.table = replace(table, live_copies=table.live_copies | news)

    def awaiting_lake(self, ack: Ack) -> dict[str, Copy]:
        table = self._follower.table
        if not table.live_copies or ack.generation != table.generation:
            return table.live_copies
        waiting = {part.copy for part in table.parts.values() if part.floor is None or part.since > ack.cut}
        return {key: copy for key, copy in table.live_copies.items() if key in waiting}

    @property
    def failure(self) -> Problem | None:
        is_reading = any(job.attempt in job.progress.attempts for job in self.jobs)
        return None if is_reading else self.backoff.problem

    @property
    def delay(self) -> str | None:
        if self.jobs:
            waits = (f"Waiting for {job.waits_for} to end, to take a snapshot." for job in self.jobs if not job.point)
            return next(waits, None)
        if self.failure:
            return "Waiting to try its copy again."
        return "Waiting for the copies of other tables." if self.is_due else None
