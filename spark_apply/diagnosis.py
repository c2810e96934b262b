"""Gives each error of a lake table its code, cause and remedy. Java's errors reach Python only as text."""

from schemas.problems import Code, Problem, problem_in
from spark_apply.errors import OutsideCommitError

_FULL = ("No space left on device", "Disk quota exceeded")
_READ_ONLY = ("Read-only file system", "Permission denied", "ACCESS_DENIED", "AccessDeniedException")


def diagnose(error: Exception, path: str) -> Problem:
    if problem := problem_in(error):
        return problem
    if isinstance(error, OutsideCommitError):
        cause = "Writing the lake table failed, since another writer committed first"
        return Problem(Code.LAKE_WRITE_FAILED, cause, "it is tried again. If a second apply job runs, stop one.")
    text = str(error)
    if any(words in text for words in _FULL):
        return Problem(Code.LAKE_FULL, f"The disk is full under {path}, or under Spark's own files", "free some space.")
    if any(words in text for words in _READ_ONLY):
        return Problem(Code.LAKE_READ_ONLY, f"The apply job may not write {path}", "give its user that right.")
    return Problem(
        Code.LAKE_WRITE_FAILED, f"Writing the lake table failed ({cause_of(error)})", "see the apply job's log."
    )


def cause_of(error: Exception) -> str:
    lines = str(error).splitlines() or [type(error).__name__]
    return next((line for line in reversed(lines) if line.startswith(("Caused by", ": "))), lines[0]).strip(": ")[:300]
