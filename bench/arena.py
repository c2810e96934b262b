"""Throwaway services for one workload, which both systems share."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg

from bench.system import Services, System
from infra.jars import KAFKA, resolve
from infra.kafka_node import KafkaNode
from infra.postgres_server import PostgresServer, find_programs
from producer.postgres import Connection
from schemas.settings import Settings

_SERVER = {
    "shared_buffers": "1GB",
    "maintenance_work_mem": "1GB",
    "max_wal_size": "20GB",
    "checkpoint_timeout": "1h",
    "autovacuum": "off",
    "max_replication_slots": "100",
    "timezone": "UTC",
}


@dataclass(frozen=True)
class Arena:
    services: Services
    source: Connection
    kinds: Sequence[type[System]]
    runs: int
    scale: float
    stack: ExitStack

    def sized(self, count: int, unit: int = 10_000) -> int:
        return max(round(count * self.scale / unit), 1) * unit

    def systems(self, runs: int | None = None) -> list[System]:
        """New pipelines on this database, the kinds taking turns. None has been started."""
        made = [kind(self.services, self.source) for _ in range(runs or self.runs) for kind in self.kinds]
        return [self.stack.enter_context(closing(system)) for system in made]

    def client_command(self, program: str, *arguments: str) -> list[str]:
        database = [self.services.dsn] if program == "pgbench" else ["--dbname", self.services.dsn]
        return [str(find_programs() / program), *arguments, *database]

    def run_client(self, program: str, *arguments: str) -> str:
        return subprocess.run(
            self.client_command(program, *arguments), check=True, capture_output=True, text=True
        ).stdout


@contextmanager
def new_arena(kinds: Sequence[type[System]], runs: int, scale: float) -> Iterator[Arena]:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="walbrook-bench-")))
        postgres = stack.enter_context(closing(PostgresServer(_SERVER)))
        node = stack.enter_context(
            closing(KafkaNode(home, resolve(KAFKA, Settings.model_validate({}), print), is_open=True))
        )
        source = stack.enter_context(psycopg.connect(postgres.dsn, autocommit=True))
        yield Arena(Services(postgres.dsn, node.address, home), source, kinds, runs, scale, stack)
