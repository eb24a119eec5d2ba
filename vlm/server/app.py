"""The ASGI app: every route, behind its middleware."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from vlm.errors import VLMError
from vlm.protocol.common import describe_error, error_body
from vlm.sdk.serving import ServingLLM
from vlm.server.asgi import json_response
from vlm.server.metrics import metrics_route
from vlm.server.middleware import LimitQueue, RequireKey
from vlm.server.openapi import openapi_routes
from vlm.server.playground import PLAYGROUND_PATHS, playground_routes
from vlm.server.routes import model_routes

_PUBLIC_PATHS = PLAYGROUND_PATHS | {"/health", "/metrics", "/version", "/docs", "/openapi.json"}


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Who may use the server, and how many requests may be open."""

    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    max_open_requests: int | None = None


def create_app(
    llm: ServingLLM, model_names: Sequence[str], model_root: str, options: ServerOptions | None = None
) -> Starlette:
    """Requests may use any of `model_names`, and replies carry the first."""
    options = options or ServerOptions()
    routes = [
        *model_routes(llm, model_names, model_root),
        metrics_route(llm, model_names[0]),
        *playground_routes(),
        *openapi_routes(needs_key=bool(options.api_keys)),
    ]
    errors = (VLMError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _error_response))

    # The last one added runs first. A CORS preflight carries no key, and a request without a key must not be queued.
    if options.max_open_requests is not None:
        app.add_middleware(LimitQueue, limit=options.max_open_requests)
    if options.api_keys:
        app.add_middleware(RequireKey, keys=options.api_keys, public_paths=_PUBLIC_PATHS)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
            expose_headers=["Retry-After"],
        )
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if isinstance(error, HTTPException):
        body = error_body(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
        return json_response(body, error.status_code, error.headers)
    body = describe_error(error)
    return json_response(body, body["error"]["code"])
