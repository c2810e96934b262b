"""Reads tables under one snapshot, over several connections, without ever holding up a migration.

A table is locked for one short range at a time. If someone waits for that lock all the same, the read is cancelled.
"""

import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import psycopg
from psycopg import errors, sql

from producer.postgres import Connection, StalledError, StoppingError, connect, drain_copy_data, one_row, wait_for_data
from producer.source import Name
from schemas.settings import Settings

_LOOK_SECONDS = 0.25
# A cancel does not reach a session that waits for a slow network, so that one is ended.
_GIVE_WAY = """
select case when waitstart < now() - interval '1 s' then pg_terminate_backend(reader) else pg_cancel_backend(reader) end
from pg_locks, unnest(pg_blocking_pids(pid)) reader
where not granted and mode = 'AccessExclusiveLock' and waitstart < now() - interval '250 ms' and reader = any(%s::int[])
  and reader in (select pid from pg_locks held where held.granted and held.relation = pg_locks.relation)
"""


class GaveWayError(Exception):
    """Someone else has or wants the table's lock. The read can be tried again."""


class SnapshotReaders:
    def __init__(self, settings: Settings, snapshot: str | None) -> None:
        """With no snapshot, each connection has its own."""
        self._idle = queue.SimpleQueue[Connection]()
        self._closed = threading.Event()
        self._failure: psycopg.Error | None = None
        with ExitStack() as stack:
            watcher, *readers = (
                stack.enter_context(closing(connect(settings.dsn, settings.stall_timeout)))
                for _ in range(settings.copy_connections + 1)
            )
            for reader in readers:
                # A range must not scan the whole table, whatever the statistics say, or take more processes.
                reader.execute("set enable_seqscan = off; set max_parallel_workers_per_gather = 0")
                reader.execute("set lock_timeout = '1s'")
                reader.execute("begin isolation level repeatable read, read only")
                if snapshot:
                    reader.execute(sql.SQL("set transaction snapshot {}").format(snapshot))
                reader.execute("savepoint unlocked")
                self._idle.put(reader)
            self._readers = readers
            pids = [reader.info.backend_pid for reader in readers]
            thread = threading.Thread(target=self._watch, args=(watcher, pids), name="locks", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._closed.set)
            self._stack = stack.pop_all()

    @contextmanager
    def reading(self, heap: Name | None = None) -> Iterator[Connection]:
        """A connection that has the heap's lock, and gives up all locks afterwards."""
        if self._failure:
            raise self._failure
        connection = self._idle.get()
        try:
            if heap:
                lock_table(connection, heap)
            yield connection
        except errors.LockNotAvailable, errors.QueryCanceled:
            raise GaveWayError from None
        except StalledError, StoppingError:
            connection.close()
            raise
        finally:
            try:
                _unlock(connection)
            finally:
                self._idle.put(connection)

    @property
    def is_broken(self) -> bool:
        return self._failure is not None or any(reader.closed for reader in self._readers)

    def close(self) -> None:
        self._stack.close()

    def _watch(self, watcher: Connection, pids: list[int]) -> None:
        try:
            while not self._closed.wait(_LOOK_SECONDS):
                watcher.execute(_GIVE_WAY, [pids])
        except psycopg.Error as error:
            self._failure = error


def lock_table(connection: Connection, heap: Name) -> None:
    connection.execute(sql.SQL("lock table only {} in access share mode").format(heap.identifier))
    if one_row(connection, "select %s::regclass::oid", [heap.identifier.as_string()])[0] != heap.oid:
        raise errors.UndefinedTable(f"{heap} was renamed")


def _unlock(connection: Connection) -> None:
    with suppress(errors.QueryCanceled):
        is_copying = connection.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE
        while is_copying and drain_copy_data(connection, bytearray(), [], 1 << 20):
            wait_for_data(connection, 0.01)
    # A cancel that was meant for the read may hit this.
    while not connection.closed:
        with suppress(errors.QueryCanceled):
            connection.execute("rollback to unlocked")
            return
