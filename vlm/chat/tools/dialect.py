"""What a dialect must say about its calls: how they are written, constrained and recognised."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from vlm.chat.messages import Call
from vlm.tokenizer.base import Tokenizer

quoted = partial(json.dumps, ensure_ascii=False)  # a string literal, in JSON and in Lark alike

PADDINGS = ("", " ", "\n", "\n\n")
NAME_KEY = quoted('{"name":')
_THINKING = ("[THINK]", "[/THINK]")


@dataclass(frozen=True)
class Marker:
    """A mark around calls. The model may write it as one token, spell it out, or either."""

    spelling: str
    token: int | None
    spellable: bool
    seen_as: str  # by the parser

    @classmethod
    def either(cls, spelling: str, vocabulary: Tokenizer) -> "Marker":
        return cls(spelling, vocabulary.added_tokens.get(spelling), True, spelling)

    @classmethod
    def control(cls, spelling: str, vocabulary: Tokenizer, number: int = 0) -> "Marker":
        """The parser sees the token as a lone surrogate, which no decoded text can hold."""
        token = vocabulary.added_tokens.get(spelling)
        if token not in vocabulary.control_ids:
            return cls.either(spelling, vocabulary)
        return cls(spelling, token, False, chr(0xD800 + number))

    @property
    def rule(self) -> str:
        forms = [quoted(self.spelling)] * self.spellable + [f"<[{self.token}]>"] * (self.token is not None)
        return f"({' | '.join(forms)})"


class Dialect(ABC):
    opens_after_text: ClassVar[bool] = True

    def __init__(self, vocabulary: Tokenizer, opener: Marker, *others: Marker) -> None:
        self.opener = opener
        self.tokens = [mark for mark in (opener, *others) if mark.token is not None]
        self.marks = {vocabulary.added_tokens[mark.spelling]: mark.seen_as for mark in self.tokens}
        # A pattern over text matches no added token, so free text has to list those that belong in it.
        self._asides = sorted(
            token
            for name, token in vocabulary.added_tokens.items()
            if token not in self.marks
            and (name in _THINKING and not opener.spellable if token in vocabulary.control_ids else name[0] == "<")
        )

    @abstractmethod
    def opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        """A call, up to its arguments."""

    @abstractmethod
    def written(self, calls: Sequence[Call]) -> str:
        """One turn's calls, as text."""

    @abstractmethod
    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        """Lark rules for `calls`, which follows the first opener. `arguments_N` is given for each name."""

    def head(self, names: Sequence[str]) -> tuple[str, dict[str, str]]:
        """A pattern for what precedes a call's arguments, and the name that each value of its group stands for."""
        spellings = {quoted(name): name for name in names}
        return f'"name": ?({"|".join(map(re.escape, spellings))}), ?"(?:arguments|parameters)":', spellings

    def starts(self, names: Sequence[str], text_is_ruled: bool) -> list[str]:
        """The beginnings, as the parser sees them, that make a whole reply calls."""
        return [padding + self.opener.seen_as for padding in PADDINGS[: None if self.opener.spellable else 1]]

    def required_rules(self) -> list[str]:
        return [f"start: {'PAD? ' * self.opener.spellable}{self.opener.rule} calls"]

    def free_rules(self, names: Sequence[str]) -> list[str]:
        """Any text, and then any calls."""
        endings, rules = ["TEXT"], []
        if self.opener.token is not None:
            endings.append(f"TEXT <[{self.opener.token}]> calls")
        if self.opener.spellable:  # a lazy rule ends the text as soon as it matches
            endings.append("opened calls")
            rules.append(f"opened[lazy]: TEXT {quoted(self.opener.spelling)}")
        return [f"start: {self._text_before_asides()} ({' | '.join(endings)})", *rules]

    def ruled_rules(self, names: Sequence[str], text_rule: str) -> list[str]:
        """Either `text`, which is given, or calls."""
        replies, rules = ["text"], []
        if self.opener.token is not None:
            replies.append(f"<[{self.opener.token}]> calls")
        if self.opener.spellable:
            replies.append("opened calls")
            rules.append(f"opened[lazy]: {any_of(self.starts(names, True))}")
        return [f"start: {' | '.join(replies)}", *rules]

    def _text_before_asides(self) -> str:
        return f"(TEXT <[{','.join(map(str, self._asides))}]>)*" if self._asides else ""


def any_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(quoted, texts))})"


def named_call_rule(names: Sequence[str], key: str = '"\\"arguments\\":"') -> str:
    """`named_call` runs from after `"name":` to the end of the arguments."""
    calls = (f'{quoted(quoted(name) + ",")} " "? {key} " "? arguments_{index}' for index, name in enumerate(names))
    return f'named_call: " "? ({" | ".join(calls)})'
