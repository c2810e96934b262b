"""One source table in the apply job: the step that it needs next, and the ack that says how the last one went."""

import logging
import math
import time
from dataclasses import replace
from enum import Enum, auto

from schemas.control import Ack, Position, Staged, Table
from schemas.control_state import ControlState
from schemas.problems import Backoff, Code
from spark_apply.diagnosis import diagnose
from spark_apply.errors import BrokenGenerationError, OutsideCommitError
from spark_apply.lake import LakeTable
from spark_apply.staging import is_worth_staging

log = logging.getLogger(__name__)

# Each takes several times its size in memory, so tables that have one take turns.
LARGE_ROW_BYTES = 32 << 20


class Step(Enum):
    OPEN = auto()
    APPLY = auto()
    # These can take long, so batches do not wait for them.
    STAGE = auto()
    REBUILD = auto()
    UPKEEP = auto()

    @property
    def is_slow(self) -> bool:
        return self not in (Step.OPEN, Step.APPLY)


class Feed:
    def __init__(self, path: str) -> None:
        self._path = path
        self._backoff = Backoff()
        self.committed_at = -math.inf
        self.ack = Ack(path)

    def has_applied(self, table: Table, position: Position) -> bool:
        return self.is_flowing(table) and not position.held and self.ack.cut == position.cut

    def is_flowing(self, table: Table) -> bool:
        """Whether the lake has the table's generation."""
        return self.speaks_of(table) and self.ack.generation == table.generation and self.ack.broken_generation is None

    def speaks_of(self, table: Table) -> bool:
        return self.ack.revision == table.revision

    def next_step(self, control: ControlState, table: Table, lake: LakeTable | None) -> Step | None:
        position = control.positions[table.id]
        if not self.speaks_of(table):
            return Step.OPEN
        if self.is_resting:
            return None
        if lake is None:
            return Step.OPEN
        is_new = self.ack.generation != table.generation
        awaited = {
            part.copy for part in table.parts.values() if is_new or part.floor is None or part.since > self.ack.cut
        }
        copies = {key: copy for key, copy in table.live_copies.items() if key in awaited}
        if position.held or table.is_paused:
            return (
                Step.STAGE if any(is_worth_staging(c, self.ack.staged.get(key)) for key, c in copies.items()) else None
            )
        if self.has_applied(table, position):
            return None
        if is_new or copies or lake.needs_rewriting(table):
            return Step.REBUILD
        is_awaited = table.id in control.pins or bool(control.cut and control.cut.awaited > self.ack.lsn)
        if time.monotonic() < self.committed_at + table.policy.commit_interval and not is_awaited:
            return None
        return Step.REBUILD if position.largest_row > LARGE_ROW_BYTES else Step.APPLY

    @property
    def is_resting(self) -> bool:
        return bool(self._backoff.seconds_left) or self.ack.broken_generation is not None

    def begin(self, table: Table) -> None:
        if not self.speaks_of(table):
            self._backoff.reset()
            self.ack = replace(self.ack, revision=table.revision, broken_generation=None, broken_because=None)

    def doubt(self) -> None:
        self.ack = replace(self.ack, generation=0, cut=0)

    def note_state(self, lake: LakeTable, table: Table, staged: dict[str, Staged]) -> None:
        ack = Ack(self._path, staged=staged)
        if progress := lake.progress_of(table):
            at, version = progress.position, lake.delta.version
            ack = Ack(
                self._path, table.generation, at.cut, at.lsn, at.offsets, at.events, version, progress.rows, staged
            )
            ack = replace(ack, size=at.size, committed_at=lake.delta.committed_at)
        self._replace_ack(ack)

    def note_success(self) -> None:
        self._backoff.reset()
        self.ack = replace(self.ack, problem=None)

    def note_failure(self, table: Table, error: Exception) -> None:
        if isinstance(error, BrokenGenerationError):
            log.warning("Asking for a new copy of %s, since %s", table, error)
            self.ack = replace(self.ack, problem=None, broken_generation=table.generation, broken_because=str(error))
            return
        problem = diagnose(error, self._path)
        self._backoff.fail(problem)
        self._replace_ack(Ack(self._path) if problem.code is Code.FOREIGN_TABLE else self.ack)
        is_unexplained = problem.code is Code.LAKE_WRITE_FAILED and not isinstance(error, OutsideCommitError)
        log.warning("%s: %s", self._path, problem, exc_info=error if is_unexplained else None)

    def _replace_ack(self, ack: Ack) -> None:
        self.ack = replace(ack, revision=self.ack.revision, problem=self._backoff.problem)
