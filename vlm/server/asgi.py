"""What routes are built from: sending a reply or a stream, and noticing that the client has left."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from vlm.errors import VLMError
from vlm.protocol.common import Fault, fault_of, openai_error
from vlm.protocol.messages.errors import is_messages_path, messages_error
from vlm.server.record import current_request

if TYPE_CHECKING:
    from vlm.protocol.responder import Responder

logger = logging.getLogger("vlm")

# The longest that a stream is silent. Proxies cut idle connections, some after as little as 15 s.
MAX_SILENCE_SECONDS = 12
# A stream that has fallen behind never has to wait for a chunk, so it gives others a turn after this many.
_CHUNKS_PER_TURN = 32
_WRITE_BYTES = 2**20


def route(methods: str, path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
    """A route for exactly `methods`, as in "GET DELETE". Starlette would add HEAD, which the OpenAPI document lacks."""
    result = Route(path, endpoint)
    result.methods = set(methods.split())
    return result


def route_path(scope: Scope) -> str:
    """The request's path, without `--root-path`."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    content = _encoded(body)
    return (_LargeResponse if len(content) > _WRITE_BYTES else Response)(content, status, headers, "application/json")


def error_body(path: str, fault: Fault) -> Any:
    """In the shape of the API that `path` belongs to."""
    return messages_error(fault) if is_messages_path(path) else openai_error(fault)


def error_response(scope: Scope, fault: Fault, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(error_body(scope["path"], fault), fault.status, headers)


class _LargeResponse(Response):
    """Is written in pieces, as fast as the client reads. TLS would encrypt one write all at once, into a copy."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for start in range(0, len(self.body), _WRITE_BYTES):
            await asyncio.sleep(0)
            end = start + _WRITE_BYTES
            await send({"type": "http.response.body", "body": self.body[start:end], "more_body": end < len(self.body)})


class EventStream(Response):
    """Server-sent events: each chunk, then an error if there is one. Comments fill long silences.

    The status is held back until the request has been checked, or until the first comment is due. Chunks are
    written straight to ASGI, so that a token costs one encoding and one write.
    """

    def __init__(self, responder: "Responder") -> None:
        self._responder = responder
        self._event = _typed_event if responder.typed_events else _event
        self._has_status = False
        self._last_sent = monotonic()
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx buffers the stream
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = b"" if self._responder.typed_events else b"data: [DONE]\n\n"
        comments = asyncio.create_task(self._fill_silences(send))
        try:
            await self._send_chunks(send)
        except Exception as error:
            if not self._has_status:
                raise
            if not isinstance(error, VLMError):
                logger.exception("A stream failed")
            fault = fault_of(error)
            if record := current_request.get():
                record.stream_error = fault.status
            ending = b"".join(map(self._event, self._responder.error_chunks(fault))) + ending
        finally:
            comments.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _send_chunks(self, send: Send) -> None:
        async with aclosing(await self._responder.stream()) as chunks:
            await self._send_status(send)
            sent = 0
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": self._event(chunk), "more_body": True})
                self._last_sent = monotonic()
                if (sent := sent + 1) % _CHUNKS_PER_TURN == 0:
                    await asyncio.sleep(0)

    async def _fill_silences(self, send: Send) -> None:
        while True:
            while (remaining := self._last_sent + MAX_SILENCE_SECONDS - monotonic()) > 0:
                await asyncio.sleep(remaining)
            await self._send_status(send)
            await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
            self._last_sent = monotonic()

    async def _send_status(self, send: Send) -> None:
        if not self._has_status:
            self._has_status = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})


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


def _encoded(body: Any) -> bytes:
    """Bytes are JSON already. So is a `msgspec.Raw`, which the encoder copies."""
    return body if type(body) is bytes else msgspec.json.encode(body)


def _event(body: Any) -> bytes:
    return b"data: %b\n\n" % _encoded(body)


def _typed_event(body: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), _encoded(body))
