"""What the producer's loop does under either kind of capture: run commands, cut, and confirm.

A cut is written only between transactions, after a reading of the catalog that is newer than its position, and after
Kafka has taken every event before it. All state is stored with cuts. So a new producer resumes exactly at the last
cut, and whatever an old one sent after it lies outside its epoch.
"""

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from producer.alignment import Aligner, View
from producer.copy_rounds import CopyRounds
from producer.early_requests import FindRequests
from producer.layouts import Layouts
from producer.mirror import Mirror
from producer.pins import PinRequest, Pins
from producer.progress import confirmable_lsn
from producer.publishing import Publisher
from producer.registry import Registry
from producer.rereading import Rereader
from producer.router import Router
from producer.row_reader import RowReader
from producer.setup import Origin, prepare
from producer.sink import EventSinks
from producer.topics import Topics, has_shrunk, topic_changed
from schemas.control import Cut
from schemas.errors import UsageError
from schemas.kafka import Cluster
from schemas.kernel import Ints
from schemas.lsn import Lsn
from schemas.names import control_topic, copy_topic
from schemas.settings import Settings

_IDLE_CUT_SECONDS = 1.0
_AUDIT_SECONDS = 5


@dataclass
class Command:
    """Runs just before a cut. Its result comes, with that cut's number, once the cut is stored."""

    action: Callable[[Registry], Any]
    outcome: Future[tuple[Any, int]] = field(default_factory=Future)


@dataclass
class Desk:
    """What the producer's epochs share with the threads that call on it."""

    find_requests: FindRequests
    commands: queue.Queue[Command] = field(default_factory=queue.Queue)
    pin_requests: queue.Queue[PinRequest] = field(default_factory=queue.Queue)
    history_readers: set[object] = field(default_factory=set)
    stop: threading.Event = field(default_factory=threading.Event)
    is_paused: bool = False
    has_slot: threading.Event = field(default_factory=threading.Event)


