"""Mistral's calls: one JSON list up to v7, and from v11 a run of control tokens for each.

The id that the model writes is passed over: a stream needs one before the model gets to it.
"""

import re
from collections.abc import Callable, Sequence

from vlm.chat.messages import Call
from vlm.chat.tools.dialect import NAME_KEY, Dialect, Marker, named_call_rule, quoted
from vlm.tokenizer.base import Vocabulary

_ID = "/[A-Za-z0-9]{1,32}/"


def mistral(vocabulary: Vocabulary, listed: bool, spellable: bool = False) -> Dialect:
    """`spellable` is for a prompt that shows the control tokens only as text."""
    opener, call_id, arguments = (
        Marker.either(name, vocabulary) if spellable else Marker.control(name, vocabulary, number)
        for number, name in enumerate(("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"))
    )
    return _Listed(vocabulary, opener) if listed else _Marked(vocabulary, opener, call_id, arguments)


class _Listed(Dialect):
    def opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f'[TOOL_CALLS][{{"name": {escape(quoted(name))}, "arguments":'

    def written(self, calls: Sequence[Call]) -> str:
        objects = (f'{{"name": {quoted(call.name)}, "arguments": {call.arguments}}}' for call in calls)
        return f"[TOOL_CALLS][{', '.join(objects)}]"

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        return [
            'calls: " "? "[" call' + ' ("," " "? call)*' * parallel + ' "]"',
            rf'call: {NAME_KEY} named_call ("," " "? "\"id\":" " "? "\"" {_ID} "\"")? "}}"',
            named_call_rule(names),
        ]


class _Marked(Dialect):
    def __init__(self, vocabulary: Vocabulary, opener: Marker, call_id: Marker, arguments: Marker) -> None:
        super().__init__(vocabulary, opener, call_id, arguments)
        self._call_id, self._arguments = call_id, arguments

    def opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f"[TOOL_CALLS]{escape(name)}[ARGS]"

    def written(self, calls: Sequence[Call]) -> str:
        return "".join(self.opening(call.name) + call.arguments for call in calls)

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        return [
            "calls: call" + f" ({self.opener.rule} call)*" * parallel,
            "call: " + " | ".join(f"{quoted(name)} after_name arguments_{index}" for index, name in enumerate(names)),
            f'after_name: ({self._call_id.rule} {_ID})? {self._arguments.rule} " "?',
        ]

    def head(self, names: Sequence[str]) -> tuple[str, dict[str, str]]:
        opener, call_id, arguments = (re.escape(m.seen_as) for m in (self.opener, self._call_id, self._arguments))
        pattern = rf"{opener}({'|'.join(map(re.escape, names))})(?:{call_id}\w+)?{arguments}"
        return pattern, {name: name for name in names}
