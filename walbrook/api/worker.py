"""What the API needs of the process that it speaks for."""

from typing import Annotated, Protocol

from fastapi import Depends, Request

from schemas.settings import Settings
from schemas.status import PipelineStatus
from walbrook.removal import DropPlan
from walbrook.worker.pipeline import Pipeline
from walbrook.worker.pipelines import Pipelines


class Worker(Protocol):
    settings: Settings
    cluster_id: str | None

    @property
    def pipelines(self) -> Pipelines: ...

    @property
    def leader_url(self) -> str | None: ...

    def status_of(self, pipeline: Pipeline) -> PipelineStatus: ...

    def plan_drop(self, pipeline: Pipeline) -> DropPlan: ...

    def drop(self, pipeline: Pipeline) -> None: ...


async def _worker_of(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker


ThisWorker = Annotated[Worker, Depends(_worker_of)]
