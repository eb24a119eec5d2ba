"""The grammar that holds a reply to its tool_choice, paired with the parser that reads its calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from vlm.chat.grammar.check import Budget, grammar_error
from vlm.chat.grammar.nodes import COMBINING_KEYWORDS, types_of
from vlm.chat.grammar.schema import schema_rule
from vlm.chat.tools.arguments import Arguments
from vlm.chat.tools.definitions import Tool, ToolOffer
from vlm.chat.tools.dialect import Dialect
from vlm.chat.tools.parser import CallParser, DialectParser, NamedCallParser
from vlm.errors import RequestError
from vlm.outputs import FinishReason

_CPU_SECONDS_TOGETHER = 10  # to compile all of a request's tools as one grammar
_TERMINALS = ("TEXT: /(?s:.*)/", r"PAD: /[ \n]{1,2}/")


@dataclass(frozen=True)
class ToolGrammar:
    # Takes the right side of a Lark rule that a reply without calls must follow, if there is one.
    grammar: Callable[[str | None], str]
    new_parser: Callable[[], CallParser]
    opener: int | None = None  # the token that may begin the reply's first call


def tool_grammar(offer: ToolOffer, dialect: Dialect, opened: bool = True) -> ToolGrammar | None:
    """None if the reply may not call a tool. `opened` says whether a named call's opening is in the prompt."""
    budget = Budget()
    finished: FinishReason = "tool_calls"
    if isinstance(offer.choice, Tool) and not opened:
        offer, finished = replace(offer, choice="required", allowed=(offer.choice,), parallel=False), "stop"
    if isinstance(offer.choice, Tool):
        rules, new_scanner = _arguments(offer.choice, 0, dialect, budget)
        grammar = _joined([f"start: {dialect.before_arguments} arguments_0", *rules])
        return ToolGrammar(
            lambda _: grammar, partial(NamedCallParser, offer.choice.name, new_scanner, dialect.marker_texts)
        )
    if offer.choice == "none":
        return None
    arguments = {tool.name: _arguments(tool, index, dialect, budget) for index, tool in enumerate(offer.allowed)}
    rules = [rule for each in arguments.values() for rule in each.rules]
    scanners = {name: each.new_scanner for name, each in arguments.items()}
    new_parser = partial(DialectParser, dialect, scanners, offer.choice == "required", finished)
    return ToolGrammar(partial(_grammar, offer, dialect, rules), new_parser, dialect.opener.token)


def _arguments(tool: Tool, index: int, dialect: Dialect, budget: Budget) -> Arguments:
    """Each schema is compiled alone, so its `$ref`s resolve within the tool."""
    schema = tool.function.get("parameters") or {"properties": {}}
    try:
        if "object" not in types_of(schema, default="object"):
            raise ValueError("arguments must be of type 'object'")
        if schema.get("properties") == {} and not schema.keys() & {"required", "minProperties", *COMBINING_KEYWORDS}:
            schema = {"additionalProperties": False} | schema  # a tool that takes no arguments
        strict = tool.function.get("strict", False)
        json_rule = schema_rule(schema | {"type": "object"}, budget, strict=strict)
        return dialect.arguments(f"arguments_{index}", json_rule, strict)
    except ValueError as error:
        param = f"{tool.param}.parameters"
        raise RequestError(f"the schema of tool {tool.name!r} cannot be used: {error}", param) from None


def _grammar(offer: ToolOffer, dialect: Dialect, arguments: Sequence[str], text_rule: str | None) -> str:
    names = [tool.name for tool in offer.allowed]
    if offer.choice == "required":
        start = dialect.required_rules()
    elif text_rule is None:
        start = dialect.auto_rules(names)
    else:
        start = [*dialect.auto_structured_rules(names, text_rule), f"text: {text_rule}"]
    return _joined([*start, *dialect.call_rules(names, offer.parallel), *arguments])


def _joined(rules: Sequence[str]) -> str:
    grammar = "\n".join(dict.fromkeys([*rules, *_TERMINALS]))
    if error := grammar_error(grammar, Budget(), cpu_seconds=_CPU_SECONDS_TOGETHER):
        raise RequestError(f"the tools cannot be enforced together: {error}", "tools")
    return grammar
