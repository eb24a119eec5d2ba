"""The calls of Qwen3.5 and Qwen3-Coder: a tag for each parameter, around a bare value that the schema gives a type."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from vlm.chat.grammar.nodes import Node, types_of
from vlm.chat.grammar.sizes import MAX_CHARACTERS
from vlm.chat.messages import Call, Message
from vlm.chat.stops import undecided_length
from vlm.chat.tools.arguments import Arguments, schema_of
from vlm.chat.tools.dialect import Dialect, Marker, any_of, quoted
from vlm.chat.tools.parameters import (
    JSON_TYPES,
    Branches,
    arguments_object,
    decoded,
    members_of,
    named_rule,
    parameters_of,
    standalone,
    text_expression,
)
from vlm.tokenizer.base import Tokenizer

_CLOSE = "</parameter>"
_END = "\n" + _CLOSE
_NAME = "[^<>\\n]*"
_NEXT_TAG = re.compile(f"<parameter=({_NAME})>\n|</function>")
_TEXT_RULE = f"bare_text[lazy]: TEXT {quoted(_CLOSE)}"
_MAX_RULE_CHARACTERS = 20 * MAX_CHARACTERS  # each value's rule has its own copy of the definitions that it uses
_CONSTANTS: Mapping[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def _without(tag: str) -> str:
    """A Lark regex for any text that lacks the tag. Beside a length, llguidance's own `~` runs out of fuel."""
    after_bracket = ""
    for character in reversed(tag[1:]):
        letter = character.replace("/", "\\/")
        after_bracket = f"(?:[^<{letter}][^<]*{f'|{letter}{after_bracket}' * bool(after_bracket)})?"
    return f"/[^<]*(?:<{after_bracket})*/"


class QwenXML(Dialect):
    """`<tool_call>`, `<function=f>`, then `<parameter=k>`, the value and `</parameter>` for each: a line each."""

    before_arguments = ""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._closer = Marker.token_or_text("</tool_call>", tokenizer)
        super().__init__(tokenizer, Marker.token_or_text("<tool_call>", tokenizer), self._closer)

    def call_opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f"<tool_call>\n<function={escape(name)}>\n"

    def write_calls(self, calls: Sequence[Call]) -> str:
        def written(call: Call) -> str:
            values = {"NAME": "VALUE"} if call.arguments == "{...}" else arguments_object(call.arguments)
            tags = (f"<parameter={k}>\n{v if isinstance(v, str) else quoted(v)}{_END}\n" for k, v in values.items())
            return f"{self.call_opening(call.name)}{''.join(tags)}</function>\n</tool_call>"

        return "\n".join(map(written, calls))

    def replayed(self, message: Message) -> Message:
        calls = tuple(replace(call, arguments=quoted(arguments_object(call.arguments))) for call in message.calls)
        return replace(message, calls=calls)

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        functions = (quoted(f"<function={name}>\n") + f" arguments_{index}" for index, name in enumerate(names))
        return [
            f"calls: call (PAD? {self.opener.rule} call)* PAD?" if parallel else "calls: call",
            f"call: PAD? ({' | '.join(functions)}) PAD? {self._closer.rule}",
        ]

    def header_pattern(self, names: Sequence[str]) -> tuple[str, dict[str, str]]:
        return f"<function=({'|'.join(map(re.escape, names))})>\n", {name: name for name in names}

    def arguments(self, rule_name: str, json_rule: str, strict: bool) -> Arguments:
        root = schema_of(json_rule)
        schemas, required, others = parameters_of(root, strict)
        values: dict[str | None, _Value] = {}
        rules, tags, size = {_TEXT_RULE: None}, [], 0
        for name, schema in [*schemas.items(), (None, others)]:
            if name is not None and not re.fullmatch(_NAME, name):
                raise ValueError(f"in this model's syntax for calls, {name[:80]!r} cannot name a parameter")
            if not (value := _value(root, schema, strict)):
                continue
            values[name], rule = value, named_rule("value", value.rule)
            if name is None:
                unlisted = f"/{_NAME}/" + f" & ~{any_of(list(schemas))}" * bool(schemas)
                tag = named_rule("TAG", f'"<parameter=" ({unlisted}) ">\\n"')
                rules[tag.definition] = None
                tags.append(f"({tag.name} {rule.name})*")
            else:
                tags.append("(" + quoted(f"<parameter={name}>\n") + f" {rule.name})" + "?" * (name not in required))
            if (size := size + sum(map(len, value.terminals))) > _MAX_RULE_CHARACTERS:
                raise ValueError("it is too costly: many of its properties refer to large definitions")
            rules |= dict.fromkeys([rule.definition, *value.terminals])
        return Arguments([f'{rule_name}: {" ".join(tags)} "</function>"', *rules], partial(TagScanner, values))


