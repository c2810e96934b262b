"""Serves the API, and gives every error the form that Kafka Connect's have."""

import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

import psycopg
import uvicorn
from confluent_kafka import KafkaException
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from producer.diagnosis import diagnose
from schemas.errors import ConflictError, NotFoundError, UsageError, WalbrookError
from walbrook.api import commands, connect, metrics, plugins
from walbrook.api.connect_forms import VERSION
from walbrook.api.forwarding import forward
from walbrook.api.guard import Guard, error_response
from walbrook.api.worker import Worker

log = logging.getLogger(__name__)

ROUTERS = (connect.router, plugins.router, commands.router, metrics.router)
# Well within the largest record that Kafka takes.
_LARGEST_BODY = 256 << 10
_NEVER_FORWARDED = ("", "health", "metrics", "ui")
_STATUSES = {NotFoundError: 404, ConflictError: 409, UsageError: 400}
_HEADERS = [
    ("server", "walbrook"),
    ("walbrook-version", VERSION),
    ("content-security-policy", "default-src 'self'; frame-ancestors 'none'"),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-cache"),
]


def _app(worker: Worker) -> FastAPI:
    app, guard = FastAPI(openapi_url=None), Guard(worker.settings)
    app.state.worker = worker
    for router in ROUTERS:
        app.include_router(router)
    app.mount("/ui", StaticFiles(directory=Path(__file__).with_name("page"), html=True))

    async def pass_on(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        if (leader := worker.leader_url) and request.scope["path"].split("/")[1] not in _NEVER_FORWARDED:
            return await forward(request, leader)
        return await proceed(request)

    @app.middleware("http")
    async def answer(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            return guard.refusal(request) or await pass_on(request, proceed)
        except (WalbrookError, KafkaException, psycopg.Error) as error:
            known = error if isinstance(error, WalbrookError) else diagnose(error).error()
            return error_response(
                next((n for kind, n in _STATUSES.items() if isinstance(known, kind)), 503), str(known)
            )
        except HTTPException as error:
            return refused(request, error)
        except Exception:
            log.exception("%s failed", request.url.path)
            return error_response(500, "The request failed: see the worker's log.")

    @app.exception_handler(RequestValidationError)
    def bad_request(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid" or (first["loc"] == ("body",) and isinstance(error.body, bytes)):
            return error_response(400, "The body is not JSON, or lacks the header Content-Type: application/json.")
        return error_response(400, f"Bad {first['loc'][:2][-1]}: {first['msg'].removeprefix('Value error, ')}.")

    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, f"{error.detail}: correct the URL or the request.")

    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_LARGEST_BODY)
    return app


class ApiServer:
    def __init__(self, worker: Worker) -> None:
        app, address = _app(worker), worker.settings.listen
        host, port = address.split(":")
        try:
            listener = socket.create_server((host, int(port)))
            listener.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
            )  # or a reused connection waits 40 ms each time
        except OSError as error:
            cause = (error.strerror or "").partition(" (")[0].lower()
            raise UsageError(
                f"Cannot listen on {address} ({cause}): stop what uses it, or give another --listen."
            ) from None
        self._server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, proxy_headers=False, headers=_HEADERS, timeout_graceful_shutdown=2)
        )
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="api", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
