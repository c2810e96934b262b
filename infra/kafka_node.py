"""A single Apache Kafka node on loopback, with its data in a folder of its own."""

import base64
import signal
import socket
import subprocess
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

from filelock import FileLock, Timeout

from infra.java import find_java
from infra.processes import LOOPBACK, Child, free_port
from schemas.errors import UnreachableError, UsageError

_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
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


def _lock(state: Path) -> FileLock:
    return FileLock(node_folder(state) / "lock", timeout=0)


class KafkaNode:
    def __init__(self, state: Path, jars: Path) -> None:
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
            self._configure(folder)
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

    def _configure(self, folder: Path) -> None:
        controller = f"{LOOPBACK}:{free_port()}"
        properties = _PROPERTIES | {
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "controller.quorum.voters": f"1@{controller}",
        }
        (folder / "server.properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        (folder / "address").write_text(self.address)

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self._port)) == 0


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
