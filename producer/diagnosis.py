"""Gives each error of the producer its code, cause and remedy."""

import errno

import psycopg
from confluent_kafka import KafkaError, KafkaException

from producer.postgres import StalledError, first_line
from schemas.errors import UsageError
from schemas.problems import Code, Problem, problem_in

_KAFKA_REFUSALS = (
    "AUTHORIZATION_FAILED",
    "AUTHENTICATION",
    "POLICY_VIOLATION",
    "TOO_LARGE",
    "INVALID_CONFIG",
    "INVALID_REPLICATION",
)
_INSUFFICIENT_RESOURCES = "53"


def diagnose(error: Exception) -> Problem:
    if problem := problem_in(error):
        return problem
    cause = first_line(error)
    match error:
        case KafkaException(args=(KafkaError() as failure,)):
            if any(refusal in failure.name() for refusal in _KAFKA_REFUSALS):
                return Problem(Code.KAFKA_REFUSES, f"Kafka refuses ({failure.str()})", "correct its ACLs or settings.")
            return Problem(Code.KAFKA_UNREACHABLE, f"Kafka failed a request ({failure.str()})", "check the broker.")
        case UsageError():
            return Problem.of(Code.SETTING_UNFIT, str(error))
        case psycopg.errors.InsufficientPrivilege():
            return Problem(Code.SOURCE_REFUSES, f"PostgreSQL refuses ({cause})", "`walbrook check` gives the remedy.")
        case psycopg.Error(sqlstate=str(state)) if state.startswith(_INSUFFICIENT_RESOURCES):
            return Problem(
                Code.SOURCE_EXHAUSTED, f"PostgreSQL is at a limit ({cause})", "free some, or raise the limit."
            )
        case psycopg.Error() if is_undecodable(error):
            return Problem(Code.STREAM_BROKEN, f"PostgreSQL cannot decode ({cause})", "every table is copied again.")
        case psycopg.Error():
            return Problem(Code.SOURCE_UNREACHABLE, f"PostgreSQL failed a request ({cause})", "check the server.")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return Problem(Code.STATE_FULL, "The disk under the state folder is full", "free some space.")
    return Problem(Code.UNEXPECTED, f"The producer failed ({cause})", "see its log, and report it if it goes on.")


def diagnose_copy(error: Exception) -> Problem:
    problem = diagnose(error)
    if problem.is_stopping:
        return problem
    return Problem(Code.COPY_FAILED, f"Its copy failed. {problem.cause}", problem.remedy)


def is_stall(error: Exception) -> bool:
    """A busy server looks just like a stalled one."""
    match error:
        case KafkaException(args=(KafkaError() as failure,)):
            return bool(failure.code() == KafkaError._MSG_TIMED_OUT)
    return isinstance(error, StalledError)


def is_undecodable(error: Exception) -> bool:
    """Before PostgreSQL 18, WAL from a time when the publication was missing can never be read."""
    return isinstance(error, psycopg.errors.UndefinedObject) and "pgoutput" in (error.diag.context or "")
