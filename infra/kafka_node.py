"""A single Apache Kafka node on loopback, with its data in a folder of its own."""

import base64
import secrets
import signal
import socket
import subprocess
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import SecretStr

from infra.java import find_java
from infra.processes import LOOPBACK, Child, free_port
from schemas.errors import UnreachableError, UsageError
from schemas.kafka import Cluster
from schemas.settings import Settings

_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "CLIENTS",
    "sasl.enabled.mechanisms": "PLAIN",
    "sasl.mechanism.inter.broker.protocol": "PLAIN",
    "sasl.mechanism.controller.protocol": "PLAIN",
    "log.dirs": "data",
    "auto.create.topics.enable": "false",
    # With no replica, only the disk keeps what the slot has let go.
    "log.flush.interval.messages": 1,
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "log.cleaner.dedupe.buffer.size": 16 << 20,
    "broker.heartbeat.interval.ms": 500,
    # After a kill, the node cannot register again until its old session has run out.
    "broker.session.timeout.ms": 3000,
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
}
_USER = "walbrook"
_JAVA_OPTIONS = ("-Xmx1g", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")


def node_folder(state: Path) -> Path:
    return state / "kafka"


def stored_address(state: Path) -> str | None:
    """Where the node listens, or last did."""
    path = node_folder(state) / "address"
    return path.read_text() if path.exists() else None


def running_address(state: Path) -> str | None:
    """Only the lock tells: after the node has gone, its port may belong to any program."""
    address = stored_address(state)
    try:
        if address:
            _lock(state).acquire().lock.release()
    except Timeout:
        return address
    return None


def password_file(state: Path) -> Path:
    return node_folder(state) / "password"


def with_login(settings: Settings, address: str, *, by_reference: bool = False) -> Settings:
    """With the password of the state folder's node, if that is what listens at the address."""
    path = password_file(settings.state_folder)
    if address != running_address(settings.state_folder) or not path.exists():
        return settings
    login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": _USER}
    login["sasl.password"] = f"${{file:{path}}}" if by_reference else path.read_text()
    options = settings.kafka_options | {name: SecretStr(value) for name, value in login.items()}
    return settings.model_copy(update={"kafka_options": options})


def cluster_at(address: str, settings: Settings) -> Cluster:
    return Cluster.at(address, with_login(settings, address))


def _lock(state: Path) -> FileLock:
    return FileLock(node_folder(state) / "lock", timeout=0)


class KafkaNode:
    def __init__(self, state: Path, jars: Path, *, is_open: bool = False) -> None:
        """Any user of the machine can reach loopback, so it asks for a password unless it `is_open`."""
        folder = node_folder(state)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(_lock(state).acquire(timeout=1))
            except Timeout:
                raise UsageError(f"Another Walbrook is using {state}: stop it, or give another --name.") from None
            # The same port lets an apply job that runs apart carry on.
            self._port = free_port(int((stored_address(state) or ":0").rpartition(":")[2]))
            self.address = f"{LOOPBACK}:{self._port}"
            self._configure(folder, None if is_open else _password(state))
            java = [find_java(), *_JAVA_OPTIONS, "-cp", f"{jars}/*"]
            if not (folder / "data").exists():
                _format(folder, java, state / "kafka.log")
            command = [*java, "kafka.Kafka", "server.properties"]
            # All is on disk, and a slow shutdown would be in the way of the next run.
            self.child = Child("Kafka", command, state / "kafka.log", when_orphaned=signal.SIGKILL, cwd=folder)
            stack.enter_context(closing(self.child))
            self.child.wait_until(self._is_listening)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def _configure(self, folder: Path, password: str | None) -> None:
        controller = f"{LOOPBACK}:{free_port()}"
        protocol = "SASL_PLAINTEXT" if password else "PLAINTEXT"
        properties = _PROPERTIES | {
            "listeners": f"CLIENTS://{self.address},CONTROLLER://{controller}",
            "listener.security.protocol.map": f"CLIENTS:{protocol},CONTROLLER:{protocol}",
            "controller.quorum.voters": f"1@{controller}",
        }
        if password:
            login = f'username="{_USER}" password="{password}" user_{_USER}="{password}"'
            module = f"org.apache.kafka.common.security.plain.PlainLoginModule required {login};"
            properties |= {f"listener.name.{name}.plain.sasl.jaas.config": module for name in ("clients", "controller")}
        (folder / "server.properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        (folder / "address").write_text(self.address)

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self._port)) == 0


def _password(state: Path) -> str:
    """It outlasts a start, as the port does. The folder keeps other users out."""
    path = password_file(state)
    if not (path.exists() and path.read_text()):
        path.write_text(secrets.token_hex(16))
    return path.read_text()


def _format(folder: Path, java: list[str], log: Path) -> None:
    """Beside the real place, so that an interrupted format leaves no half of a node."""
    cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
    draft = folder / f"draft-{cluster}"
    draft.mkdir()
    tool = ["-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format", f"--cluster-id={cluster}"]
    with log.open("ab") as output:
        done = subprocess.run([*java, *tool, "--config=../server.properties"], cwd=draft, stdout=output, stderr=output)
    if done.returncode:
        raise UnreachableError(f"Kafka could not format {folder}: see {log}.")
    (draft / "data").rename(folder / "data")
    draft.rmdir()
