"""Connections to the source, and its errors as sentences that hold no password."""

import re
import select
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import psycopg
from psycopg import pq, sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq.abc import PGresult

from producer.encoding.charsets import stored_codec
from schemas.errors import UsageError
from schemas.lsn import Lsn, parse_lsn
from schemas.problems import Code, Problem

# These shape the text of values, or would cut off a long copy, whatever the database's defaults are.
_SESSION = {
    "DateStyle": "ISO,MDY",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "extra_float_digits": "3",
    "row_security": "off",
    "search_path": "pg_catalog",
    "quote_all_identifiers": "off",
    "standard_conforming_strings": "on",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "default_transaction_isolation": "read committed",
    "default_transaction_read_only": "off",
    "synchronous_commit": "local",
    "jit": "off",
    # So that the server frees the locks and the snapshot of a machine that has died.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "4",
}
_DEFAULTS = {
    "application_name": "walbrook",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
}
_ROW_ERROR_CLASSES = ("22", "23", "2F", "38", "39", "54", "P0")
LOCK_TIMEOUT = "1200ms"  # for DDL. Just over the default deadlock_timeout, after which an autovacuum gives way
_REFUSALS = ("password", "does not exist", "pg_hba.conf", "permission denied", "not permitted", "must be superuser")
_LIMITS = ("too many", "connection slots", "max_wal_senders")


class StoppingError(Exception):
    """Unwinds work that was asked to stop."""


class StalledError(psycopg.OperationalError):
    pass


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Gives up on a silent server. TCP's keepalives do not: a proxy or a frozen server still answers those."""

    patience = 60.0
    silence = 0.0

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.patience)
        except psycopg.Error:
            if self.info.transaction_status == pq.TransactionStatus.ACTIVE:
                self.close()
                raise self.stalled() from None
            raise

    def stalled(self) -> StalledError:
        return StalledError(f"no answer for {self.patience:g} s")


def _parse(dsn: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(dsn)
    except psycopg.Error:
        raise UsageError(
            "--source is no PostgreSQL connection string: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with special characters percent-encoded, or key=value pairs with 'quotes' around spaces."
        ) from None
    # An unescaped @ or / puts the rest of a password where libpq's messages would quote it.
    if any("@" in str(given.get(part, "")).lstrip("@") for part in ("host", "port", "dbname")) and "://" in dsn:
        raise UsageError("--source has a stray @: in a password, write @ as %40 and / as %2F.")
    return given


def public_dsn(dsn: str) -> str:
    """The parts of a connection string that name the database, and none that is secret."""
    given = _parse(dsn)
    return make_conninfo(**{key: given[key] for key in ("service", "host", "port", "dbname", "user") if key in given})


def connect(dsn: str, patience: float = Connection.patience, *, replication: bool = False) -> Connection:
    given = _parse(dsn)
    parameters: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8"}
    if replication:
        parameters["replication"] = "database"
    try:
        connection = Connection.connect(autocommit=True, prepare_threshold=None if replication else 5, **parameters)
    except psycopg.OperationalError as error:
        raise _login_problem(error, f"{given.get('host', 'localhost')}:{given.get('port', 5432)}").error() from None
    connection.patience = patience
    # Not startup options: libpq's own variables, such as PGTZ, would win over those.
    connection.execute(
        sql.SQL("select {}").format(
            sql.SQL(", ").join(
                sql.SQL("pg_catalog.set_config({}, {}, false)").format(name, value) for name, value in _SESSION.items()
            )
        )
    )
    return connection


def _login_problem(error: psycopg.Error, where: str) -> Problem:
    cause = first_line(error).rpartition("failed: ")[2].removeprefix("FATAL:").strip()
    if "no password supplied" in cause:
        return Problem(Code.SOURCE_REFUSES, "PostgreSQL asks for a password", "give it in --source, or in PGPASSWORD.")
    if "certificate" in cause or "does not support SSL" in cause:
        return Problem(
            Code.SOURCE_REFUSES, f"TLS with PostgreSQL failed ({cause})", "correct the ssl parts of --source."
        )
    if any(refusal in cause for refusal in _REFUSALS):
        remedy = "correct --source, or the role; `walbrook check` gives the SQL for a missing right."
        return Problem(Code.SOURCE_REFUSES, f"PostgreSQL refuses the login ({cause})", remedy)
    if any(limit in cause for limit in _LIMITS):
        return Problem(Code.SOURCE_EXHAUSTED, f"PostgreSQL is at a limit ({cause})", "free some, or raise the limit.")
    cause = f"Cannot reach PostgreSQL at {where} ({cause})"
    return Problem(Code.SOURCE_UNREACHABLE, cause, "start it, or correct --source.")


def codec_of(connection: Connection) -> str | None:
    return stored_codec(connection.info.parameter_status("server_encoding") or "")


def text_encoding(codec: str | None) -> sql.Composable:
    """That in which the stream and COPY give text."""
    return sql.SQL("pg_catalog.getdatabaseencoding()" if codec else "'UTF8'")


def copy_query(select: sql.Composable, codec: str | None) -> sql.Composable:
    return sql.SQL("copy ({}) to stdout" + (" (encoding 'SQL_ASCII')" if codec else "")).format(select)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].strip().rstrip(".") or type(error).__name__


