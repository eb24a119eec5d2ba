"""`structured_outputs` as a grammar rule, and a finished reply as an object."""

import json
import logging
import re
from functools import lru_cache
from typing import Any

from vlm.chat.checks import as_json, as_text
from vlm.chat.grammar.check import Budget, grammar_error
from vlm.chat.grammar.schema import schema_rule
from vlm.chat.grammar.sizes import check_size, check_size_of_value
from vlm.errors import RequestError
from vlm.sampling_params import StructuredOutputsParams

_log = logging.getLogger(__name__)
_ESCAPED_DELETE = r"\u007f"  # JSON leaves this one control character bare, and Lark refuses it so
_GBNF = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
# Its group is the rest of a grammar after a " or / that never closes. Else each later one would be read to the end too.
_STRINGS_REGEXES_AND_COMMENTS = re.compile(r'"(?:\\.|[^"\\])*+"|(?:#|//)[^\n]*+|/(?:\\.|[^/\\])++/|(["/].*)', re.DOTALL)
_REFUSED = {
    r"<": "it names a token with <...>, and may describe only text",
    r"~": "~ is not supported, as it also matches bytes that are not text",
    r"%llguidance(?!\s*\{\s*\})": "%llguidance options are not supported",
    r"\b(?:temperature|max_tokens|stop)\s*=": "the rule attributes temperature, max_tokens and stop are not supported",
}


class LenientSchema(dict[str, Any]):
    """The schema of a `response_format` that is not strict. What a grammar cannot enforce of it is left out."""


def text_rule(constraint: StructuredOutputsParams) -> str:
    """The constraint as the right side of a Lark rule. Raises `RequestError` if it cannot be enforced."""
    field = next((name for name in ("regex", "choice", "grammar") if getattr(constraint, name) is not None), "schema")
    try:
        rule = _rule(constraint, budget := Budget())
        if error := grammar_error(f"start: {rule}", budget, text_only=True):
            raise ValueError(error)
    except ValueError as error:
        raise RequestError(f"the {field} cannot be used: {error}", "structured_outputs") from None
    return rule


def parsed(constraint: StructuredOutputsParams, text: str) -> object:
    """A whole reply as an instance of the Pydantic class that was its schema. None if the class rejects it."""
    model: Any = constraint.json
    if not isinstance(constraint.json, type):
        return None
    try:
        return model.model_validate_json(text)
    except Exception as error:  # a validator may raise anything, and other replies share this loop
        _log.warning("a reply fits the schema of %s, but the class raised %s", model.__name__, type(error).__name__)
        return None


def _rule(constraint: StructuredOutputsParams, budget: Budget) -> str:
    if constraint.regex is not None:
        check_size(constraint.regex)
        as_text(constraint.regex, "it")
        if (len(constraint.regex) - len(constraint.regex.rstrip("\\"))) % 2:
            raise ValueError("it ends with a lone backslash")
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(constraint.regex, 'dw')}/" if constraint.regex else '""'
    if constraint.choice is not None:
        check_size_of_value(constraint.choice)
        choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in constraint.choice)
        check_size(as_text(choices, "it"))
        # As one terminal, thousands of choices cost the parser no more than one.
        return f"%lark {{ start: CHOICE\nCHOICE: {choices.replace(chr(127), _ESCAPED_DELETE)}\n}}"
    if constraint.grammar is not None:
        check_size(constraint.grammar)
        return _grammar_rule(as_text(constraint.grammar, "it"))
    return schema_rule(
        {"type": "object"} if constraint.json_object else _schema(constraint.json),
        budget,
        strict=not isinstance(constraint.json, LenientSchema),
        spaces=not constraint.disable_any_whitespace,
        always_close=bool(constraint.disable_additional_properties),
    )


def _schema(given: Any) -> dict[str, Any]:
    if isinstance(given, type):
        given = _schema_of_class(given)
    elif isinstance(given, str):
        check_size(given)
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError("it must be a JSON object")
    check_size_of_value(given)
    return as_json(given, "it")


@lru_cache(maxsize=64)
def _schema_of_class(model: Any) -> dict[str, Any]:
    try:
        return model.model_json_schema()
    except Exception as error:  # Pydantic's own, or those of the class's hooks
        raise ValueError(f"{model.__name__} has no JSON schema: {error}") from error


def _grammar_rule(grammar: str) -> str:
    """A client's GBNF or Lark grammar as a nested Lark block, or a ValueError that says why it is refused."""
    if _GBNF.search(grammar):
        from llguidance.gbnf_to_lark import gbnf_to_lark

        try:
            grammar = gbnf_to_lark(grammar)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except Exception as error:  # the converter raises bare Exceptions
            raise ValueError(f"it is not valid GBNF: {error}") from None
    syntax = _STRINGS_REGEXES_AND_COMMENTS.sub(lambda match: match[1] or "_", grammar)
    for pattern, cause in _REFUSED.items():
        if re.search(pattern, syntax):
            raise ValueError(cause)
    depth = 0
    for brace in re.findall("[{}]", syntax):
        if (depth := depth + (1 if brace == "{" else -1)) < 0:  # it would close the block below
            raise ValueError("it has a } that closes nothing")
    return f"%lark {{ {grammar}\n}}"
