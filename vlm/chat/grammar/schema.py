"""A JSON schema as an llguidance rule, narrowed so that a weak model cannot write one value for ever."""

import json
import math
import re
import threading
from typing import Any

from cachetools import LRUCache, cached

from vlm.chat.grammar.check import Budget, digest, grammar_error
from vlm.chat.grammar.nodes import COMBINING_KEYWORDS, Node, steps_of, types_of, walk
from vlm.chat.grammar.rewrites import rewrite
from vlm.chat.grammar.sizes import check_size
from vlm.chat.grammar.unenforceable import Pruner

MAX_REFERENCE_DEPTH = 600  # llguidance recurses through `$ref`s, and overflows an 8 MB stack at about 3,000

_LARGEST_INTEGER = 9 * 10**18  # llguidance counts in 64 bits
_LARGEST_NUMBER = 10**15
_FINEST_STEP = 1e-9
_ONE_SPACE_AT_MOST = {"item_separator": ", ?", "key_separator": ": ?"}
# With \u escapes, a listed property could come again under another spelling, and escape its schema.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_NEEDS_LONG_ESCAPE = re.compile(r"\\u00[01]|\x7f")
_ANY_VALUE = "vlm-any-value"
_CACHED_CHARACTERS = 32_000_000  # many times what one request can hold, so a request never evicts its own tools


def schema_rule(schema: Node, budget: Budget, *, strict: bool, spaces: bool = True, always_close: bool = False) -> str:
    """The right side of a Lark rule, or a ValueError that says why there is none.

    Unless `strict`, the rule leaves out what cannot be enforced. `spaces` allows one after `,` and `:`. `always_close`
    is the option disable_additional_properties.
    """
    text = json.dumps(schema, ensure_ascii=False)
    check_size(text)
    return _rule(budget, text, strict, spaces, always_close)


@cached(
    LRUCache(_CACHED_CHARACTERS, getsizeof=lambda rule: len(rule) + 300),  # with the entry's own bytes
    key=lambda _, text, *options: (digest(text), *options),
    lock=threading.Lock(),
)
def _rule(budget: Budget, schema_text: str, strict: bool, spaces: bool, always_close: bool) -> str:
    def error_of(schema: Node) -> str:
        return grammar_error(f"start: {_as_rule(schema)}", budget, text_only=True)

    schema = json.loads(schema_text)
    rewrite(schema, budget, pinned=_check_references(schema, has_scopes='"$id"' in schema_text))
    pruner = Pruner(schema, strict, budget, error_of)
    pruner.prune_known()
    for _, node in walk(schema):
        _step_inside_bounds(node)
        if always_close and "properties" in node:
            node.setdefault("additionalProperties", False)
    schema["x-guidance"] = {  # the client's own could ask for leniency
        "whitespace_flexible": False,
        **(_ONE_SPACE_AT_MOST if spaces else {}),
        **({} if _NEEDS_LONG_ESCAPE.search(json.dumps(schema, ensure_ascii=False)) else _SHORT_ESCAPES),
    }
    if not error_of(narrowest := _narrowed(schema)[0]):  # most schemas need only this one compilation
        return _as_rule(narrowest)
    pruner.prune_until_it_compiles()
    return _as_rule(next((each for each in _narrowed(schema) if not error_of(each)), schema))


def _narrowed(schema: Node) -> list[Node]:
    """Narrower copies of the schema, the narrowest first."""
    schema = json.loads(json.dumps(schema))
    nodes = [node for _, node in walk(schema)]
    # Where several schemas describe one object, closing each would shut out the others' properties.
    combined = any("allOf" in node or ("properties" in node and COMBINING_KEYWORDS & node.keys()) for node in nodes)
    for node in nodes:
        _cap_digits(node)
        if not combined and node.get("properties"):
            _forbid_other_properties(node)
    with_free_values = json.loads(json.dumps(schema))
    return [schema, with_free_values] if not combined and _cap_free_values(schema, nodes) else [schema]


def _as_rule(schema: Node) -> str:
    return f"%json {json.dumps(schema)}"


def _check_references(schema: Any, has_scopes: bool) -> set[str]:
    """Limit the depth with `$ref`s followed, and return the keys that they pass through.

    A path enters each target once, at worst from its deepest mention.
    """
    keys: set[str] = set()
    deepest: dict[object, int] = {}
    unvisited = [(schema, 1)]
    while unvisited:
        value, depth = unvisited.pop()
        if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
            key = id(value) if has_scopes else target  # under different `$id`s, one spelling has many targets
            deepest[key] = max(depth, deepest.get(key, 0))
            keys.update(steps_of(target))
        if isinstance(value, dict | list):
            unvisited += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    if (total := sum(deepest.values())) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"its $refs could nest {total} levels deep, and the limit is {MAX_REFERENCE_DEPTH}")
    return keys


def _step_inside_bounds(node: Node) -> None:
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


def _cap_digits(node: Node) -> None:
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


def _forbid_other_properties(node: Node) -> None:
    """Allow only the listed properties, unless the schema expects others."""
    required, listed = node.get("required", []), node["properties"]
    known = isinstance(required, list) and isinstance(listed, dict) and all(str(name) in listed for name in required)
    if known and "minProperties" not in node:
        node.setdefault("additionalProperties", False)


def _cap_free_values(schema: Node, nodes: list[Node]) -> bool:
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
