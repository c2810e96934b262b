"""Throwaway services, and a pipeline on them with default settings."""

import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from bench.workload import TABLE
from infra.jars import KAFKA, resolve
from infra.kafka_node import KafkaNode
from infra.postgres_server import PostgresServer
from infra.processes import LOOPBACK, Child, free_port
from schemas.errors import UnreachableError
from schemas.settings import Settings
from schemas.status import PipelineStatus
from walbrook.client import Client

# So that the time to write a backlog, which is not measured, stays short.
_SERVER = {"shared_buffers": "1GB", "max_wal_size": "20GB", "checkpoint_timeout": "1h", "autovacuum": "off"}


class Rig:
    """One database with the orders table, and one pipeline."""

    def __init__(self, stack: ExitStack, admin_dsn: str, kafka: str) -> None:
        self.name = f"bench_{uuid.uuid4().hex[:8]}"
        with psycopg.connect(admin_dsn, autocommit=True) as admin:
            admin.execute(f"create database {self.name}")
        self.dsn = make_conninfo(admin_dsn, dbname=self.name)
        self.source = stack.enter_context(psycopg.connect(self.dsn, autocommit=True))
        self.source.execute(TABLE)
        self.home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="walbrook-bench-")))
        address = f"{LOOPBACK}:{free_port()}"
        self.client = Client(Settings.model_validate({}), address)
        self._flags = [f"--kafka={kafka}", f"--name={self.name}", f"--listen={address}", "--lake=lake", "--state=state"]

    @contextmanager
    def running(self, command: str) -> Iterator[Child]:
        words = [sys.executable, "-P", "-m", "walbrook", command, "--tables=public.*", *self._flags]
        environment = os.environ | {"WALBROOK_SOURCE": self.dsn}
        with closing(Child(command, words, self.home / "run.log", env=environment, cwd=self.home)) as child:
            self.time_of(lambda _: True)
            yield child

    def time_of(self, condition: Callable[[PipelineStatus], bool]) -> float:
        deadline = time.monotonic() + 1800
        while time.monotonic() < deadline:
            with suppress(UnreachableError):
                if condition(self.client.pipeline()):
                    return time.monotonic()
            time.sleep(0.05)
        raise TimeoutError((self.home / "run.log").read_text())


@contextmanager
def services() -> Iterator[tuple[str, str]]:
    """PostgreSQL's connection string, and Kafka's address."""
    jars = resolve(KAFKA, Settings.model_validate({}), print)
    with (
        tempfile.TemporaryDirectory(prefix="walbrook-bench-") as state,
        closing(PostgresServer(_SERVER)) as postgres,
        closing(KafkaNode(Path(state), jars)) as node,
    ):
        yield postgres.dsn, node.address
