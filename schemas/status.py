"""What `walbrook status --json` prints."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, Field, computed_field

from schemas.control import Touch
from schemas.lsn import Lsn, format_lsn, parse_lsn
from schemas.names import display_name, feed_label
from schemas.policy import Mode
from schemas.problems import Code, ErrorClass, Problem


class TableState(StrEnum):
    PENDING = "PENDING"
    SNAPSHOT = "SNAPSHOT"
    CATCHUP = "CATCHUP"
    STREAMING = "STREAMING"
    PAUSED = "PAUSED"
    ERRORED = "ERRORED"


class PipelineState(StrEnum):
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    STOPPED = "STOPPED"
    FAILED = "FAILED"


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
    rows: int = Field(description="Rows read so far.")
    expected_rows: int = Field(description="The planner's estimate of all rows.")
    bytes: int = Field(description="Their size in Kafka.")
    rows_per_second: float = Field(default=0, description="Rows read a second.")
    seconds_left: float | None = Field(default=None, description="An estimate, until the source has been read.")


class TouchStatus(BaseModel):
    id: int = Field(description="The `xid` of its events and markers, which is negative.")
    rows: int = Field(description="The rows that it chose.")
    since_lsn: str = Field(description="The position at which it was asked for.")
    sent: int = Field(description="Those that are in Kafka.")
    error: str | None = Field(description="Why it was given up.")

    @classmethod
    def of(cls, touch: Touch) -> TouchStatus:
        return cls(id=touch.id, rows=touch.rows, since_lsn=format_lsn(touch.since), sent=touch.sent, error=touch.error)


class TableStatus(BaseModel):
    model_config = {"serialize_by_alias": True, "validate_by_name": True}

    schema_name: str = Field(alias="schema", description="Its present schema in the source.")
    table: str = Field(description="Its present name there.")
    oid: int = Field(description="Its OID there.")
    id: int = Field(description="The number in its control records: the OID, unless it has a `branch`.")
    branch: str = Field(description="Its name under `also`, or empty for the table's first target.")
    mode: Mode = Field(description="`mirror`, `soft_delete`, `history` or `changelog`.")
    shard: str | None = Field(description="Its `_shard` in the lake table.")
    settings: dict[str, Any] = Field(description="The table settings that apply to it.")
    state: TableState = Field(description="`PENDING`, `SNAPSHOT`, `CATCHUP`, `STREAMING`, `PAUSED` or `ERRORED`.")
    path: str = Field(description="Its lake table.")
    topic: str = Field(description="Its topic.")
    applied_lsn: str | None = Field(description="The position at which the lake table equals the source.")
    last_sync: datetime | None = Field(description="The time of the lake table's last commit.")
    version: int | None = Field(description="The lake table's version.")
    rows: int | None = Field(description="The lake table's rows.")
    events: int = Field(description="Events sent to Kafka since it joined.")
    events_per_second: float = Field(default=0, description="Events sent a second, over the last ten seconds.")
    lag_seconds: float = Field(description="The age of its oldest commit that is in Kafka and not in the lake.")
    queued_events: int = Field(description="Events in Kafka that the lake does not have.")
    queued_bytes: int = Field(description="The size of its queued events, before compression.")
    retention_seconds_left: float | None = Field(
        default=None, description="Time until Kafka's retention would drop an event, if the lake took none from now."
    )
    rescued_values: int = Field(description="Values sent with `_rescued_data`, in and since the last copy.")
    copies: int = Field(description="Finished copies of the whole table.")
    copy_reason: str = Field(description="Why the newest copy began.")
    copying: CopyStatus | None = Field(description="A copy that the lake does not have yet.")
    touches: list[TouchStatus] = Field(description="Touches that have not been sent whole.")
    touched_lsn: str = Field(description="The position at which its last touch ended.")
    waiting: str | None = Field(description="A delay that ends by itself.")
    error: str | None = Field(description="The cause and the remedy, if it is `ERRORED`.")
    problem: ProblemStatus | None = Field(description="Its last failure in fields, also one that has not stopped it.")

    @computed_field(description="Both names, as a pattern that matches this table alone.")  # type: ignore[prop-decorator]
    @property
    def name(self) -> str:
        return display_name(self.schema_name, self.table)

    def __str__(self) -> str:
        return feed_label(self.schema_name, self.table, self.branch)

    def has_reached(self, lsn: Lsn) -> bool:
        is_sound = self.state in (TableState.STREAMING, TableState.PAUSED)
        if not is_sound or any(not each.error and parse_lsn(each.since_lsn) < lsn for each in self.touches):
            return False
        return self.applied_lsn is not None and parse_lsn(self.applied_lsn) >= max(lsn, parse_lsn(self.touched_lsn))


class PipelineStatus(BaseModel):
    name: str = Field(description="Its name, which is also the connector's.")
    state: PipelineState = Field(description="`STARTING`, `RUNNING`, `PAUSED`, `STOPPED` or `FAILED`.")
    kafka: str = Field(description="Kafka's address.")
    state_folder: str = Field(description="The worker's state folder.")
    capture: str = Field(description="`logical` or `trigger`.")
    slot: str | None = Field(description="Its replication slot.")
    queue_depth: int | None = Field(description="Under triggers, the keys that are queued in the source.")
    queue_age_seconds: float | None = Field(description="The age of the oldest of those.")
    written_lsn: str | None = Field(description="Written: the producer has received all before it.")
    cut_lsn: str | None = Field(description="Flushed: Kafka has all before it.")
    batch_lsn: str | None = Field(description="The apply job has seen all before it.")
    applied_lsn: str | None = Field(description="Applied: every flowing table has all before it.")
    confirmed_lsn: str | None = Field(description="The slot's position.")
    held_wal_bytes: int | None = Field(description="WAL that PostgreSQL keeps for the slot.")
    unread_wal_bytes: int | None = Field(description="WAL that the source has written and Kafka does not have yet.")
    lag_seconds: float = Field(description="The highest lag among its flowing tables.")
    waiting: str | None = Field(description="The open transaction that a new slot waits for.")
    error: str | None = Field(description="The cause and the remedy of a fault.")
    problem: ProblemStatus | None = Field(description="That fault in fields.")
    added_tables: list[str] = Field(description="What was added or moved here, besides the tables of its settings.")
    removed_tables: list[str] = Field(description="What was removed or moved away, whatever its settings say.")
    withheld_tables: dict[str, str] = Field(
        description="What a wildcard leaves out as perhaps private, with the cause."
    )
    tables: list[TableStatus] = Field(description="Its tables.")


class Status(BaseModel):
    pipelines: list[PipelineStatus]
