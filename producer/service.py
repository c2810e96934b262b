"""The producer as the front door uses it: it runs in a thread, starts over after faults, and takes commands."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import psycopg
from confluent_kafka import KafkaException

from producer.encoding.encoder import compile_encoder
from producer.postgres import StoppingError, first_line
from producer.progress import applied_lsn, state_of
from producer.registry import Registry
from producer.setup import SlotBusyError
from producer.stream import Command, Stream
from schemas.control import Table
from schemas.control_state import ControlState
from schemas.errors import UnreachableError, UsageError, WalbrookError
from schemas.lsn import Lsn, format_lsn
from schemas.settings import Settings
from schemas.status import CopyStatus, PipelineStatus, TableStatus

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30


class Producer:
    def __init__(self, settings: Settings, kafka: str) -> None:
        self._settings = settings
        self._kafka = kafka
        self._commands = queue.Queue[Command]()
        self._stop = threading.Event()
        self._stream: Stream | None = None
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._run, name="producer", daemon=True)
        self.has_slot = threading.Event()
        self.started = threading.Event()
        self.ended = Future[None]()

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(60)

    def _run(self) -> None:
        try:
            compile_encoder()
            self._keep_streaming()
        except StoppingError:
            pass
        except Exception as error:
            self.ended.set_exception(error)
            return
        self.ended.set_result(None)

    def _keep_streaming(self) -> None:
        pause = 0.5
        while not self._stop.is_set():
            began = time.monotonic()
            try:
                with ExitStack() as stack:
                    stream = Stream(self._settings, self._kafka, self._commands, self._stop, self.has_slot, stack)
                    stream.mirror.wait_for(_shows_cut(stream.cut_number), 30)
                    self._stream, self._problem = stream, None
                    self.started.set()
                    stream.run()
            except (WalbrookError, psycopg.Error, KafkaException) as error:
                explained = _explain(error)
                is_permanent = isinstance(explained, UsageError) and not isinstance(explained, SlotBusyError)
                if not self.started.is_set() or (is_permanent and isinstance(error, UsageError)):
                    raise explained from None
                pause = 0.5 if time.monotonic() - began > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
                self._problem = str(explained)
                log.warning("%s Trying again in %.0f s.", explained, pause)
                self._stop.wait(pause)

    def barrier(self, seconds: float) -> Lsn:
        """A position past every commit so far. Tables made before the call are in the status afterwards."""

        def action(registry: Registry) -> Lsn:
            registry.look_again()
            return registry.fresh_barrier()

        return int(self._command(action, seconds))

    def add(self, patterns: Sequence[str], seconds: float) -> None:
        self._command(lambda registry: registry.choose(patterns, follow=True), seconds)

    def remove(self, patterns: Sequence[str], seconds: float) -> None:
        self._command(lambda registry: registry.choose(patterns, follow=False), seconds)

    def resync(self, patterns: Sequence[str], seconds: float) -> None:
        def action(registry: Registry) -> None:
            for follower in registry.named(patterns):
                follower.resync()

        self._command(action, seconds)

    def pause(self, patterns: Sequence[str], seconds: float) -> None:
        self._set_paused(patterns, True, seconds)

    def resume(self, patterns: Sequence[str], seconds: float) -> None:
        self._set_paused(patterns, False, seconds)

    def _set_paused(self, patterns: Sequence[str], paused: bool, seconds: float) -> None:
        def action(registry: Registry) -> None:
            for follower in registry.named(patterns):
                follower.table = replace(follower.table, paused=paused)

        self._command(action, seconds)

    def _command(self, action: Callable[[Registry], Any], seconds: float) -> Any:
        command = Command(action)
        self._commands.put(command)
        try:
            result, cut = command.outcome.result(seconds)
        except TimeoutError:
            cause = self._problem or "The producer is inside a large transaction."
            raise UnreachableError(f"{cause} The command takes effect as soon as it can.") from None
        assert self._stream is not None
        self._stream.mirror.wait_for(_shows_cut(cut), seconds)
        return result

    def status(self) -> PipelineStatus:
        stream = self._stream
        assert stream is not None
        control = stream.mirror.state
        oldest = next((at for cut, at in stream.unacked.copy() if not control.batch or cut > control.batch.cut), None)
        tables = sorted(control.tables.values(), key=lambda table: (table.schema, table.name))
        return PipelineStatus(
            name=self._settings.name,
            kafka=self._kafka,
            slot=self._settings.slot_name,
            cut_lsn=format_lsn(control.cut.lsn) if control.cut else None,
            batch_lsn=format_lsn(control.batch.lsn) if control.batch else None,
            confirmed_lsn=format_lsn(stream.confirmed),
            lag_seconds=round(time.time() - oldest, 3) if oldest else 0,
            error=self._problem,
            tables=[self._table_status(table, control) for table in tables],
        )

    def _table_status(self, table: Table, control: ControlState) -> TableStatus:
        ack, position, lsn = control.acks.get(table.oid), control.positions[table.oid], applied_lsn(table, control)
        is_current = ack is not None and ack.generation == table.generation
        copies = table.live_copies.values()
        rows, expected = sum(copy.rows for copy in copies), sum(copy.expected_rows for copy in copies)
        return TableStatus(
            schema=table.schema,
            table=table.name,
            state=state_of(table, control),
            path=ack.path if ack and is_current else f"{self._settings.lake or '<lake>'}/{table.path}",
            topic=table.topic,
            applied_lsn=None if lsn is None else format_lsn(lsn),
            version=ack.version if ack else None,
            rows=ack.rows if ack else None,
            queued_events=position.events - (ack.events if ack and is_current else table.start.events),
            rescued_values=position.rescued - table.start.rescued,
            copies=table.copies,
            copy_reason=table.reason,
            copying=CopyStatus(rows=rows, expected_rows=expected) if copies else None,
            waiting=table.waiting,
            error=table.error or (ack.error if ack else None),
        )


def _shows_cut(number: int) -> Callable[[ControlState], bool]:
    return lambda control: control.cut is not None and control.cut.number >= number


def _explain(error: Exception) -> WalbrookError:
    match error:
        case WalbrookError():
            return error
        case KafkaException():
            return UnreachableError(f"Kafka failed a request ({error.args[0].str()}): check the broker.")
        case psycopg.errors.InsufficientPrivilege() | psycopg.errors.ConfigurationLimitExceeded():
            return UsageError(f"PostgreSQL refuses ({first_line(error)}): `walbrook check` gives the remedy.")
        case _:
            return UnreachableError(f"PostgreSQL failed a request ({first_line(error)}): check the server.")
