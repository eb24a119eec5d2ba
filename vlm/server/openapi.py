"""The OpenAPI document. Routes read raw bodies for speed, so FastAPI could not derive it; tests hold the two equal."""

from typing import Any

from vlm.server.schemas import SCHEMAS, Schema, ref

_ERRORS = {
    400: "Bad JSON, a bad or unsupported field, a bad image, or more tokens than the context holds",
    404: "An unknown model",
    413: "The body is too large",
    429: "The queue is full; Retry-After says how long to wait",
    503: "The engine has died, or the server is stopping",
}


def openapi_document(version: str, needs_key: bool) -> dict[str, Any]:
    stopping = {"503": _json("The server is stopping", "Error")}
    models = _operation("listModels", "The served names", {"200": _json("One entry for each", "Models"), **stopping})
    found = {"200": _json("Its entry", "Model"), "404": _json(_ERRORS[404], "Error"), **stopping}
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    model = _operation("retrieveModel", "One served name, which may hold slashes", found) | {"parameters": [name]}
    work = {
        "/v1/chat/completions": _post(
            "chat", "Answer a conversation", ref("ChatRequest"), "ChatCompletion", "ChatChunk"
        ),
        "/v1/completions": _post("complete", "Continue prompts", ref("CompletionRequest"), "Completion", "Completion"),
        "/tokenize": _post(
            "tokenize", "Count a prompt's tokens", {"oneOf": [ref("TokenizeText"), ref("TokenizeChat")]}, "Tokens"
        ),
        "/detokenize": _post("detokenize", "Turn token ids into text", ref("DetokenizeRequest"), "Prompt"),
    }
    components: dict[str, Any] = {"schemas": SCHEMAS}
    if needs_key:
        components["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
        for operation in (*work.values(), models, model):
            operation["security"] = [{"apiKey": []}]
            operation["responses"]["401"] = _json("The API key is missing or wrong", "Error")
    health = {"200": {"description": "Ready; the body is empty"}, "503": {"description": _ERRORS[503]}}
    metrics = {"description": "Prometheus text", "content": {"text/plain": {"schema": {"type": "string"}}}}
    reads = {
        "/v1/models": models,
        "/v1/models/{model}": model,
        "/health": _operation("health", "Whether the engine runs", health),
        "/version": _operation("version", "The version of vlm", {"200": _json("The version", "Version"), **stopping}),
        "/metrics": _operation("metrics", "Metrics under vLLM's names", {"200": metrics, **stopping}),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "vlm", "version": version, "description": "OpenAI's API, with vLLM's extra fields."},
        "paths": {path: {"post": operation} for path, operation in work.items()}
        | {path: {"get": operation} for path, operation in reads.items()},
        "components": components,
    }


def _post(name: str, summary: str, request: Schema, reply: str, chunk: str | None = None) -> dict[str, Any]:
    success = _json("The reply", reply)
    if chunk:
        data = {"type": "string", "contentMediaType": "application/json"}
        data_of_chunk = data | {"contentSchema": {"anyOf": [ref(chunk), ref("Error")]}}
        event = {"type": "object", "properties": {"data": {"anyOf": [{"const": "[DONE]"}, data_of_chunk]}}}
        success["content"]["text/event-stream"] = {"schema": event}
    responses = {"200": success} | {str(status): _json(cause, "Error") for status, cause in _ERRORS.items()}
    responses["429"]["headers"] = {"Retry-After": {"required": True, "schema": {"type": "integer"}}}
    body = {"required": True, "content": {"application/json": {"schema": request}}}
    return _operation(name, summary, responses) | {"requestBody": body}


def _operation(name: str, summary: str, responses: dict[str, Any]) -> dict[str, Any]:
    return {"operationId": name, "summary": summary, "responses": responses}


def _json(description: str, schema: str) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": ref(schema)}}}
