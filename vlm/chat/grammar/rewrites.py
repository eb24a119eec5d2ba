"""Says in llguidance's keywords what schema generators say in others. No rewrite lets an invalid value through."""

import json
import re
from collections.abc import Collection
from itertools import islice
from typing import Any

from vlm.chat.grammar.check import Budget
from vlm.chat.grammar.nodes import COMBINING_KEYWORDS, Node, listed, named, target, walk
from vlm.chat.grammar.sizes import MAX_CHARACTERS

COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
)
_MEANINGFUL = {
    *("$schema", "$id", "id", "$anchor", "$defs", "definitions", "type", "const", "enum", *COMBINING_KEYWORDS),
    *("items", "additionalItems", "prefixItems", "properties", "additionalProperties", "patternProperties", "required"),
    *("pattern", "format", "multipleOf", *COUNTS, *BOUNDS, *UNENFORCEABLE),
}
_ENFORCED_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_MAX_VARIANTS = 1000  # schemas looked at to tell the branches of one oneOf apart, and values of one tag


def rewrite(root: Node, budget: Budget, pinned: Collection[str]) -> None:
    """`pinned` are the keys that `$ref`s pass through, which must stay where they are."""
    room = MAX_CHARACTERS  # for new patterns, since each mention of one long enum would copy it
    for _, node in walk(root):
        budget.check()
        if "oneOf" in node and "anyOf" not in node and "oneOf" not in pinned and _is_tagged_union(root, node):
            node["anyOf"] = node.pop("oneOf")
        _drop_notes(node, pinned)
        _drop_idle_keywords(node)
        _evaluate_locally(node)
        if "propertyNames" in node and "additionalProperties" not in pinned and room > 0:
            _names_as_pattern(root, node)
            room -= sum(map(len, named(node, "patternProperties")))
        if node.get("not") in ({}, True):  # zod's never, and its undefined
            del node["not"]
            node["enum"] = []
        for keyword in COUNTS:
            if isinstance(count := node.get(keyword), float) and count.is_integer():
                node[keyword] = int(count)


def _drop_notes(node: Node, pinned: Collection[str]) -> None:
    """llguidance refuses some, such as `deprecated`, and cannot follow a recursive `$ref` that has others beside it."""
    for key in node.keys() - _MEANINGFUL:
        if key not in pinned or not isinstance(node[key], dict):
            del node[key]
    if node.get("format") not in _ENFORCED_FORMATS:  # such as int32: a mere note, says the standard
        node.pop("format", None)


def _drop_idle_keywords(node: Node) -> None:
    """Those that llguidance lacks, where they forbid nothing."""
    idle = [key for key in ("propertyNames", "unevaluatedItems", "unevaluatedProperties") if node.get(key) is True]
    idle += [key for key in UNENFORCEABLE if node.get(key) == {} and key not in ("not", "if", "contains")]
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        idle.append("uniqueItems")
    if "contains" not in node:
        idle += ["minContains", "maxContains"]
    if "if" not in node or not node.keys() & {"then", "else"}:
        idle += ["if", "then", "else"]
    for keyword in idle:
        node.pop(keyword, None)


def _evaluate_locally(node: Node) -> None:
    """Where no other schema describes the value, `unevaluated...` means what the older keywords do."""
    if not node.keys() & {*COMBINING_KEYWORDS, "if", "contains", "dependentSchemas"}:
        for new, old in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
            if new in node and not isinstance(node.get(old), list):
                node.setdefault(old, node.pop(new))


def _names_as_pattern(root: Node, node: Node) -> None:
    """A dict's or a record's `propertyNames` as `patternProperties`."""
    names = node["propertyNames"]
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = target(root, names["$ref"])
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    names = {key: names[key] for key in names.keys() & _MEANINGFUL - {"type", "id"}}
    if names.get("format") not in _ENFORCED_FORMATS or "pattern" in names:
        names.pop("format", None)
    if names:
        if node.get("properties") or "patternProperties" in node or (pattern := _pattern_for(names)) is None:
            return
        node["patternProperties"] = {pattern: node.get("additionalProperties", True)}
        node["additionalProperties"] = False
    del node["propertyNames"]


def _pattern_for(names: Node) -> str | None:
    if names.keys() == {"pattern"} and isinstance(names["pattern"], str):
        return names["pattern"]
    if names == {"format": "uuid"}:
        return _UUID
    if names.keys() <= {"minLength", "maxLength"} and all(type(count) is int for count in names.values()):
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    if len(names) == 1 and (values := _values_of(names)) and all(isinstance(value, str) for value in values):
        return f"^(?:{'|'.join(map(re.escape, values))})$"
    return None


def _values_of(node: object) -> list[Any]:
    if not isinstance(node, dict):
        return []
    return [node["const"]] if "const" in node else listed(node, "enum")


def _is_tagged_union(root: Node, node: Node) -> bool:
    """Whether one property tells a oneOf's branches apart. llguidance cannot see that through `$ref`s."""
    branches: list[list[Node]] = []
    room = _MAX_VARIANTS
    for branch in listed(node, "oneOf"):
        branches.append(_variants(root, branch, room))
        if not branches[-1]:
            return False
        room -= len(branches[-1])
    declared = named(node, "discriminator").get("propertyName")
    candidates = [declared] if declared else listed(branches[0][0], "required") if branches else []
    for tag in islice((name for name in candidates if isinstance(name, str)), 16):
        variants = [variant for branch in branches for variant in branch]
        lacking = [variant for variant in variants if tag not in listed(variant, "required")]
        if (declared or not lacking) and _tags_differ(root, branches, tag):
            for variant in lacking:  # Pydantic leaves out a tag that has a default, but cannot do without it
                variant["required"] = [*listed(variant, "required"), tag]
            return True
    return False


def _variants(root: Node, branch: object, most: int) -> list[Node]:
    """The objects among which a branch chooses. Nothing if it may be something else, or they are too many."""
    variants, unvisited = [], [branch]
    for node in islice(unvisited, max(most, 0)):
        if not isinstance(node, dict):
            return []
        if node.get("type") == "object" and "properties" in node:
            variants.append(node)
        elif "$ref" in node:
            unvisited.append(target(root, node["$ref"]))
        else:
            unvisited += listed(node, "oneOf") or listed(node, "anyOf") or [None]
    return variants if len(unvisited) <= most else []


def _tags_differ(root: Node, branches: list[list[Node]], tag: str) -> bool:
    owners: dict[str, int] = {}
    for index, variants in enumerate(branches):
        for schema in {id(each): each for each in (named(v, "properties").get(tag) for v in variants)}.values():
            values = _values_of(schema)
            if not values and isinstance(schema, dict):
                values = _values_of(target(root, schema.get("$ref")))
            if not 0 < len(values) <= _MAX_VARIANTS or any(not isinstance(value, str | int | None) for value in values):
                return False
            if any(owners.setdefault(json.dumps(value), index) != index for value in values):
                return False
    return True
