"""Responses written straight to ASGI, so that a token costs one encoding and one write."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vlm.errors import VLMError
from vlm.protocol.common import describe_error

logger = logging.getLogger("vlm")


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class EventStream(Response):
    """Server-sent events: each chunk, then an error if there is one, then [DONE]."""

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
