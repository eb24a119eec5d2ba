"""Reading tool calls out of a reply's text as it arrives. A grammar has already kept the text well formed."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

from vlm.chat.stops import undecided_length
from vlm.chat.tools.definitions import new_call_id
from vlm.chat.tools.dialect import Dialect
from vlm.outputs import FinishReason, ToolCallDelta


class CallParser(Protocol):
    marks: Mapping[int, str]  # what to feed in place of these tokens' text

    def expect_ruled_text(self) -> None:
        """The reply is either calls or text that follows a rule, so nothing inside that text opens a call."""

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
            text = "".join(text.partition("{")[1:])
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
        self.marks: Mapping[int, str] = {}
        self._name = name
        self._announced = False
        self._scanner = ObjectScanner()

    def expect_ruled_text(self) -> None:
        """There is no text."""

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


class DialectParser:
    """For `auto` and `required`: any text, and then calls to the end of the reply."""

    def __init__(self, dialect: Dialect, names: Sequence[str], call_required: bool) -> None:
        self.marks: Mapping[int, str] = dialect.marks
        self._dialect, self._names = dialect, names
        head, self._name_of = dialect.head(names)
        self._head = re.compile(head)
        # Where only a whole reply can be calls: its possible beginnings, until they are ruled out.
        self._starts = None if dialect.opens_after_text else dialect.starts(names, text_is_ruled=False)
        self._held = ""
        self._in_text = not call_required
        self._calls = 0
        self._arguments: ObjectScanner | None = None  # while they are being written

    def expect_ruled_text(self) -> None:
        self._starts = self._dialect.starts(self._names, text_is_ruled=True)

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._held += text
        content = ""
        if self._in_text:
            content = self._take_text() if self._starts is None else self._take_start(self._starts)
        deltas = []
        while not self._in_text and (delta := self._take_call()):
            deltas.append(delta)
        return content, deltas

    def _take_start(self, starts: Sequence[str]) -> str:
        if self._held.startswith(tuple(starts)):
            self._in_text = False
        if any(start.startswith(self._held) for start in starts) or not self._in_text:
            return ""
        content, self._held, self._starts = self._held, "", []
        return content

    def _take_text(self) -> str:
        opener = self._dialect.opener.seen_as
        before, opened, after = self._held.partition(opener)
        if opened:
            self._in_text, self._held = False, opened + after
            return before.rstrip()
        # Space before a call is dropped, so space waits too.
        content = before[: len(before) - undecided_length(before, (opener,))].rstrip()
        self._held = before[len(content) :]
        return content

    def _take_call(self) -> ToolCallDelta | None:
        call_id = name = None
        if self._arguments is None:
            if not (head := self._head.search(self._held)):
                return None
            call_id, name = new_call_id(), self._name_of[head[1]]
            self._held, self._arguments = self._held[head.end() :], ObjectScanner()
            self._calls += 1
        arguments, self._held = self._arguments.take(self._held)
        if self._arguments.done:
            self._arguments = None
        return ToolCallDelta(self._calls - 1, call_id, name, arguments) if name or arguments else None

    def flush(self) -> str:
        return self._held if self._in_text else ""

    @property
    def reason_at_stop(self) -> FinishReason:
        if self._in_text:
            return "stop"
        another_begun = "{" in self._held or self._dialect.opener.seen_as in self._held
        return "tool_calls" if self._calls and self._arguments is None and not another_begun else "length"
