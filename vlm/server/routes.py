"""The routes that use the model."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vlm.errors import RequestError
from vlm.protocol import tokens
from vlm.protocol.chat import ChatRequest, ChatResponder
from vlm.protocol.common import Json, check_model
from vlm.protocol.completions import CompletionRequest, CompletionResponder
from vlm.protocol.messages.reply import MessagesResponder
from vlm.protocol.messages.request import MessagesMapping
from vlm.protocol.responder import Responder
from vlm.protocol.responses.reply import ResponsesResponder
from vlm.protocol.responses.request import ResponsesMapping
from vlm.protocol.responses.store import ResponseStore
from vlm.sdk.serving import ServingLLM
from vlm.server.asgi import AbortOnDisconnect, EventStream, json_response, route
from vlm.server.body import read_json
from vlm.server.middleware import KEY_DIGEST


def model_routes(llm: ServingLLM, model_names: Sequence[str], model_root: str, store: ResponseStore) -> list[Route]:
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
        return _count(lambda: tokens.tokenize(body, llm, model_names))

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
        *_responses_routes(llm, model_names, store),
        *_messages_routes(llm, model_names),
        route("POST", "/tokenize", tokenize),
        route("POST", "/detokenize", detokenize),
        route("GET", "/v1/models", models),
        route("GET", "/v1/models/{model:path}", model),  # a name may hold slashes
        route("GET", "/health", health),
        # While the model loads and while the server drains, `Gate` answers for these two.
        route("GET", "/ready", health),
        route("GET", "/live", live),
    ]


def _responses_routes(llm: ServingLLM, model_names: Sequence[str], store: ResponseStore) -> list[Route]:
    def owner(request: Request) -> bytes:
        return request.scope.get(KEY_DIGEST, b"")

    async def mapped(request: Request) -> ResponsesMapping:
        return await asyncio.to_thread(ResponsesMapping, await read_json(request), model_names, store, owner(request))

    async def create(request: Request) -> Response:
        return _respond(ResponsesResponder(await mapped(request), llm, model_names[0]))

    async def input_tokens(request: Request) -> Response:
        mapping = await mapped(request)
        return _count(lambda: mapping.count_tokens(llm, object="response.input_tokens"))

    async def stored_response(request: Request) -> Response:
        response_id = request.path_params["response_id"]
        if request.query_params.get("stream", "false") != "false":
            raise RequestError.about("stream", "is not supported for a stored response")
        if request.method == "GET" and (stored := store.get(owner(request), response_id)):
            return json_response(stored.response)
        if request.method == "DELETE" and store.delete(owner(request), response_id):
            return json_response({"id": response_id, "object": "response.deleted", "deleted": True})
        raise store.not_found(response_id, "response_id")

    return [
        route("POST", "/v1/responses", create),
        route("POST", "/v1/responses/input_tokens", input_tokens),
        route("GET DELETE", "/v1/responses/{response_id}", stored_response),
    ]


def _messages_routes(llm: ServingLLM, model_names: Sequence[str]) -> list[Route]:
    async def create(request: Request) -> Response:
        mapping = await asyncio.to_thread(MessagesMapping, await read_json(request), model_names)
        return _respond(MessagesResponder(mapping, llm, model_names[0]))

    async def count_tokens(request: Request) -> Response:
        mapping = await asyncio.to_thread(MessagesMapping, await read_json(request), model_names, counting=True)
        return _count(lambda: mapping.count_tokens(llm))

    return [route("POST", "/v1/messages", create), route("POST", "/v1/messages/count_tokens", count_tokens)]


def _count(count: Callable[[], Awaitable[Json]]) -> Response:
    async def respond() -> Response:
        return json_response(await count())

    # The engine has nothing to abort, but a client that leaves ends the loading of its images.
    return AbortOnDisconnect(respond, lambda: None)


def _respond(responder: Responder) -> Response:
    async def respond() -> Response:
        if responder.request.stream:
            return EventStream(responder)
        return json_response(await responder.encoded())

    return AbortOnDisconnect(respond, responder.abort)
