"""The replication connection: slots, the stream, and the status that moves the slot.

Routine status reports `flush` as 0, which leaves the slot where it is and lets the server judge a shutdown by
`write`. Only `confirm` reports a real `flush`. Status comes from a thread of its own, so that a reader that waits for
Kafka is not taken for dead.
"""

import struct
import threading
import time
from contextlib import suppress

import psycopg
from psycopg import sql

from producer.pgoutput import POSTGRES_EPOCH_MICROS, Messages, Scanner
from producer.postgres import Connection, codec_of, drain_copy_data, run_until_stopped, wait_for_data
from schemas.errors import UnreachableError
from schemas.lsn import Lsn, format_lsn, parse_lsn

READ_BYTES = 4 << 20
_STATUS_SECONDS = 0.5
# The server sends each message with a system call, which is much cheaper while our socket is filling than when
# each one wakes us.
_FILL_SECONDS = 0.01


def create_slot(connection: Connection, name: str, stop: threading.Event, *, for_snapshot: bool) -> tuple[Lsn, str]:
    """Waits for open writers. Gives the consistent point, and the snapshot that shows every commit before it."""
    command = "TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT" if for_snapshot else "LOGICAL pgoutput NOEXPORT_SNAPSHOT"
    statement = sql.SQL("CREATE_REPLICATION_SLOT {} {}").format(sql.Identifier(name), sql.SQL(command))
    result = run_until_stopped(connection, statement, stop)
    point, snapshot = ((result.get_value(0, column) or b"").decode() for column in (1, 2))
    return parse_lsn(point), snapshot


class ReplicationStream:
    def __init__(self, connection: Connection, slot: str, publication: str, start: Lsn, stop: threading.Event) -> None:
        self._connection = connection
        self._stop = stop
        self._scanner = Scanner(start)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # The replication grammar has no E'' strings, which sql.Literal would use for a backslash.
        names = sql.Identifier(publication).as_string(connection).replace("'", "''")
        command = sql.SQL("START_REPLICATION SLOT {} LOGICAL {} (proto_version '1', publication_names '{}')").format(
            sql.Identifier(slot), sql.SQL(format_lsn(start)), sql.SQL(names)
        )
        if codec := codec_of(connection):
            connection.execute("set client_encoding = SQL_ASCII")  # which converts nothing
        run_until_stopped(connection, command.as_string().encode(codec or "utf-8"), stop)
        self._reporter = threading.Thread(target=self._report_routinely, name="status", daemon=True)
        self._reporter.start()

    def read(self, until: float) -> Messages:
        """What arrives before `until` on the monotonic clock, or `READ_BYTES` of it."""
        text, ends = bytearray(), list[int]()
        while True:
            count = len(ends)
            with self._lock:
                if not drain_copy_data(self._connection, text, ends, READ_BYTES):
                    raise UnreachableError("PostgreSQL ended the stream, as it does when it shuts down.")
            remaining = until - time.monotonic()
            if len(text) >= READ_BYTES or remaining <= 0 or self._stop.is_set():
                return self._scanner.scan(text, ends)
            if len(ends) > count:
                time.sleep(min(_FILL_SECONDS, remaining))
            else:
                wait_for_data(self._connection, min(remaining, _STATUS_SECONDS))

    def confirm(self, lsn: Lsn) -> None:
        self._report(lsn)

    def close(self) -> None:
        self._closed.set()
        self._reporter.join()

    def _report(self, flushed: Lsn) -> None:
        clock = time.time_ns() // 1000 - POSTGRES_EPOCH_MICROS
        with self._lock:
            pgconn = self._connection.pgconn
            pgconn.put_copy_data(struct.pack(">cQQQq?", b"r", self._scanner.position, flushed, flushed, clock, False))
            pgconn.flush()

    def _report_routinely(self) -> None:
        # The reader meets a broken connection too, and reports it.
        with suppress(psycopg.OperationalError):
            while not self._closed.wait(_STATUS_SECONDS):
                self._report(0)
