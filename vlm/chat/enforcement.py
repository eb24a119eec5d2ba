"""What holds a reply to its tool choice, and reads its calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from vlm.chat.calls import CallParser, NamedCallParser
from vlm.chat.dialects import generic
from vlm.chat.schema import arguments_rule, grammar_error
from vlm.chat.tools import Tool, ToolOffer
from vlm.errors import RequestError


@dataclass(frozen=True)
class Enforcement:
    # Takes the right side of a Lark rule that a reply without calls must follow, if there is one.
    grammar: Callable[[str | None], str]
    new_parser: Callable[[], CallParser]


def enforcement(offer: ToolOffer) -> Enforcement | None:
    if isinstance(offer.choice, Tool):
        grammar = f'start: " "? arguments\narguments: {arguments_rule(offer.choice)}'
        return Enforcement(lambda _: grammar, partial(NamedCallParser, offer.choice.name))
    if offer.choice == "none":
        return None
    grammar = generic.grammar(offer)
    if error := grammar_error(grammar):
        raise RequestError(f"the tools cannot be enforced together: {error}", "tools")
    return Enforcement(lambda _: grammar, partial(generic.Parser, call_required=offer.choice == "required"))
