"""Serves the schema for one pipeline: carries out its requests, answers `wait_for_lake`, and fills its views."""

import json
import logging
import threading
import time
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

import psycopg
from pydantic import ValidationError

from producer.postgres import Connection, connect, first_line, one_row
from schemas.errors import UnreachableError, UsageError, WalbrookError
from schemas.logs import pipeline_name
from schemas.lsn import Lsn
from schemas.setting_types import bad_setting
from schemas.status import PipelineStatus, Status
from walbrook.sql_control.requests import Request, claim_next, close_request
from walbrook.sql_control.schema import is_installed
from walbrook.waiting import all_still_behind
from walbrook.worker.table_actions import Action, Add, BlindAdd, Remove, Resync, Touch

if TYPE_CHECKING:
    from walbrook.worker.pipeline import Pipeline

log = logging.getLogger(__name__)

_ACTIONS: dict[str, type[Action]] = {"add": Add, "remove": Remove, "resync": Resync, "touch": Touch}
_TICK_SECONDS, _LOOK_SECONDS, _BARRIER_SECONDS = 0.1, 1, 5
# A report moves the positions that the next one would tell of, so those alone are not worth one.
_IDLE_REPORT_SECONDS = 10
_OF_PIPELINE = {"state", "capture", "lag_seconds", "queue_depth", "error", "problem"}
_OF_TABLE = {"schema_name", "table", "branch", "state", "path", "rows", "copies", "last_sync", "lag_seconds"}
_OF_TABLE |= {"error", "problem"}

_LOOK = """
select clock_timestamp(),
       exists (select from walbrook._requests where done_at is null and coalesce(pipeline = %s, true)),
       exists (select from pg_locks where locktype = 'advisory' and (classid, objid, objsubid) = (1464618060, 1, 2)
               and database = (select oid from pg_database where datname = current_database()))
"""
_REPORT = """
insert into walbrook._reports values (%(name)s, %(status)s, now(), %(at)s, %(error)s)
on conflict (pipeline) do update set status = excluded.status, reported_at = now(),
    synced_at = coalesce(excluded.synced_at, _reports.synced_at),
    sync_error = case when excluded.synced_at is null then _reports.sync_error else excluded.sync_error end
"""


class Agent:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._connection: Connection | None = None
        self._serving = threading.Lock()
        self._stopped = threading.Event()
        self._goal: tuple[datetime, Lsn] | None = None  # a barrier, and a time before it
        self._reported: tuple[float, object] = (0.0, None)
        self._compared_at = 0.0
        self._complaint: str | None = None
        self._thread = threading.Thread(target=self._run, name="sql", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        self._thread.join(_BARRIER_SECONDS)

    def serve_requests(self, seconds: float) -> None:
        """Returns once those that are committed now have been carried out."""
        if not self._serving.acquire(timeout=seconds):
            raise UnreachableError("A request from SQL is still being carried out. Try again in a moment.")
        try:
            if connection := self._installed():
                while request := claim_next(connection, self._pipeline.name):
                    close_request(connection, request, self._carry_out(request))
        except psycopg.Error as error:
            self._hang_up(error)
            raise UnreachableError(f"PostgreSQL failed a request ({first_line(error)}): check the server.") from None
        finally:
            self._serving.release()

    def _carry_out(self, request: Request) -> str | None:
        """Gives the reason if it is refused. If the pipeline is away, it stays open."""
        producer, action, body = self._pipeline.producer, request.action, request.body
        kind = BlindAdd if action == "add" and not request.is_informed else _ACTIONS[action]
        try:
            kind.model_validate(body).carry_out(producer)
        except (UsageError, ValidationError) as error:
            refusal = str(bad_setting(error.errors()[0]) if isinstance(error, ValidationError) else error)
            if body.get("settings"):  # the producer must see these while the request is open, to hold new columns
                producer.barrier(_BARRIER_SECONDS)
            log.warning("A request from SQL to %s %s is refused. %s", action, body["tables"][0], refusal)
            return refusal
        except WalbrookError:
            raise
        except Exception as error:  # or it would stand in the way of every later one
            log.exception("A request from SQL failed")
            return f"It failed with {type(error).__name__}: see the worker's log."
        return None

    def _installed(self) -> Connection | None:
        settings = self._pipeline.settings
        connection = self._connection = self._connection or connect(settings.dsn, settings.stall_timeout)
        try:
            return connection if is_installed(connection) else None
        except UsageError as error:
            self._complain(str(error))
            return None

    def _run(self) -> None:
        pipeline_name.set(self._pipeline.name)
        pause: float = _LOOK_SECONDS
        while not self._stopped.wait(pause):
            pause = _LOOK_SECONDS
            try:
                with suppress(WalbrookError):  # the pipeline's status shows those
                    pause = _TICK_SECONDS if self._tick() else _LOOK_SECONDS
            except psycopg.Error as error:
                self._hang_up(error)
            except Exception as error:
                self._complain(f"The schema walbrook cannot be served just now ({type(error).__name__}: {error}).")
        self._hang_up(None)

    def _tick(self) -> bool:
        """Whether the schema is there."""
        pipeline, connection = self._pipeline, self._installed()
        if connection is None:
            self._reported = 0.0, None
            return False
        now, has_requests, is_awaited = one_row(connection, _LOOK, [pipeline.name])
        with suppress(WalbrookError):
            if is_awaited and not self._goal:
                self._goal = now, 0 if pipeline.is_halted else pipeline.barrier(_BARRIER_SECONDS)
            elif has_requests and not pipeline.is_halted:
                self.serve_requests(_BARRIER_SECONDS)
        if self._goal or time.monotonic() > self._compared_at + _LOOK_SECONDS:
            self._compared_at = time.monotonic()
            self._report(connection, pipeline.status(None))
        return True

    def _report(self, connection: Connection, status: PipelineStatus) -> None:
        synced_at, failure = None, None
        if self._goal:
            try:
                goals = {status.name: self._goal[1]} if self._goal[1] else {}
                synced_at = None if all_still_behind(Status(pipelines=[status]), goals) else self._goal[0]
            except WalbrookError as error:
                synced_at, failure = self._goal[0], str(error)
            if synced_at and not (failure or self._goal[1]):  # it has started since
                self._goal = synced_at = None
        news, (last_at, last_news) = _fields(status), self._reported
        age = time.monotonic() - last_at
        is_due = synced_at or age > (_LOOK_SECONDS if news != last_news else _IDLE_REPORT_SECONDS)
        if is_due and not self._stopped.is_set():  # or it could bring a deleted pipeline's row back
            text = json.dumps(_fields(status, "applied_lsn", "cut_lsn", "confirmed_lsn"), ensure_ascii=False)
            connection.execute(_REPORT, {"name": status.name, "status": text, "at": synced_at, "error": failure})
            self._reported, self._goal = (time.monotonic(), news), None if synced_at else self._goal

    def _hang_up(self, error: psycopg.Error | None) -> None:
        if error and not isinstance(error, psycopg.OperationalError):
            self._complain(f"The schema walbrook cannot be served ({first_line(error)}): run `walbrook sql install`.")
        if connection := self._connection:
            self._connection = None
            connection.close()

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            log.warning("%s", complaint)
        self._complaint = complaint


def _fields(status: PipelineStatus, *more: str) -> dict[str, Any]:
    chosen: dict[str, Any] = dict.fromkeys(_OF_PIPELINE.union(more), True)
    return status.model_dump(mode="json", include=chosen | {"tables": {"__all__": _OF_TABLE.union(more)}})
