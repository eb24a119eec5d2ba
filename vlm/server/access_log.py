"""Gives each request an id and, once it has ended, one line in the log and its place in the HTTP metrics."""

import logging
import re
import time
import uuid
from collections.abc import Awaitable, Iterable
from typing import Any

from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlm.protocol.messages.errors import is_messages_path
from vlm.server.asgi import route_path
from vlm.server.http_metrics import HttpMetrics
from vlm.server.logs import ACCESS_LOGGER
from vlm.server.options import ServerOptions
from vlm.server.record import ABANDONED, RequestRecord, current_request

logger = logging.getLogger(ACCESS_LOGGER)

_REQUEST_ID = re.compile(rb"[ -~]{1,128}")
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_NO_ROUTE = "none"
_CLIENT_LEFT = 499  # nginx's status for a request that was abandoned before its response began
_MAX_QUOTED = 100  # characters of a client's text


class AccessLog:
    """Methods and routes are named from fixed sets, so that clients cannot add series to the metrics."""

    def __init__(self, app: ASGIApp, metrics: HttpMetrics, options: ServerOptions) -> None:
        self._app = app
        self._metrics = metrics
        self._options = options
        self._plain_paths = {"/live", "/ready"}  # these are answered before the other routes exist
        self._patterns: list[Route] = []

    def add_routes(self, routes: Iterable[BaseRoute]) -> None:
        """Routes are matched here too, since a request may be refused before it reaches the router."""
        for route in routes:
            assert isinstance(route, Route)
            if route.param_convertors:
                self._patterns.append(route)
            else:
                self._plain_paths.add(route.path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, state = time.monotonic(), scope["state"]
        record = RequestRecord(_request_id(scope))
        # Never reset: the task ends with the request, and uvicorn's report of an exception should have the id too.
        current_request.set(record)

        def send_with_id(message: Message) -> Awaitable[None]:  # not a coroutine, which each token would pay for
            if message["type"] == "http.response.start" and ABANDONED not in state:
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
                if is_messages_path(scope["path"]):  # where Anthropic's clients look for it
                    message["headers"].append((b"request-id", record.id.encode()))
            return send(message)

        if self._options.log_arrivals:
            self._log("Received", self._describe(scope))
        self._metrics.open_requests.inc()
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._metrics.open_requests.dec()
            self._finish(self._describe(scope), record, arrived, state.get(ABANDONED))

    def on_bad_head(self, status: int, client: tuple[str, int] | None) -> str:
        """Report a request that was refused before its headers were complete, and return an id for it."""
        request_id = uuid.uuid4().hex
        self._metrics.count("other", _NO_ROUTE, status, None)
        fields = {"request_id": request_id, "method": "other", "route": _NO_ROUTE, "status": status}
        self._log("Request", fields | _client(client))
        return request_id

    def _describe(self, scope: Scope) -> dict[str, Any]:
        path = route_path(scope)
        fields = {"method": scope["method"] if scope["method"] in _METHODS else "other", "route": self._route(path)}
        if fields["route"] == _NO_ROUTE:
            fields["path"] = path[:_MAX_QUOTED]
        return fields | _client(scope.get("client"))

    def _route(self, path: str) -> str:
        if path in self._plain_paths:
            return path
        return next((route.path_format for route in self._patterns if route.path_regex.match(path)), _NO_ROUTE)

    def _finish(self, fields: dict[str, Any], record: RequestRecord, arrived: float, abandoned: str | None) -> None:
        seconds = time.monotonic() - arrived
        fields["status"] = status = record.status or (_CLIENT_LEFT if abandoned else 500)
        self._metrics.count(fields["method"], fields["route"], status, abandoned)
        self._metrics.time(fields["method"], fields["route"], seconds)
        if abandoned:
            fields["abandoned"] = abandoned
        if record.stream_error:
            fields["stream_error"] = record.stream_error
        if record.choices:
            fields["prompt_tokens"] = record.prompt_tokens
            fields["cached_tokens"] = record.cached_tokens
            fields["completion_tokens"] = sum(choice.tokens for choice in record.choices)
        if record.first_token is not None:
            fields["queue_ms"] = _milliseconds(record.queue_seconds)
            fields["first_token_ms"] = _milliseconds(record.first_token - arrived)
        self._log("Request", fields | {"total_ms": _milliseconds(seconds)})

    def _log(self, message: str, fields: dict[str, Any]) -> None:
        if self._options.access_log and fields["route"] not in self._options.unlogged_routes:
            logger.info(message, extra={"fields": fields})


def _request_id(scope: Scope) -> str:
    given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return given.decode() if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


def _client(address: tuple[str, int] | None) -> dict[str, str]:
    return {"client": address[0][:_MAX_QUOTED]} if address else {}  # it may come from X-Forwarded-For


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
