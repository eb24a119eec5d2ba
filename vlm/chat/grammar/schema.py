"""A JSON schema as an llguidance rule, narrowed so that a weak model cannot write one value for ever."""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from vlm.chat.grammar.check import grammar_error

MAX_CHARACTERS = 100_000
MAX_REFERENCE_DEPTH = 600  # llguidance recurses through `$ref`s, and overflows an 8 MB stack at about 3,000

_LARGEST_INTEGER = 9 * 10**18  # llguidance counts in 64 bits
_LARGEST_NUMBER = 10**15
_FINEST_STEP = 1e-9
_ONE_SPACE_AT_MOST = {"item_separator": ", ?", "key_separator": ": ?"}
# With \u escapes, a listed property could come again under another spelling, and escape its schema.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_NEEDS_LONG_ESCAPE = re.compile(r"\\u00[01]|\x7f")
_ANY_VALUE = "vlm-any-value"
_ENFORCED_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
COMBINING_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf"}


def schema_rule(schema: dict[str, Any], *, spaces: bool = True, always_close: bool = False) -> str:
    """The right side of a Lark rule, or a ValueError that says why there is none.

    `spaces` allows one after `,` and `:`. `always_close` is the option disable_additional_properties.
    """
    text = json.dumps(schema, ensure_ascii=False)
    check_size(text)
    return _rule(text, spaces, always_close)


def check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_CHARACTERS}")


@lru_cache(maxsize=256)
def _rule(schema_text: str, spaces: bool, always_close: bool) -> str:
    schema = json.loads(schema_text)
    _check_references(schema, has_scopes='"$id"' in schema_text)
    schema["x-guidance"] = {  # the client's own could ask for leniency
        "whitespace_flexible": False,
        **(_ONE_SPACE_AT_MOST if spaces else {}),
        **({} if _NEEDS_LONG_ESCAPE.search(schema_text) else _SHORT_ESCAPES),
    }
    nodes = list(_subschemas(schema))
    for node in nodes:
        if node.get("format") not in _ENFORCED_FORMATS:  # such as int32: a mere note, says the standard
            node.pop("format", None)
        _check_property_count(node)
        _step_inside_bounds(node)
        if always_close and "properties" in node:
            node.setdefault("additionalProperties", False)
    as_sent = _as_rule(schema)
    if error := grammar_error(f"start: {as_sent}"):
        raise ValueError(error)

    # Where several schemas describe one object, closing each would shut out the others' properties.
    combined = any("allOf" in node or ("properties" in node and COMBINING_KEYWORDS & node.keys()) for node in nodes)
    for node in nodes:
        _cap_digits(node)
        if not combined and node.get("properties"):
            _forbid_other_properties(node)
    narrowed = [_as_rule(schema)]
    if not combined and _cap_free_values(schema, nodes):
        narrowed.insert(0, _as_rule(schema))
    return next((rule for rule in narrowed if not grammar_error(f"start: {rule}")), as_sent)


def _as_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema)}"


def _check_references(schema: Any, has_scopes: bool) -> None:
    """Limit the depth with `$ref`s followed. A path enters each target once, at worst from its deepest mention."""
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


def _check_property_count(node: dict[str, Any]) -> None:
    """Refuse a minProperties that cannot be enforced: llguidance would count a name that is written twice as two."""
    least, required = node.get("minProperties"), node.get("required", [])
    if isinstance(least, int | float) and isinstance(required, list) and least > len(required) + 1:
        raise ValueError("minProperties may exceed the number of required properties by at most 1")


def _step_inside_bounds(node: dict[str, Any]) -> None:
    """Add an inclusive bound just inside a whole exclusive one, which llguidance may allow: 0 in (0, 0.5]."""
    if "number" not in types_of(node, default="number"):
        return
    for exclusive, inclusive, tighter, inward in (
        ("exclusiveMinimum", "minimum", max, 1),
        ("exclusiveMaximum", "maximum", min, -1),
    ):
        bound: Any = node.get(exclusive)
        if type(bound) in (int, float) and 0 <= inward * bound < _LARGEST_NUMBER and bound % 1 == 0:
            inside = bound + inward * max(_FINEST_STEP, math.ulp(bound))
            if isinstance(given := node.get(inclusive, inside), int | float):
                node[inclusive] = tighter(given, inside)


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and every schema within it."""
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        yield from _subschemas([schema.get(keyword) for keyword in _SCHEMAS])
        yield from _subschemas(
            [list(schema[key].values()) for key in _SCHEMAS_BY_NAME if isinstance(schema.get(key), dict)]
        )


def types_of(node: dict[str, Any], default: str) -> list[Any]:
    types = node.get("type", default)
    return types if isinstance(types, list) else [types]


def _cap_digits(node: dict[str, Any]) -> None:
    """Bound a number's size and decimals where the schema does not."""
    types = types_of(node, default="number")
    if not ("number" in types or "integer" in types) or node.keys() & {"enum", "const", *COMBINING_KEYWORDS}:
        return
    largest = _LARGEST_NUMBER if "number" in types else _LARGEST_INTEGER
    bounds = [node.get(key) for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")]
    sizes = [abs(bound) for bound in bounds if isinstance(bound, int | float) and bound]
    if any(size >= largest for size in sizes):  # a cap might leave no value
        return
    if "exclusiveMinimum" not in node:
        node.setdefault("minimum", -largest)
    if "exclusiveMaximum" not in node:
        node.setdefault("maximum", largest)
    if "number" in types and all(size >= _FINEST_STEP for size in sizes):
        node.setdefault("multipleOf", _FINEST_STEP)


def _forbid_other_properties(node: dict[str, Any]) -> None:
    """Allow only the listed properties, unless the schema expects others."""
    required, listed = node.get("required", []), node["properties"]
    known = isinstance(required, list) and isinstance(listed, dict) and all(str(name) in listed for name in required)
    if known and "minProperties" not in node:
        node.setdefault("additionalProperties", False)


def _cap_free_values(schema: dict[str, Any], nodes: list[dict[str, Any]]) -> bool:
    """Where any value may stand, ask for any value whose numbers are capped. False if there is no such place."""
    reference = {"$ref": f"#/$defs/{_ANY_VALUE}"}
    places = [
        (node, keyword)
        for node in nodes
        for kind, keyword in (("object", "additionalProperties"), ("array", "items"))
        if kind in types_of(node, default=kind)
        and node.get(keyword, True) is True
        and not node.keys() & {"enum", "const", *COMBINING_KEYWORDS}
    ]
    definitions = schema.get("$defs", {})
    if not places or not isinstance(definitions, dict) or _ANY_VALUE in definitions:
        return False
    for node, keyword in places:
        node[keyword] = reference
    any_value = {"additionalProperties": reference, "items": reference}
    _cap_digits(any_value)
    schema["$defs"] = definitions | {_ANY_VALUE: any_value}
    return True
