"""Finds what a grammar cannot enforce in a schema. A strict schema is refused for it, and any other does without it."""

import logging
from collections.abc import Callable, Iterator

from vlm.chat.grammar.check import Budget
from vlm.chat.grammar.nodes import Node, listed, named, walk
from vlm.chat.grammar.patterns import without_assertions
from vlm.chat.grammar.rewrites import BOUNDS, COUNTS, UNENFORCEABLE

MAX_OPTIONAL_PROPERTIES = 1024  # of one object. Twice as many take all the time that one compilation may.

_log = logging.getLogger(__name__)
# llguidance enforces these for most values, and only compiling shows for which. The least missed come first.
_DOUBTFUL = ("format", "pattern", "multipleOf", *COUNTS[::-1], *BOUNDS, "patternProperties")
# How its errors begin when the schema itself is wrong.
_INVALID = ("Expected", "Invalid type", "type must", "Unsatisfiable", "no text can match")


class Pruner:
    """Changes `root` in place. `error_of` compiles a schema, and says why it failed, or ""."""

    def __init__(self, root: Node, strict: bool, budget: Budget, error_of: Callable[[Node], str]) -> None:
        self._root, self._strict, self._budget, self._error_of = root, strict, budget, error_of

    def prune_known(self) -> None:
        """Deal with what is known without compiling."""
        for place, node in walk(self._root):
            for keyword in UNENFORCEABLE:
                if keyword in node:
                    self._give_up(keyword, place)
                    if _may_need_others(node, keyword):
                        node.setdefault("additionalProperties", True)
                    del node[keyword]
            required = set(map(str, listed(node, "required")))
            if isinstance(least := node.get("minProperties"), int) and least > len(required) + 1:
                # llguidance would count a name that is written twice as two.
                self._give_up("minProperties", place, "it may exceed the number of required properties by at most 1")
                node["minProperties"] = len(required) + 1
            if (optional := len(named(node, "properties").keys() - required)) > MAX_OPTIONAL_PROPERTIES:
                limit = MAX_OPTIONAL_PROPERTIES
                raise ValueError(f"{_name(place)} has {optional} optional properties, and the limit is {limit}")

    def prune_until_it_compiles(self) -> None:
        """Raises the last error if no keyword is to blame, as when a `$ref` points nowhere."""
        error = self._error_of(self._root)
        if error and not _is_about_one_of(error):
            self._prune_each_node()
            error = self._error_of(self._root)
        for _ in range(3):  # one of these faults may hide another
            if _is_about_one_of(error):
                self._widen_one_of()
            elif "sibling keys" in error:
                self._drop_beside_references()
            elif "regex" in error and not self._strict:  # each pattern compiles, but not those of one string together
                for place, node in walk(self._root):
                    if node.pop("pattern", None):
                        self._give_up("pattern", place)
            else:
                break
            error = self._error_of(self._root)
        if error:
            raise ValueError(error)

    def _give_up(self, keyword: str, place: str, cause: str = "") -> None:
        if self._strict:
            raise ValueError(f"{keyword} cannot be enforced for {_name(place)}" + f": {cause}" * bool(cause))
        _log.debug("a schema's %s is not enforced", keyword)

    def _prune_each_node(self) -> None:
        for place, node in walk(self._root):
            if not node.keys() & _DOUBTFUL or not (error := self._error_of(_alone(node))):
                continue
            if error.startswith(_INVALID):
                if error.startswith(_INVALID[:3]):
                    raise ValueError(f"{_name(place)} has a malformed schema: {error}")
                continue  # a value that cannot exist may be optional
            keywords, changed = next(
                (change for change in _changes(node, place) if not self._error_of(_alone(change[1]))), ([], node)
            )
            for keyword in keywords:
                if keyword != "format" or "pattern" not in changed:  # zod's pattern says all that its format does
                    self._give_up(keyword, place, error)
            if changed is not node:
                node.clear()
                node.update(changed)

    def _widen_one_of(self) -> None:
        if not self._strict:
            self._root["x-guidance"]["coerce_one_of"] = True
            return
        cause = "its branches may overlap; use anyOf"
        for place, node in walk(self._root):
            if "oneOf" in node:
                node["anyOf"] = node.pop("oneOf")
                if not _is_about_one_of(self._error_of(self._root)):
                    self._give_up("oneOf", place, cause)
        self._give_up("oneOf", "", cause)

    def _drop_beside_references(self) -> None:
        for place, node in walk(self._root):
            if "$ref" in node and node is not self._root and self._is_recursive(node):
                for keyword in sorted(node.keys() - {"$ref", "$defs", "definitions", "$id", "$anchor"}):
                    self._give_up(keyword, place, "it stands beside a recursive $ref")
                    del node[keyword]

    def _is_recursive(self, node: Node) -> bool:
        self._budget.check()
        return any(each is node for _, each in walk(self._root, start=[{"$ref": node["$ref"]}]))


def _name(place: str) -> str:
    return f"the property {place.removeprefix('.')[-80:]!r}" if place else "the top level"


def _is_about_one_of(error: str) -> bool:
    return "coerce_one_of" in error


def _may_need_others(node: Node, keyword: str) -> bool:
    """Whether the keyword speaks of properties that the object does not list, which must then stay possible."""
    parts = named(node, keyword).values() if keyword.startswith("dependen") else [node[keyword]] * (keyword != "not")
    known = named(node, "properties")
    for part in parts if known else ():
        for _, each in walk(part) if isinstance(part, dict) else [("", {"required": part})]:
            if any(str(name) not in known for name in (*named(each, "properties"), *listed(each, "required"))):
                return True
    return False


def _alone(node: Node) -> Node:
    """The schema with anything allowed in place of the schemas within it."""
    alone = {key: node[key] for key in ("type", "required", *_DOUBTFUL) if key in node}
    for keyword in node.keys() & {"properties", "patternProperties"}:
        alone[keyword] = dict.fromkeys(named(node, keyword), True)
    if node.get("additionalProperties") is False:
        alone["additionalProperties"] = False
    return dict(sorted(alone.items()))


def _changes(node: Node, place: str) -> Iterator[tuple[list[str], Node]]:
    """Ever wider copies of a schema, each with the keywords that it no longer enforces in full."""
    lost: list[str] = []
    if isinstance(pattern := node.get("pattern"), str):
        try:
            wider = without_assertions(pattern)
        except ValueError as error:
            raise ValueError(f"the pattern of {_name(place)} {error}") from None
        if wider != pattern:
            lost, node = ["pattern"], node | {"pattern": wider}
            yield lost, node
    present = [keyword for keyword in _DOUBTFUL if keyword in node]
    for dropped in [[keyword] for keyword in present] + [present[:count] for count in range(2, len(present) + 1)]:
        changed = {key: value for key, value in node.items() if key not in dropped}
        if "patternProperties" in dropped:  # the names that it allowed are now additional ones
            values = list(named(node, "patternProperties").values())
            others = node.get("additionalProperties", True)
            changed["additionalProperties"] = {"anyOf": [*values, others]}
        yield lost + dropped, changed
