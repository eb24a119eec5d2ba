"""Each model's syntax for tool calls, and the choice among them."""

import re
from collections.abc import Callable, Sequence

from vlm.chat.messages import Call, Message
from vlm.chat.tools.definitions import Tool
from vlm.chat.tools.dialect import NAME_KEY, PADDINGS, Dialect, Marker, any_of, named_call_rule, quoted
from vlm.errors import ConfigError
from vlm.tokenizer.base import Tokenizer


class Tagged(Dialect):
    def __init__(self, vocabulary: Tokenizer, tag: str, gap: str) -> None:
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


def hermes(vocabulary: Tokenizer) -> Dialect:
    return Tagged(vocabulary, "tool_call", "\n")


def generic(vocabulary: Tokenizer) -> Dialect:
    return Tagged(vocabulary, "tool_use", "")


_NAME_KEYS = ('{"name":', '{"type": "function", "name":')
_BARE_STARTS = [padding + key for padding in PADDINGS for key in _NAME_KEYS]
_ARGUMENT_KEYS = ('"parameters":', '"arguments":')


class Llama(Dialect):
    opens_after_text = False

    def __init__(self, vocabulary: Tokenizer) -> None:
        super().__init__(vocabulary, Marker.control("<|python_tag|>", vocabulary))
        self._tagged = "" if self.opener.token is None else f" | <[{self.opener.token}]> name_key calls"

    def opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f'{{"name": {escape(quoted(name))}, "parameters":'

    def written(self, calls: Sequence[Call]) -> str:
        return "; ".join(f"{self.opening(call.name)} {call.arguments}}}" for call in calls)

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        return [
            "calls: named_call more",
            'more: "}"' + ' (";"? PAD? name_key named_call "}")* PAD?' * parallel,
            f"name_key: {any_of(_NAME_KEYS)}",
            named_call_rule(names, any_of(_ARGUMENT_KEYS)),
        ]

    def starts(self, names: Sequence[str], text_is_ruled: bool) -> list[str]:
        # A JSON reply may well begin with "name", so beside one it takes a whole head to open a call.
        bare = [self.opening(name) for name in names] if text_is_ruled else _BARE_STARTS
        return [*bare, *self.marks.values()]

    def required_rules(self) -> list[str]:
        return [f"start: PAD? name_key calls{self._tagged}"]

    def free_rules(self, names: Sequence[str]) -> list[str]:
        return [
            f"start: {self._text_before_asides()} TEXT | opened calls{self._tagged}",
            f"opened[lazy]: {any_of(_BARE_STARTS)}",
        ]

    def ruled_rules(self, names: Sequence[str], text_rule: str) -> list[str]:
        # The lexer never backs up, so beside JSON the head is cut where JSON's own lexemes end.
        shared, common = ('"{" "\\"name\\"" ": "', '{"name": ') if "%json" in text_rule else ("", "")
        heads = " | ".join(f'head_{index} " "? arguments_{index}' for index in range(len(names)))
        return [
            f"start: text | {shared} ({heads}) more{self._tagged}",
            *(f"head_{i}[lazy]: {quoted(self.opening(name).removeprefix(common))}" for i, name in enumerate(names)),
        ]


_ID = "/[A-Za-z0-9]{1,32}/"


def mistral(vocabulary: Tokenizer, listed: bool, spellable: bool = False) -> Dialect:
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
    def __init__(self, vocabulary: Tokenizer, opener: Marker, call_id: Marker, arguments: Marker) -> None:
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


_BY_NAME = {"generic": generic, "hermes": hermes, "llama3_json": Llama, "llama4_json": Llama}
_NAMES = sorted([*_BY_NAME, "mistral"])

# A template's source may mention a tag that it uses otherwise, so it is judged by what it makes of this chat.
_CALL = Call("probe0000", "probe", '{"key": "value"}')
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE_TOOLS = (Tool("probe", {"name": "probe", "description": "A tool.", "parameters": _SCHEMA}, "tools[0]"),)
PROBE = (Message("user", ("Hi",)), Message("assistant", (), calls=(_CALL,)), Message("tool", ("Ok",), answers=_CALL))
_HEAD = r'\s*\{"name":\s*"probe",\s*"%s":\s*\{"key"'
_WRITTEN = {
    "mistral": r"\[TOOL_CALLS\](?:probe\[|\s*\[\s*\{)",
    "hermes": "<tool_call>" + _HEAD % "arguments",
    "llama3_json": _HEAD % "parameters",
}


def check_parser_name(name: str | None) -> None:
    if name is not None and name not in _NAMES:
        raise ConfigError(f"tool_call_parser {name!r} is not supported; these are: {', '.join(_NAMES)}")


def name_written_in(probed: str) -> str | None:
    return next((name for name, pattern in _WRITTEN.items() if re.search(pattern, probed)), None)


def named_dialect(name: str, vocabulary: Tokenizer, probed: str | None = None) -> Dialect:
    """`probed` is the template's rendering of the probe, or None if the tools are shown as ordinary text."""
    if name != "mistral":
        return _BY_NAME[name](vocabulary)
    if probed and name_written_in(probed) == "mistral":
        return mistral(vocabulary, listed="[ARGS]" not in probed)
    return mistral(vocabulary, listed="[ARGS]" not in vocabulary.added_tokens, spellable=probed is None)
