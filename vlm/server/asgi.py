"""What routes are built from: reading a request's JSON within limits, and sending a reply or a stream."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from vlm.errors import RequestError, VLMError
from vlm.protocol.common import describe_error

logger = logging.getLogger("vlm")

MAX_BODY_BYTES = 100 * 2**20
MAX_NESTING = 128
# Three bytes of JSON can take sixty once decoded, and decoding blocks the event loop.
MAX_VALUES = 2**22
# Every byte but those that begin a value in an array or an object. Deleting these counts values without decoding.
_NOT_STRUCTURAL = bytes(set(range(256)) - set(b",[{"))


def route(method: str, path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
    """A route for exactly one method. Starlette would add HEAD to GET, and the OpenAPI document has no HEAD."""
    result = Route(path, endpoint)
    result.methods = {method}
    return result


async def read_json(request: Request) -> Any:
    headers = request.headers
    # A browser sends other content types across sites without a CORS preflight.
    if "origin" in headers and not headers.get("content-type", "").lower().startswith("application/json"):
        raise RequestError("a request from a web page must have the Content-Type application/json")
    too_large = HTTPException(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if len(body) > MAX_VALUES and len(body.translate(None, _NOT_STRUCTURAL)) > MAX_VALUES:
        raise HTTPException(413, f"the request body has more than {MAX_VALUES} commas and opening brackets")
    try:
        value = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    level = [[value]]
    for _ in range(MAX_NESTING + 1):
        children = (item.values() if type(item) is dict else item for item in level)
        if not (level := [child for group in children for child in group if type(child) in (dict, list)]):
            return
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"the request body is nested more than {MAX_NESTING} deep")


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class EventStream(Response):
    """Server-sent events: each chunk, then an error if there is one, then [DONE].

    It writes straight to ASGI, so that a token costs one encoding and one write.
    """

    def __init__(self, chunks: AsyncGenerator[Any, None]) -> None:
        self._chunks = chunks
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx buffers the stream
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ending = b"data: [DONE]\n\n"
        try:
            async with aclosing(self._chunks):
                async for chunk in self._chunks:
                    await send({"type": "http.response.body", "body": _event(chunk), "more_body": True})
        except Exception as error:
            if not isinstance(error, VLMError):
                logger.exception("A stream failed")
            ending = _event(describe_error(error)) + ending
        await send({"type": "http.response.body", "body": ending})


class AbortOnDisconnect(Response):
    """Makes and sends a response, unless the client disconnects first. Calls `abort` at the end in either case."""

    def __init__(self, respond: Callable[[], Awaitable[Response]], abort: Callable[[], None]) -> None:
        super().__init__()
        self._respond = respond
        self._abort = abort

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            response = await self._respond()
            await response(scope, receive, send)

        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering, listening = asyncio.create_task(answer()), asyncio.create_task(disconnect())
        try:
            done, _ = await asyncio.wait((answering, listening), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            listening.cancel()
            self._abort()
        if answering in done:
            answering.result()


def _event(body: Any) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
