"""The routes."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vlm.errors import RequestError, VLMError
from vlm.protocol.chat_reply import chat_chunks, chat_completion
from vlm.protocol.chat_request import ChatRequest
from vlm.protocol.errors import describe_error, error_body
from vlm.server.metrics import add_metrics
from vlm.server.playground import add_playground
from vlm.server.responses import AbortOnDisconnect, EventStream, json_response

if TYPE_CHECKING:
    from vlm.sdk import AsyncLLM

MAX_BODY_BYTES = 100 * 2**20


def create_app(llm: "AsyncLLM", model_names: Sequence[str], model_root: str) -> FastAPI:
    """Requests may use any of `model_names`, and replies carry the first."""
    app = FastAPI(openapi_url=None)
    for kind in (VLMError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    card = {"object": "model", "created": int(time.time()), "owned_by": "vlm", "root": model_root}

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if llm.error else 200)

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [{"id": name, **card, "max_model_len": llm.max_model_len} for name in model_names]
        return json_response({"object": "list", "data": cards})

    @app.post("/v1/chat/completions")
    async def chat_completions(http_request: Request) -> Response:
        request = ChatRequest.parse(await _read_json(http_request), model_names)
        reply = request.send_to(llm)

        async def respond() -> Response:
            # A bad request must fail here, while the status can still say so.
            await reply.start()
            if request.stream:
                return EventStream(chat_chunks(request, reply, model_names[0]))
            return json_response(chat_completion(request, await reply, model_names[0]))

        return AbortOnDisconnect(respond, reply.abort)

    add_metrics(app, llm, model_names[0])
    add_playground(app)
    return app


async def _read_json(request: Request) -> Any:
    too_large = HTTPException(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if isinstance(error, HTTPException):
        body = error_body(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
        return json_response(body, error.status_code, error.headers)
    body = describe_error(error)
    return json_response(body, body["error"]["code"])
