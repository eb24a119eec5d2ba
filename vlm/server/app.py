"""The ASGI app: every route, behind its middleware."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from vlm.errors import VLMError
from vlm.protocol.common import Fault, fault_of
from vlm.protocol.responses.store import ResponseStore
from vlm.sdk.serving import ServingLLM
from vlm.server.asgi import error_response
from vlm.server.metrics import metrics_route
from vlm.server.middleware import LimitQueue, RequireKey
from vlm.server.openapi import openapi_routes
from vlm.server.options import ServerOptions
from vlm.server.playground import PLAYGROUND_PATHS, playground_routes
from vlm.server.routes import model_routes

# The empty path is `--root-path` itself, which is redirected to the playground.
_PUBLIC_PATHS = PLAYGROUND_PATHS | {"", "/health", "/live", "/ready", "/metrics", "/version", "/docs", "/openapi.json"}


def create_app(
    llm: ServingLLM,
    model_names: Sequence[str],
    model_root: str,
    options: ServerOptions | None = None,
    registry: CollectorRegistry | None = None,
) -> Starlette:
    """Requests may use any of `model_names`, and replies carry the first. /metrics shows `registry`."""
    options = options or ServerOptions()
    routes = [
        *model_routes(llm, model_names, model_root, ResponseStore(options.max_stored_responses)),
        metrics_route(llm, model_names[0], registry or CollectorRegistry()),
        *playground_routes(),
        *openapi_routes(needs_key=bool(options.api_keys), root_path=options.root_path),
    ]
    errors = (VLMError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _error_response))
    app.state.client_timeout = options.client_timeout

    # The last one added runs first. A CORS preflight carries no key, and a request without a key must not be queued.
    if options.max_queued_requests is not None:
        app.add_middleware(LimitQueue, limit=llm.max_running + options.max_queued_requests)
    if options.api_keys:
        app.add_middleware(RequireKey, keys=options.api_keys, public_paths=_PUBLIC_PATHS)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
            expose_headers=["Request-Id", "Retry-After", "X-Request-Id"],
        )
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if isinstance(error, HTTPException):
        fault = Fault(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
        return error_response(request.scope, fault, error.headers)
    fault = fault_of(error)
    return error_response(request.scope, fault, {"Retry-After": "1"} if fault.status == 429 else None)
