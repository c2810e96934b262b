"""Kafka Connect's routes for connectors, with a pipeline as a connector and a table as a task."""

from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import BaseModel, Field

from producer.setup import stored_state
from schemas.connectors import Target
from schemas.errors import UnreachableError, UsageError
from schemas.lsn import format_lsn
from schemas.status import TableState
from schemas.wording import counted
from walbrook.api.connect_forms import VERSION, ConnectorView, GivenConfig, Json, without_nulls
from walbrook.api.worker import ThisWorker, Worker
from walbrook.client import COMMAND_SECONDS
from walbrook.worker.pipeline import Pipeline

router = APIRouter()

# Clients turn features on by it.
_CONNECT_VERSION = "3.9.0"
_TARGETS = {"pause": Target.PAUSED, "resume": Target.RUNNING, "stop": Target.STOPPED}


class _NewConnector(BaseModel):
    name: str
    config: GivenConfig
    initial_state: Target | None = None


class _Position(BaseModel):
    lsn: int = Field(ge=0, lt=1 << 64)


class _Offset(BaseModel):
    partition: dict[str, str]
    offset: _Position | None


class _Offsets(BaseModel):
    offsets: list[_Offset] = Field(min_length=1, max_length=1)


def _view(worker: Worker, name: str) -> ConnectorView:
    return ConnectorView(worker, worker.pipelines[name])


def _named(name: str, config: GivenConfig) -> dict[str, str]:
    if (config.get("name") or name) != name:
        raise UsageError(f"The config has another name than {name}: make the two agree.")
    return without_nulls(config) | {"name": name}


@router.get("/", response_model=None)
def about(worker: ThisWorker, request: Request) -> Json | Response:
    """Versions, and the Kafka cluster's id. A browser is sent to the status page."""
    if "application/xhtml+xml" in request.headers.get("accept", ""):
        return RedirectResponse("ui/")
    return {"version": _CONNECT_VERSION, "commit": f"walbrook-{VERSION}", "kafka_cluster_id": worker.cluster_id}


@router.get("/health")
def health(worker: ThisWorker) -> Response:
    """200 once the worker leads or stands by, whatever its pipelines do. It needs no login."""
    try:
        message = (
            "The worker stands by."
            if worker.leader_url
            else f"The worker leads {counted(len(worker.pipelines), 'pipeline')}."
        )
    except UnreachableError as error:
        return JSONResponse({"status": "starting", "message": str(error)}, 503)
    return JSONResponse({"status": "healthy", "message": message})


@router.get("/connectors")
@router.get("/connectors/", include_in_schema=False)
def list_connectors(worker: ThisWorker, expand: Annotated[list[str] | None, Query()] = None) -> list[str] | Json:
    """Their names. With `?expand=status` or `?expand=info`, also those."""
    if not expand:
        return [each.name for each in worker.pipelines]
    parts, views = (
        {"status", "info"}.intersection(expand),
        {each.name: ConnectorView(worker, each) for each in worker.pipelines},
    )
    return {name: {part: getattr(view, part) for part in parts} for name, view in views.items()}


@router.post("/connectors", status_code=201)
@router.post("/connectors/", status_code=201, include_in_schema=False)
def create(worker: ThisWorker, asked: _NewConnector, response: Response) -> Json:
    """Creates one from `name`, `config` and perhaps `initial_state`. 409 if it exists, and 400 if it is invalid."""
    pipeline = worker.pipelines.create(_named(asked.name, asked.config), asked.initial_state or Target.RUNNING)
    response.headers["Location"] = f"/connectors/{pipeline.name}"
    return ConnectorView(worker, pipeline).info


@router.get("/connectors/{name}")
def show(worker: ThisWorker, name: str) -> Json:
    """Its config and tasks."""
    return _view(worker, name).info


@router.delete("/connectors/{name}", status_code=204)
def delete(worker: ThisWorker, name: str, keep_slot: bool = False) -> None:
    """Deletes it, and frees its slot and publication unless `?keep_slot=true`. Its topics and lake tables stay."""
    worker.pipelines.delete(name, keeps_slot=keep_slot)


@router.get("/connectors/{name}/config")
def show_config(worker: ThisWorker, name: str) -> dict[str, str]:
    """Its config."""
    return _view(worker, name).config


@router.put("/connectors/{name}/config")
def configure(worker: ThisWorker, name: str, config: Annotated[GivenConfig, Body()], response: Response) -> Json:
    """Replaces its config, and restarts it if that differs. 201 if it is new."""
    if worker.pipelines.configure(_named(name, config)):
        response.status_code = 201
    return _view(worker, name).info


