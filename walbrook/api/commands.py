"""The routes behind the `walbrook` commands and the status page."""

from collections.abc import AsyncIterator, Generator
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from producer.diagnosis import diagnose
from schemas.errors import UnreachableError, UsageError, WalbrookError
from schemas.lsn import format_lsn
from schemas.setting_types import Patterns
from schemas.status import Status, TouchStatus
from walbrook.api.worker import ThisWorker, Worker
from walbrook.client import COMMAND_SECONDS
from walbrook.removal import DropPlan
from walbrook.reports import Update
from walbrook.verifying.coordinator import Coordinator
from walbrook.worker.meter import Moment
from walbrook.worker.pipeline import Pipeline
from walbrook.worker.table_actions import Action, Add, Remove, Resync, Set, Touch

router = APIRouter()


class _Patience(BaseModel):
    seconds: float = Field(COMMAND_SECONDS, gt=0, le=COMMAND_SECONDS)


class _Move(BaseModel):
    tables: Patterns = Field(min_length=1)
    to: str


class _Inquiry(BaseModel):
    tables: Patterns = ()
    timeout: float | None = Field(None, ge=0)
    limit: int = Field(20, ge=0, le=10_000)


def _one_or_all(worker: Worker, pipeline: str | None) -> list[Pipeline]:
    return [worker.pipelines[pipeline]] if pipeline else list(worker.pipelines)


@router.get("/status")
def status(worker: ThisWorker, pipeline: str | None = None) -> Status:
    """What `status --json` prints."""
    chosen = _one_or_all(worker, pipeline)
    if len(chosen) == 1 and chosen[0].is_own and chosen[0].is_starting:
        assert chosen[0].producer  # for its error
    return Status(pipelines=list(map(worker.status_of, chosen)))


@router.get("/history")
def history(worker: ThisWorker, since: float = 0) -> dict[str, list[Moment]]:
    """Each pipeline's lag and rate over the last half hour, or after the time `since`."""
    return {each.name: [at for at in each.meter.history.copy() if at.time > since] for each in worker.pipelines}


@router.post("/barrier")
def barrier(worker: ThisWorker, patience: _Patience, pipeline: str | None = None) -> dict[str, str]:
    """For each running pipeline, a position past all that is committed now."""
    running = (each for each in _one_or_all(worker, pipeline) or [worker.pipelines[None]] if not each.is_halted)
    return {each.name: format_lsn(each.barrier(patience.seconds)) for each in running}


@router.post("/tables/move")
def move_tables(worker: ThisWorker, asked: _Move, pipeline: str | None = None) -> Status:
    """Moves `{"tables": [...], "to": PIPELINE}`."""
    heir = worker.pipelines[asked.to]
    others = [each for each in worker.pipelines if each is not heir]
    origin = others[0] if pipeline is None and len(others) == 1 else worker.pipelines[pipeline]
    if origin is heir:
        raise UsageError(f"Tables cannot move from {heir.name} to itself: give --to another pipeline.")
    origin.started_producer().move(asked.tables, heir.started_producer(), COMMAND_SECONDS)
    return status(worker, heir.name)


def _after(action: Action, worker: Worker, pipeline: str | None) -> Status:
    chosen = worker.pipelines[pipeline]
    action.carry_out(chosen.started_producer())
    return status(worker, chosen.name)


@router.post("/tables/add")
def add_tables(worker: ThisWorker, asked: Add, pipeline: str | None = None) -> Status:
    """Follows `{"tables": [...]}`, with the table settings in `"settings"` if it is given."""
    return _after(asked, worker, pipeline)


@router.post("/tables/set")
def set_tables(worker: ThisWorker, asked: Set, pipeline: str | None = None) -> Status:
    """Changes table settings: `{"tables": [...], "settings": {...}, "unset": [...]}`."""
    return _after(asked, worker, pipeline)


@router.post("/tables/remove")
def remove_tables(worker: ThisWorker, asked: Remove, pipeline: str | None = None) -> Status:
    """Stops following `{"tables": [...]}`."""
    return _after(asked, worker, pipeline)


@router.post("/tables/resync")
def resync_tables(worker: ThisWorker, asked: Resync, pipeline: str | None = None) -> Status:
    """Copies `{"tables": [...]}` again."""
    return _after(asked, worker, pipeline)


@router.post("/tables/touch")
def touch_tables(worker: ThisWorker, asked: Touch, pipeline: str | None = None) -> dict[int, TouchStatus]:
    """Sends rows of `{"tables": [...]}` again: by `keys`, `where` or `query`, with `order_by` and `descending`."""
    return asked.carry_out(worker.pipelines[pipeline].started_producer())


@router.post("/tables/{action}")
def pause_tables(
    worker: ThisWorker, action: Literal["pause", "resume"], asked: Action, pipeline: str | None = None
) -> Status:
    """Does `pause` or `resume` to `{"tables": [...]}`."""
    chosen = worker.pipelines[pipeline]
    chosen.started_producer().set_paused(asked.tables, action == "pause", COMMAND_SECONDS)
    return status(worker, chosen.name)


@router.post("/verify")
async def verify(worker: ThisWorker, asked: _Inquiry, pipeline: str | None = None) -> Response:
    """Compares tables with their sources. It answers in lines of JSON."""
    coordinator = Coordinator(worker.pipelines[pipeline].producer, asked.tables, asked.timeout)
    return await _streamed(coordinator.verify(asked.limit))


@router.post("/versions")
async def versions(worker: ThisWorker, asked: _Inquiry, pipeline: str | None = None) -> Response:
    """Finds versions that agree at one position. It answers in lines of JSON."""
    return await _streamed(Coordinator(worker.pipelines[pipeline].producer, asked.tables, asked.timeout).versions())


@router.get("/drop")
def plan_drop(worker: ThisWorker, pipeline: str | None = None) -> DropPlan:
    """What `drop` would remove."""
    return worker.plan_drop(worker.pipelines[pipeline])


@router.post("/drop")
def drop(worker: ThisWorker, pipeline: str | None = None) -> None:
    """Removes that."""
    worker.drop(worker.pipelines[pipeline])


async def _streamed(updates: Generator[Update]) -> StreamingResponse:
    """An error before the first update still sets the status. If the caller goes away, the work stops."""
    first = await run_in_threadpool(next, updates, None)

    async def lines(update: Update | None) -> AsyncIterator[str]:
        try:
            while update:
                yield update.model_dump_json() + "\n"
                update = await run_in_threadpool(next, updates, None)
            update = Update(is_last=True)
        except Exception as error:
            known = error if isinstance(error, WalbrookError) else diagnose(error).error()
            update = Update(error=str(known), is_outage=isinstance(known, UnreachableError))
        finally:
            updates.close()
        yield update.model_dump_json() + "\n"

    return StreamingResponse(lines(first), media_type="application/x-ndjson")
