"""The ASGI app: every route, behind its middleware."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from vlm.errors import VLMError
from vlm.protocol.common import describe_error, error_body
from vlm.server.asgi import json_response
from vlm.server.metrics import add_metrics
from vlm.server.middleware import LimitQueue, RequireKey
from vlm.server.openapi import add_openapi_routes
from vlm.server.playground import PLAYGROUND_PATHS, add_playground
from vlm.server.routes import add_model_routes

if TYPE_CHECKING:
    from vlm.sdk.serving import ServingLLM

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
    llm: "ServingLLM", model_names: Sequence[str], model_root: str, options: ServerOptions | None = None
) -> FastAPI:
    """Requests may use any of `model_names`, and replies carry the first."""
    options = options or ServerOptions()
    app = FastAPI(openapi_url=None)
    for kind in (VLMError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    add_model_routes(app, llm, model_names, model_root)
    add_metrics(app, llm, model_names[0])
    add_playground(app)
    add_openapi_routes(app, needs_key=bool(options.api_keys))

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
