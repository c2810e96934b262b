"""The HTTP API through which the other commands reach a running pipeline."""

import logging
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Literal, Protocol

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from producer.diagnosis import diagnose
from producer.service import Producer
from schemas.errors import UnreachableError, UsageError, WalbrookError
from schemas.lsn import format_lsn
from schemas.settings import Patterns, Settings
from schemas.status import PipelineStatus, Status
from walbrook.client import COMMAND_SECONDS
from walbrook.removal import DropPlan
from walbrook.reports import Update
from walbrook.verifying.coordinator import Coordinator

log = logging.getLogger(__name__)


class Pipeline(Protocol):
    @property
    def producer(self) -> Producer: ...

    def status(self) -> PipelineStatus: ...

    def plan_drop(self) -> DropPlan: ...

    def drop(self) -> None: ...


class _Patience(BaseModel):
    seconds: float = Field(COMMAND_SECONDS, gt=0, le=COMMAND_SECONDS)


class _Choice(BaseModel):
    tables: Patterns = Field(min_length=1)


class _Inquiry(BaseModel):
    tables: Patterns = ()
    timeout: float | None = Field(None, ge=0)
    limit: int = Field(20, ge=0, le=10_000)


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


def _error(code: int, message: str) -> JSONResponse:
    return JSONResponse({"error_code": code, "message": message}, code)


def _guarded_app(host: str) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.middleware("http")
    async def guard(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        # A web page can reach loopback too: by a cross-site request, or by pointing its own name here.
        if "origin" in request.headers or request.url.hostname not in ("localhost", "127.0.0.1", host):
            return _error(403, f"The API answers programs that call it as {host}, and no web pages.")
        try:
            return await proceed(request)
        except WalbrookError as error:
            return _error(400 if isinstance(error, UsageError) else 503, str(error))
        except Exception as error:
            log.error("%s failed: %r", request.url.path, error)
            return _error(500, "The request failed: see the output of `walbrook run`.")

    @app.exception_handler(RequestValidationError)
    def bad_request(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _error(400, f"Bad {first['loc'][:2][-1]}: {first['msg'].removeprefix('Value error, ')}.")

    @app.exception_handler(HTTPException)
    def no_such_route(_: Request, error: HTTPException) -> Response:
        return _error(error.status_code, f"{error.detail}: correct --url.")

    return app


def _app(settings: Settings, pipeline: Pipeline, host: str) -> FastAPI:
    app = _guarded_app(host)

    @app.get("/status")
    def status() -> Status:
        return Status(pipelines=[pipeline.status()])

    @app.post("/barrier")
    def barrier(patience: _Patience) -> dict[str, str]:
        return {"lsn": format_lsn(pipeline.producer.barrier(patience.seconds))}

    @app.post("/tables/{action}")
    def change_tables(action: Literal["add", "remove", "resync", "pause", "resume"], choice: _Choice) -> Status:
        getattr(pipeline.producer, action)(choice.tables, COMMAND_SECONDS)
        return status()

    @app.post("/verify")
    async def verify(asked: _Inquiry) -> Response:
        return await _streamed(
            Coordinator(settings, pipeline.producer, asked.tables, asked.timeout).verify(asked.limit)
        )

    @app.post("/versions")
    async def versions(asked: _Inquiry) -> Response:
        return await _streamed(Coordinator(settings, pipeline.producer, asked.tables, asked.timeout).versions())

    app.get("/drop")(pipeline.plan_drop)
    app.post("/drop")(pipeline.drop)
    return app


class ApiServer:
    def __init__(self, settings: Settings, pipeline: Pipeline) -> None:
        address = settings.listen
        host, port = address.split(":")
        try:
            listener = socket.create_server((host, int(port)))
        except OSError as error:
            cause = (error.strerror or "").partition(" (")[0].lower()
            raise UsageError(
                f"Cannot listen on {address} ({cause}): stop what uses it, or give another --listen."
            ) from None
        config = uvicorn.Config(
            _app(settings, pipeline, host),
            log_config=None,
            headers=[("server", "walbrook")],
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="api", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
