"""Finds the place in the stream at which a snapshot of the source is exactly true, while writes go on.

The snapshot is taken when it shows every transaction that was sent so far. The place is just before the first one that
it does not show. Transactions become visible in nearly the order of their commits, but not quite: so the stream must be
seen up to a barrier past the snapshot, and if a later transaction turns out to be visible, it all starts over.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from producer.catalog import Snapshot
from producer.pgoutput import KIND, LSN, OID, TRUNCATE, XID, Messages
from producer.postgres import Connection, connect, one_row
from producer.registry import Registry
from schemas.lsn import Lsn
from schemas.settings import Settings

_TAKE = "select pg_current_snapshot()::text, (extract(epoch from now()) * 1000000)::int8"


@dataclass(frozen=True)
class View:
    """One snapshot."""

    connection: Connection
    snapshot: Snapshot
    taken_at: int  # in microseconds since 1970
    tables: Collection[int]  # for which it must be true


class Aligner:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings = settings
        self._registry = registry
        self._connection: Connection | None = None
        self._barrier: Lsn = 0
        self.view: View | None = None

    def take_view(self, tables: Collection[int]) -> View:
        connection = self._connection = self._connection or connect(self._settings.dsn, self._settings.stall_timeout)
        connection.execute("begin isolation level repeatable read, read only")
        snapshot, taken_at = one_row(connection, _TAKE)
        self.view = View(connection, Snapshot.parse(snapshot), taken_at, tables)
        return self.view

    def begin(self, tables: Collection[int]) -> View:
        """Call when the catalog has been read after every transaction that was sent."""
        view = self.take_view(tables)
        self._barrier = self._registry.fresh_barrier()
        return view

    def inspect(self, messages: Messages) -> Messages | None:
        """Call before the messages are sent. If the place is among them, gives them with it as their boundary."""
        if (view := self.view) is None:
            return None
        rows, hidden = messages.rows, view.snapshot.hides(messages.rows[:, XID])
        is_past = max(messages.position or 0, *rows[-1:, LSN].tolist(), 0) >= self._barrier
        if not hidden.any():
            return messages if is_past else None
        first, followers = int(hidden.argmax()), self._registry.followers
        heaps = [heap for key in view.tables if key in followers for heap in followers[key].heaps]
        late = rows[first:][~hidden[first:]]
        if is_past and not (np.isin(late[:, OID], heaps) | (late[:, KIND] == TRUNCATE)).any():
            return replace(messages, complete=first, position=int(rows[first, LSN]))
        self.end()
        return None

    def end(self) -> None:
        if self.view:
            self.view.connection.rollback()
        self.view = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self.view = None
