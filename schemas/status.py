"""What `walbrook status --json` prints."""

from datetime import UTC, datetime
from enum import StrEnum

from pydantic import BaseModel, Field

from schemas.lsn import Lsn, parse_lsn
from schemas.names import display_name
from schemas.problems import Code, ErrorClass, Problem


class TableState(StrEnum):
    PENDING = "PENDING"
    SNAPSHOT = "SNAPSHOT"
    CATCHUP = "CATCHUP"
    STREAMING = "STREAMING"
    PAUSED = "PAUSED"
    ERRORED = "ERRORED"


class ProblemStatus(BaseModel):
    model_config = {"serialize_by_alias": True, "validate_by_name": True}

    code: Code
    error_class: ErrorClass = Field(alias="class")
    cause: str
    remedy: str
    failures: int
    next_retry: datetime | None

    @classmethod
    def of(cls, problem: Problem | None) -> ProblemStatus | None:
        if problem is None:
            return None
        next_retry = datetime.fromtimestamp(problem.retry_at, UTC) if problem.retry_at else None
        return cls.model_validate(vars(problem) | {"class": problem.code.error_class, "next_retry": next_retry})


class CopyStatus(BaseModel):
    rows: int
    expected_rows: int  # the planner's estimate


class TableStatus(BaseModel):
    model_config = {"serialize_by_alias": True, "validate_by_name": True}

    schema_name: str = Field(alias="schema")
    table: str
    state: TableState
    path: str
    topic: str
    applied_lsn: str | None
    version: int | None
    rows: int | None
    queued_events: int
    rescued_values: int
    copies: int
    copy_reason: str
    copying: CopyStatus | None
    waiting: str | None
    error: str | None
    problem: ProblemStatus | None

    def __str__(self) -> str:
        return display_name(self.schema_name, self.table)

    def has_reached(self, lsn: Lsn) -> bool:
        is_sound = self.state in (TableState.STREAMING, TableState.PAUSED)
        return is_sound and self.applied_lsn is not None and parse_lsn(self.applied_lsn) >= lsn


class PipelineStatus(BaseModel):
    name: str
    kafka: str
    slot: str
    cut_lsn: str | None  # Kafka has all before it
    batch_lsn: str | None  # the apply job has seen all before it
    confirmed_lsn: str | None
    lag_seconds: float
    waiting: str | None
    error: str | None
    problem: ProblemStatus | None
    tables: list[TableStatus]


class Status(BaseModel):
    pipelines: list[PipelineStatus]
