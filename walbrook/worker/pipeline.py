"""One pipeline of a worker: its producer, which can be stopped and started, and its status in every state."""

import logging
import time
from dataclasses import replace
from functools import partial

from producer.diagnosis import diagnose
from producer.progress import flowing_lsn
from producer.reporting import overrides, table_status
from producer.service import Producer
from schemas.connectors import Connector, Target
from schemas.control_state import ControlState
from schemas.errors import UnreachableError, UsageError
from schemas.kafka import Cluster
from schemas.lsn import Lsn, format_lsn
from schemas.problems import Code, Problem
from schemas.settings import Settings
from schemas.status import PipelineState, PipelineStatus, ProblemStatus, TableState
from walbrook.sql_control.agent import Agent
from walbrook.sql_control.requests import waiting_requests
from walbrook.worker.connector_config import ConfigError, in_keys, settings_of, settings_with_login
from walbrook.worker.meter import Meter
from walbrook.worker.probe import Probe

log = logging.getLogger(__name__)

_START_SECONDS = 10


class Pipeline:
    def __init__(self, connector: Connector, worker: Settings, kafka: Cluster, *, gives_up: bool = False) -> None:
        self.connector = connector
        self.name = connector.name
        self.is_own = connector.name == worker.name  # made from the worker's settings
        self.settings = worker if self.is_own else settings_of(connector.config, worker)
        self.meter = Meter()
        self._worker = worker
        self._kafka = kafka
        self._producer: Producer | None = None
        self._refusal: Problem | None = None
        self._had_slot = False
        self._probe = Probe(self.settings, kafka, lambda: live.control if (live := self._live) else None)
        self.restart(gives_up=gives_up)
        self._agent = Agent(self)

    def restart(self, *, gives_up: bool = False) -> None:
        """Reads its secrets anew."""
        self._stop_producer()
        self._refusal = None
        try:
            self.settings = self._probe.settings = self.with_login()
        except ConfigError as error:
            first = next(iter(error.errors.values()))
            self._refusal = Problem.of(Code.CONNECTOR_INVALID, f"{first} Then restart the connector.")
            log.warning("%s", self._refusal, extra={"pipeline": self.name})
            return
        if self.connector.target is not Target.STOPPED:
            is_paused, requests = self.connector.target is Target.PAUSED, partial(waiting_requests, self.name)
            self._producer = Producer(self.settings, self._kafka, requests, is_paused=is_paused, gives_up=gives_up)
            self._producer.start()

    def with_login(self) -> Settings:
        return self._worker if self.is_own else settings_with_login(self.connector.config, self._worker)

    def change_to(self, connector: Connector) -> None:
        before, self.connector = self.connector, connector
        was_stopped, is_stopped = (each.target is Target.STOPPED for each in (before, connector))
        if connector.config != before.config or was_stopped != is_stopped:
            self.restart()
        elif self._producer:
            self._producer.set_pipeline_paused(connector.target is Target.PAUSED)

    def close(self) -> None:
        self._agent.stop()
        self._stop_producer()
        self._agent.close()
        self._probe.close()

    def _stop_producer(self) -> None:
        if producer := self._producer:
            if live := self._live:
                self._probe.stored = live.control
            self._had_slot, self._producer = self.has_slot, None
            producer.close()

    @property
    def has_slot(self) -> bool:
        return self._had_slot or bool((producer := self._producer) and producer.has_slot.is_set())

    @property
    def _live(self) -> Producer | None:
        producer = self._producer
        return producer if producer and producer.started.is_set() and not producer.ended.done() else None

    @property
    def failure(self) -> BaseException | None:
        """What ended its producer for good."""
        producer = self._producer
        return producer.ended.exception() if producer and producer.ended.done() else None

    @property
    def is_halted(self) -> bool:
        """Whether it waits for someone to resume or restart it."""
        return self.connector.target is Target.STOPPED or bool(self._refusal or self.failure)

    @property
    def is_starting(self) -> bool:
        return not (self._live or self.is_halted)

    @property
    def producer(self) -> Producer:
        if live := self._live:
            return live
        if self.is_halted:
            raise UsageError(f"The pipeline {self.name} is not running. {self._problem or 'Resume its connector.'}")
        delay = (self._producer and self._producer.waiting) or self._problem
        raise UnreachableError(f"The pipeline is still starting. {delay or 'Try again in a moment.'}")

    def barrier(self, seconds: float) -> Lsn:
        """A position past every commit so far, and past what those asked for in SQL."""
        producer = self.producer
        self._agent.serve_requests(seconds)
        return producer.barrier(seconds)

    def started_producer(self) -> Producer:
        """Gives one that was just restarted a moment."""
        deadline = time.monotonic() + _START_SECONDS
        while self.is_starting and not self._problem and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.producer

    @property
    def _problem(self) -> Problem | None:
        problem = self._refusal or (producer.problem if (producer := self._producer) else None)
        if isinstance(failure := self.failure, Exception):
            problem = diagnose(failure)
        if problem and not self.is_own:
            return replace(problem, cause=in_keys(problem.cause), remedy=in_keys(problem.remedy))
        return problem

    @property
    def control(self) -> ControlState:
        return live.control if (live := self._live) else self._probe.stored

    def status(self, outside: Problem | None) -> PipelineStatus:
        """`outside` is a problem of another process, which may be the cause of the producer's."""
        live, control, wal, problem = self._live, self.control, self._probe.wal, outside or self._problem
        retentions, (depth, age) = self._probe.retentions, self._probe.queue or (None, None)
        tables = [
            self.meter.complete(table_status(self.settings, table, control), control, retentions.get(table.topic))
            for table in sorted(control.tables.values(), key=lambda table: (table.schema, table.name))
        ]
        added, removed, withheld = overrides(control.private.get("selection"))
        flushed = control.cut.lsn if control.cut else None
        written, confirmed = live.positions if live else (flushed, wal.confirmed if wal else None)
        return PipelineStatus(
            name=self.name,
            state=self._state(problem),
            kafka=self._kafka.address,
            state_folder=str(self.settings.state_folder),
            capture=self.settings.capture,
            slot=None if self.settings.by_triggers else self.settings.slot_name,
            queue_depth=depth,
            queue_age_seconds=age,
            written_lsn=_text(written and max(written, flushed or 0)),
            cut_lsn=_text(flushed),
            batch_lsn=_text(control.batch.lsn if control.batch else None),
            applied_lsn=_text(min(flowing_lsn(control), control.batch.lsn) if control.batch else None),
            confirmed_lsn=_text(confirmed),
            held_wal_bytes=wal.end - wal.kept_from if wal else None,
            unread_wal_bytes=max(wal.end - flushed, 0) if wal and flushed else None,
            lag_seconds=max((table.lag_seconds for table in tables if table.state is TableState.STREAMING), default=0),
            waiting=producer.waiting if (producer := self._producer) else None,
            error=str(problem) if problem else None,
            problem=ProblemStatus.of(problem),
            added_tables=added,
            removed_tables=removed,
            withheld_tables=withheld,
            tables=tables,
        )

    def _state(self, problem: Problem | None) -> PipelineState:
        if self.connector.target is Target.STOPPED:
            return PipelineState.STOPPED
        if self.is_halted or (problem and problem.is_stopping):
            return PipelineState.FAILED
        return PipelineState(self.connector.target) if self._live else PipelineState.STARTING


def _text(lsn: Lsn | None) -> str | None:
    return None if lsn is None else format_lsn(lsn)
