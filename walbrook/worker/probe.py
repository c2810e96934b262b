"""Asks PostgreSQL and Kafka what the control topic does not tell, also while the producer is down."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psycopg
from confluent_kafka import KafkaException

from producer.postgres import Connection, connect
from producer.setup import stored_state
from producer.topics import Topics
from producer.triggers.queue import DEPTH
from producer.vetting import statement
from schemas.control_state import ControlState
from schemas.errors import WalbrookError
from schemas.kafka import Cluster
from schemas.lsn import Lsn, parse_lsn
from schemas.settings import Settings

_STEP_SECONDS, _RETENTION_SECONDS = 5, 60
_SLOT = """select pg_current_wal_lsn()::text, restart_lsn::text, confirmed_flush_lsn::text
           from pg_replication_slots where slot_name = %s and (restart_lsn, confirmed_flush_lsn) is not null"""


@dataclass(frozen=True)
class Wal:
    end: Lsn
    kept_from: Lsn
    confirmed: Lsn


@dataclass(frozen=True)
class Retention:
    seconds: float
    partition_bytes: float


class Probe:
    def __init__(self, settings: Settings, kafka: Cluster, live: Callable[[], ControlState | None]) -> None:
        """`live` gives the producer's view of the control topic, while it has one."""
        self.settings = settings
        self._kafka = kafka
        self._live = live
        self._topics = Topics(kafka)
        self._closed = threading.Event()
        self._connection: Connection | None = None
        self._described_at = -math.inf
        self.stored = ControlState()
        self.wal: Wal | None = None
        self.queue: tuple[int, float] | None = None  # its depth and age
        self.retentions: dict[str, Retention] = {}
        self._thread = threading.Thread(target=self._run, name="probe", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_STEP_SECONDS)

    def _run(self) -> None:
        pause = 1
        while not self._closed.wait(pause):
            pause = _STEP_SECONDS
            self._ask_source()
            with suppress(KafkaException, WalbrookError):  # the producer reports those
                if (state := self._live() or stored_state(self._kafka, self.settings.name)).is_whole:
                    self.stored = state
                self._ask_retentions({table.topic for table in self.stored.tables.values()})
        self._hang_up()

    def _ask_source(self) -> None:
        settings = self.settings
        try:
            self._connection = self._connection or connect(settings.dsn, _STEP_SECONDS)
            if settings.by_triggers:
                self.queue = self._connection.execute(statement(DEPTH, settings.queue_schema).encode()).fetchone()
            else:
                row = self._connection.execute(_SLOT, [settings.slot_name]).fetchone()
                self.wal = Wal(*map(parse_lsn, row)) if row else None
        except psycopg.Error, WalbrookError:
            self._hang_up()
            self.wal = self.queue = None

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _ask_retentions(self, topics: set[str]) -> None:
        if topics <= self.retentions.keys() and time.monotonic() < self._described_at + _RETENTION_SECONDS:
            return

        def limit(text: str) -> float:
            return math.inf if int(text) < 0 else int(text)

        self.retentions = {
            topic: Retention(limit(config["retention.ms"]) / 1000, limit(config["retention.bytes"]))
            for topic, config in self._topics.configs(topics).items()
        }
        self._described_at = time.monotonic()
