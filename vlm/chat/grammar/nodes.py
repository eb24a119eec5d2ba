"""Finds the schemas within a JSON schema."""

from collections import deque
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

COMBINING_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf"}
# The keywords that hold a schema or a list of them, each with what it adds to the name of a place.
_SCHEMAS = {
    **dict.fromkeys(("items", "prefixItems", "additionalItems"), "[]"),
    **dict.fromkeys(("anyOf", "oneOf", "allOf"), ""),
    "additionalProperties": ".*",
}


def walk(root: Node, start: list[Node] | None = None) -> Iterator[tuple[str, Node]]:
    """Each schema that applies to some value, once, with that value's place, such as `.pets[].name`.

    `start` limits it to what those schemas reach. A caller may change a schema before the walk goes into it.
    """
    seen: dict[int, Node] = {}  # holds them, so that no id is used again
    unvisited: deque[tuple[str, Any]] = deque([("", start or root)])
    lost = False  # a `$ref` could not be followed, so any definition may apply
    definitions: list[tuple[str, Any]] = []
    while unvisited:
        place, node = unvisited.popleft()
        if isinstance(node, list):
            unvisited += [(place, item) for item in node]
        elif isinstance(node, dict) and id(node) not in seen:
            seen[id(node)] = node
            yield place, node
            place = place[-200:]
            unvisited += [(place + step, node[keyword]) for keyword, step in _SCHEMAS.items() if keyword in node]
            unvisited += [(f"{place}.{name}", each) for name, each in named(node, "properties").items()]
            unvisited += [(f"{place}.*", each) for each in named(node, "patternProperties").values()]
            definitions += [(f".{k}", v) for key in ("$defs", "definitions") for k, v in named(node, key).items()]
            if "$ref" in node:
                unvisited.append((place, found := target(root, node["$ref"])))
                lost |= found is None
            lost |= "$id" in node and node is not root
        if lost and not unvisited:
            unvisited, definitions = deque(definitions), []


def named(node: Node, keyword: str) -> dict[str, Any]:
    """The value of a keyword such as `properties`, or nothing if it is malformed."""
    return value if isinstance(value := node.get(keyword), dict) else {}


def listed(node: Node, keyword: str) -> list[Any]:
    """The value of a keyword such as `required`, or nothing if it is malformed."""
    return value if isinstance(value := node.get(keyword), list) else []


def types_of(node: Node, default: str) -> list[Any]:
    types = node.get("type", default)
    return types if isinstance(types, list) else [types]


def steps_of(reference: str) -> list[str]:
    """The keys along a `$ref`'s JSON pointer."""
    steps = unquote(reference.partition("#")[2]).split("/")[1:]
    return [step.replace("~1", "/").replace("~0", "~") for step in steps]


def target(root: Node, reference: object) -> Any:
    """What a `$ref` points to. None if that is missing, or is named by an anchor or a URI."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    value: Any = root
    for step in steps_of(reference):
        try:
            value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return value
