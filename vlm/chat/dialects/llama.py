"""Llama 3.1's calls: a reply that is bare JSON, perhaps after `<|python_tag|>`."""

from collections.abc import Callable, Sequence

from vlm.chat.messages import Call
from vlm.chat.tools.dialect import PADDINGS, Dialect, Marker, any_of, named_call_rule, quoted
from vlm.tokenizer.base import Vocabulary

_NAME_KEYS = ('{"name":', '{"type": "function", "name":')
_BARE_STARTS = [padding + key for padding in PADDINGS for key in _NAME_KEYS]
_ARGUMENT_KEYS = ('"parameters":', '"arguments":')


class Llama(Dialect):
    opens_after_text = False

    def __init__(self, vocabulary: Vocabulary) -> None:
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
