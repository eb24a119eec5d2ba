"""Reads tool calls out of a reply's text as it arrives. A grammar has already kept the text well formed."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Protocol

from vlm.chat.stops import undecided_length
from vlm.chat.tools.arguments import ObjectScanner, Scanner
from vlm.chat.tools.definitions import new_call_id
from vlm.chat.tools.dialect import Dialect
from vlm.outputs import FinishReason, ToolCallDelta


class CallParser(Protocol):
    marker_texts: Mapping[int, str]  # what to feed in place of these tokens' text

    def expect_structured_output(self) -> None:
        """Note that the reply is either calls or a structured output, inside which nothing opens a call."""

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        """Split more of the reply into text for the user, and pieces of calls."""

    def flush(self) -> str:
        """The text that was held back in case it opened a call."""

    @property
    def reason_at_stop(self) -> FinishReason:
        """The finish reason if the model stops here. A stop token id can cut a call off."""


@lru_cache(maxsize=16)
def _header(dialect: Dialect, names: tuple[str, ...]) -> tuple[re.Pattern[str], Mapping[str, str]]:
    """Cached, as each of a request's choices has a parser."""
    pattern, name_of = dialect.header_pattern(names)
    return re.compile(pattern), name_of


class DialectParser:
    """For a reply that opens its own calls: any text, and then calls to the end of the reply."""

    def __init__(
        self,
        dialect: Dialect,
        scanners: Mapping[str, Callable[[], Scanner]],
        call_required: bool,
        finished: FinishReason = "tool_calls",
    ) -> None:
        """`scanners` has an entry for each tool's name. `finished` is the reason for a reply whose calls are whole."""
        self._finished, self._scanners, names = finished, scanners, tuple(scanners)
        self.marker_texts: Mapping[int, str] = dialect.marker_texts
        self._dialect, self._names = dialect, names
        self._header, self._name_of = _header(dialect, names)
        # Where only a whole reply can be calls: its possible beginnings, until they are ruled out.
        self._call_prefixes = (
            None if dialect.allows_text_before_calls else dialect.call_prefixes(names, structured=False)
        )
        self._held = ""  # fed, and not yet returned
        self._in_text = not call_required
        self._call_count = 0
        self._arguments: Scanner | None = None  # while they are being written

    def expect_structured_output(self) -> None:
        self._call_prefixes = self._dialect.call_prefixes(self._names, structured=True)

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._held += text
        content = ""
        if self._in_text:
            content = self._take_text() if self._call_prefixes is None else self._take_whole_reply(self._call_prefixes)
        deltas = []
        while not self._in_text and (delta := self._take_call()):
            deltas.append(delta)
        return content, deltas

    def _take_whole_reply(self, prefixes: Sequence[str]) -> str:
        """Hold the reply until its beginning shows whether it is calls or text. Returns text for the user."""
        if self._held.startswith(tuple(prefixes)):
            self._in_text = False
        if any(prefix.startswith(self._held) for prefix in prefixes) or not self._in_text:
            return ""
        content, self._held, self._call_prefixes = self._held, "", []
        return content

    def _take_text(self) -> str:
        """Release the text before the first call, but for an end that could still become the opener."""
        opener = self._dialect.opener.parser_text
        before, opened, after = self._held.partition(opener)
        if opened:
            self._in_text, self._held = False, opened + after
            return before.rstrip()
        # Space before a call is dropped, so space waits too.
        content = before[: len(before) - undecided_length(before, (opener,))].rstrip()
        self._held = before[len(content) :]
        return content

    def _take_call(self) -> ToolCallDelta | None:
        """The next piece of a call, or None if more text is needed."""
        call_id = name = None
        if self._arguments is None:
            if not (header := self._header.search(self._held)):
                return None
            call_id, name = new_call_id(), self._name_of[header[1]]
            self._held, self._arguments = self._held[header.end() :], self._scanners[name]()
            self._call_count += 1
        arguments, self._held = self._arguments.take(self._held)
        if self._arguments.done:
            self._arguments = None
        return ToolCallDelta(self._call_count - 1, call_id, name, arguments) if name or arguments else None

    def flush(self) -> str:
        return self._held if self._in_text else ""

    @property
    def reason_at_stop(self) -> FinishReason:
        if self._in_text:
            return "stop"
        another_begun = "{" in self._held or self._dialect.opener.parser_text in self._held
        return self._finished if self._call_count and self._arguments is None and not another_begun else "length"


class NamedCallParser:
    """For a named call that the prompt has opened, so the whole reply is one call's arguments."""

    def __init__(
        self,
        name: str,
        new_scanner: Callable[[], Scanner] = ObjectScanner,
        marker_texts: Mapping[int, str] | None = None,
    ) -> None:
        self.marker_texts: Mapping[int, str] = marker_texts or {}
        self._name = name
        self._name_sent = False
        self._scanner, self._held = new_scanner(), ""

    def expect_structured_output(self) -> None:
        """There is no text."""

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        arguments, self._held = self._scanner.take(self._held + text)
        if self._name_sent:
            return "", [ToolCallDelta(0, arguments=arguments)] if arguments else []
        self._name_sent = True
        return "", [ToolCallDelta(0, new_call_id(), self._name, arguments)]

    def flush(self) -> str:
        return ""

    @property
    def reason_at_stop(self) -> FinishReason:
        return "stop" if self._scanner.done else "length"
