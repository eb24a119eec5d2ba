"""The routes that use the model."""

import time
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vlm.protocol import tokens
from vlm.protocol.chat import ChatRequest, ChatResponder
from vlm.protocol.common import Json, check_model
from vlm.protocol.completions import CompletionRequest, CompletionResponder
from vlm.protocol.responder import Responder
from vlm.sdk.serving import ServingLLM
from vlm.server.asgi import AbortOnDisconnect, EventStream, json_response, route
from vlm.server.body import read_json


def model_routes(llm: ServingLLM, model_names: Sequence[str], model_root: str) -> list[Route]:
    created = int(time.time())

    def card(name: str) -> Json:
        fields = {"id": name, "object": "model", "created": created, "owned_by": "vlm", "root": model_root}
        return fields | {"max_model_len": llm.max_model_len}

    async def chat_completions(http_request: Request) -> Response:
        request = ChatRequest.parse(await read_json(http_request), model_names)
        return _respond(ChatResponder(request, llm, model_names[0]))

    async def completions(http_request: Request) -> Response:
        request = CompletionRequest.parse(await read_json(http_request), model_names)
        return _respond(CompletionResponder(request, llm, model_names[0]))

    async def tokenize(request: Request) -> Response:
        body = await read_json(request)

        async def respond() -> Response:
            return json_response(await tokens.tokenize(body, llm, model_names))

        # The engine has nothing to abort, but a client that leaves ends the loading of its images.
        return AbortOnDisconnect(respond, lambda: None)

    async def detokenize(request: Request) -> Response:
        return json_response(await tokens.detokenize(await read_json(request), llm, model_names))

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, model_names))})

    async def model(request: Request) -> Response:
        name = request.path_params["model"]
        check_model(name, model_names)
        return json_response(card(name)) if name else await models(request)

    async def health(request: Request) -> Response:
        return Response(status_code=503 if llm.error else 200)

    async def live(request: Request) -> Response:
        return Response()

    return [
        route("POST", "/v1/chat/completions", chat_completions),
        route("POST", "/v1/completions", completions),
        route("POST", "/tokenize", tokenize),
        route("POST", "/detokenize", detokenize),
        route("GET", "/v1/models", models),
        route("GET", "/v1/models/{model:path}", model),  # a name may hold slashes
        route("GET", "/health", health),
        # While the model loads and while the server drains, `Gate` answers for these two.
        route("GET", "/ready", health),
        route("GET", "/live", live),
    ]


def _respond(responder: Responder) -> Response:
    async def respond() -> Response:
        if responder.request.stream:
            return EventStream(responder.stream)
        return json_response(await responder.encoded())

    return AbortOnDisconnect(respond, responder.abort)
