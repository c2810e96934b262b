"""The producer's main loop: read, encode, send, cut, confirm.

A cut is written only between transactions, after a reading of the catalog that is newer than its position, and after
Kafka has taken every event before it. All state is stored with cuts. So a new producer resumes exactly at the last
cut, and whatever an old one sent after it lies outside its epoch.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from producer.copy_rounds import CopyRounds
from producer.encoding.kernel import Ints
from producer.mirror import Mirror
from producer.pgoutput import XID, Messages, Scanner
from producer.postgres import connect
from producer.progress import confirmable_lsn
from producer.publishing import Publisher
from producer.registry import Registry
from producer.replication import ReplicationStream
from producer.router import Router
from producer.setup import prepare
from producer.sink import Sink
from producer.topics import Topics
from schemas.control import Cut
from schemas.errors import UsageError
from schemas.lsn import Lsn
from schemas.settings import Settings

_IDLE_CUT_SECONDS = 1.0


@dataclass
class Command:
    """Runs just before a cut. Its result comes, with that cut's number, once the cut is stored."""

    action: Callable[[Registry], Any]
    outcome: Future[tuple[Any, int]] = field(default_factory=Future)


class Stream:
    """One epoch of the producer. Any error ends it; the next one starts from what is stored."""

    def __init__(
        self,
        settings: Settings,
        kafka: str,
        commands: queue.Queue[Command],
        stop: threading.Event,
        has_slot: threading.Event,
        stack: ExitStack,
    ) -> None:
        self._settings = settings
        self._commands = commands
        self._stop = stop
        self._topics = Topics(kafka)
        connection = stack.enter_context(closing(connect(settings.dsn)))
        replication = stack.enter_context(closing(connect(settings.dsn, replication=True)))
        start = prepare(settings, kafka, self._topics, connection, replication, stop)
        has_slot.set()
        self._pipeline, self._writer = start.pipeline, start.writer
        self._writer.assume(start.state)
        self.confirmed = start.confirmed
        self.mirror = stack.enter_context(closing(Mirror(kafka, settings.name)))
        self._registry = Registry(settings, connection, self._topics, start.state, start.cut, stop)
        self._sink = stack.enter_context(closing(Sink(kafka, stop)))
        self._router = Router(self._registry, self._sink, self._topics, self._pipeline.epochs[-1].number)
        self._router.layouts |= start.state.layouts
        self._publisher = stack.enter_context(closing(Publisher(settings.dsn)))
        self._copies = stack.enter_context(closing(CopyRounds(settings, kafka, self._topics, self.mirror.ack_of)))
        self._uncut_bytes = 0
        self._cut_at = 0.0
        self._urgent_until: Lsn = 0
        self.unacked: deque[tuple[int, float]] = deque(maxlen=100_000)  # cuts, with the time of their oldest commit

        self._registry.refresh(np.empty(0, np.int64))
        if start.gap:
            for follower in self._registry.followers.values():
                follower.renew(start.gap)
        # The epoch must be stored before any event carries its number.
        self._cut(Scanner(start.cut.lsn).scan(bytearray(), []), start.cut.lsn)
        self._replication = stack.enter_context(
            closing(
                ReplicationStream(replication, self._pipeline.slot, self._pipeline.publication, start.cut.lsn, stop)
            )
        )

    @property
    def cut_number(self) -> int:
        return self._registry.cut.number

    def run(self) -> None:
        interval, turn_at = self._settings.cut_interval, time.monotonic()
        while not self._stop.is_set():
            messages = self._replication.read(turn_at)
            self._uncut_bytes += len(messages.text)
            is_time = time.monotonic() >= turn_at
            if is_time:
                turn_at = time.monotonic() + interval
            lsn = messages.position
            if lsn is not None and (
                self._uncut_bytes >= self._settings.cut_size or (is_time and self._has_news(messages))
            ):
                self._cut(messages, lsn)
            else:
                self._registry.cover(_xids(messages))
                self._router.send(messages, messages.rows)
            if is_time:
                self._confirm()

    def _has_news(self, messages: Messages) -> bool:
        registry = self._registry
        if len(messages.rows) or self._router.oldest_commit or not self._commands.empty():
            return True
        if any(each.is_busy(self.mirror.ack_of(oid)) for oid, each in registry.followers.items()):
            return True
        if time.monotonic() < self._cut_at + _IDLE_CUT_SECONDS and registry.cut.lsn >= self._urgent_until:
            return False
        has_chores = bool(registry.changes) or registry.is_recheck_due or self._copies.is_trim_due
        return has_chores or messages.position != registry.cut.lsn

    def _cut(self, messages: Messages, lsn: Lsn) -> None:
        registry = self._registry
        ended = [(follower, job) for follower in registry.followers.values() for job in follower.ended_jobs()]
        results = self._run_commands()
        try:
            registry.refresh(_xids(messages))
            self._router.send(messages, messages.rows[: messages.complete])
            for follower, job in ended:
                follower.take_result(job)
            self._store(lsn)
        except BaseException:
            for command, _ in results:
                self._commands.put(command)
            raise
        for command, result in results:
            command.outcome.set_result((result, registry.cut.number))
        self._publisher.pursue(registry.changes)
        self._copies.trim(registry.followers.values())
        self._cut_at, self._uncut_bytes = time.monotonic(), 0
        self._router.send(messages, messages.rows[messages.complete :])

    def _run_commands(self) -> list[tuple[Command, Any]]:
        results = []
        while not self._commands.empty():
            command = self._commands.get()
            try:
                results.append((command, command.action(self._registry)))
            except UsageError as error:
                command.outcome.set_exception(error)
            except BaseException:
                self._commands.put(command)
                raise
        if results:
            self._urgent_until = self._registry.barrier()
        return results

    def _store(self, lsn: Lsn) -> None:
        registry = self._registry
        followers = registry.followers
        for oid, follower in followers.items():
            if ack := self.mirror.ack_of(oid):
                follower.take_ack(ack)
            follower.settle(lsn)
            follower.note_problems(self._publisher.problems)
        self._copies.start_waiting(followers.values())
        self._sink.flush()
        offsets = self._topics.end_offsets([each.table.topic for each in followers.values() if each.tally.events])
        for follower in followers.values():
            follower.seal(lsn, offsets.get(follower.table.topic))

        cut = Cut(registry.next_cut, lsn)
        layouts = {f"layout/{header}": layout for header, layout in self._router.layouts.items()}
        self._writer.commit({"pipeline": self._pipeline, **registry.records(), **layouts, "cut": cut})
        registry.cut = cut
        if offsets and self._router.oldest_commit:
            self.unacked.append((cut.number, self._router.oldest_commit))
        self._router.oldest_commit = None

    def _confirm(self) -> None:
        control = self.mirror.state
        while self.unacked and control.batch and self.unacked[0][0] <= control.batch.cut:
            self.unacked.popleft()
        lsn = confirmable_lsn(control, self._settings.max_held_wal)
        if lsn > self.confirmed:
            self._replication.confirm(lsn)
            self.confirmed = lsn


def _xids(messages: Messages) -> Ints:
    return messages.rows[:, XID]
