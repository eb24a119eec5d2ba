"""Takes a tool's schema apart, for a dialect that writes each parameter by itself."""

import json
import re
from collections.abc import Mapping
from itertools import accumulate, product
from typing import Any, NamedTuple

import msgspec

from vlm.chat.grammar.check import digest
from vlm.chat.grammar.nodes import COMBINING_KEYWORDS, Node, listed, named, target, types_of, walk

_MOST_NODES = 256  # looked at, or made, to list one value's branches
_ROOT_ONLY = {"$defs", "definitions", "$schema", "$id", "id", "$anchor", "x-guidance"}
_COUNTED_NAMES = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
JSON_TYPES: Mapping[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    type(None): {"null"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


class Branches:
    """The schemas of which a value fits one, with none of `COMBINING_KEYWORDS` left at their top."""

    def __init__(self, root: Node, schema: Any) -> None:
        self._root, self._room = root, _MOST_NODES
        self.exact = True  # otherwise some keyword was lost, and they allow more than the schema does
        self.nodes = self._of(schema)

    def _of(self, schema: Any) -> list[Node]:
        self._room -= 1
        if isinstance(schema, bool):
            return [{}] * schema
        if not isinstance(schema, dict) or self._room < 0:
            self.exact = False
            return [{}]
        choices = [[target(self._root, schema["$ref"])]] if "$ref" in schema else []
        choices += [[each] for each in listed(schema, "allOf")]
        choices += [listed(schema, keyword) for keyword in ("anyOf", "oneOf") if keyword in schema]
        nodes = [{key: schema[key] for key in schema.keys() - COMBINING_KEYWORDS - _ROOT_ONLY}]
        for options in choices:
            branches = [branch for option in options for branch in self._of(option)]
            if len(nodes) * len(branches) > _MOST_NODES:
                self.exact = False
            else:
                nodes = [self._both(*pair) for pair in product(nodes, branches)]
        return nodes

    def _both(self, first: Node, second: Node) -> Node:
        both = first | second
        for key in first.keys() & second.keys():
            if key == "required":
                both[key] = [*listed(first, key), *listed(second, key)]
            elif key == "properties":
                ours, theirs = named(first, key), named(second, key)
                both[key] = (
                    ours | theirs | {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
                )
            elif first[key] != second[key]:
                self.exact = False
        for one, other in ((first, second), (second, first)):
            if "additionalProperties" in one and named(other, "properties").keys() - named(one, "properties").keys():
                self.exact = False
        return both


class Parameters(NamedTuple):
    schemas: Node  # by name, in the order in which they are written
    required: set[str]
    others: Any  # the schema of a parameter that is not listed, which is False if there is none


def parameters_of(root: Node, strict: bool) -> Parameters:
    """A rule that relates parameters to each other is given up, or is a ValueError if `strict`."""
    branches = Branches(root, root)
    nodes = branches.nodes or [{}]
    lost = [keyword for keyword in _COUNTED_NAMES if any(keyword in node for node in nodes)]
    if strict and (lost or len(nodes) > 1 or not branches.exact):
        what = lost[0] if lost else "a combination of schemas"
        raise ValueError(f"{what} cannot be enforced for the top level in this model's syntax for calls")
    choices: dict[str, list[Any]] = {}
    others = []
    for node in nodes:
        schemas, other = named(node, "properties"), node.get("additionalProperties", True)
        others += [other, *named(node, "patternProperties").values()]
        for name in dict.fromkeys([*schemas, *listed(node, "required")]):
            choices.setdefault(name, []).append(
                schemas.get(name, any_schema([other, *named(node, "patternProperties").values()]))
            )
    required = set.intersection(*(set(listed(node, "required")) for node in nodes))
    return Parameters({name: any_schema(schemas) for name, schemas in choices.items()}, required, any_schema(others))


def any_schema(schemas: list[Any]) -> Any:
    schemas = [schema for schema in schemas if schema is not False]
    if not schemas:
        return False
    return schemas[0] if all(schema == schemas[0] for schema in schemas) else {"anyOf": schemas}


def _as_whole_text(pattern: str) -> str | None:
    """A regex for the strings in which a schema's `pattern` is found. None if it has anchors other than at its ends."""
    skeleton = re.sub(r"\\[^AzZ]|\[(?:\\.|[^\]])*+\]", "x", pattern)
    starts, ends = skeleton.startswith("^"), skeleton.endswith("$")
    depths = accumulate((character == "(") - (character == ")") for character in skeleton)
    has_alternatives = ("|", 0) in zip(skeleton, depths, strict=True)
    if re.search(r"[$^\\]", skeleton[starts : len(skeleton) - ends]) or (has_alternatives and (starts or ends)):
        return None
    return f"{'(?s:.*)' * (not starts)}(?:{pattern[starts : len(pattern) - ends]}){'(?s:.*)' * (not ends)}"


def standalone(root: Node, schema: Any, strict: bool) -> Node:
    """A schema inside `root` as a document of its own, with a copy of all that it refers to."""
    schema = schema if isinstance(schema, dict) else {}
    references = dict.fromkeys(node["$ref"] for _, node in walk(root, start=[schema]) if "$ref" in node)
    targets = {reference: target(root, reference) for reference in references}
    if strict and (lost := [reference for reference, found in targets.items() if found is None]):
        raise ValueError(f"the $ref {lost[0][:80]!r} must be a JSON pointer in this model's syntax for calls")
    names = {reference: str(index) for index, reference in enumerate(targets)}

    def copy(node: Any) -> Any:
        if not isinstance(node, dict):
            return node is not False
        node = json.loads(json.dumps({key: value for key, value in node.items() if key not in _ROOT_ONLY}))
        for _, inner in walk({}, start=[node]):
            if "$ref" in inner:
                inner["$ref"] = f"#/$defs/{names.get(inner['$ref'])}"
        return node

    definitions = {names[reference]: copy(found) for reference, found in targets.items()}
    return copy(schema) | ({"$defs": definitions} if definitions else {}) | {"x-guidance": root["x-guidance"]}


def members_of(node: Node) -> list[Any]:
    """The values of a schema's `const` or `enum` that have its type."""
    values = [node["const"]] if "const" in node else listed(node, "enum")
    return [value for value in values if "type" not in node or JSON_TYPES[type(value)] & set(types_of(node, ""))]


def arguments_object(arguments: str) -> dict[str, Any]:
    """Arguments that are no object, such as those of a call that was cut off, become one parameter."""
    return value if isinstance(value := decoded(arguments), dict) else {"arguments": arguments}


def decoded(text: str) -> Any:
    """The value that the text is JSON for, or else the text."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return text


class Rule(NamedTuple):
    name: str
    definition: str


def named_rule(kind: str, expression: str) -> Rule:
    """A rule or a terminal, named for its content, so that all parameters of one type share it."""
    name = f"{kind}_{int.from_bytes(digest(expression)[:12])}"
    return Rule(name, f"{name}: {expression}")


def text_expression(node: Node) -> tuple[str, bool]:
    """A Lark expression for a schema's strings, or "" for any, and whether it enforces all of the schema."""
    from llguidance import regex_to_lark

    parts = []
    if node.keys() & {"minLength", "maxLength"}:
        parts.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
    if pattern := _as_whole_text(node["pattern"]) if "pattern" in node else None:
        parts.append(f"/{regex_to_lark(pattern, 'dw')}/")
    return " & ".join(parts), "format" not in node and (pattern is not None or "pattern" not in node)
