"""Reading tool calls out of a reply's text as it arrives. A grammar has already kept the text well formed."""

from typing import Protocol

from vlm.chat.tools import new_call_id
from vlm.outputs import FinishReason, ToolCallDelta


class CallParser(Protocol):
    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        """Split more of the reply into text for the user, and pieces of calls."""

    def flush(self) -> str:
        """The text that was held back in case it opened a call."""

    @property
    def reason_at_stop(self) -> FinishReason:
        """What to report if the model stops here. A stop token id can cut a call off."""


class ObjectScanner:
    """Finds the end of one JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._quoted = self._escaped = False

    def take(self, text: str) -> tuple[str, str]:
        """The part of the text that belongs to the object, and what follows it."""
        if self.done:
            return "", text
        if not self._depth:
            text = text.lstrip()
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.done = True
                    return text[: index + 1], text[index + 1 :]
        return text, ""


class NamedCallParser:
    """For a named `tool_choice`, where the whole reply is one call's arguments."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._announced = False
        self._scanner = ObjectScanner()

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        arguments, _ = self._scanner.take(text)
        if self._announced:
            return "", [ToolCallDelta(0, arguments=arguments)] if arguments else []
        self._announced = True
        return "", [ToolCallDelta(0, new_call_id(), self._name, arguments)]

    def flush(self) -> str:
        return ""

    @property
    def reason_at_stop(self) -> FinishReason:
        return "stop" if self._scanner.done else "length"
