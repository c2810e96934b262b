"""The replication stream, and the status that moves the slot.

Routine status reports `flush` as 0, which leaves the slot where it is. Only `confirm` reports a real `flush`. Status
comes from a thread of its own, so that a reader that waits for Kafka is not taken for dead.

A server that shuts down first ends its ordinary connections, and then waits until we have read all of its WAL. So that
thread also watches an idle ordinary connection, and hangs up the stream as soon as that ends.
"""

import os
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

import psycopg
from psycopg import sql

from producer.pgoutput import POSTGRES_EPOCH_MICROS, Messages, Scanner
from producer.postgres import Connection, codec_of, connect, drain_copy_data, run_until_stopped, wait_for_data
from producer.spool import PLUGIN_OPTIONS, Spool
from producer.spooled_transaction import Batch
from producer.subtransactions import rolled_back
from schemas.lsn import Lsn, format_lsn
from schemas.settings import Settings

READ_BYTES = 4 << 20
_STATUS_SECONDS = 0.5
# The server sends each message with a system call, which is much cheaper while our socket is filling than when
# each one wakes us.
_FILL_SECONDS = 0.01
# The server then frees the slot of a reader that has gone silent, and answers in time even while it is busy.
_LIMIT_TIMEOUT = """
select set_config(name, least(nullif(setting::int, 0), {})::text, false)
from pg_settings where name = 'wal_sender_timeout'
"""


class ReplicationStream:
    def __init__(self, settings: Settings, ordinary: Connection, start: Lsn, stop: threading.Event) -> None:
        """`ordinary` is a connection of the thread that will call `read`."""
        self._spool = Spool(settings.state_folder, READ_BYTES, partial(rolled_back, ordinary))
        self._batches: Iterator[Batch] = iter(())
        self._stop = stop
        self._scanner = Scanner(start)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        with ExitStack() as stack:
            stack.callback(self._spool.close)
            self._canary = stack.enter_context(closing(connect(settings.dsn, settings.stall_timeout)))
            self._connection = connect(settings.dsn, settings.stall_timeout, replication=True)
            stack.enter_context(closing(self._connection))
            self._socket = stack.enter_context(socket.socket(fileno=os.dup(self._connection.fileno())))
            self._begin(settings, start)
            reporter = threading.Thread(target=self._report_routinely, name="status", daemon=True)
            reporter.start()
            stack.callback(reporter.join)
            stack.callback(self._closed.set)
            self._stack = stack.pop_all()

    def _begin(self, settings: Settings, start: Lsn) -> None:
        connection = self._connection
        connection.execute(sql.SQL(_LIMIT_TIMEOUT).format(int(1000 * settings.stall_timeout)))
        # The replication grammar has no E'' strings, which sql.Literal would use for a backslash.
        names = sql.Identifier(settings.publication_name).as_string(connection).replace("'", "''")
        command = sql.SQL("START_REPLICATION SLOT {} LOGICAL {} ({}, publication_names '{}')").format(
            sql.Identifier(settings.slot_name), sql.SQL(format_lsn(start)), sql.SQL(PLUGIN_OPTIONS), sql.SQL(names)
        )
        if codec := codec_of(connection):
            connection.execute("set client_encoding = SQL_ASCII")  # which converts nothing
        run_until_stopped(connection, command.as_string().encode(codec or "utf-8"), self._stop)

    def read(self, until: float) -> Messages:
        """What arrives before `until` on the monotonic clock, or `READ_BYTES` of it."""
        if batch := next(self._batches, None):
            return self._scanner.scan(*batch)
        text, ends = bytearray(), list[int]()
        while True:
            count = len(ends)
            with self._lock:
                if not drain_copy_data(self._connection, text, ends, READ_BYTES):
                    raise psycopg.OperationalError("it ended the stream, as it does when it shuts down")
            remaining = until - time.monotonic()
            if len(text) >= READ_BYTES or remaining <= 0 or self._stop.is_set():
                self._batches = self._spool.batches(text, ends)
                return self._scanner.scan(*next(self._batches))
            if len(ends) > count:
                time.sleep(min(_FILL_SECONDS, remaining))
            else:
                wait_for_data(self._connection, min(remaining, _STATUS_SECONDS))

    def confirm(self, lsn: Lsn) -> None:
        self._report(lsn)

    def close(self) -> None:
        self._stack.close()

    def _report(self, flushed: Lsn) -> None:
        """It asks for a reply, so that silence means a stall."""
        clock = time.time_ns() // 1000 - POSTGRES_EPOCH_MICROS
        with self._lock:
            pgconn = self._connection.pgconn
            pgconn.put_copy_data(struct.pack(">cQQQq?", b"r", self._scanner.position, flushed, flushed, clock, True))
            pgconn.flush()

    def _report_routinely(self) -> None:
        try:
            while not self._closed.wait(_STATUS_SECONDS):
                self._report(0)
                while select.select([self._canary], [], [], 0)[0]:
                    self._canary.pgconn.consume_input()
        except psycopg.OperationalError:
            # The reader then meets the end, and reports it.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
