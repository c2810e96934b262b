"""Starts a child process again when it dies."""

import logging
import time

from infra.processes import Child
from schemas.errors import UsageError
from schemas.problems import Backoff, Code, Problem

log = logging.getLogger(__name__)

# A child that has lived this long has recovered.
_HEALTHY_SECONDS = 20


class Keeper:
    def __init__(self, child: Child, *, gives_up: bool = True) -> None:
        """With `gives_up`, a child that reports bad usage before it has ever been healthy is not started again."""
        self._gives_up = gives_up
        self._child = child
        self._backoff = Backoff()
        self._started_at = time.monotonic()
        self._is_down = False

    @property
    def problem(self) -> Problem | None:
        """From its death until it has recovered."""
        return self._backoff.problem

    def tend(self) -> None:
        child = self._child
        child.trim_log()
        exit_status = child.process.poll()
        if exit_status == UsageError.exit_status and self._gives_up:
            raise UsageError(child.last_words)
        if exit_status is None:
            if time.monotonic() > self._started_at + _HEALTHY_SECONDS:
                self._backoff.reset()
                self._gives_up = False
            return
        if not self._is_down:
            cause = f"{child.title} ended with status {exit_status}, and is started again"
            self._backoff.fail(Problem(Code.PROCESS_DIED, cause, f"see {child.log}."))
            log.warning("%s", self.problem)
        self._is_down = bool(self._backoff.seconds_left)
        if not self._is_down:
            child.start()
            self._started_at = time.monotonic()
