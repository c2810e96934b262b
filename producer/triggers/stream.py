"""The producer's loop under triggers: take a snapshot, send the rows whose keys it shows in the queue, and cut.

Every row that changed since the last snapshot is then sent as this one has it, so the cut is one state of the source. A
table of which some keys must wait, behind a lock or as a backfill, is held until a cut has them all.

A cut's position is read before its snapshot is taken. So it has every commit before that position, as a cut of the WAL
has, and perhaps some later ones.
"""

import time
from collections import deque
from contextlib import ExitStack
from functools import partial

import numpy as np
import psycopg

from producer.alignment import View
from producer.follower import Follower
from producer.postgres import barrier, is_about_a_row, without_values
from producer.row_reader import TableBusyError
from producer.setup import Origin
from producer.stream import Desk, Stream
from producer.triggers.queue import Queue, flushed_position
from schemas.kafka import Cluster
from schemas.kernel import Ints
from schemas.lsn import Lsn
from schemas.settings import Settings


class QueueStream(Stream):
    def __init__(self, settings: Settings, kafka: Cluster, origin: Origin, desk: Desk, stack: ExitStack) -> None:
        self._queue = Queue(settings.queue_schema, origin.connection)
        super().__init__(settings, kafka, origin, desk, stack)

    def run(self) -> None:
        turn_at, registry = time.monotonic(), self._registry
        while not self._desk.stop.wait(max(turn_at - time.monotonic(), 0)):
            turn_at = time.monotonic() + self._settings.cut_interval
            self._pins.advance(self.mirror.state)
            self.received = lsn = flushed_position(registry.connection)
            view = self._aligner.take_view(registry.followers.keys())
            self._queue.look(view.connection)
            has_rows = bool(self._queue.waiting or self._rereader.wanted_tables) or self._pins.wanted_tables is not None
            if has_rows and lsn <= registry.cut.lsn:  # events need a position between two cuts
                barrier(registry.connection)
                turn_at = 0
            elif has_rows or self._has_news(lsn):
                self._pins.share(view)
                self._cut(max(lsn, registry.cut.lsn), np.empty(0, np.int64), partial(self._send, view, lsn), view)
            self._aligner.end()
            self._tend()

    def _confirm(self, lsn: Lsn) -> None:
        self._queue.clear(lsn, self._settings.cut_interval / 2)

    def _send(self, view: View, lsn: Lsn) -> None:
        waiting = self._queue.waiting
        for heap in list(waiting):
            if self._send_batches(heap, waiting[heap].truncates, lsn, are_truncates=True):
                self._send_batches(heap, waiting[heap].live, lsn)
        deadline = time.monotonic() + self._settings.cut_interval
        # The smallest first, so that it does not wait for a large one.
        for heap in sorted(waiting, key=lambda heap: len(waiting[heap].backfill)):
            if not waiting[heap].truncates and time.monotonic() < deadline:
                self._send_batches(heap, waiting[heap].backfill, lsn, deadline=deadline)
        for heap in [heap for heap, entries in waiting.items() if not entries]:
            del waiting[heap]
        for follower in self._registry.followers.values():
            follower.has_queued_keys = not waiting.keys().isdisjoint(follower.heaps)

    def _before_storing(self, lsn: Lsn) -> None:
        if any(follower.tally.events for follower in self._registry.followers.values()):
            self._queue.mark_sent(lsn)
            self._router.last_commit = lsn, 0, 0

    def _send_batches(
        self, heap: int, batches: deque[Ints], lsn: Lsn, *, are_truncates: bool = False, deadline: float | None = None
    ) -> bool:
        """False if some must wait. The keys of a table that does not flow are of no use, since it will be copied."""
        while batches:
            followers = [each for each in self._registry.by_heap.get(heap, ()) if not each.notes.stop]
            if not all(follower.matches_catalog_at(lsn) for follower in followers):
                return False
            try:
                for follower in followers:
                    if not are_truncates:
                        self._send_rows(follower, heap, batches[0])
                    # An earlier one shows in the copy, whose rows may have no keys in the queue.
                    elif self._queue.waiting[heap].truncated_at >= follower.heaps[heap].since:
                        self._router.send_truncate(follower, heap, self._reader.next_facts(1)[0])
            except TableBusyError:
                return False
            self._queue.note_sent(batches.popleft(), lsn)
            if deadline and time.monotonic() > deadline:
                break
        return not batches

    def _send_rows(self, follower: Follower, heap: int, ids: Ints) -> None:
        try:
            with self._reader.reading(follower, heap):
                self._reader.send_given(follower, self._queue.keys_in(ids, heap, len(follower.table.shape.key)), heap)
        except psycopg.Error as error:
            if not (is_about_a_row(error) or isinstance(error, psycopg.ProgrammingError)):
                raise
            self._registry.look_again()
            follower.renew(f"its changed rows could not be read ({without_values(error)})")
