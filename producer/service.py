"""The producer as the front door uses it: it runs in a thread, starts over after faults, and takes commands."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from producer.diagnosis import diagnose, is_stall, is_undecodable
from producer.early_requests import FindRequests
from producer.pins import Pinned, PinRequest
from producer.postgres import StoppingError, connect
from producer.registry import Registry
from producer.reporting import table_status
from producer.slot_origin import SlotOrigin
from producer.stream import Command, Desk, Stream
from producer.touches import Choice, choose_rows, new_touch_id, touch_file
from producer.triggers.origin import QueueOrigin
from producer.triggers.stream import QueueStream
from producer.wal_stream import WalStream
from schemas.control import Touch
from schemas.control_state import ControlState
from schemas.errors import UnreachableError, UsageError
from schemas.kafka import Cluster
from schemas.logs import pipeline_name
from schemas.lsn import Lsn
from schemas.names import TablePattern, display_name
from schemas.problems import Backoff, Code, ErrorClass, Problem, problem_in
from schemas.settings import Settings
from schemas.status import TableStatus
from schemas.table_settings import Section

log = logging.getLogger(__name__)

_FINAL = (Code.OTHER_DATABASE, Code.RESTORED_DATABASE)
_LONGEST_PATIENCE = 3600


class Producer:
    def __init__(
        self, settings: Settings, kafka: Cluster, find_requests: FindRequests, *, is_paused: bool, gives_up: bool
    ) -> None:
        """With `gives_up`, a start with bad settings ends at once, rather than wait for the remedy."""
        self.settings = settings
        self._kafka = kafka
        self._gives_up = gives_up
        self._desk = Desk(find_requests, is_paused=is_paused)
        self._stream: Stream | None = None
        self._thread = threading.Thread(target=self._run, name="producer", daemon=True)
        self.problem: Problem | None = None
        self.waiting: str | None = None
        self.has_slot = self._desk.has_slot
        self.started = threading.Event()
        self.ended = Future[None]()

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._desk.stop.set()
        self._thread.join(60)

    def _run(self) -> None:
        pipeline_name.set(self.settings.name)
        try:
            self._keep_streaming()
        except StoppingError:
            pass
        except Exception as error:
            if not self._gives_up:  # or else its caller says so
                log.warning("%s", error)
            self.ended.set_exception(error)
            return
        self.ended.set_result(None)

    def _keep_streaming(self) -> None:
        backoff, patience, skips_wal = Backoff(), self.settings.stall_timeout, False
        while not self._desk.stop.wait(backoff.seconds_left):
            stream, settings = None, self.settings.model_copy(update={"stall_timeout": patience})
            try:
                with ExitStack() as stack:
                    stream = self._open(settings, stack, skips_wal=skips_wal)
                    stream.mirror.wait_for(_shows_cut(stream.cut_number), 30)
                    self._stream, self.problem, self.waiting, skips_wal = stream, None, None, False
                    self.started.set()
                    stream.run()
            except StoppingError:
                raise
            except Exception as error:
                problem = self._unless_final(error)
                if stream and stream.has_advanced:
                    backoff.reset()
                    patience = self.settings.stall_timeout
                elif is_stall(error):
                    patience = min(2 * patience, _LONGEST_PATIENCE)
                skips_wal |= is_undecodable(error)
                backoff.fail(problem)
                self.problem, self.waiting = backoff.problem, None
                trace = error if problem.code is Code.UNEXPECTED else None
                log.warning("%s Trying again in %.1f s.", problem, backoff.seconds_left, exc_info=trace)

    def _open(self, settings: Settings, stack: ExitStack, *, skips_wal: bool) -> Stream:
        connection = stack.enter_context(closing(connect(settings.dsn, settings.stall_timeout)))
        if settings.by_triggers:
            return QueueStream(settings, self._kafka, QueueOrigin(settings, connection), self._desk, stack)
        origin = SlotOrigin(settings, connection, self._desk.stop, self._note_wait, skips_wal=skips_wal)
        return WalStream(settings, self._kafka, origin, self._desk, stack)

    def _unless_final(self, error: Exception) -> Problem:
        problem = diagnose(error)
        is_starting = self._gives_up and not self.started.is_set()
        is_bad_start = is_starting and problem.code.error_class is ErrorClass.CONFIGURATION
        if problem.code in _FINAL or is_bad_start:
            raise error if isinstance(error, UsageError) and not problem_in(error) else problem.error()
        return problem

    def _note_wait(self, transaction: str) -> None:
        waiting = f"Making the slot {self.settings.slot_name} waits for {transaction} to end."
        if waiting != self.waiting:
            log.info("%s", waiting)
        self.waiting = waiting

    @contextmanager
    def pin(self, tables: Collection[int]) -> Iterator[Future[Pinned]]:
        """The snapshot stays open, and the versions stay readable, until the block ends."""
        with closing(connect(self.settings.dsn, self.settings.stall_timeout)) as connection:
            request = PinRequest(connection, frozenset(tables))
            self._desk.history_readers.add(request.outcome)
            self._desk.pin_requests.put(request)
            try:
                yield request.outcome
            finally:
                self._desk.history_readers.remove(request.outcome)
                with request.lock:
                    request.outcome.cancel()

    def barrier(self, seconds: float) -> Lsn:
        """A position past every commit so far. Tables made before the call are in the status afterwards."""

        def action(registry: Registry) -> Lsn:
            registry.look_again()
            return registry.fresh_barrier()

        return int(self._command(action, seconds))

    def add(self, patterns: Sequence[str], seconds: float, section: Section, *, is_informed: bool) -> None:
        self._command(lambda registry: registry.chooser.add(patterns, section, is_informed=is_informed), seconds)

    def remove(self, patterns: Sequence[str], seconds: float) -> None:
        self._command(lambda registry: registry.chooser.remove(patterns), seconds)

    def configure(self, patterns: Sequence[str], seconds: float, section: Section, unset: Collection[str]) -> None:
        self._command(lambda registry: registry.chooser.configure(patterns, section, unset, releases=True), seconds)

    def touch(self, patterns: Sequence[str], seconds: float, choice: Choice) -> dict[int, Touch]:
        """By the table's id. It returns once the rows are chosen; the stream then sends them."""
        touch_id, followers = new_touch_id(), self._command(lambda registry: registry.named(patterns), seconds)
        for follower in followers:
            if follower.table.problem and follower.table.problem.is_stopping:
                raise UsageError(f"{follower} is stopped. {follower.table.problem}")
        touches: dict[int, Touch] = {}
        try:
            for follower in followers:
                touches[follower.table.id] = choose_rows(self.settings, follower, choice, touch_id)
        except BaseException:
            for key in touches:
                touch_file(self.settings, key, touch_id).unlink()
            raise

        def action(registry: Registry) -> None:
            for key in touches.keys() & registry.followers.keys():
                table = registry.followers[key].table
                earlier = (each for each in table.touches if not each.error and each.id != touch_id)
                registry.followers[key].table = replace(
                    table, touches=(*earlier, replace(touches[key], since=registry.cut.lsn))
                )

        self._command(action, seconds)
        return touches

    def resync(self, patterns: Sequence[str], seconds: float) -> None:
        def action(registry: Registry) -> None:
            registry.judge.forget()
            registry.look_again()
            for follower in registry.named(patterns):
                follower.resync()

        self._command(action, seconds)

    def set_paused(self, patterns: Sequence[str], paused: bool, seconds: float) -> None:
        self._command(lambda registry: registry.set_paused(patterns, paused), seconds)

    def set_pipeline_paused(self, is_paused: bool) -> None:
        self._desk.is_paused = is_paused
        self._submit(lambda _: None)  # for a cut

    def retry(self, patterns: Sequence[str], seconds: float) -> None:
        def action(registry: Registry) -> None:
            registry.look_again()
            for follower in registry.named(patterns):
                follower.copies.backoff.reset()

        self._command(action, seconds)

    def move(self, patterns: Sequence[str], heir: Producer, seconds: float) -> None:
        """The heir takes the tables first, so that no crash leaves one in neither pipeline."""

        ours, theirs = self.control.pipeline, heir.control.pipeline
        assert ours and theirs
        if (ours.system_identifier, ours.database) != (theirs.system_identifier, theirs.database):
            raise UsageError(f"The pipeline {theirs.name} follows another database: choose one of {ours.database}.")
        if all(heir._follows(pattern) and not self._follows(pattern) for pattern in patterns):
            return  # moved already
        followers = self._command(lambda registry: registry.named(patterns), seconds)
        for table in (follower.table for follower in followers):
            if table.heir_of and not ((ack := self.control.acks.get(table.id)) and ack.generation == table.generation):
                raise UsageError(f"{table} is still moving here: `walbrook wait` first.")
        heir._command(lambda registry: registry.adopt(followers, ours.owner), seconds)
        self.remove([display_name(each.table.schema, each.table.name) for each in followers], seconds)

    def _follows(self, pattern: str) -> bool:
        return any(TablePattern.parse(pattern).matches(each.schema, each.name) for each in self.control.tables.values())

    def find(self, patterns: Sequence[str]) -> Future[tuple[Any, int]]:
        """The ids of the tables that match, or of all, after a new look at the catalog."""

        def action(registry: Registry) -> list[int]:
            registry.refresh(np.empty(0, np.int64))
            return [each.table.id for each in registry.named(patterns)] if patterns else list(registry.followers)

        return self._submit(action)

    def _submit(self, action: Callable[[Registry], Any]) -> Future[tuple[Any, int]]:
        command = Command(action)
        self._desk.commands.put(command)
        return command.outcome

    def _command(self, action: Callable[[Registry], Any], seconds: float) -> Any:
        return self.once_stored(self._submit(action), seconds)

    def once_stored(self, outcome: Future[tuple[Any, int]], seconds: float) -> Any:
        """A command's result, once the status shows its effect."""
        deadline = time.monotonic() + seconds
        try:
            result, cut = outcome.result(seconds)
        except TimeoutError:
            cause = self.waiting or self.problem or "The producer is inside a large transaction."
            raise UnreachableError(f"{cause} The command takes effect as soon as it can.") from None
        # In short steps, since a new epoch brings a new mirror.
        while self._stream and not self._stream.mirror.wait_for(_shows_cut(cut), 0.5):
            if time.monotonic() > deadline:
                raise UnreachableError("Kafka is slow to answer. The command is stored, and takes effect.")
        return result

    def statuses(self, oids: Collection[int]) -> dict[int, TableStatus]:
        control = self.control
        return {oid: table_status(self.settings, control.tables[oid], control) for oid in oids if oid in control.tables}

    @property
    def control(self) -> ControlState:
        assert self._stream is not None
        return self._stream.mirror.state

    @property
    def positions(self) -> tuple[Lsn, Lsn]:
        """How far the stream has been received, and the slot confirmed."""
        assert self._stream is not None
        return self._stream.received, self._stream.confirmed


def _shows_cut(number: int) -> Callable[[ControlState], bool]:
    return lambda control: control.cut is not None and control.cut.number >= number
