"""Proves, after the server has restarted, that it still has the history that the pipeline has read.

A restored server has the same system identifier, and its WAL soon grows past the pipeline's position with other
transactions. Going on from there would be wrong, and copying again would overwrite what may be the best copy left.
"""

import threading
import time
from contextlib import closing

import numpy as np

from producer.pgoutput import COMMIT_TIME, LSN, XID
from producer.postgres import Connection, StoppingError, one_row
from producer.replication import ReplicationStream
from producer.slots import Slot
from schemas.control import Cut, Server
from schemas.control_state import ControlState
from schemas.kernel import Ints
from schemas.lsn import Lsn, format_lsn, parse_lsn
from schemas.settings import Settings


def commit_of(row: Ints) -> tuple[Lsn, int, int]:
    return int(row[LSN]), int(row[XID]), int(row[COMMIT_TIME])


def identify_server(replication: Connection) -> Server:
    query = "select oid, pg_postmaster_start_time()::text from pg_database where datname = current_database()"
    oid, started_at = one_row(replication, query)
    return Server(oid, int(one_row(replication, "IDENTIFY_SYSTEM")[1]), started_at)


def sign_of_restore(replication: Connection, state: ControlState, slot: Slot | None) -> str | None:
    if state.pipeline is None or state.cut is None:
        return None
    was, now = state.pipeline.server, identify_server(replication)
    reach = _reach(state)
    if was and was.database_oid != now.database_oid:
        return "the database was dropped and made again"
    if was and was.timeline != now.timeline:
        fork = _forks(replication, now.timeline).get(was.timeline)
        if fork is None:
            return f"its timeline {now.timeline} does not come from the pipeline's, {was.timeline}"
        if fork < reach:
            return f"it left the pipeline's timeline at {format_lsn(fork)}, before the pipeline's {format_lsn(reach)}"
    elif was and was != now and slot is None:
        return "it has restarted without the slot, as a base backup does"
    return sign_of_shorter_wal(replication, state)


def _reach(state: ControlState) -> Lsn:
    copies = (copy for table in state.tables.values() for copy in table.live_copies.values())
    return max([state.cut.lsn if state.cut else 0, *(copy.points[1] for copy in copies if copy.points)])


def sign_of_shorter_wal(connection: Connection, state: ControlState) -> str | None:
    end, reach = parse_lsn(one_row(connection, "select pg_current_wal_insert_lsn()::text")[0]), _reach(state)
    return f"its WAL ends at {format_lsn(end)}, before the pipeline's {format_lsn(reach)}" if end < reach else None


def _forks(replication: Connection, timeline: int) -> dict[int, Lsn]:
    """Where each ancestor of the timeline ended."""
    if timeline == 1:
        return {}
    history = one_row(replication, f"TIMELINE_HISTORY {timeline}")[1]
    entries = (line.split() for line in history.splitlines() if line.strip() and not line.startswith("#"))
    return {int(ancestor): parse_lsn(end) for ancestor, end, *_ in entries}


def replays_alike(settings: Settings, connection: Connection, cut: Cut, slot: Slot, stop: threading.Event) -> bool:
    """A snapshot of the disk brings the slot back too. Then the WAL up to the cut holds other transactions."""
    if cut.last_commit is None or slot.confirmed >= cut.lsn:
        return True
    lsn, xid, _ = cut.last_commit
    expected, seen = {cut.last_commit} if xid and lsn >= slot.confirmed else set(), set[tuple[Lsn, int, int]]()
    with closing(ReplicationStream(settings, connection, max(lsn, slot.confirmed), stop)) as stream:
        while seen <= expected:
            messages = stream.read(time.monotonic() + 0.05)
            if stop.is_set():
                raise StoppingError
            rows = messages.rows[messages.rows[:, LSN] < cut.lsn]
            seen.update(map(commit_of, rows[np.unique(rows[:, LSN], return_index=True)[1]]))
            if len(rows) < len(messages.rows) or (messages.position or 0) >= cut.lsn:
                break
    return seen == expected
