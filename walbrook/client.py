"""The commands' side of the HTTP API."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from schemas.errors import UnreachableError, UsageError
from schemas.lsn import Lsn, parse_lsn
from schemas.settings import Settings
from schemas.status import PipelineStatus, Status

COMMAND_SECONDS = 60


class NotRunningError(UnreachableError):
    pass


class Client:
    def __init__(self, settings: Settings, url: str | None) -> None:
        address = url or settings.listen
        self._url = address if "://" in address else f"http://{address}"
        if not self._url.startswith("http://"):
            raise UsageError("Bad --url: write http://HOST:PORT, such as http://127.0.0.1:8083.")
        # Plain HTTP needs no certificates, and loading them would double the time of `status`.
        self._http = httpx.Client(verify=False, trust_env=False, timeout=2 * COMMAND_SECONDS + 10)

    def status(self) -> Status:
        return Status.model_validate(self.request("GET", "/status"))

    def pipeline(self) -> PipelineStatus:
        return self.status().pipelines[0]

    def barrier(self, seconds: float) -> Lsn:
        return parse_lsn(self.request("POST", "/barrier", {"seconds": seconds})["lsn"])

    def request(self, method: str, path: str, body: Any = None) -> Any:
        with self._response(method, path, body) as response:
            return json.loads(response.read())

    def stream(self, path: str, body: Any) -> Iterator[bytes]:
        with self._response("POST", path, body) as response:
            # Not `iter_lines`, which also splits at line separators that JSON leaves as they are.
            rest = b""
            for chunk in response.iter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                yield from lines

    @contextmanager
    def _response(self, method: str, path: str, body: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, self._url.rstrip("/") + path, json=body) as response:
                if response.headers.get("server") != "walbrook":
                    raise NotRunningError(f"Another program answers at {self._url}: correct --url.")
                if response.is_error:
                    message = json.loads(response.read())["message"]
                    raise (UsageError if response.is_client_error else UnreachableError)(message)
                yield response
        except httpx.InvalidURL:
            raise UsageError("Bad --url: write http://HOST:PORT, such as http://127.0.0.1:8083.") from None
        except httpx.TransportError:
            raise NotRunningError(f"Nothing answers at {self._url}: start `walbrook run`, or correct --url.") from None
