"""The commands' side of the HTTP API."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTP_PORT, HTTPConnection, HTTPException, HTTPResponse, InvalidURL
from typing import Any
from urllib.parse import urlsplit

from schemas.errors import UnreachableError, UsageError
from schemas.lsn import Lsn, parse_lsn
from schemas.settings import Settings
from schemas.status import PipelineStatus, Status

COMMAND_SECONDS = 60
_BAD_URL = "Bad --url: write http://HOST:PORT, such as http://127.0.0.1:8083."
_HEADERS = {"Content-Type": "application/json"}


class NotRunningError(UnreachableError):
    pass


class Client:
    def __init__(self, settings: Settings, url: str | None) -> None:
        address = url or settings.listen
        self._url = address if "://" in address else f"http://{address}"
        try:
            self._parts = urlsplit(self._url)
            self._place = self._parts.hostname or "", self._parts.port or HTTP_PORT
        except ValueError:
            raise UsageError(_BAD_URL) from None
        if self._parts.scheme != "http":
            raise UsageError(_BAD_URL)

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
            yield from (line for line in response if line.endswith(b"\n"))

    @contextmanager
    def _response(self, method: str, path: str, body: Any) -> Iterator[HTTPResponse]:
        """With the standard library, since loading httpx would add a third to the time of `status`."""
        content = None if body is None else json.dumps(body)
        try:
            with closing(HTTPConnection(*self._place, timeout=2 * COMMAND_SECONDS + 10)) as connection:
                connection.request(method, self._parts.path.rstrip("/") + path, content, _HEADERS)
                response = connection.getresponse()
                if response.getheader("server") != "walbrook":
                    raise NotRunningError(f"Another program answers at {self._url}: correct --url.")
                if (status := HTTPStatus(response.status)) >= HTTPStatus.BAD_REQUEST:
                    message = json.loads(response.read())["message"]
                    raise (UsageError if status.is_client_error else UnreachableError)(message)
                yield response
        except InvalidURL, UnicodeError:
            raise UsageError(_BAD_URL) from None
        except OSError, HTTPException:
            raise NotRunningError(f"Nothing answers at {self._url}: start `walbrook run`, or correct --url.") from None
