"""A table's status, as far as the control topic tells it."""

import time
from datetime import UTC, datetime
from functools import lru_cache

from producer.progress import applied_lsn, problem_of, state_of
from producer.selection import Selection
from schemas.control import Arrival, Table
from schemas.control_state import ControlState, load_record
from schemas.lsn import format_lsn
from schemas.settings import Settings
from schemas.status import CopyStatus, ProblemStatus, TableStatus, TouchStatus


@lru_cache
def overrides(stored: bytes | None) -> tuple[list[str], list[str], dict[str, str]]:
    """The patterns that were added to the configured tables and removed from them, and why other tables stay out."""
    selection = load_record(Selection, stored) if stored else Selection()
    added = [text for text, follow in selection.rules if follow and text not in selection.configured]
    removed = [text for text, follow in selection.rules if not follow]
    suspects = (each for each in selection.suspects.values() if selection.verdict(each.name))
    return added, removed, dict(sorted((str(each.name), each.advice) for each in suspects))


def oldest_queued(table: Table, control: ControlState) -> Arrival | None:
    ack = control.acks.get(table.id)
    applied = max(ack.cut if ack else 0, table.start.cut)
    return next((each for each in control.positions[table.id].backlog if each.cut > applied), None)


def table_status(settings: Settings, table: Table, control: ControlState) -> TableStatus:
    ack, position, lsn = control.acks.get(table.id), control.positions[table.id], applied_lsn(table, control)
    current = ack if ack and ack.generation == table.generation else None
    applied, problem, oldest = current or table.start, problem_of(table, control), oldest_queued(table, control)
    copying = None
    if copies := table.live_copies.values():
        copying = CopyStatus(
            rows=sum(copy.rows for copy in copies),
            expected_rows=sum(copy.expected_rows for copy in copies),
            bytes=sum(copy.size for copy in copies),
        )
    return TableStatus(
        schema=table.schema,
        table=table.name,
        oid=table.oid,
        id=table.id,
        branch=table.branch,
        mode=table.policy.mode,
        shard=table.policy.shard or None,
        settings=table.settings,
        touches=list(map(TouchStatus.of, table.touches)),
        touched_lsn=format_lsn(table.touched_until),
        last_sync=datetime.fromtimestamp(ack.committed_at, UTC) if ack and ack.committed_at else None,
        state=state_of(table, control),
        path=current.path if current else f"{settings.lake or '<lake>'}/{table.path}",
        topic=table.topic,
        applied_lsn=None if lsn is None else format_lsn(lsn),
        version=ack.version if ack else None,
        rows=ack.rows if ack else None,
        events=position.events,
        lag_seconds=round(max(time.time() - oldest.committed_at, 0), 3) if oldest else 0,
        queued_events=position.events - applied.events,
        queued_bytes=position.size - applied.size,
        rescued_values=position.rescued - table.start.rescued,
        copies=table.copies,
        copy_reason=table.reason,
        copying=copying,
        waiting=table.waiting,
        error=str(problem) if problem and problem.is_stopping else None,
        problem=ProblemStatus.of(problem),
    )
