"""A tool's JSON schema as an llguidance rule, narrowed so that a weak model cannot write one value for ever."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from vlm.chat.tools import Tool
from vlm.errors import RequestError

MAX_SCHEMA_CHARACTERS = 100_000
MAX_REFERENCE_DEPTH = 600  # llguidance recurses through `$ref`s, and overflows an 8 MB stack at about 3,000

_LARGEST_INTEGER = 9 * 10**18  # llguidance counts in 64 bits
_LARGEST_NUMBER = 10**15
_FINEST_STEP = 1e-9
_ONE_SPACE_AT_MOST = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ENFORCED_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_BRANCHES = {"$ref", "anyOf", "oneOf", "allOf"}


def arguments_rule(tool: Tool) -> str:
    """The right side of a Lark rule. Each is compiled alone, so its `$ref`s resolve within the tool."""
    param = f"{tool.param}.parameters"
    schema = json.dumps(tool.function.get("parameters") or {"properties": {}})
    try:
        if len(schema) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it has {len(schema)} characters, and the limit is {MAX_SCHEMA_CHARACTERS}")
        return _rule(schema)
    except ValueError as error:
        raise RequestError(f"the schema of tool {tool.name!r} cannot be used: {error}", param) from None


def grammar_error(grammar: str) -> str:
    message = LLMatcher.validate_grammar(grammar)
    return message.partition("\n")[0].rpartition("JSON schema: ")[2][:300]


@lru_cache(maxsize=256)
def _rule(schema_text: str) -> str:
    schema = json.loads(schema_text)
    _check_references(schema, has_scopes='"$id"' in schema_text)
    if "object" not in _types(schema, default="object"):
        raise ValueError("arguments must be of type 'object'")
    schema |= {"type": "object", "x-guidance": _ONE_SPACE_AT_MOST}
    nodes = list(_nodes(schema))
    for node in nodes:
        if node.get("format") not in _ENFORCED_FORMATS:  # such as int32: a mere note, says the standard
            node.pop("format", None)
    as_sent = f"%json {json.dumps(schema)}"
    if error := grammar_error(f"start: {as_sent}"):
        raise ValueError(error)

    # Where several schemas describe one object, closing each would shut out the others' properties.
    combined = any("allOf" in node or ("properties" in node and _BRANCHES & node.keys()) for node in nodes)
    for node in nodes:
        _cap_digits(node)
        if not combined and (node.get("properties") or (node is schema and "properties" in node)):
            _close(node)
    narrowed = f"%json {json.dumps(schema)}"
    return as_sent if grammar_error(f"start: {narrowed}") else narrowed


def _check_references(schema: Any, has_scopes: bool) -> None:
    """Bound the depth with references followed: a path enters each target once, from its deepest mention at worst."""
    deepest: dict[object, int] = {}
    unvisited = [(schema, 1)]
    while unvisited:
        value, depth = unvisited.pop()
        if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
            key = id(value) if has_scopes else target  # under different `$id`s, one spelling has many targets
            deepest[key] = max(depth, deepest.get(key, 0))
        if isinstance(value, dict | list):
            unvisited += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    if (total := sum(deepest.values())) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"its $refs could nest {total} levels deep, and the limit is {MAX_REFERENCE_DEPTH}")


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _nodes(item)
    elif isinstance(schema, dict):
        yield schema
        yield from _nodes([schema.get(keyword) for keyword in _SCHEMAS])
        yield from _nodes([list(schema[key].values()) for key in _SCHEMAS_BY_NAME if isinstance(schema.get(key), dict)])


def _types(node: dict[str, Any], default: str) -> list[Any]:
    types = node.get("type", default)
    return types if isinstance(types, list) else [types]


def _cap_digits(node: dict[str, Any]) -> None:
    types = _types(node, default="number")
    if not ("number" in types or "integer" in types) or node.keys() & {"enum", "const", *_BRANCHES}:
        return
    largest = _LARGEST_NUMBER if "number" in types else _LARGEST_INTEGER
    if "exclusiveMinimum" not in node:
        node.setdefault("minimum", -largest)
    if "exclusiveMaximum" not in node:
        node.setdefault("maximum", largest)
    if "number" in types:
        node.setdefault("multipleOf", _FINEST_STEP)


def _close(node: dict[str, Any]) -> None:
    """Allow only the listed properties, unless the schema expects others."""
    required, listed = node.get("required", []), node["properties"]
    known = isinstance(required, list) and isinstance(listed, dict) and all(str(name) in listed for name in required)
    if known and "minProperties" not in node:
        node.setdefault("additionalProperties", False)
