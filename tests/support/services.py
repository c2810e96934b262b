"""PostgreSQL and Kafka for all tests: containers where a Docker engine answers, local processes otherwise."""

import os
import secrets
from contextlib import closing
from dataclasses import dataclass

import docker
from psycopg.conninfo import make_conninfo

from infra.jars import KAFKA, resolve
from infra.kafka_node import KafkaNode
from infra.postgres_server import PostgresServer
from schemas.settings import Settings

SERVER_SETTINGS = {"wal_level": "logical", "max_replication_slots": "40", "max_wal_senders": "40", "fsync": "off"}


@dataclass(frozen=True)
class Services:
    admin_dsn: str
    kafka: str


def start_services(stack, folder):
    # PG_BIN asks for one particular PostgreSQL.
    if not os.environ.get("PG_BIN") and _docker_answers():
        return _containers(stack)
    postgres = stack.enter_context(closing(PostgresServer(SERVER_SETTINGS)))
    node = stack.enter_context(closing(KafkaNode(folder, resolve(KAFKA, Settings(), print), is_open=True)))
    return Services(postgres.dsn, node.address)


def _docker_answers():
    try:
        return docker.from_env(timeout=5).ping()
    except docker.errors.DockerException, OSError:
        return False


def _containers(stack):
    from testcontainers.kafka import KafkaContainer
    from testcontainers.postgres import PostgresContainer

    command = " ".join(f"-c {name}={value}" for name, value in SERVER_SETTINGS.items())
    server = PostgresContainer("pgvector/pgvector:pg18", password=secrets.token_hex(16), driver=None)
    postgres = stack.enter_context(server.with_command(command))
    kafka = stack.enter_context(KafkaContainer().with_kraft())
    return Services(make_conninfo(postgres.get_connection_url()), kafka.get_bootstrap_server())