class Stream(ABC):
    """One epoch of the producer. Any error ends it; the next one starts from what is stored."""

    def __init__(self, settings: Settings, kafka: Cluster, origin: Origin, desk: Desk, stack: ExitStack) -> None:
        self._settings = settings
        self._desk = desk
        self._topics = Topics(kafka, settings.replication_factor)
        connection, start = origin.connection, prepare(settings, kafka, self._topics, origin)
        desk.has_slot.set()
        self._pipeline, self._writer = start.pipeline, start.writer
        self.confirmed = start.confirmed
        self.mirror = stack.enter_context(closing(Mirror(kafka, settings.name)))
        self._registry = Registry(
            settings, connection, self._topics, start.state, start.cut, desk.stop, desk.find_requests
        )
        self._sinks = stack.enter_context(closing(EventSinks(kafka, settings.stall_timeout, desk.stop)))
        self._layouts = Layouts(settings, start.state.layouts)
        self._router = Router(
            self._registry, self._sinks, self._topics, self._layouts, self._pipeline.epochs[-1].number
        )
        self._publisher = stack.enter_context(closing(Publisher(settings)))
        self._copies = stack.enter_context(closing(CopyRounds(settings, kafka, self._topics, self.mirror.ack_of)))
        self._pins = stack.enter_context(closing(Pins(desk.pin_requests, self._registry)))
        self._aligner = stack.enter_context(closing(Aligner(settings, self._registry)))
        self._reader = RowReader(self._router, connection, desk.stop)
        self._rereader = Rereader(settings, self._registry, self._router, self._reader)
        self._cut_at = self._audited_at = time.monotonic()
        self._urgent_until: Lsn = 0
        self.received = start.cut.lsn

        self._registry.refresh(np.empty(0, np.int64))
        self._registry.mend_gaps(start.gap)
        # The epoch must be stored before any event carries its number.
        self._cut(start.cut.lsn, np.empty(0, np.int64), lambda: None)

    @property
    def cut_number(self) -> int:
        return self._registry.cut.number

    @property
    def has_advanced(self) -> bool:
        return self._registry.cut.lsn > self._pipeline.epochs[-1].start

    @abstractmethod
    def run(self) -> None:
        """Until it is asked to stop."""

    @abstractmethod
    def _confirm(self, lsn: Lsn) -> None:
        """Lets the source forget the changes before this position."""

    def _before_storing(self, lsn: Lsn) -> None:  # noqa: B027
        pass

    def _has_news(self, lsn: Lsn | None) -> bool:
        """Whether a cut is due although there are no new events."""
        registry = self._registry
        if not self._desk.commands.empty():
            return True
        if self._pins.is_cut_due(self.mirror.state) or registry.cut.keeps_history != bool(self._desk.history_readers):
            return True
        if any(each.is_busy(self.mirror.ack_of(key)) for key, each in registry.followers.items()):
            return True
        if time.monotonic() < self._cut_at + _IDLE_CUT_SECONDS and registry.cut.lsn >= self._urgent_until:
            return False
        has_chores = bool(registry.changes) or registry.is_recheck_due or self._copies.is_trim_due
        return has_chores or lsn != registry.cut.lsn

    def _cut(self, lsn: Lsn, xids: Ints, send: Callable[[], None], view: View | None = None) -> None:
        """`send` sends the last events before `lsn`, of these transactions. `view` is true just there."""
        registry = self._registry
        ended = [(each, job) for each in registry.followers.values() for job in each.copies.jobs if job.is_over]
        results = self._run_commands()
        try:
            registry.refresh(xids)
            if view:
                self._reader.begin(view, lsn)
            send()
            if view and lsn > registry.cut.lsn:
                self._rereader.send(view.tables, lsn)
                registry.refresh(xids)  # a type's labels and fields are read as they are now, under any snapshot
            for follower, job in ended:
                follower.copies.take_result(job, registry.next_cut)
            self._before_storing(lsn)
            self._store(lsn, view)
        except BaseException:
            for command, _ in results:
                self._desk.commands.put(command)
            raise
        for command, result in results:
            command.outcome.set_result((result, registry.cut.number))
        self._publisher.pursue(registry.changes)
        self._rereader.sweep()
        self._copies.trim(registry.followers.values())
        self._cut_at = time.monotonic()

    def _run_commands(self) -> list[tuple[Command, Any]]:
        results = []
        while not self._desk.commands.empty():
            command = self._desk.commands.get()
            try:
                results.append((command, command.action(self._registry)))
            except UsageError as error:
                command.outcome.set_exception(error)
            except BaseException:
                self._desk.commands.put(command)
                raise
        if results:
            self._urgent_until = self._registry.barrier()
        return results

    def _store(self, lsn: Lsn, view: View | None) -> None:
        registry = self._registry
        followers = registry.followers
        for oid, follower in followers.items():
            if ack := self.mirror.ack_of(oid):
                follower.take_ack(ack)
            if follower.table.is_paused != (is_paused := self._desk.is_paused or oid in registry.selection.paused):
                follower.table = replace(follower.table, is_paused=is_paused)
            follower.settle(lsn)
            follower.note_problems(self._publisher.problems)
        self._copies.start_waiting(followers.values(), lsn)
        self._sinks.flush()
        offsets = self._topics.end_offsets([each.table.topic for each in followers.values() if each.tally.events])
        for follower in followers.values():
            if ends := offsets.get(follower.table.topic):
                before = follower.position.offsets
                if has_shrunk(before, ends) or sum(ends) - sum(before) < follower.tally.events:
                    raise topic_changed(follower.table.topic)
            follower.seal(lsn, ends)

        cut = Cut(
            registry.next_cut,
            lsn,
            self._router.last_commit,
            keeps_history=bool(self._desk.history_readers),
            awaited=self._urgent_until,
        )
        layouts = {f"layout/{header}": layout for header, layout in self._layouts.known.items()}
        pins = self._pins.records(cut, self.mirror.state, view)
        self._writer.commit({"pipeline": self._pipeline, **registry.records(), **layouts, **pins}, cut)
        registry.cut = cut
        self._router.has_uncut_changes = False

    def _audit(self) -> None:
        """Without events to send, nothing else would notice a change to a topic."""
        if time.monotonic() < self._audited_at + _AUDIT_SECONDS:
            return
        name, batch = self._settings.name, self.mirror.state.batch
        if not self.mirror.is_whole or (batch and batch.is_damaged and batch.cut >= self._pipeline.epochs[-1].number):
            raise topic_changed(control_topic(name))
        ends = {each.table.topic: each.position.offsets for each in self._registry.followers.values()}
        self._topics.audit(ends | {control_topic(name): (self._writer.end_offset,), copy_topic(name): ()})
        self._audited_at = time.monotonic()

    def _tend(self) -> None:
        lsn = confirmable_lsn(self.mirror.state, self._settings.max_held_wal)
        # The mirror may still show cuts that Kafka has since lost.
        self.confirmed = max(self.confirmed, lsn) if lsn <= self._registry.cut.lsn else self.confirmed
        self._confirm(self.confirmed)
        self._audit()
