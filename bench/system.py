"""What the benchmark needs of a system: a capture stage into Kafka, and an apply stage into Delta."""

import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import psutil
from confluent_kafka.admin import AdminClient

from bench.lake import DeltaLog, Fingerprint, fingerprints, require_equal
from infra.kafka_node import node_folder
from infra.processes import Child
from producer.postgres import Connection, one_row
from schemas.kafka import Cluster, client_config

_PATIENCE = 3600


@dataclass(frozen=True)
class Services:
    dsn: str
    kafka: str
    home: Path


class System(ABC):
    """One pipeline for all tables of the schema `public`. Its slot and the start of its topics' names are `name`."""

    title: ClassVar[str]

    def __init__(self, services: Services, source: Connection) -> None:
        self.services, self.source = services, source
        self.name = f"{self.title.lower()}_{uuid.uuid4().hex[:8]}"
        self.home = services.home / self.name
        self.home.mkdir()
        self.lake = self.home / "lake"
        self.admin = AdminClient(client_config(Cluster(services.kafka)))
        self.has_large_rows = False  # for a system that must be tuned to that
        self._stages: dict[str, Child] = {}

    @abstractmethod
    def _launch_capture(self) -> Child: ...

    @abstractmethod
    def _launch_apply(self, *, bulk: bool) -> Child: ...

    @abstractmethod
    def has_copied(self) -> bool:
        """Whether the capture stage has sent the existing rows, and follows the stream."""

    @abstractmethod
    def captured(self) -> int:
        """A count that grows by one for each change that the apply stage can read."""

    def start_capture(self) -> None:
        self._stages["capture"] = self._launch_capture()

    def start_apply(self, *, bulk: bool = False) -> None:
        self._stages["apply"] = self._launch_apply(bulk=bulk)

    def start(self, *, bulk: bool = False) -> None:
        """Starts the stages that do not run. With `bulk`, throughput counts and delay does not."""
        if "capture" not in self._stages:
            self.start_capture()
        self.start_apply(bulk=bulk)

    def start_loaded(self, table: str, rows: int) -> None:
        """Returns with both stages running, and the table's rows in the lake by the quickest way."""
        self.start()
        self.await_rows(table, rows)

    def prime(self) -> None:
        """Leaves a slot, behind which a backlog can build up."""
        self.start_capture()
        self.until(self.has_copied)
        self.stop()

    def stop(self) -> None:
        for stage in reversed(list(self._stages)):
            processes = self._processes(stage)
            self._stages.pop(stage).close()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def until[Result](self, condition: Callable[[], Result | None]) -> Result:
        deadline = time.monotonic() + _PATIENCE
        while not (result := condition()):
            for stage in self._stages.values():
                if stage.process.poll() is not None or time.monotonic() > deadline:
                    without_java_frames = re.sub(r"\n\tat .*", "", stage.log.read_text())
                    raise RuntimeError(f"{self.title} does not get on: {without_java_frames[-6000:]}")
            time.sleep(0.05)
        return result

    def log_of(self, table: str) -> DeltaLog:
        return DeltaLog(self.lake / "public" / table)

    def await_rows(self, table: str, rows: int) -> float:
        """The time of the first commit that gives the lake table so many rows."""
        log = self.log_of(table)
        return self.until(lambda: next((commit.time for commit in log.commits() if commit.rows == rows), None))

    def await_value(self, table: str, column: str, value: int) -> float:
        log = self.log_of(table)
        return self.until(lambda: log.time_of(column, value))

    def require_equal(self, known: list[Fingerprint] | None = None) -> None:
        """`known` spares reading a source that has not changed."""
        require_equal(self.lake / "public", known or fingerprints(self.source))

    def streaming_since(self) -> float:
        query = """select extract(epoch from query_start) from pg_stat_activity join pg_replication_slots
                   on pid = active_pid where slot_name = %s and query ~ '^START_REPLICATION'"""
        found = self.source.execute(query, [self.name]).fetchone()
        return float(found[0]) if found else 0

    def capture_memory(self) -> int:
        """The peak of its resident set."""
        texts = (Path(f"/proc/{process.pid}/status").read_text() for process in self._processes("capture"))
        return sum(1024 * int(size) for text in texts for size in re.findall(r"VmHWM:\s*(\d+)", text))

    def cpu_seconds(self) -> float:
        return float(sum(sum(process.cpu_times()[:4]) for stage in self._stages for process in self._processes(stage)))

    def kafka_bytes(self) -> int:
        return sum(path.stat().st_size for path in node_folder(self.services.home).glob(f"data/{self.name}.*/*.log"))

    def topics(self) -> list[str]:
        return [topic for topic in self.admin.list_topics(timeout=60).topics if topic.startswith(f"{self.name}.")]

    @contextmanager
    def apply_paused(self) -> Iterator[None]:
        processes = self._processes("apply")
        for process in processes:
            process.suspend()
        try:
            yield
        finally:
            for process in processes:
                process.resume()

    def close(self) -> None:
        self.stop()
        if not self.home.exists():
            return
        shutil.rmtree(self.home)
        if topics := self.topics():
            wait(self.admin.delete_topics(topics).values())
        of_slot = "from pg_replication_slots where slot_name = %s"
        self.until(lambda: not one_row(self.source, f"select count(active_pid) {of_slot}", [self.name])[0])
        self.source.execute(f"select pg_drop_replication_slot(slot_name) {of_slot}", [self.name])

    def _processes(self, stage: str) -> list[psutil.Process]:
        if self._stages[stage].process.poll() is not None:
            return []
        parent = psutil.Process(self._stages[stage].process.pid)
        return [parent, *parent.children()]  # those of a JVM are brief
