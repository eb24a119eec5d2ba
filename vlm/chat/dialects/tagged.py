"""Calls as JSON between tags: Hermes and Qwen's `<tool_call>`, and the generic dialect's `<tool_use>`."""

from collections.abc import Callable, Sequence

from vlm.chat.messages import Call
from vlm.chat.tools.dialect import NAME_KEY, Dialect, Marker, named_call_rule, quoted
from vlm.tokenizer.base import Vocabulary


class Tagged(Dialect):
    def __init__(self, vocabulary: Vocabulary, tag: str, gap: str) -> None:
        self._closer = Marker.either(f"</{tag}>", vocabulary)
        self._gap = gap
        super().__init__(vocabulary, Marker.either(f"<{tag}>", vocabulary), self._closer)

    def opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f'{self.opener.spelling}{self._gap}{{"name": {escape(quoted(name))}, "arguments":'

    def written(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{self.opening(c.name)} {c.arguments}}}{self._gap}{self._closer.spelling}" for c in calls)

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        gap = "PAD?" if self._gap else ""
        return [
            f"calls: call (PAD? {self.opener.rule} call)* PAD?" if parallel else "calls: call",
            f'call: {gap} {NAME_KEY} named_call "}}" {gap} {self._closer.rule}',
            named_call_rule(names),
        ]


def hermes(vocabulary: Vocabulary) -> Dialect:
    return Tagged(vocabulary, "tool_call", "\n")


def generic(vocabulary: Vocabulary) -> Dialect:
    return Tagged(vocabulary, "tool_use", "")
