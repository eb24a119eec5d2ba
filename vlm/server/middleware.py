"""Middleware that acts before a body is read: on the path, the API key, a full queue, loading and shutdown."""

import asyncio
import hashlib
import hmac
from collections.abc import Collection, Sequence
from concurrent.futures import Future

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlm.errors import OverloadedError
from vlm.protocol.common import Fault
from vlm.server.asgi import error_response, route_path

KEY_DIGEST = "key_digest"  # in the ASGI scope: which API key the request came with, if the server asks for one
MAX_OPEN_BODY_BYTES = 2**31  # a request keeps its decoded body until it ends
SMALL_BODY_BYTES = 2**20  # these always have room, so that large uploads cannot shut everyone out


class RootPath:
    """Serves every route under `root_path` and without it, since a proxy may or may not strip that prefix."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not f"{scope['path']}/".startswith(f"{self._root_path}/"):
            scope["path"] = self._root_path + scope["path"]
        scope["root_path"] = self._root_path
        await self._app(scope, receive, send)


class RequireKey:
    """Asks for an API key on every path but `public_paths`, so that a new route needs one by default."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], public_paths: Collection[str]) -> None:
        self._app = app
        # Digests all have one length, so the time that a comparison takes does not reveal a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or route_path(scope) in self._public_paths:
            await self._app(scope, receive, send)
        elif digest := self._digest_of_key(scope):
            scope[KEY_DIGEST] = digest
            await self._app(scope, receive, send)
        else:
            headers = "'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            fault = Fault(401, f"the API key is missing or wrong; send the header {headers}")
            await error_response(scope, fault, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _digest_of_key(self, scope: Scope) -> bytes | None:
        """Either header will do. Anthropic's clients may fill both, one of them with a key for another server."""
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = (bearer if scheme.lower() == b"bearer" else None, headers.get(b"x-api-key"))
        given = [hashlib.sha256(key.strip()).digest() for key in keys if key is not None]
        matches = [each for each in given for digest in self._digests if hmac.compare_digest(each, digest)]
        return matches[0] if matches else None


class LimitQueue:
    """Answers 429 once `limit` POST requests are open, or their bodies are too large together.

    Other methods do not use the engine, and are not counted.
    """

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit
        self._open = 0
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
        elif self._open >= self._limit:
            fault = Fault(429, f"the queue is full at {self._limit} open requests; try again shortly")
            await error_response(scope, fault, {"Retry-After": "1"})(scope, receive, send)
        else:
            await self._admit(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_counted() -> Message:
            nonlocal size
            message = await receive()
            if added := len(message.get("body", b"")):
                size += added
                self._open_bytes += added
                if self._open_bytes > MAX_OPEN_BODY_BYTES and size > SMALL_BODY_BYTES:
                    raise OverloadedError(f"open requests hold over {MAX_OPEN_BODY_BYTES} bytes; try again shortly")
            return message

        self._open += 1
        try:
            await self._app(scope, receive_counted, send)
        finally:
            self._open -= 1
            self._open_bytes -= size


class Gate:
    """Holds requests until `open`, and counts the open ones. Once `refusing` is set, new ones get a 503."""

    def __init__(self) -> None:
        self.refusing = False
        self.open_requests = 0
        self._app: Future[ASGIApp | None] = Future()
        self._app.set_running_or_notify_cancel()  # so that no waiter can cancel it

    def open(self, app: ASGIApp) -> None:
        """It may be called from any thread."""
        self._app.set_result(app)

    def close(self) -> None:
        """Refuse new requests, and those that still wait for `open`."""
        self.refusing = True
        if not self._app.done():
            self._app.set_result(None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, loading = route_path(scope), not self._app.done()
        if (loading or self.refusing) and scope["method"] == "GET" and path in ("/live", "/ready"):
            await Response(status_code=200 if path == "/live" else 503)(scope, receive, send)
            return
        app = await asyncio.wrap_future(self._app) if loading else self._app.result()
        if self.refusing or app is None:
            refusal = error_response(scope, Fault(503, "the server is shutting down"))
            await (Response(status_code=503) if path == "/health" else refusal)(scope, receive, send)
            return
        self.open_requests += 1
        try:
            await app(scope, receive, send)
        finally:
            self.open_requests -= 1
