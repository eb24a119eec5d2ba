"""How each family marks its reasoning, and the names that reasoning_parser has for them."""

from typing import NamedTuple

from vlm.errors import ConfigError
from vlm.tokenizer.base import Tokenizer


class Syntax(NamedTuple):
    opener: str
    closer: str
    gap: str = ""  # what the family's prompts put inside each marker, and twice after the block
    ends_at_call: bool = False  # whether a tool call may follow the reasoning with no closer
    sign: str = ""  # text by which a template is told from others with these markers

    @property
    def opening(self) -> str:
        return self.opener + self.gap

    @property
    def closing(self) -> str:
        return self.gap + self.closer + 2 * self.gap


TAGS = Syntax("<think>", "</think>", gap="\n")
BRACKETS = Syntax("[THINK]", "[/THINK]", ends_at_call=True)
_CHANNEL = Syntax("<|channel>thought\n", "<channel|>")
_SYNTAXES = (TAGS._replace(ends_at_call=True, sign="<function="), TAGS, BRACKETS, _CHANNEL)

OFF = "none"
_TAG_NAMES = ("deepseek_r1", "deepseek_v3", "glm45", "holo2", "mimo", "nemotron_v3", "olmo3", "qwen3", "step3")
_BY_NAME = dict.fromkeys(_TAG_NAMES, TAGS) | {"gemma4": _CHANNEL, "mistral": BRACKETS}


def check_reasoning_parser(name: str | None) -> None:
    if name and name != OFF and name not in _BY_NAME:
        names = ", ".join(sorted([*_BY_NAME, OFF]))
        raise ConfigError(f"reasoning_parser {name!r} is not supported; these are: {names}")


def names_a_syntax(name: str | None) -> bool:
    return name in _BY_NAME


def find_syntax(name: str | None, source: str, tokenizer: Tokenizer) -> Syntax | None:
    """The syntax that reasoning_parser names, else the one that `source`, a template or a prompt, mentions."""
    found = next((syntax for syntax in _SYNTAXES if _mentions(source, syntax)), None)
    if (named := _BY_NAME.get(name or "")) is None:
        return found
    if named == BRACKETS and named.opener not in tokenizer.added_tokens:  # Mistral's models wrote tags before v13
        named = TAGS
    return found if found and found.closer == named.closer else named


def _mentions(source: str, syntax: Syntax) -> bool:
    return (syntax.opener.strip() in source or syntax.closer in source) and syntax.sign in source
