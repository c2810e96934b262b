"""What can stop a running pipeline or table, and when it is tried again. docs/runbook.md has an entry for each code."""

import time
from dataclasses import dataclass, replace
from enum import StrEnum

from schemas.errors import UnreachableError, UsageError, WalbrookError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
_FAILURES_BEFORE_ERROR = 3


class ErrorClass(StrEnum):
    TRANSIENT = "transient"  # passes by itself
    CONFIGURATION = "configuration"  # someone must change a setting, a grant or a table
    RESOURCE = "resource"  # something has run out


class Code(StrEnum):
    # Of a pipeline:
    SOURCE_UNREACHABLE = "source-unreachable"
    SOURCE_REFUSES = "source-refuses"
    SOURCE_EXHAUSTED = "source-exhausted"
    SLOT_BUSY = "slot-busy"
    STREAM_BROKEN = "stream-broken"
    OTHER_DATABASE = "other-database"
    RESTORED_DATABASE = "restored-database"
    KAFKA_UNREACHABLE = "kafka-unreachable"
    KAFKA_REFUSES = "kafka-refuses"
    TOPIC_CHANGED = "topic-changed"
    REGISTRY_UNREACHABLE = "registry-unreachable"
    REGISTRY_REFUSES = "registry-refuses"
    CONNECTOR_INVALID = "connector-invalid"
    STATE_FULL = "state-full"
    PROCESS_DIED = "process-died"
    UNEXPECTED = "unexpected"
    # Of a table:
    TABLE_UNFIT = "table-unfit"
    SETTING_UNFIT = "setting-unfit"
    PUBLISHING_REFUSED = "publishing-refused"
    COPY_FAILED = "copy-failed"
    COPY_TOO_LARGE = "copy-too-large"
    ROW_TOO_LARGE = "row-too-large"
    FOREIGN_TABLE = "foreign-table"
    LAKE_FULL = "lake-full"
    LAKE_READ_ONLY = "lake-read-only"
    LAKE_WRITE_FAILED = "lake-write-failed"

    @property
    def error_class(self) -> ErrorClass:
        return next((kind for kind, codes in _CLASSES.items() if self in codes), ErrorClass.TRANSIENT)


_CLASSES = {
    ErrorClass.CONFIGURATION: {
        Code.SOURCE_REFUSES,
        Code.SLOT_BUSY,
        Code.OTHER_DATABASE,
        Code.RESTORED_DATABASE,
        Code.KAFKA_REFUSES,
        Code.REGISTRY_REFUSES,
        Code.CONNECTOR_INVALID,
        Code.TABLE_UNFIT,
        Code.SETTING_UNFIT,
        Code.PUBLISHING_REFUSED,
        Code.COPY_TOO_LARGE,
        Code.FOREIGN_TABLE,
        Code.LAKE_READ_ONLY,
    },
    ErrorClass.RESOURCE: {
        Code.SOURCE_EXHAUSTED,
        Code.STATE_FULL,
        Code.ROW_TOO_LARGE,
        Code.LAKE_FULL,
    },
}


@dataclass(frozen=True)
class Problem:
    code: Code
    cause: str
    remedy: str
    failures: int = 1  # in a row
    retry_at: float | None = None  # in seconds since 1970; None if only the remedy brings another try

    @classmethod
    def of(cls, code: Code, sentence: str) -> Problem:
        cause, _, remedy = sentence.rpartition(": ")
        return cls(code, cause, remedy)

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}"

    @property
    def is_stopping(self) -> bool:
        """A hiccup does not make a table ERRORED."""
        return self.code.error_class is not ErrorClass.TRANSIENT or self.failures >= _FAILURES_BEFORE_ERROR

    def error(self) -> WalbrookError:
        is_usage = self.code.error_class is ErrorClass.CONFIGURATION
        return (UsageError if is_usage else UnreachableError)(self)


def problem_in(error: BaseException) -> Problem | None:
    return next((each for each in error.args if isinstance(each, Problem)), None)


class Backoff:
    """Counts failures in a row, and doubles the pause after each."""

    def __init__(self) -> None:
        self.problem: Problem | None = None
        self._due_at = 0.0

    def fail(self, problem: Problem) -> None:
        failures = self.problem.failures + 1 if self.problem else 1
        pause = min(_FIRST_PAUSE * 2 ** min(failures - 1, 20), _LONGEST_PAUSE)
        self.problem = replace(problem, failures=failures, retry_at=time.time() + pause)
        self._due_at = time.monotonic() + pause

    def reset(self) -> None:
        self.problem, self._due_at = None, 0.0

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._due_at - time.monotonic())
