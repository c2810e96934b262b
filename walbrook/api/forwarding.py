"""A worker that stands by passes requests on to the leader, so that clients may call either."""

from collections.abc import AsyncIterator

import httpx
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from schemas.errors import UnreachableError

_MARK = "walbrook-forwarded"
_PASSED_ON, _PASSED_BACK = ("authorization", "content-type"), ("content-type", "location", "www-authenticate")


async def forward(request: Request, leader: str) -> Response:
    away = UnreachableError(
        f"This worker stands by, and cannot reach the leader at {leader}: wait, or set its api_url."
    )
    if _MARK in request.headers:
        raise away
    headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers} | {_MARK: "yes"}
    url = f"{leader.rstrip('/')}{request.scope['raw_path'].decode()}?{request.scope['query_string'].decode()}"
    content = await request.body()
    client = httpx.AsyncClient(timeout=httpx.Timeout(150, connect=5), trust_env=False)
    try:
        answer = await client.send(
            client.build_request(request.method, url, headers=headers, content=content), stream=True
        )
    except httpx.HTTPError:
        await client.aclose()
        raise away from None

    async def body() -> AsyncIterator[bytes]:
        try:
            async for chunk in answer.aiter_bytes():
                yield chunk
        finally:
            await client.aclose()

    return StreamingResponse(
        body(), answer.status_code, {n: answer.headers[n] for n in _PASSED_BACK if n in answer.headers}
    )
