"""Finds lake versions that equal the source under one snapshot, while writes go on and without holding the stream.

The snapshot is taken when it shows every transaction that was sent so far. The stream is then cut just before the
first transaction that the snapshot does not show, and pins make the lake commit exactly that cut. Transactions become
visible in nearly the order of their commits, but not quite: so the stream is watched up to a barrier past the
snapshot, and if a later transaction turns out to be visible, it all starts over.
"""

import queue
import threading
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np
import psycopg

from producer.catalog import Snapshot
from producer.follower import Follower
from producer.pgoutput import KIND, LSN, OID, TRUNCATE, XID, Messages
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
    snapshot: Snapshot
    exported: str
    barrier: Lsn
    is_cut_due: bool = False
    cut: Cut | None = None
    is_proved: bool = False
    pins: dict[int, Pin] = field(default_factory=dict)  # until the lake has reached them
    subjects: dict[int, Subject] = field(default_factory=dict)


class Pins:
    """Serves one request at a time, in the stream's thread."""

    def __init__(self, requests: queue.Queue[PinRequest], registry: Registry) -> None:
        self._requests = requests
        self._registry = registry
        self._attempt: _Attempt | None = None
        self._stored: dict[str, Pin] = {}

    def inspect(self, messages: Messages) -> Messages | None:
        """Call before the messages are sent. If the cut must fall among them, gives them with it as their boundary."""
        attempt = self._attempt
        if attempt is None or attempt.is_proved:
            return None
        rows, hidden = messages.rows, attempt.snapshot.hides(messages.rows[:, XID])
        first_hidden = 0 if attempt.cut else int(hidden.argmax()) if hidden.any() else len(rows)
        heaps = [oid for oid, each in self._registry.by_heap.items() if each.table.oid in attempt.request.tables]
        late = rows[first_hidden:][~hidden[first_hidden:]]
        if (np.isin(late[:, OID], heaps) | (late[:, KIND] == TRUNCATE)).any():
            self.close()
            return None
        attempt.is_proved = (messages.position or 0) >= attempt.barrier
        attempt.is_cut_due = attempt.cut is None and (attempt.is_proved or first_hidden < len(rows))
        if attempt.is_cut_due and first_hidden < len(rows):
            return replace(messages, complete=first_hidden, position=int(rows[first_hidden, LSN]))
        return messages if attempt.is_cut_due else None

    def records(self, cut: Cut, control: ControlState) -> dict[str, Pin]:
        """Call once the followers are sealed for this cut."""
        attempt = self._attempt
        if attempt and attempt.is_cut_due:
            attempt.cut, attempt.is_cut_due = cut, False
            for oid in attempt.request.tables:
                follower = self._registry.followers.get(oid)
                if follower and not follower.position.held and _is_flowing(follower, control):
                    attempt.pins[oid] = Pin(follower.table, follower.position)
                    attempt.subjects[oid] = Subject(
                        follower.source, follower.types, follower.table.shape, follower.builder.dialect, "", 0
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
        for oid, pin in list(attempt.pins.items()):
            follower, ack = self._registry.followers.get(oid), control.acks.get(oid)
            if not (follower and follower.table.generation == pin.table.generation and _is_flowing(follower, control)):
                del attempt.pins[oid], attempt.subjects[oid]
            elif is_seen and ack and ack.version is not None and ack.cut == pin.position.cut:
                del attempt.pins[oid]
                attempt.subjects[oid] = replace(attempt.subjects[oid], path=ack.path, version=ack.version)
        return {f"pin/{oid}": pin for oid, pin in attempt.pins.items()}

    def advance(self, control: ControlState) -> None:
        """Call when the catalog has been read after every transaction that was sent."""
        if attempt := self._attempt:
            outcome = attempt.request.outcome
            if outcome.cancelled() or (attempt.cut and attempt.is_proved and not self._wanted(control)):
                self._attempt = None
                if outcome.set_running_or_notify_cancel() and attempt.cut:
                    outcome.set_result(Pinned(attempt.cut.lsn, attempt.exported, attempt.subjects))
        elif not self._requests.empty():
            self._begin(self._requests.get())

    def _begin(self, request: PinRequest) -> None:
        connection = request.connection
        with request.lock:
            if request.outcome.cancelled():
                return
            try:
                connection.rollback()
                connection.execute("begin isolation level repeatable read, read only")
                snapshot, exported = one_row(connection, "select pg_current_snapshot()::text, pg_export_snapshot()")
            except psycopg.Error as error:
                request.outcome.set_exception(error)
                return
        self._attempt = _Attempt(request, Snapshot.parse(snapshot), exported, barrier=0)
        self._attempt.barrier = self._registry.fresh_barrier()

    def close(self) -> None:
        """Gives the request back, for another attempt."""
        if self._attempt:
            self._requests.put(self._attempt.request)
        self._attempt = None


def _is_flowing(follower: Follower, control: ControlState) -> bool:
    return state_of(follower.table, control) is TableState.STREAMING
