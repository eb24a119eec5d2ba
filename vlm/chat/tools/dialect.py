"""A dialect is one syntax for tool calls. It says how calls are written, constrained by a grammar, and recognised.

Grammars are in llguidance's Lark, where `<[7]>` is the token with that id. `tools/grammar.py` joins a dialect's rules,
and defines `TEXT` (any text) and `PAD` (a little whitespace) for them.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from vlm.chat.messages import Call, Message
from vlm.chat.tools.arguments import Arguments, ObjectScanner
from vlm.tokenizer.base import Tokenizer

quoted = partial(json.dumps, ensure_ascii=False)  # a string literal, in JSON and in Lark alike

PADDINGS = ("", " ", "\n", "\n\n")
NAME_KEY = quoted('{"name":')
_THINKING = ("[THINK]", "[/THINK]")


class Dialect(ABC):
    allows_text_before_calls: ClassVar[bool] = True  # else a reply is all text or all calls
    before_arguments: ClassVar[str] = '" "?'  # in Lark: what may follow `call_opening`

    def __init__(self, tokenizer: Tokenizer, opener: "Marker", *others: "Marker") -> None:
        self.opener = opener  # the marker that begins a call
        self.token_markers = [marker for marker in (opener, *others) if marker.token is not None]
        self.marker_texts = {tokenizer.added_tokens[m.spelling]: m.parser_text for m in self.token_markers}
        # A pattern over text matches no added token, so free text has to list those that belong in it, such as <think>.
        self._added_tokens_in_text = sorted(
            token
            for name, token in tokenizer.added_tokens.items()
            if token not in self.marker_texts
            and (name in _THINKING and not opener.spellable if token in tokenizer.control_ids else name[0] == "<")
        )

    @abstractmethod
    def call_opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        """The text of a call, up to its arguments."""

    @abstractmethod
    def write_calls(self, calls: Sequence[Call]) -> str:
        """One turn's calls, as text."""

    @abstractmethod
    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        """Lark rules for `calls`, which follows the first opener. `arguments_N` is given for each name."""

    def arguments(self, rule_name: str, json_rule: str, strict: bool) -> Arguments:
        """Defines the rule of that name for a tool whose arguments, as JSON, follow `json_rule`.

        A dialect with a syntax of its own raises ValueError if it cannot enforce all of a `strict` tool's schema.
        """
        return Arguments([f"{rule_name}: {json_rule}"], ObjectScanner)

    def replayed(self, message: Message) -> Message:
        """A turn of the history, with its calls in a form that this dialect's templates can show."""
        return message

    def header_pattern(self, names: Sequence[str]) -> tuple[str, dict[str, str]]:
        """A regex for what precedes a call's arguments, and the tool that each value of its group names."""
        spellings = {quoted(name): name for name in names}
        return f'"name": ?({"|".join(map(re.escape, spellings))}), ?"(?:arguments|parameters)":', spellings

    def call_prefixes(self, names: Sequence[str], structured: bool) -> list[str]:
        """The beginnings, as the parser sees them, that make a whole reply calls.

        `structured` says that a reply without calls follows a structured output.
        """
        return [padding + self.opener.parser_text for padding in PADDINGS[: None if self.opener.spellable else 1]]

    def required_rules(self) -> list[str]:
        """The start rules for tool_choice "required": only calls."""
        return [f"start: {'PAD? ' * self.opener.spellable}{self.opener.rule} calls"]

    def auto_rules(self, names: Sequence[str]) -> list[str]:
        """The start rules for tool_choice "auto": any text, and then any calls."""
        endings, rules = ["TEXT"], []
        if self.opener.token is not None:
            endings.append(f"TEXT <[{self.opener.token}]> calls")
        if self.opener.spellable:  # a lazy rule ends the text as soon as it matches
            endings.append("opened calls")
            rules.append(f"opened[lazy]: TEXT {quoted(self.opener.spelling)}")
        return [f"start: {self._text_with_added_tokens()} ({' | '.join(endings)})", *rules]

    def auto_structured_rules(self, names: Sequence[str], text_rule: str) -> list[str]:
        """The start rules for "auto" beside a structured output: calls, or the rule `text`, which is `text_rule`."""
        replies, rules = ["text"], []
        if self.opener.token is not None:
            replies.append(f"<[{self.opener.token}]> calls")
        if self.opener.spellable:
            replies.append("opened calls")
            rules.append(f"opened[lazy]: {any_of(self.call_prefixes(names, True))}")
        return [f"start: {' | '.join(replies)}", *rules]

    def _text_with_added_tokens(self) -> str:
        """A Lark expression for free text up to its last added token."""
        ids = ",".join(map(str, self._added_tokens_in_text))
        return f"(TEXT <[{ids}]>)*" if ids else ""


@dataclass(frozen=True)
class Marker:
    """A delimiter of calls, such as `<tool_call>`. The model may write it as one token, spell it out, or either."""

    spelling: str
    token: int | None  # if the tokenizer has one for it
    spellable: bool  # whether it also counts when written with ordinary tokens
    parser_text: str  # what the parser is fed for it

    @classmethod
    def token_or_text(cls, spelling: str, tokenizer: Tokenizer) -> "Marker":
        return cls(spelling, tokenizer.added_tokens.get(spelling), True, spelling)

    @classmethod
    def token_only(cls, spelling: str, tokenizer: Tokenizer, number: int = 0) -> "Marker":
        """A marker that counts only as a control token, if the tokenizer has it as one.

        The parser sees it as the lone surrogate of that number, which no decoded text can hold.
        """
        token = tokenizer.added_tokens.get(spelling)
        if token not in tokenizer.control_ids:
            return cls.token_or_text(spelling, tokenizer)
        return cls(spelling, token, False, chr(0xD800 + number))

    @property
    def rule(self) -> str:
        """A Lark expression for its forms."""
        forms = [quoted(self.spelling)] * self.spellable + [f"<[{self.token}]>"] * (self.token is not None)
        return f"({' | '.join(forms)})"


def any_of(texts: Sequence[str]) -> str:
    """A Lark expression for any one of the texts."""
    return f"({' | '.join(map(quoted, texts))})"


def named_call_rule(names: Sequence[str], key: str = '"\\"arguments\\":"') -> str:
    """The Lark rule `named_call`, which runs from after `"name":` to the end of the arguments."""
    calls = (f'{quoted(quoted(name) + ",")} " "? {key} " "? arguments_{index}' for index, name in enumerate(names))
    return f'named_call: " "? ({" | ".join(calls)})'
