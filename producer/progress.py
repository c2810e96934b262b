"""How far the lake has come, judged from the control topic alone, and so how far the slot may move.

The slot may move to a cut once Kafka has it, since the producer resumes from cuts. It normally waits for the lake
too, so that the changes exist in two places at all times. A table that is paused, stopped or being copied does not
hold it back: its changes wait in Kafka.
"""

from schemas.control import Table
from schemas.control_state import ControlState
from schemas.lsn import Lsn
from schemas.problems import Problem
from schemas.status import TableState


def problem_of(table: Table, control: ControlState) -> Problem | None:
    """The graver of the producer's and the apply job's."""
    ack = control.acks.get(table.id)
    of_lake = ack.problem if ack and ack.revision == table.revision else None
    return max(filter(None, (table.problem, of_lake)), key=lambda problem: problem.is_stopping, default=None)


def state_of(table: Table, control: ControlState) -> TableState:
    ack, problem = control.acks.get(table.id), problem_of(table, control)
    if problem and problem.is_stopping:
        return TableState.ERRORED
    if table.is_paused:
        return TableState.PAUSED
    if table.waiting or any(part.floor is None and part.copy is None for part in table.parts.values()):
        return TableState.PENDING
    if any(part.floor is None for part in table.parts.values()):
        return TableState.SNAPSHOT
    if ack is None or ack.generation != table.generation or ack.broken_generation == table.generation:
        return TableState.CATCHUP
    is_swapping = any(part.copy and part.since > ack.cut for part in table.parts.values())
    return TableState.CATCHUP if is_swapping else TableState.STREAMING


def applied_lsn(table: Table, control: ControlState) -> Lsn | None:
    """The newest position at which the lake table is known to equal its source."""
    ack, position, batch = control.acks.get(table.id), control.positions[table.id], control.batch
    if ack is None or ack.version is None or control.cut is None:
        return None
    if ack.broken_generation == table.generation:
        return ack.lsn
    if not position.held and ack.cut == position.cut:
        return control.cut.lsn
    is_in_batch = batch is not None and batch.cut >= table.generation and table.id not in batch.behind
    return max(ack.lsn, batch.lsn) if batch and is_in_batch else ack.lsn


def flowing_lsn(control: ControlState) -> Lsn:
    """The position that every flowing table has reached."""
    flowing = (table for table in control.tables.values() if state_of(table, control) is TableState.STREAMING)
    return min((applied_lsn(table, control) or 0 for table in flowing), default=control.cut.lsn if control.cut else 0)


def confirmable_lsn(control: ControlState, max_held: int) -> Lsn:
    if control.cut is None:
        return 0
    lsn = flowing_lsn(control)
    # The other half is for the server, which keeps WAL from some seconds before the confirmed position.
    return lsn if control.cut.lsn - lsn <= max_held // 2 else control.cut.lsn