@router.patch("/connectors/{name}/config")
def amend(worker: ThisWorker, name: str, changes: Annotated[GivenConfig, Body()]) -> Json:
    """Changes some keys. Null removes one."""
    _named(name, changes)  # for its error
    worker.pipelines.amend(name, changes)
    return _view(worker, name).info


@router.get("/connectors/{name}/status")
def show_status(worker: ThisWorker, name: str) -> Json:
    """Its state and those of its tasks, with the cause and the remedy of a failure as `trace`."""
    return _view(worker, name).status


@router.post("/connectors/{name}/restart")
def restart(
    worker: ThisWorker,
    name: str,
    includes_tasks: Annotated[bool, Query(alias="includeTasks")] = False,
    only_failed: Annotated[bool, Query(alias="onlyFailed")] = False,
) -> Response:
    """Starts its producer anew, with its secrets read again. 202 with `includeTasks` or `onlyFailed`, else 204."""
    view = _view(worker, name)
    failed = [table.name for table in view.tables if table.state is TableState.ERRORED]
    if not only_failed or view.status["connector"]["state"] == "FAILED":
        worker.pipelines.restart(name)
    elif includes_tasks and failed:
        worker.pipelines[name].producer.retry(failed, COMMAND_SECONDS)
    return JSONResponse(_view(worker, name).status, 202) if includes_tasks or only_failed else Response(status_code=204)


@router.get("/connectors/{name}/tasks")
def list_tasks(worker: ThisWorker, name: str) -> list[Json]:
    """Each task's table, topic and path."""
    return _view(worker, name).tasks


@router.get("/connectors/{name}/tasks-config")
def show_task_configs(worker: ThisWorker, name: str) -> Json:
    """The same, by each task's name."""
    return {f"{name}-{task['id']['task']}": task["config"] for task in _view(worker, name).tasks}


@router.get("/connectors/{name}/tasks/{task}/status")
def show_task(worker: ThisWorker, name: str, task: int) -> Json:
    """One task's state."""
    return _view(worker, name).task_status(task)


@router.post("/connectors/{name}/tasks/{task}/restart", status_code=204)
def restart_task(worker: ThisWorker, name: str, task: int) -> None:
    """Checks its table again now. That starts no copy which waits for `tables resync`."""
    table = _view(worker, name).table(task)
    worker.pipelines[name].producer.retry([table.name], COMMAND_SECONDS)


@router.get("/connectors/{name}/topics")
def list_topics(worker: ThisWorker, name: str) -> Json:
    """The topics of its tables."""
    return {name: {"topics": sorted(table.topic for table in worker.pipelines[name].control.tables.values())}}


@router.put("/connectors/{name}/topics/reset")
def reset_topics(worker: ThisWorker, name: str) -> Response:
    """Changes nothing, since that list holds no topics of the past."""
    assert worker.pipelines[name]
    return Response(status_code=202)


def _partition(pipeline: Pipeline) -> dict[str, str]:
    return {"server": pipeline.settings.table_topic_prefix}


@router.get("/connectors/{name}/offsets")
def show_offsets(worker: ThisWorker, name: str) -> Json:
    """The position up to which Kafka has every change."""
    partition, cut = _partition(worker.pipelines[name]), stored_state(worker.pipelines.kafka, name).cut
    return {"offsets": [{"partition": partition, "offset": {"lsn": cut.lsn}}] if cut else []}


@router.patch("/connectors/{name}/offsets")
def alter_offsets(worker: ThisWorker, name: str, asked: _Offsets) -> Json:
    """Skips WAL up to a later `lsn`, while it is stopped. Every table is then copied again."""
    (change,), partition = asked.offsets, _partition(worker.pipelines[name])
    if change.partition != partition:
        raise UsageError(f"The connector has only the partition with server {partition['server']}: give that.")
    if change.offset is None:
        return reset_offsets(worker, name)
    worker.pipelines.move_position(name, change.offset.lsn)
    return {
        "message": f"The slot is at {format_lsn(change.offset.lsn)}. If that skips WAL, every table is copied again."
    }


@router.delete("/connectors/{name}/offsets")
def reset_offsets(worker: ThisWorker, name: str) -> Json:
    """Frees its slot, while it is stopped. Every table is then copied again."""
    worker.pipelines.move_position(name, None)
    return {
        "message": "The offsets were reset, and the slot or queue freed. Once it resumes, every table is copied again."
    }


@router.put("/connectors/{name}/{action}")
def steer(worker: ThisWorker, name: str, action: Literal["pause", "resume", "stop"]) -> Response:
    """`pause` holds the lake while capture goes on. `stop` also ends capture. `resume` undoes both."""
    worker.pipelines.set_target(name, _TARGETS[action])
    return Response(status_code=204 if action == "stop" else 202)
