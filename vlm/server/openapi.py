"""The routes that describe the server: its version, its OpenAPI document, and that document as a page.

The API's routes read raw bodies for speed, so the document is written out, and tests hold it against real replies.
"""

import json
import shlex
from collections.abc import Iterable
from functools import cache
from html import escape
from typing import Any

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

import vlm
from vlm.server.asgi import json_response, route
from vlm.server.schemas import SCHEMAS, Schema, ref

_ERRORS = {
    400: "Bad JSON, a bad or unsupported field, a bad image, document or video, or more tokens than the context holds",
    404: "An unknown model, or a response that is not stored",
    408: "The body stalled",
    413: "The body is too large",
    429: "The server is overloaded; Retry-After says how long to wait",
    503: "The engine has died, or the server is stopping",
}
_PAGE_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_PAGE_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
pre { padding: .75rem; background: #8882; white-space: pre-wrap; user-select: all }
h3 { margin: 2rem 0 .25rem; font-family: ui-monospace, monospace }
table { width: 100%; border-collapse: collapse }
td { padding: .3rem .75rem .3rem 0; border-top: 1px solid #8884; vertical-align: top }
td:first-child { width: 15rem; font-family: ui-monospace, monospace }
td:last-child { width: 40% }
@media (max-width: 44rem) {
  tr { display: block; padding: .3rem 0; border-top: 1px solid #8884 }
  td, td:first-child, td:last-child { display: block; width: auto; padding: 0; border: 0 }
  td:first-child { font-weight: bold }
}
"""
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}


def openapi_routes(needs_key: bool, root_path: str) -> list[Route]:
    """The document and the page are built on first use, since most servers are never asked for them."""
    version = cache(lambda: vlm.__version__)
    document = cache(lambda: _document(version(), needs_key, root_path))
    reference = cache(lambda: _reference_html(document()))

    async def get_version(request: Request) -> Response:
        return json_response({"version": version()})

    async def get_document(request: Request) -> Response:
        return json_response(document())

    async def get_page(request: Request) -> Response:
        example = _example_html(f"{request.url.scheme}://{request.url.netloc}{root_path}", needs_key)
        page = _page(document()["info"], example + reference())
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return [
        route("GET", "/version", get_version),
        route("GET", "/openapi.json", get_document),
        route("GET", "/docs", get_page),
    ]


def _document(version: str, needs_key: bool, root_path: str) -> dict[str, Any]:
    stopping = {"503": _json("The server is stopping", "Error")}
    models = _operation("listModels", "The served names", {"200": _json("One entry for each", "Models"), **stopping})
    found = {"200": _json("Its entry", "Model"), "404": _json("An unknown model", "Error"), **stopping}
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    model = _operation("retrieveModel", "One served name, which may hold slashes", found) | {"parameters": [name]}
    missing = {"404": _json("It has expired, or was deleted or never stored", "Error"), **stopping}
    stored = {
        method: _operation(f"{method}Response", summary, {"200": _json("The reply", reply), **missing})
        | {"parameters": [name | {"name": "response_id"}]}
        for method, summary, reply in (
            ("get", "A stored response", "Response"),
            ("delete", "Remove a stored response", "DeletedResponse"),
        )
    }
    posts = {
        "/v1/chat/completions": _post(
            "chat", "Answer a conversation", ref("ChatRequest"), "ChatCompletion", _events("ChatChunk", "Error")
        ),
        "/v1/completions": _post(
            "complete", "Continue prompts", ref("CompletionRequest"), "Completion", _events("Completion", "Error")
        ),
        "/v1/responses": _post(
            "respond",
            "Answer a conversation of items",
            ref("ResponsesRequest"),
            "Response",
            _events("ResponseEvent", "ResponseErrorEvent", typed=True),
        ),
        "/v1/responses/input_tokens": _post(
            "countInput", "Count the tokens of a response's input", ref("ResponsesRequest"), "InputTokens"
        ),
        "/v1/messages": _post(
            "message",
            "Answer a conversation in Anthropic's form",
            ref("MessagesRequest"),
            "AssistantMessage",
            _events("MessageEvent", "MessagesError", typed=True),
            error="MessagesError",
        ),
        "/v1/messages/count_tokens": _post(
            "countMessages", "Count its tokens", ref("CountTokensRequest"), "TokenCount", error="MessagesError"
        ),
        "/tokenize": _post(
            "tokenize", "Count a prompt's tokens", {"oneOf": [ref("TokenizeText"), ref("TokenizeChat")]}, "Tokens"
        ),
        "/detokenize": _post("detokenize", "Turn token ids into text", ref("DetokenizeRequest"), "Prompt"),
    }
    components: dict[str, Any] = {"schemas": SCHEMAS}
    if needs_key:
        components["securitySchemes"] = {
            "apiKey": {"type": "http", "scheme": "bearer"},
            "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        for operation in (*posts.values(), *stored.values(), models, model):
            operation["security"] = [{scheme: []} for scheme in components["securitySchemes"]]
            responses = operation["responses"]
            responses["401"] = responses["503"] | {"description": "The API key is missing or wrong"}
    health = {"200": {"description": "Ready; the body is empty"}, "503": {"description": _ERRORS[503]}}
    ready = health | {"503": {"description": "The model is loading, the engine has died, or the server is stopping"}}
    live = {"200": {"description": "Always, also while the model loads; the body is empty"}}
    metrics = {"description": "Prometheus text", "content": {"text/plain": {"schema": {"type": "string"}}}}
    gets = {
        "/v1/models": models,
        "/v1/models/{model}": model,
        "/health": _operation("health", "Whether the engine runs", health),
        "/live": _operation("live", "Whether the process answers", live),
        "/ready": _operation("ready", "Whether a request would be served now", ready),
        "/version": _operation("version", "The version of vlm", {"200": _json("The version", "Version"), **stopping}),
        "/metrics": _operation("metrics", "Metrics under vLLM's names", {"200": metrics, **stopping}),
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "vlm",
            "version": version,
            "description": "OpenAI's and Anthropic's APIs, with vLLM's extra fields.",
        },
        "paths": {path: {"post": operation} for path, operation in posts.items()}
        | {"/v1/responses/{response_id}": stored}
        | {path: {"get": operation} for path, operation in gets.items()},
        "components": components,
    } | ({"servers": [{"url": root_path}]} if root_path else {})


def _post(
    name: str, summary: str, request: Schema, reply: str, events: Schema | None = None, error: str = "Error"
) -> dict[str, Any]:
    """A POST operation. `reply` and `error` name the schemas of its whole reply and of its errors."""
    success = _json("The reply", reply)
    if events:
        success["content"]["text/event-stream"] = {"schema": events}
    responses = {"200": success} | {str(status): _json(cause, error) for status, cause in _ERRORS.items()}
    responses["429"]["headers"] = {"Retry-After": {"required": True, "schema": {"type": "integer"}}}
    body = {"required": True, "content": {"application/json": {"schema": request}}}
    return _operation(name, summary, responses) | {"requestBody": body}


def _events(chunk: str, error: str, typed: bool = False) -> Schema:
    data = {"type": "string", "contentMediaType": "application/json"}
    data_of_chunk = data | {"contentSchema": {"anyOf": [ref(chunk), ref(error)]}}
    options = [data_of_chunk] if typed else [{"const": "[DONE]"}, data_of_chunk]
    description = "Server-sent events, each named by its type" if typed else "Server-sent events, then [DONE]"
    return {"type": "object", "description": description, "properties": {"data": {"anyOf": options}}}


def _operation(name: str, summary: str, responses: dict[str, Any]) -> dict[str, Any]:
    return {"operationId": name, "summary": summary, "responses": responses}


def _json(description: str, schema: str) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": ref(schema)}}}


def _page(info: dict[str, str], content: str) -> str:
    """HTML that has no script and loads nothing."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>vlm API</title><style>{_PAGE_STYLE}</style>'
        f"<h1>vlm {escape(info['version'])}</h1><p>{escape(info['description'])} "
        f'See also <a href="openapi.json">openapi.json</a> and the <a href="./">playground</a>.</p>{content}</html>'
    )


def _example_html(base_url: str, needs_key: bool) -> str:
    """A command to copy. `base_url` comes from the client's Host header."""
    body = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32}
    lines = [
        f"curl {shlex.quote(base_url + '/v1/chat/completions')}",
        *(['-H "Authorization: Bearer $VLLM_API_KEY"'] if needs_key else []),
        "-H 'Content-Type: application/json'",
        f"-d '{json.dumps(body)}'",
    ]
    command = " \\\n  ".join(lines)
    server = "This server needs an API key" if needs_key else "This server needs no API key. One that does takes it"
    key = f"{server} in the header <code>Authorization: Bearer KEY</code>."
    return f"<h2>A first request</h2><pre>{escape(command)}</pre><p>{key}</p>"


def _reference_html(document: dict[str, Any]) -> str:
    routes = (
        _route_html(f"{method.upper()} {path}", operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    )
    objects = (_object_html(name, schema) for name, schema in document["components"]["schemas"].items())
    return f"<h2>Routes</h2>{''.join(routes)}<h2>Objects</h2><p>* marks a required field.</p>{''.join(objects)}"


def _route_html(title: str, operation: dict[str, Any]) -> str:
    parts = [("body", operation["requestBody"])] if "requestBody" in operation else []
    rows = []
    for label, part in [*parts, *sorted(operation["responses"].items())]:
        body = part.get("content", {}).get("application/json")
        rows.append((label, _type_html(body["schema"]) if body else "", escape(part.get("description", ""))))
        if events := part.get("content", {}).get("text/event-stream"):
            chunks = events["schema"]["properties"]["data"]["anyOf"][-1]["contentSchema"]
            rows.append((f"{label}, streamed", _type_html(chunks), events["schema"]["description"]))
    key = " Needs the API key." * ("security" in operation)
    return f"<h3>{escape(title)}</h3><p>{escape(operation['summary'])}.{key}</p>{_table_html(rows)}"


def _object_html(name: str, schema: Schema) -> str:
    rows = []
    for field, kind in schema["properties"].items():
        default = f" Default: {json.dumps(kind['default'])}." if "default" in kind else ""
        mark = "*" * (field in schema["required"])
        rows.append((field + mark, _type_html(kind), escape(kind.get("description", "") + default)))
    return f'<h3 id="{name}">{name}</h3><p>{escape(schema.get("description", ""))}</p>{_table_html(rows)}'


def _table_html(rows: Iterable[tuple[str, str, str]]) -> str:
    return "<table>" + "".join("<tr><td>" + "<td>".join(row) for row in rows) + "</table>"


def _type_html(schema: Schema) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f'<a href="#{name}">{name}</a>'
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(_type_html, options))
    if "enum" in schema:
        return escape(" | ".join(map(json.dumps, schema["enum"])))
    if "items" in schema:
        return f"[{_type_html(schema['items'])}]"
    if "properties" in schema:
        return "{" + ", ".join(f"{name}: {_type_html(kind)}" for name, kind in schema["properties"].items()) + "}"
    if "additionalProperties" in schema:
        return f"{{string: {_type_html(schema['additionalProperties'])}}}"
    bounds = ", ".join(f"{words} {schema[key]:.10g}" for key, words in _BOUNDS.items() if key in schema)
    return f"{schema['type']} ({bounds})" if bounds else schema["type"]
