"""The routes that use the model."""

import time
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response

from vlm.protocol import tokens
from vlm.protocol.chat import ChatRequest, ChatResponder
from vlm.protocol.common import Json, check_model
from vlm.protocol.completions import CompletionRequest, CompletionResponder
from vlm.protocol.responder import Responder
from vlm.sdk.serving import ServingLLM
from vlm.server.asgi import AbortOnDisconnect, EventStream, json_response
from vlm.server.body import read_json


def add_model_routes(app: FastAPI, llm: ServingLLM, model_names: Sequence[str], model_root: str) -> None:
    created = int(time.time())

    def card(name: str) -> Json:
        fields = {"id": name, "object": "model", "created": created, "owned_by": "vlm", "root": model_root}
        return fields | {"max_model_len": llm.max_model_len}

    @app.post("/v1/chat/completions")
    async def chat_completions(http_request: Request) -> Response:
        request = ChatRequest.parse(await read_json(http_request), model_names)
        return _respond(ChatResponder(request, llm, model_names[0]))

    @app.post("/v1/completions")
    async def completions(http_request: Request) -> Response:
        request = CompletionRequest.parse(await read_json(http_request), model_names)
        return _respond(CompletionResponder(request, llm, model_names[0]))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_json(request)

        async def respond() -> Response:
            return json_response(await tokens.tokenize(body, llm, model_names))

        # The engine has nothing to abort, but a client that leaves ends the loading of its images.
        return AbortOnDisconnect(respond, lambda: None)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response(await tokens.detokenize(await read_json(request), llm, model_names))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(card, model_names))})

    @app.get("/v1/models/{model:path}")  # names hold slashes
    async def model(model: str) -> Response:
        check_model(model, model_names)
        return json_response(card(model)) if model else await models()

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if llm.error else 200)


def _respond(responder: Responder) -> Response:
    async def respond() -> Response:
        if responder.request.stream:
            return EventStream(await responder.stream())
        return json_response(await responder.whole())

    return AbortOnDisconnect(respond, responder.abort)
