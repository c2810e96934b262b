"""Who may call the API. A web page can reach loopback too: by a cross-site request, or by pointing its name here."""

import os
import secrets
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.responses import JSONResponse

from schemas.errors import UsageError
from schemas.references import resolve
from schemas.settings import Settings

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


def error_response(code: int, message: str) -> JSONResponse:
    return JSONResponse({"error_code": code, "message": message}, code)


def _user_at(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """Who owns the other end of a connection over loopback. Only Linux tells."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}" for host, port in (client, server)
    ]
    for table in filter(Path.exists, map(Path, ("/proc/net/tcp", "/proc/net/tcp6"))):
        with table.open() as lines:
            for fields in map(str.split, lines):
                # An end that has been closed shows as root's, and has no inode.
                if [each[-13:] for each in fields[1:3]] == ends and fields[9] != "0":
                    return int(fields[7])
    return None


class Guard:
    def __init__(self, settings: Settings) -> None:
        if not (settings.listens_on_loopback or settings.api_password):
            raise UsageError("Off loopback, the API needs a login: set api_password, or listen on 127.0.0.1.")
        if settings.api_password and not resolve(settings.api_password):
            raise UsageError("api_password is empty: give a password.")
        self._login = settings.api_login
        own = (socket.gethostname(), urlsplit(settings.advertised_url).hostname or "")
        self._hosts = {name.lower() for name in (*_LOOPBACK_NAMES, *own, *settings.api_hosts)}

    def refusal(self, request: Request) -> JSONResponse | None:
        host, path = request.headers.get("host", "").lower(), request.scope["path"]
        name = host.rpartition(":")[0] if host.rpartition(":")[2].isdecimal() else host
        if name not in self._hosts and name != request.scope["server"][0]:
            return error_response(403, "The API does not go by that host name: add it to api_hosts.")
        # A link from another site may open the page, which reads and changes nothing by being opened.
        is_visit = request.method == "GET" and path in ("/", "/ui", "/ui/")
        is_cross_site = request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_visit
        if is_cross_site or request.headers.get("origin", f"http://{host}") not in (
            f"http://{host}",
            f"https://{host}",
        ):
            return error_response(403, "The API answers programs and its own page, and no other web pages.")
        given = request.headers.get("authorization", "")
        if self._login and path != "/health" and not secrets.compare_digest(given.encode(), self._login.encode()):
            refusal = error_response(
                401,
                "The API needs its login: give api_user and api_password (WALBROOK_API_PASSWORD).",
            )
            refusal.headers["WWW-Authenticate"] = 'Basic realm="Walbrook", charset="UTF-8"'
            return refusal
        if not self._login and sys.platform == "linux" and path not in ("/health", "/metrics"):
            user = _user_at(request.scope["client"], request.scope["server"])
            if user not in (0, os.getuid()):
                return error_response(
                    403, "With no login, the API answers only the worker's own user: set api_password."
                )
        return None
