"""The producer's loop under logical replication: read, encode, send, and now and then cut."""

import time
from contextlib import ExitStack, closing

from producer.alignment import View
from producer.pgoutput import XID, Messages
from producer.replication import ReplicationStream
from producer.setup import Origin
from producer.slots import find_slot
from producer.stream import Desk, Stream
from schemas.kafka import Cluster
from schemas.lsn import Lsn
from schemas.problems import Code, Problem
from schemas.settings import Settings

_KEEP_ALIGNER_SECONDS = 10


class WalStream(Stream):
    def __init__(self, settings: Settings, kafka: Cluster, origin: Origin, desk: Desk, stack: ExitStack) -> None:
        super().__init__(settings, kafka, origin, desk, stack)
        self._uncut_bytes, self._reported, self._aligned_at = 0, self.confirmed, 0.0
        replication = ReplicationStream(settings, origin.connection, self.received, desk.stop)
        self._replication = stack.enter_context(closing(replication))
        # The server would skip to the slot's position without a word.
        if (slot := find_slot(origin.connection, settings.slot_name)) and slot.confirmed > self.received:
            cause = f"Someone moved the slot {settings.slot_name}"
            raise Problem(Code.STREAM_BROKEN, cause, "let nothing else read it; every table is copied again.").error()

    def run(self) -> None:
        turn_at = time.monotonic()
        while not self._desk.stop.is_set():
            messages = self._replication.read(turn_at)
            self._uncut_bytes += len(messages.text)
            self.received = max(self.received, messages.position or 0)
            if is_time := time.monotonic() >= turn_at:
                turn_at = time.monotonic() + self._settings.cut_interval
            if aligned := self._aligner.inspect(messages):
                self._cut_among(aligned, self._aligner.view)
                self._aligner.end()
            elif messages.position is not None and (
                self._uncut_bytes >= self._settings.cut_size
                or (
                    is_time
                    and (len(messages.rows) or self._router.has_uncut_changes or self._has_news(messages.position))
                )
            ):
                self._cut_among(messages)
            else:
                self._registry.cover(messages.rows[:, XID])
                self._router.send(messages, messages.rows)
            self._pins.advance(self.mirror.state)
            self._align_if_wanted()
            if is_time:
                self._tend()

    def _cut_among(self, messages: Messages, view: View | None = None) -> None:
        assert messages.position is not None
        before, after = messages.rows[: messages.complete], messages.rows[messages.complete :]
        self._cut(messages.position, messages.rows[:, XID], lambda: self._router.send(messages, before), view)
        self._uncut_bytes = 0
        self._router.send(messages, after)

    def _align_if_wanted(self) -> None:
        if self._aligner.view:
            return
        pinned, reread = self._pins.wanted_tables, self._rereader.wanted_tables
        if pinned is not None or reread:
            self._pins.share(self._aligner.begin(reread.union(pinned or ())))
            self._aligned_at = time.monotonic()
        elif time.monotonic() > self._aligned_at + _KEEP_ALIGNER_SECONDS:
            self._aligner.close()

    def _confirm(self, lsn: Lsn) -> None:
        if lsn > self._reported:
            self._replication.confirm(lsn)
            self._reported = lsn
