"""Middleware that refuses a request before its body is read: for a bad API key, a full queue, or a shutdown."""

import hashlib
import hmac
from collections.abc import Collection, Sequence

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vlm.protocol.common import error_body
from vlm.server.asgi import json_response


class RequireKey:
    """Asks for an API key on every path but `public_paths`, so that a new route needs one by default."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], public_paths: Collection[str]) -> None:
        self._app = app
        # Digests all have one length, so the time that a comparison takes does not reveal a key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in self._public_paths or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        body = error_body(401, "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'")
        await json_response(body, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        given = hashlib.sha256(key.strip()).digest()
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return scheme.lower() == b"bearer" and matches > 0


class LimitQueue:
    """Answers 429 once `limit` POST requests are open. Other methods do not use the engine, and are not counted."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
        elif self._open >= self._limit:
            body = error_body(429, f"the queue is full at {self._limit} open requests; try again shortly")
            await json_response(body, 429, {"Retry-After": "1"})(scope, receive, send)
        else:
            self._open += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._open -= 1


class Drain:
    """Counts the open requests. Once `refusing` is set, new ones get a 503 while those finish."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.refusing = False
        self.open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.refusing:
            refusal = json_response(error_body(503, "the server is shutting down"), 503)
            await (Response(status_code=503) if scope["path"] == "/health" else refusal)(scope, receive, send)
            return
        self.open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1
