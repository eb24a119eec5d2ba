"""The routes that use the model."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response

from vlm.protocol import tokens
from vlm.protocol.chat import ChatRequest, chat_chunks, chat_completion
from vlm.protocol.common import Json, check_model
from vlm.protocol.completions import Completion, CompletionRequest
from vlm.server.body import read_json
from vlm.server.responses import AbortOnDisconnect, EventStream, json_response

if TYPE_CHECKING:
    from vlm.sdk.serving import ServingLLM


def add_model_routes(app: FastAPI, llm: "ServingLLM", model_names: Sequence[str], model_root: str) -> None:
    created = int(time.time())

    def card(name: str) -> Json:
        fields = {"id": name, "object": "model", "created": created, "owned_by": "vlm", "root": model_root}
        return fields | {"max_model_len": llm.max_model_len}

    @app.post("/v1/chat/completions")
    async def chat_completions(http_request: Request) -> Response:
        request = ChatRequest.parse(await read_json(http_request), model_names)
        with request.own_words():
            reply = request.send_to(llm)

        async def respond() -> Response:
            with request.own_words():
                # A bad request must fail here, while the status can still say so.
                await reply.start()
                if request.stream:
                    return EventStream(chat_chunks(request, reply, model_names[0]))
                return json_response(chat_completion(request, await reply, model_names[0]))

        return AbortOnDisconnect(respond, reply.abort)

    @app.post("/v1/completions")
    async def completions(http_request: Request) -> Response:
        request = CompletionRequest.parse(await read_json(http_request), model_names)
        with request.own_words():
            completion = Completion(request, llm, model_names[0])

        async def respond() -> Response:
            with request.own_words():
                await completion.start()
                return EventStream(completion.chunks()) if request.stream else json_response(await completion.whole())

        return AbortOnDisconnect(respond, completion.abort)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await tokens.tokenize(await read_json(request), llm, model_names))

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
