"""How a dialect writes one tool's arguments, and how they become JSON as they arrive."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from vlm.chat.grammar.nodes import Node


class Scanner(Protocol):
    """Reads one call's arguments."""

    done: bool

    def take(self, text: str) -> tuple[str, str]:
        """More of the arguments as JSON, and the text that is left: what follows them, or must be given again."""


class Arguments(NamedTuple):
    rules: Sequence[str]  # in Lark. Tools may repeat each other's.
    new_scanner: Callable[[], Scanner]


def schema_of(json_rule: str) -> Node:
    """The schema that a rule enforces: checked, narrowed, and without what a grammar cannot follow."""
    return json.loads(json_rule.removeprefix("%json "))


class ObjectScanner:
    """Finds the end of one JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = self._escaped = False

    def take(self, text: str) -> tuple[str, str]:
        """The part of the text that belongs to the object, and what follows it."""
        if self.done:
            return "", text
        if not self._depth:
            text = "".join(text.partition("{")[1:])
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.done = True
                    return text[: index + 1], text[index + 1 :]
        return text, ""