def is_about_a_row(error: Exception) -> TypeGuard[psycopg.Error]:
    """Whether an expression failed on some value."""
    return isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith(_ROW_ERROR_CLASSES)


def is_outage(error: psycopg.Error) -> bool:
    """Whether the same query may work on a new connection."""
    return isinstance(error, psycopg.OperationalError) and not is_about_a_row(error)


def without_values(error: psycopg.Error) -> str:
    """An error that arose from a row may quote it, and the row may be private."""
    is_about_the_query = (error.sqlstate or "").startswith(("42", "0A", "25", "3F", "57"))
    return first_line(error) if is_about_the_query else re.sub(r"(?<=.)(?=[A-Z])", " ", type(error).__name__).lower()


def one_row(connection: Connection, query: Any, parameters: Any = None) -> tuple[Any, ...]:
    return connection.execute(query, parameters).fetchall()[0]


def barrier(connection: Connection) -> Lsn:
    """A position past every commit so far, which the stream is sure to reach because this commit flushes it."""
    return parse_lsn(one_row(connection, "select pg_logical_emit_message(true, 'walbrook', '')::text")[0])


def run_until_stopped(
    connection: Connection,
    command: sql.Composable | bytes,
    stop: threading.Event,
    is_at_work: Callable[[], bool] = lambda: False,
) -> PGresult:
    """Runs a command that may wait for long, or begin a copy. psycopg's cursors allow neither."""
    pgconn, connection.silence = connection.pgconn, 0
    pgconn.send_query(command if isinstance(command, bytes) else command.as_bytes(connection))
    while pgconn.flush() or pgconn.is_busy():
        if stop.is_set():
            connection.cancel_safe(timeout=2)
            raise StoppingError
        wait_for_data(connection, 0.1)
        pgconn.consume_input()
        if connection.silence > 0.5 and is_at_work():
            connection.silence = 0
    result = pgconn.get_result()
    assert result is not None
    if result.status not in (pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH):
        finish_command(connection, result)
    return result


def finish_command(connection: Connection, result: PGresult | None = None) -> None:
    """Takes the last results of a command, and raises its error if it had one."""
    results = [*([result] if result else []), *iter(connection.pgconn.get_result, None)]
    for each in results:
        if each.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(each)


def drain_copy_data(connection: Connection, text: bytearray, ends: list[int], limit: int) -> bool:
    """Appends the messages that have arrived, up to about `limit` bytes. False once the server has ended the copy."""
    pgconn = connection.pgconn
    take, note_end, size = pgconn.get_copy_data, ends.append, len(text)
    just_read, size_before = False, size
    while size < limit:
        count, data = take(1)
        if count > 0:
            text += data
            size += count
            note_end(size)
            just_read = False
        elif count < 0:
            finish_command(connection)
            return False
        elif just_read:
            break
        else:
            pgconn.consume_input()
            just_read = True
    if size > size_before:
        connection.silence = 0
    return True


def wait_for_data(connection: Connection, seconds: float) -> None:
    """Only waiting counts as silence, so a reader that was busy or frozen does not blame the server."""
    if not select.select([connection.pgconn.socket], [], [], seconds)[0]:
        connection.silence += seconds
        if connection.silence > connection.patience:
            raise connection.stalled()


def copy_out(
    connection: Connection, query: sql.Composable, batch_bytes: int, stop: threading.Event
) -> Iterator[tuple[bytearray, int]]:
    """The lines of a COPY in batches, each with their number."""
    run_until_stopped(connection, query, stop)
    text, ends, more = bytearray(), list[int](), True
    while more:
        if stop.is_set():
            raise StoppingError
        more = drain_copy_data(connection, text, ends, batch_bytes)
        if len(text) >= batch_bytes or (ends and not more):
            yield text, len(ends)
            text, ends = bytearray(), []
        elif more:
            wait_for_data(connection, 0.1)
