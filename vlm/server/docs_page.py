"""The OpenAPI document as one page, which has no script and loads nothing."""

import json
from collections.abc import Iterable
from html import escape
from typing import Any

from vlm.server.schemas import Schema

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h3 { margin: 2rem 0 .25rem; font-family: ui-monospace, monospace }
table { width: 100%; border-collapse: collapse }
td { padding: .3rem .75rem .3rem 0; border-top: 1px solid #8884; vertical-align: top }
td:first-child { width: 15rem; font-family: ui-monospace, monospace }
td:last-child { width: 40% }
"""
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}


def docs_page(document: dict[str, Any]) -> str:
    info = document["info"]
    routes = (
        _route(f"{method.upper()} {path}", operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    )
    objects = (_object(name, schema) for name, schema in document["components"]["schemas"].items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>vlm API</title><style>{_STYLE}</style>'
        f"<h1>vlm {escape(info['version'])}</h1><p>{escape(info['description'])} "
        'See also <a href="openapi.json">openapi.json</a> and the <a href="./">playground</a>.</p>'
        f"<h2>Routes</h2>{''.join(routes)}<h2>Objects</h2><p>* marks a required field.</p>{''.join(objects)}</html>"
    )


def _route(title: str, operation: dict[str, Any]) -> str:
    parts = [("body", operation["requestBody"])] if "requestBody" in operation else []
    rows = []
    for label, part in [*parts, *sorted(operation["responses"].items())]:
        body = part.get("content", {}).get("application/json")
        rows.append((label, _type(body["schema"]) if body else "", escape(part.get("description", ""))))
        if events := part.get("content", {}).get("text/event-stream"):
            chunks = events["schema"]["properties"]["data"]["anyOf"][-1]["contentSchema"]
            rows.append((f"{label}, streamed", _type(chunks), "Server-sent events, then [DONE]"))
    key = " Needs the API key." * ("security" in operation)
    return f"<h3>{escape(title)}</h3><p>{escape(operation['summary'])}.{key}</p>{_table(rows)}"


def _object(name: str, schema: Schema) -> str:
    rows = []
    for field, kind in schema["properties"].items():
        default = f" Default: {json.dumps(kind['default'])}." if "default" in kind else ""
        mark = "*" * (field in schema["required"])
        rows.append((field + mark, _type(kind), escape(kind.get("description", "") + default)))
    return f'<h3 id="{name}">{name}</h3><p>{escape(schema.get("description", ""))}</p>{_table(rows)}'


def _table(rows: Iterable[tuple[str, str, str]]) -> str:
    return "<table>" + "".join("<tr><td>" + "<td>".join(row) for row in rows) + "</table>"


def _type(schema: Schema) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f'<a href="#{name}">{name}</a>'
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(_type, options))
    if "enum" in schema:
        return escape(" | ".join(map(json.dumps, schema["enum"])))
    if "items" in schema:
        return f"[{_type(schema['items'])}]"
    if "properties" in schema:
        return "{" + ", ".join(f"{name}: {_type(kind)}" for name, kind in schema["properties"].items()) + "}"
    if "additionalProperties" in schema:
        return f"{{string: {_type(schema['additionalProperties'])}}}"
    bounds = ", ".join(f"{words} {schema[key]:.10g}" for key, words in _BOUNDS.items() if key in schema)
    return f"{schema['type']} ({bounds})" if bounds else schema["type"]
