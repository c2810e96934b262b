"""The commands' side of the HTTP API."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, InvalidURL
from typing import Any
from urllib.parse import urlencode, urlsplit

from schemas.errors import NotFoundError, UnreachableError, UsageError
from schemas.lsn import Lsn, parse_lsn
from schemas.settings import Settings
from schemas.status import PipelineStatus, Status

COMMAND_SECONDS = 60
_BAD_URL = (
    "Bad --url: write http://HOST:PORT, such as http://127.0.0.1:8083. A login goes in api_user and api_password."
)
_CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}
_HEADERS = {"Content-Type": "application/json"}


class NotRunningError(UnreachableError):
    pass


class Client:
    def __init__(self, settings: Settings, url: str | None, pipeline: str | None = None) -> None:
        self._query = f"?{urlencode({'pipeline': pipeline})}" if pipeline else ""
        self._headers = _HEADERS | ({"Authorization": login} if (login := settings.api_login) else {})
        address = url or settings.listen.replace("0.0.0.0:", "127.0.0.1:")
        self._url = address if "://" in address else f"http://{address}"
        try:
            self._parts = urlsplit(self._url)
            self._place = self._parts.hostname or "", self._parts.port
        except ValueError:
            raise UsageError(_BAD_URL) from None
        if self._parts.scheme not in _CONNECTIONS or self._parts.username:
            raise UsageError(_BAD_URL)

    def status(self) -> Status:
        return Status.model_validate(self.request("GET", "/status"))

    def pipeline(self) -> PipelineStatus:
        pipelines = self.status().pipelines
        if len(pipelines) != 1:
            names = ", ".join(each.name for each in pipelines) or "none"
            raise UsageError(f"This needs one pipeline, and the worker has {names}: choose with --pipeline.")
        return pipelines[0]

    def barrier(self, seconds: float) -> dict[str, Lsn]:
        return {name: parse_lsn(lsn) for name, lsn in self.request("POST", "/barrier", {"seconds": seconds}).items()}

    def request(self, method: str, path: str, body: Any = None) -> Any:
        with self._response(method, path, body) as response:
            return json.loads(response.read() or "null")

    def stream(self, path: str, body: Any) -> Iterator[bytes]:
        with self._response("POST", path, body) as response:
            yield from (line for line in response if line.endswith(b"\n"))

    @contextmanager
    def _response(self, method: str, path: str, body: Any) -> Iterator[HTTPResponse]:
        """With the standard library, since loading httpx would add a third to the time of `status`."""
        content = None if body is None else json.dumps(body)
        try:
            with closing(
                _CONNECTIONS[self._parts.scheme](*self._place, timeout=2 * COMMAND_SECONDS + 10)
            ) as connection:
                connection.request(method, self._parts.path.rstrip("/") + path + self._query, content, self._headers)
                response = connection.getresponse()
                if not response.getheader("walbrook-version"):
                    raise NotRunningError(f"Another program answers at {self._url}: correct --url.")
                if (status := HTTPStatus(response.status)) >= HTTPStatus.BAD_REQUEST:
                    is_json = response.getheader("content-type") == "application/json"
                    message = json.loads(response.read())["message"] if is_json else f"The API answers {status.phrase}."
                    if status is HTTPStatus.NOT_FOUND:
                        raise NotFoundError(message)
                    raise (UsageError if status.is_client_error else UnreachableError)(message)
                yield response
        except InvalidURL, UnicodeError:
            raise UsageError(_BAD_URL) from None
        except OSError, HTTPException:
            raise NotRunningError(f"Nothing answers at {self._url}: start `walbrook run`, or correct --url.") from None
