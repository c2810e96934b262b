"""Finds and makes replication slots."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache

from psycopg import sql

from producer.postgres import Connection, connect, run_until_stopped
from schemas.lsn import Lsn, parse_lsn
from schemas.problems import Code, Problem
from schemas.settings import Settings

BUSY_REMEDY = "stop its reader, which may be a second worker; or give a new pipeline another --name."
_RELEASE_SECONDS = 3
_FAILOVER_VERSION = 170000

_WAITING = """
select maker.state !~ '^idle', wanted.transactionid::text, prepared.gid, prepared.database,
       holder.pid, holder.usename, holder.datname, holder.application_name,
       date_trunc('second', holder.xact_start)::text
from pg_stat_activity maker
left join pg_locks wanted on wanted.pid = maker.pid and not granted and locktype = 'transactionid'
left join pg_stat_activity holder on holder.backend_xid = wanted.transactionid
left join pg_prepared_xacts prepared on prepared.transaction = wanted.transactionid
where maker.pid = %s
"""


@dataclass(frozen=True)
class Slot:
    plugin: str | None
    database: str | None
    reader_pid: int | None
    is_lost: bool
    can_fail_over: bool | None  # None where the server has no such slots
    confirmed: Lsn


def find_slot(connection: Connection, name: str) -> Slot | None:
    row = connection.execute(
        """select plugin, database, active_pid,
                  coalesce(wal_status = 'lost', false) or to_jsonb(s) ->> 'invalidation_reason' is not null,
                  (to_jsonb(s) ->> 'failover')::boolean, coalesce(confirmed_flush_lsn, '0/0')::text
           from pg_replication_slots s where slot_name = %s""",
        [name],
    ).fetchone()
    return Slot(row[0], row[1], row[2], row[3], row[4], parse_lsn(row[5])) if row else None


def idle_slot(connection: Connection, name: str) -> Slot | None:
    """The server takes a moment to notice that a reader has gone."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while (slot := find_slot(connection, name)) and slot.reader_pid:
        if time.monotonic() > deadline:
            cause = f"The slot {name} is in use by PostgreSQL process {slot.reader_pid}"
            raise Problem(Code.SLOT_BUSY, cause, BUSY_REMEDY).error()
        time.sleep(0.1)
    return slot


def create_slot(
    settings: Settings,
    replication: Connection,
    temporary_name: str | None,
    stop: threading.Event,
    on_wait: Callable[[str], None],
) -> tuple[Lsn, str]:
    """Makes the pipeline's slot, or a temporary one. That waits for open writers, which `on_wait` is told of.

    Gives the consistent point, and for a temporary slot the snapshot that shows every commit before it.
    """
    options = "LOGICAL pgoutput NOEXPORT_SNAPSHOT"
    if temporary_name:
        options = "TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"
    elif replication.info.server_version >= _FAILOVER_VERSION:
        options = "LOGICAL pgoutput (SNAPSHOT 'nothing', FAILOVER)"
    name = sql.Identifier(temporary_name or settings.slot_name)
    with ExitStack() as stack:
        onlooker = cache(lambda: stack.enter_context(closing(connect(settings.dsn, settings.stall_timeout))))

        def is_at_work() -> bool:
            is_active, xid, *holder = onlooker().execute(_WAITING, [replication.info.backend_pid]).fetchone() or (0, 0)
            if xid:
                on_wait(_describe_transaction(xid, *holder))
            return bool(is_active)

        command = sql.SQL("CREATE_REPLICATION_SLOT {} {}").format(name, sql.SQL(options))
        result = run_until_stopped(replication, command, stop, is_at_work)
    point, snapshot = ((result.get_value(0, column) or b"").decode() for column in (1, 2))
    return parse_lsn(point), snapshot


def allow_failover(replication: Connection, name: str, slot: Slot) -> None:
    if slot.can_fail_over is False:
        replication.execute(sql.SQL("ALTER_REPLICATION_SLOT {} (FAILOVER)").format(sql.Identifier(name)))


def _describe_transaction(xid: object, *facts: object) -> str:
    """Never its query, which may hold private values. PostgreSQL shows its start only to some roles."""
    gid, prepared_in, pid, role, database, application, began = facts
    if gid is not None:
        return f"the prepared transaction {gid!r} in the database {prepared_in}"
    details = {"role": role, "database": database, "application": application, "open since": began}
    known = ", ".join(f"{title} {value}" for title, value in details.items() if value)
    return f"transaction {xid} of process {pid} ({known})" if pid else f"transaction {xid}"
