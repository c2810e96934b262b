"""Connections to the source, and its errors as sentences that hold no password."""

import select
import threading
from typing import Any, TypeAlias

import psycopg
from psycopg import pq, sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq.abc import PGresult

from producer.encoding.charsets import stored_codec
from schemas.errors import UnreachableError, UsageError
from schemas.lsn import Lsn, parse_lsn

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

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
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "default_transaction_isolation": "read committed",
    "default_transaction_read_only": "off",
    "synchronous_commit": "local",
    "jit": "off",
}
_DEFAULTS = {
    "application_name": "walbrook",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
}
_REFUSALS = ("password", "does not exist", "pg_hba.conf", "permission denied", "not permitted", "must be superuser")


class StoppingError(Exception):
    """Unwinds work that was asked to stop."""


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


def connect(dsn: str, *, replication: bool = False) -> Connection:
    given = _parse(dsn)
    parameters: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8"}
    if replication:
        parameters["replication"] = "database"
    try:
        connection = psycopg.connect(autocommit=True, prepare_threshold=None if replication else 5, **parameters)
    except psycopg.OperationalError as error:
        cause = first_line(error).rpartition("failed: ")[2].removeprefix("FATAL:").strip()
        if "no password supplied" in cause:
            raise UsageError("PostgreSQL asks for a password: give it in --source, or in PGPASSWORD.") from None
        if any(refusal in cause for refusal in _REFUSALS):
            raise UsageError(f"PostgreSQL refuses the login ({cause}): correct --source, or the role.") from None
        where = f"{given.get('host', 'localhost')}:{given.get('port', 5432)}"
        raise UnreachableError(
            f"Cannot reach PostgreSQL at {where} ({cause}): start it, or correct --source."
        ) from None
    # Not startup options: libpq's own variables, such as PGTZ, would win over those.
    connection.execute(
        sql.SQL("select {}").format(
            sql.SQL(", ").join(
                sql.SQL("pg_catalog.set_config({}, {}, false)").format(name, value) for name, value in _SESSION.items()
            )
        )
    )
    return connection


def codec_of(connection: Connection) -> str | None:
    return stored_codec(connection.info.parameter_status("server_encoding") or "")


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].strip().rstrip(".") or type(error).__name__


def one_row(connection: Connection, query: Any, parameters: Any = None) -> tuple[Any, ...]:
    return connection.execute(query, parameters).fetchall()[0]


def barrier(connection: Connection) -> Lsn:
    """A position past every commit so far, which the stream is sure to reach because this commit flushes it."""
    return parse_lsn(one_row(connection, "select pg_logical_emit_message(true, 'walbrook', '')::text")[0])


def run_until_stopped(connection: Connection, command: sql.Composable | bytes, stop: threading.Event) -> PGresult:
    """Runs a command that may wait for long, or begin a copy. psycopg's cursors allow neither."""
    pgconn = connection.pgconn
    pgconn.send_query(command if isinstance(command, bytes) else command.as_bytes(connection))
    while pgconn.flush() or pgconn.is_busy():
        if stop.is_set():
            connection.cancel_safe()
            raise StoppingError
        select.select([pgconn.socket], [], [], 0.1)
        pgconn.consume_input()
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
    just_read = False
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
    return True


def wait_for_data(connection: Connection, seconds: float) -> bool:
    return bool(select.select([connection.pgconn.socket], [], [], max(0.0, seconds))[0])
