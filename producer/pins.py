"""Finds lake versions that equal the source under one snapshot, while writes go on and without holding the stream.

The stream is cut just where the snapshot is true (alignment.py), and pins make the lake commit exactly that cut.
"""

import queue
import threading
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import psycopg
from psycopg import sql

from producer.alignment import View
from producer.follower import Follower
from producer.postgres import Connection, one_row
from producer.progress import state_of
from producer.registry import Registry
from producer.subject import Subject
from schemas.control import Cut, Pin
from schemas.control_state import ControlState
from schemas.lsn import Lsn
from schemas.status import TableState


@dataclass(frozen=True)
class Pinned:
    lsn: Lsn
    snapshot: str  # exported, for as long as the request's connection is open
    subjects: dict[int, Subject]  # without the tables that were not flowing just then


@dataclass
class PinRequest:
    connection: Connection
    tables: Collection[int]
    outcome: Future[Pinned] = field(default_factory=Future)
    # Its caller cancels it, and only then closes the connection.
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _Attempt:
    request: PinRequest
    view: View | None = None
    exported: str = ""
    cut: Cut | None = None
    pins: dict[int, Pin] = field(default_factory=dict)  # until the lake has reached them
    subjects: dict[int, Subject] = field(default_factory=dict)


class Pins:
    """Serves one request at a time, in the stream's thread."""

    def __init__(self, requests: queue.Queue[PinRequest], registry: Registry) -> None:
        self._requests = requests
        self._registry = registry
        self._attempt: _Attempt | None = None
        self._stored: dict[str, Pin] = {}

    @property
    def wanted_tables(self) -> Collection[int] | None:
        """Those of a request that waits for its cut."""
        return self._attempt.request.tables if self._attempt and not self._attempt.cut else None

    def share(self, view: View) -> None:
        """The request's connection keeps the snapshot for as long as its caller needs it."""
        if self._attempt is None or self._attempt.cut:
            return
        attempt, connection = self._attempt, self._attempt.request.connection
        (exported,) = one_row(view.connection, "select pg_export_snapshot()")
        with attempt.request.lock:
            if attempt.request.outcome.cancelled():
                return
            try:
                connection.rollback()
                connection.execute("begin isolation level repeatable read, read only")
                connection.execute(sql.SQL("set transaction snapshot {}").format(exported))
                attempt.view, attempt.exported = view, one_row(connection, "select pg_export_snapshot()")[0]
            except psycopg.Error as error:
                attempt.request.outcome.set_exception(error)
                self._attempt = None

    def records(self, cut: Cut, control: ControlState, view: View | None) -> dict[str, Pin]:
        """Call once the followers are sealed for this cut. `view` is true at it."""
        attempt = self._attempt
        if attempt and view and attempt.view is view:
            attempt.cut = cut
            for key in attempt.request.tables:
                follower = self._registry.followers.get(key)
                if follower and not follower.position.held and _is_flowing(follower, control):
                    attempt.pins[key] = Pin(follower.table, follower.position)
                    attempt.subjects[key] = Subject(
                        follower.source,
                        follower.types,
                        follower.table.shape,
                        follower.builder.dialect,
                        policy=follower.table.policy,
                        condition=follower.ruling.condition,
                    )
        self._stored = self._wanted(control)
        return self._stored

    def is_cut_due(self, control: ControlState) -> bool:
        return self._wanted(control).keys() != self._stored.keys()

    def _wanted(self, control: ControlState) -> dict[str, Pin]:
        attempt = self._attempt
        if attempt is None or attempt.cut is None:
            return {}
        # Before a batch, the apply job looks whether anyone else has touched the lake tables.
        is_seen = control.batch is not None and control.batch.cut >= attempt.cut.number
        reached = {}
        for key, pin in list(attempt.pins.items()):
            follower, ack = self._registry.followers.get(key), control.acks.get(key)
            if not (follower and follower.table.revision == pin.table.revision and _is_flowing(follower, control)):
                del attempt.pins[key], attempt.subjects[key]
            elif is_seen and ack and ack.version is not None and ack.cut == pin.position.cut:
                reached[key] = ack
        # The shards of a lake table get one version.
        behind = {pin.table.path for key, pin in attempt.pins.items() if key not in reached}
        versions = {ack.path: ack.version or 0 for ack in sorted(reached.values(), key=lambda ack: ack.version or 0)}
        for key, ack in reached.items():
            if attempt.pins[key].table.path not in behind:
                del attempt.pins[key]
                attempt.subjects[key] = replace(attempt.subjects[key], path=ack.path, version=versions[ack.path])
        return {f"pin/{key}": pin for key, pin in attempt.pins.items()}

    def advance(self, control: ControlState) -> None:
        if attempt := self._attempt:
            outcome = attempt.request.outcome
            if outcome.cancelled() or (attempt.cut and not self._wanted(control)):
                self._attempt = None
                if outcome.set_running_or_notify_cancel() and attempt.cut:
                    outcome.set_result(Pinned(attempt.cut.lsn, attempt.exported, attempt.subjects))
        elif not self._requests.empty():
            self._attempt = _Attempt(self._requests.get())

    def close(self) -> None:
        """Gives the request back, for another attempt."""
        if self._attempt:
            self._requests.put(self._attempt.request)
        self._attempt = None


def _is_flowing(follower: Follower, control: ControlState) -> bool:
    return state_of(follower.table, control) is TableState.STREAMING
