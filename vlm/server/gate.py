"""Counts the requests under way, and can turn new ones away while those finish."""

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vlm.protocol.common import error_body
from vlm.server.responses import json_response


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.closed = False
        self.open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.closed:
            refusal = json_response(error_body(503, "the server is shutting down"), 503)
            await (Response(status_code=503) if scope["path"] == "/health" else refusal)(scope, receive, send)
            return
        self.open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1