class _Value(NamedTuple):
    """How one parameter's value is written, and read."""

    rule: str = 'bare_text "\\n"'  # in Lark, to the end of the closing tag's line
    terminals: Sequence[str] = ()  # the definitions that the rule needs
    is_json: bool = False  # otherwise it is a bare string, unless the next two say that it is not
    constants: Mapping[str, str] = {}  # spellings, and the JSON that they stand for
    guessed: frozenset[str] = frozenset()  # the types that a text has if it is JSON for one

    def may_not_be_verbatim(self, start: str) -> bool:
        if self.guessed and start[:1] in "-0123456789[{":
            return True
        return any(spelling.startswith(start) for spelling in self.constants)

    def whole(self, text: str) -> str:
        if text in self.constants or self.is_json:
            return self.constants.get(text, text)
        return (
            text if self.may_not_be_verbatim(text) and JSON_TYPES[type(decoded(text))] & self.guessed else quoted(text)
        )


def _value(root: Node, schema: Any, strict: bool) -> _Value | None:
    """None if no value fits. Strings are bare, unless only quotes can hold them to a `strict` schema."""
    branches = Branches(root, schema)
    exact, members, texts, guessed = branches.exact, [], [], set()
    for node in branches.nodes:
        if node.keys() & {"const", "enum"}:
            members += members_of(node)
            exact &= len(node.keys() - {"type"}) == 1
            continue
        for kind in types_of(node, default="object" if "properties" in node else "string"):
            if kind == "string":
                expression, is_exact = text_expression(node)
                texts.append(expression)
                exact &= is_exact
            elif kind in _CONSTANTS:
                members += _CONSTANTS[kind]
            else:
                guessed.add(kind)
    if not (members or texts or guessed):
        return None
    strings = [member for member in members if isinstance(member, str)]
    # Templates write True, False and None as Python does, and so do the models.
    in_python = {str(member): quoted(member) for member in members if isinstance(member, bool | None)}
    needs_quotes = any(_CLOSE in text for text in strings) or (strict and (not exact or bool(guessed)))
    if needs_quotes or not (strings or texts):
        in_python = in_python if exact else {}
        document = named_rule("json", f"%json {json.dumps(standalone(root, schema, strict))}")
        rule = f"({' | '.join([document.name, *map(quoted, in_python)])}) {quoted(_END + chr(10))}"
        return _Value(rule, [document.definition], True, in_python)
    spelled = {quoted(member): quoted(member) for member in members if not isinstance(member, str)} | in_python
    constants = {spelling: value for spelling, value in spelled.items() if spelling not in strings}
    if guessed or "" in texts:
        return _Value(constants=constants, guessed=frozenset(guessed))
    choices = [*map(quoted, [*strings, *constants]), *(f"({text} & {_without(_CLOSE)})" for text in texts)]
    terminal = named_rule("VALUE", f"({' | '.join(choices)}) {quoted(_END)}")
    return _Value(f'{terminal.name} "\\n"', [terminal.definition], False, constants)


class TagScanner:
    """Turns a call's parameters into a JSON object. Strings and JSON go out as they arrive."""

    def __init__(self, values: Mapping[str | None, _Value]) -> None:
        """`values` has those of the listed parameters, and at None that of any other."""
        self.done = False
        self._values = values
        self._value: _Value | None = None  # inside a parameter
        self._begun = False  # whether any of that value has gone out
        self._count = 0

    def take(self, text: str) -> tuple[str, str]:
        pieces = []
        while not self.done:
            if self._value:
                piece, text = self._take_value(self._value, text)
                pieces.append(piece)
            if self._value or not (tag := _NEXT_TAG.search(text)):
                break
            name, text = tag[1], text[tag.end() :]
            if name is None:
                pieces.append("}" if self._count else "{}")
                self.done = True
            else:
                pieces.append(f"{', ' if self._count else '{'}{quoted(name)}: ")
                self._value, self._begun = self._values.get(name) or self._values.get(None) or _Value(), False
                self._count += 1
        return "".join(pieces), text

    def _take_value(self, value: _Value, text: str) -> tuple[str, str]:
        # JSON can hold the closing tag, but no line break. The line break before the tag is no part of a value.
        ready, closed, rest = text.partition(_END if value.is_json else _CLOSE)
        if closed:
            self._value, ready = None, ready if value.is_json else ready.removesuffix("\n")
            if not self._begun:
                return value.whole(ready), rest
        else:
            ready = text[: len(text) - undecided_length(text, (_END, _CLOSE))]
            if not self._begun and (not ready or value.may_not_be_verbatim(ready)):
                return "", text
            rest = text[len(ready) :]
        piece = ready if value.is_json else quoted(ready)[self._begun : None if closed else -1]
        self._begun = True
        return piece, rest
