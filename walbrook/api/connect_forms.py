"""Pipelines and tables in the shapes that Kafka Connect gives connectors and tasks."""

import json
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator

from schemas.errors import NotFoundError
from schemas.status import PipelineState, PipelineStatus, TableState, TableStatus
from walbrook.api.worker import Worker
from walbrook.worker.connector_config import config_of
from walbrook.worker.pipeline import Pipeline

type Json = dict[str, Any]

VERSION = version("walbrook")
# Clients know only Connect's own states.
_TASK_STATES = {TableState.PENDING: "UNASSIGNED", TableState.PAUSED: "PAUSED", TableState.ERRORED: "FAILED"}


def _as_text(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    if isinstance(config.get("config"), dict):
        raise ValueError('this route takes the config alone, without {"name": ..., "config": ...} around it')
    return {key: json.dumps(value) if isinstance(value, int | float) else value for key, value in config.items()}


# Connect takes numbers and booleans too. Null unsets a key.
GivenConfig = Annotated[dict[str, str | None], BeforeValidator(_as_text)]


def without_nulls(config: GivenConfig) -> dict[str, str]:
    return {key: value for key, value in config.items() if value is not None}


class ConnectorView:
    def __init__(self, worker: Worker, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._status: PipelineStatus = worker.status_of(pipeline)
        self._worker_id = urlsplit(worker.settings.advertised_url).netloc
        is_stopped = self._status.state is PipelineState.STOPPED
        # By OID, so that a rename keeps a task's number.
        self.tables = [] if is_stopped else sorted(self._status.tables, key=lambda table: (table.oid, table.branch))

    @property
    def config(self) -> dict[str, str]:
        return config_of(self._pipeline.settings) if self._pipeline.is_own else self._pipeline.connector.config

    @property
    def info(self) -> Json:
        tasks = [task["id"] for task in self.tasks]
        return {"name": self._pipeline.name, "config": self.config, "tasks": tasks, "type": "source"}

    @property
    def tasks(self) -> list[Json]:
        return [
            {
                "id": {"connector": self._pipeline.name, "task": number},
                "config": {"table": table.name, "topic": table.topic, "path": table.path},
            }
            for number, table in enumerate(self.tables)
        ]

    @property
    def status(self) -> Json:
        state = "UNASSIGNED" if self._status.state is PipelineState.STARTING else self._status.state.value
        tasks = list(map(self.task_status, range(len(self.tables))))
        connector = self._state(state, self._status.error)
        return {"name": self._pipeline.name, "connector": connector, "tasks": tasks, "type": "source"}

    def table(self, task: int) -> TableStatus:
        if not 0 <= task < len(self.tables):
            raise NotFoundError(f"The connector {self._pipeline.name} has no task {task}: GET its /tasks for a list.")
        return self.tables[task]

    def task_status(self, task: int) -> Json:
        table = self.table(task)
        usual = "RUNNING" if self._status.state in (PipelineState.RUNNING, PipelineState.PAUSED) else "UNASSIGNED"
        return {"id": task} | self._state(_TASK_STATES.get(table.state, usual), f"{table}: {table.error}")

    def _state(self, state: str, trace: str | None) -> Json:
        return {"state": state, "worker_id": self._worker_id} | ({"trace": trace} if state == "FAILED" else {})
