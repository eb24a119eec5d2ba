"""Middleware that turns a request away before its body is read."""

import hashlib
import hmac
from collections.abc import Collection, Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from vlm.protocol.common import error_body
from vlm.server.responses import json_response


class RequireKey:
    """Guards every path but the open ones, so that a new route is guarded from the start."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> None:
        self._app = app
        # Digests are of one length, so the time of a comparison tells nothing of a key's.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in self._open_paths or self._has_key(scope):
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
    """Only POST routes do work. A request holds its place from its first byte to its last."""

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
