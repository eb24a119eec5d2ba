"""Each model's syntax for tool calls."""

import re
from collections.abc import Callable, Sequence

from vlm.chat.messages import Call
from vlm.chat.tools.dialect import NAME_KEY, PADDINGS, Dialect, Marker, any_of, named_call_rule, quoted
from vlm.tokenizer.base import Tokenizer


def hermes(tokenizer: Tokenizer) -> Dialect:
    return _Tagged(tokenizer, "tool_call", "\n")


def generic(tokenizer: Tokenizer) -> Dialect:
    """For a model with no known syntax, which the system prompt teaches this one."""
    return _Tagged(tokenizer, "tool_use", "")


class _Tagged(Dialect):
    """`<tag>{"name": "f", "arguments": {...}}</tag>`, with `gap` on both sides of the JSON."""

    def __init__(self, tokenizer: Tokenizer, tag: str, gap: str) -> None:
        self._closer = Marker.token_or_text(f"</{tag}>", tokenizer)
        self._gap = gap
        super().__init__(tokenizer, Marker.token_or_text(f"<{tag}>", tokenizer), self._closer)

    def call_opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f'{self.opener.spelling}{self._gap}{{"name": {escape(quoted(name))}, "arguments":'

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "\n".join(
            f"{self.call_opening(c.name)} {c.arguments}}}{self._gap}{self._closer.spelling}" for c in calls
        )

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        gap = "PAD?" if self._gap else ""
        return [
            f"calls: call (PAD? {self.opener.rule} call)* PAD?" if parallel else "calls: call",
            f'call: {gap} {NAME_KEY} named_call "}}" {gap} {self._closer.rule}',
            named_call_rule(names),
        ]


_NAME_KEYS = ('{"name":', '{"type": "function", "name":')
_UNTAGGED_PREFIXES = [padding + key for padding in PADDINGS for key in _NAME_KEYS]
_ARGUMENT_KEYS = ('"parameters":', '"arguments":')


class LlamaDialect(Dialect):
    """`{"name": "f", "parameters": {...}}` as the whole reply, perhaps after `<|python_tag|>`."""

    allows_text_before_calls = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, Marker.token_only("<|python_tag|>", tokenizer))
        self._after_python_tag = "" if self.opener.token is None else f" | <[{self.opener.token}]> name_key calls"

    def call_opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f'{{"name": {escape(quoted(name))}, "parameters":'

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "; ".join(f"{self.call_opening(call.name)} {call.arguments}}}" for call in calls)

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        return [
            "calls: named_call more",
            'more: "}"' + ' (";"? PAD? name_key named_call "}")* PAD?' * parallel,
            f"name_key: {any_of(_NAME_KEYS)}",
            named_call_rule(names, any_of(_ARGUMENT_KEYS)),
        ]

    def call_prefixes(self, names: Sequence[str], structured: bool) -> list[str]:
        # A JSON reply may well begin with "name", so beside one it takes a whole header to open a call.
        untagged = [self.call_opening(name) for name in names] if structured else _UNTAGGED_PREFIXES
        return [*untagged, *self.marker_texts.values()]

    def required_rules(self) -> list[str]:
        return [f"start: PAD? name_key calls{self._after_python_tag}"]

    def auto_rules(self, names: Sequence[str]) -> list[str]:
        return [
            f"start: {self._text_with_added_tokens()} TEXT | opened calls{self._after_python_tag}",
            f"opened[lazy]: {any_of(_UNTAGGED_PREFIXES)}",
        ]

    def auto_structured_rules(self, names: Sequence[str], text_rule: str) -> list[str]:
        # The lexer never backs up, so beside JSON the header is cut where JSON's own lexemes end.
        shared, common = ('"{" "\\"name\\"" ": "', '{"name": ') if "%json" in text_rule else ("", "")
        heads = " | ".join(f'head_{index} " "? arguments_{index}' for index in range(len(names)))
        return [
            f"start: text | {shared} ({heads}) more{self._after_python_tag}",
            *(
                f"head_{i}[lazy]: {quoted(self.call_opening(name).removeprefix(common))}"
                for i, name in enumerate(names)
            ),
        ]


_ID = "/[A-Za-z0-9]{1,32}/"


def mistral(tokenizer: Tokenizer, listed: bool, spellable: bool = False) -> Dialect:
    """`listed` chooses the syntax up to v7. `spellable` is for a prompt that shows the control tokens only as text."""
    opener, call_id, arguments = (
        Marker.token_or_text(name, tokenizer) if spellable else Marker.token_only(name, tokenizer, number)
        for number, name in enumerate(("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"))
    )
    return _MistralList(tokenizer, opener) if listed else _MistralMarkers(tokenizer, opener, call_id, arguments)


class _MistralList(Dialect):
    """Up to v7: `[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]`."""

    def call_opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f'[TOOL_CALLS][{{"name": {escape(quoted(name))}, "arguments":'

    def write_calls(self, calls: Sequence[Call]) -> str:
        objects = (f'{{"name": {quoted(call.name)}, "arguments": {call.arguments}}}' for call in calls)
        return f"[TOOL_CALLS][{', '.join(objects)}]"

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        return [
            'calls: " "? "[" call' + ' ("," " "? call)*' * parallel + ' "]"',
            rf'call: {NAME_KEY} named_call ("," " "? "\"id\":" " "? "\"" {_ID} "\"")? "}}"',
            named_call_rule(names),
        ]


class _MistralMarkers(Dialect):
    """From v11: `[TOOL_CALLS]f[ARGS]{...}` for each call, perhaps with `[CALL_ID]id` after the name."""

    def __init__(self, tokenizer: Tokenizer, opener: Marker, call_id: Marker, arguments: Marker) -> None:
        super().__init__(tokenizer, opener, call_id, arguments)
        self._call_id, self._arguments = call_id, arguments

    def call_opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f"[TOOL_CALLS]{escape(name)}[ARGS]"

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "".join(self.call_opening(call.name) + call.arguments for call in calls)

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        return [
            "calls: call" + f" ({self.opener.rule} call)*" * parallel,
            "call: " + " | ".join(f"{quoted(name)} after_name arguments_{index}" for index, name in enumerate(names)),
            f'after_name: ({self._call_id.rule} {_ID})? {self._arguments.rule} " "?',
        ]

    def header_pattern(self, names: Sequence[str]) -> tuple[str, dict[str, str]]:
        opener, call_id, arguments = (re.escape(m.parser_text) for m in (self.opener, self._call_id, self._arguments))
        pattern = rf"{opener}({'|'.join(map(re.escape, names))})(?:{call_id}\w+)?{arguments}"
        return pattern, {name: name for name in names}
