"""The tokenizer interface, and the escaping that keeps a client's text from becoming control tokens.

A control token is a special token, such as `<|im_start|>`, or a tool-call marker. Client text is `escape`d before it
enters a prompt: a secret number breaks up any control token in it, and `encode` removes the number again. The secret is
digits because no template filter alters those.
"""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from vlm.errors import ConfigError

_END_OF_TEXT = r"\s*+\Z"  # templates may trim


PLAIN_CLASS = "TokenizersBackend"  # transformers' class that takes tokenizer.json as it is


class TokenizerClass(NamedTuple):
    """The class that transformers' `AutoTokenizer` gives a family. Some rebuild the tokenizer, and so change ids."""

    name: str = PLAIN_CLASS
    forced: bool = False  # otherwise a class that the checkpoint declares wins


class Tokenizer(ABC):
    def __init__(
        self, controls: Mapping[str, int], named_tokens: dict[str, Any], longest_token: int, placeholder: str | None
    ) -> None:
        if placeholder is not None and placeholder not in controls:
            raise ConfigError(f"the tokenizer lacks the image token {placeholder}")
        self.control_ids = frozenset(controls.values())  # those that skip_special_tokens hides
        self.added_tokens = dict(controls)  # with any others that the tokenizer matches whole
        self.named_tokens = named_tokens  # bos_token and its like, for templates
        self.longest_token = longest_token  # no token stands for more characters
        self.placeholder = placeholder  # the token that stands for an image
        self.video_placeholder: str | None = None
        self._controls = list(controls)
        self._escape_number = secret_number()
        self._control = re.compile(f"({_any_of(controls)})")
        self._control_start = _start_of(controls)

    def use_video_placeholder(self, text: str) -> None:
        """Call before any `escape`. `text` is escaped like a control token, though it need not be a token at all."""
        self.video_placeholder = text
        self._control_start = _start_of({*self._controls, text})

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The text's token ids. Only a control token that was not escaped gets its own id."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """The token's text in UTF-8. A control token gives its name, and an id beyond the vocabulary gives nothing."""

    def escape(self, value: Any) -> Any:
        """Break up the control tokens in a string, or in every string of a JSON value."""
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<0>{self._escape_number}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def unescape(self, text: str) -> str:
        return text.replace(self._escape_number, "")


def secret_number() -> str:
    """24 random digits, which no client can guess and so no client's text holds."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


def _start_of(controls: Iterable[str]) -> re.Pattern[str]:
    """Text that ends with the start of a control token counts too, as the next part may complete it."""
    return re.compile(f"(?={_any_of(controls, or_cut_by=_END_OF_TEXT)}).", re.DOTALL)


def _any_of(words: Iterable[str], or_cut_by: str | None = None) -> str:
    """A pattern for any of the words, or for the start of one that `or_cut_by` follows.

    It is shaped as a trie, since `re` would try each of a thousand control tokens in turn.
    """
    branches = []
    for first, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1]):
        rest = _any_of((word[1:] for word in group), or_cut_by) if first else ""
        branches.append(re.escape(first) + (f"(?:{rest}|{or_cut_by})" if first and or_cut_by else rest))
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
