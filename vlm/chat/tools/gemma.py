"""Gemma 4's calls: JSON with bare keys, and with strings that stand unescaped between two of a token of their own."""

import json
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vlm.chat.grammar.nodes import Node, listed, named, types_of
from vlm.chat.grammar.rewrites import BOUNDS
from vlm.chat.grammar.sizes import MAX_CHARACTERS
from vlm.chat.messages import Call, Message
from vlm.chat.tools.arguments import Arguments, schema_of
from vlm.chat.tools.dialect import Dialect, Marker, any_of, quoted
from vlm.chat.tools.parameters import (
    Branches,
    any_schema,
    arguments_object,
    members_of,
    named_rule,
    standalone,
    text_expression,
)
from vlm.errors import RequestError
from vlm.tokenizer.base import Tokenizer

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_SURROGATES = {spelling: chr(0xD800 + number) for number, spelling in enumerate((_OPENER, _CLOSER, _QUOTE))}
_BARE_KEY = r'[^\x00-\x20:,{}\[\]"][^\x00-\x1f:,{}\[\]"]*'
_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_NOT_ENFORCED = {"prefixItems", "additionalItems", "patternProperties", "minProperties", "maxProperties"}
_MAX_RULE_CHARACTERS = 20 * MAX_CHARACTERS


class Gemma4Dialect(Dialect):
    """`<|tool_call>call:f{count:1,name:<|"|>text<|"|>}<tool_call|>`, with keys in the order of the alphabet."""

    before_arguments = ""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if missing := [spelling for spelling in _SURROGATES if spelling not in tokenizer.added_tokens]:
            raise RequestError(f"Gemma 4's syntax for calls needs the token {missing[0]}, which this model lacks")
        markers = [Marker(each, tokenizer.added_tokens[each], False, text) for each, text in _SURROGATES.items()]
        _, self._closer, self._quote = markers
        super().__init__(tokenizer, *markers)

    def call_opening(self, name: str, escape: Callable[[str], str] = str) -> str:
        return f"{_OPENER}call:{escape(name)}"

    def write_calls(self, calls: Sequence[Call]) -> str:
        def written(call: Call) -> str:
            values = {"NAME": "VALUE"} if call.arguments == "{...}" else arguments_object(call.arguments)
            return self.call_opening(call.name) + "".join(_QUOTE if p is None else p for p in _pieces(values)) + _CLOSER

        return "".join(map(written, calls))

    def replayed(self, message: Message) -> Message:
        calls = tuple(replace(call, arguments=quoted(arguments_object(call.arguments))) for call in message.calls)
        return replace(message, calls=calls)

    def call_rules(self, names: Sequence[str], parallel: bool) -> list[str]:
        functions = (f"{quoted('call:' + name)} arguments_{index}" for index, name in enumerate(names))
        return [
            "calls: call" + f" ({self.opener.rule} call)*" * parallel,
            f"call: ({' | '.join(functions)}) {self._closer.rule}",
        ]

    def header_pattern(self, names: Sequence[str]) -> tuple[str, dict[str, str]]:
        return rf"call:({'|'.join(map(re.escape, names))})(?=\{{)", {name: name for name in names}

    def arguments(self, rule_name: str, json_rule: str, strict: bool) -> Arguments:
        return Arguments(_Grammar(rule_name, schema_of(json_rule), strict, self._quote.rule).rules(), BareKeyScanner)


def _pieces(value: Any) -> list[str | None]:
    """A value as it is written, with None for each quote."""
    if isinstance(value, str):
        return [None, value, None]
    if isinstance(value, list):
        items, (opening, closing) = [_pieces(item) for item in value], "[]"
    elif isinstance(value, dict):
        items, (opening, closing) = [[*_key(key), *_pieces(value[key])] for key in sorted(value, key=str.lower)], "{}"
    else:
        return [quoted(value)]
    return [opening, *[piece for item in items for piece in (",", *item)][1:], closing]


def _key(name: str) -> list[str | None]:
    return [f"{name}:"] if re.fullmatch(_BARE_KEY, name) else [*_pieces(name), ":"]


class _Grammar:
    """The Lark rules for one tool's arguments.

    Where these rules would be looser than a strict tool's schema, that value is plain JSON, which the syntax admits.
    """

    def __init__(self, name: str, root: Node, strict: bool, quote: str) -> None:
        self._prefix, self._root, self._strict, self._quote = name, root, strict, quote
        self._names: dict[str, str | None] = {}  # of each schema's rule, by its text; None if no value fits
        self._waiting: deque[tuple[str, Any, Branches]] = deque()  # a queue, as `$ref`s can nest deeper than Python
        self._rules: dict[str, None] = {}
        self._size = 0
        self._exact = True  # whether the rule that is being written enforces all of its schema

    def rules(self) -> list[str]:
        self._add(self._prefix, self._rule_for(self._root) or '"{}"')
        while self._waiting:
            name, schema, branches = self._waiting.popleft()
            self._exact = branches.exact
            choices = [choice for node in branches.nodes for choice in self._choices(node)]
            if not choices or (self._strict and not self._exact):
                choices = [self._json(standalone(self._root, schema, self._strict))]
            self._add(name, " | ".join(dict.fromkeys(choices)))
        return list(self._rules)

    def _rule_for(self, schema: Any) -> str | None:
        if (text := json.dumps(schema)) not in self._names:
            self._spend(len(text))
            branches = Branches(self._root, schema)
            fits = any(members_of(node) or not node.keys() & {"const", "enum"} for node in branches.nodes)
            # Tools share the rule for a schema that means the same in each.
            scope = self._prefix if '"$ref"' in text else f"{self._strict}{self._root['x-guidance']}"
            self._names[text] = named_rule("value", scope + text).name if fits else None
            if name := self._names[text]:
                self._waiting.append((name, schema, branches))
        return self._names[text]

    def _choices(self, node: Node) -> list[str]:
        """An expression for each kind of value that the schema allows."""
        if node.keys() & {"const", "enum"}:
            self._exact &= len(node.keys() - {"type"}) == 1
            return [self._literal(_pieces(member)) for member in members_of(node)]
        self._exact &= not node.keys() & _NOT_ENFORCED and not isinstance(node.get("items"), list)
        kinds = types_of(node, "object") if node.keys() & {"type", "properties"} else _TYPES
        return [choice for kind in kinds if (choice := self._of_type(kind, node))]

    def _of_type(self, kind: str, node: Node) -> str | None:
        if kind == "string":
            expression, exact = text_expression(node)
            self._exact &= exact
            return f"{self._quote} {self._shared('STRING', expression) if expression else 'TEXT'} {self._quote}"
        if kind in ("array", "object"):
            return self._array(node) if kind == "array" else self._object(node)
        return self._json({"type": kind} | {key: node[key] for key in (*BOUNDS, "multipleOf") if key in node})

    def _array(self, node: Node) -> str | None:
        leading, rest = listed(node, "prefixItems"), node.get("items", True)
        if isinstance(rest, list):
            leading, rest = rest, node.get("additionalItems", True)
        item, least, most = self._rule_for(any_schema([*leading, rest])), node.get("minItems", 0), node.get("maxItems")
        if item is None or most == 0:
            return None if least else '"[" "]"'
        more = "" if most == 1 else f' ("," {item}){{{max(0, least - 1)},{most - 1 if most else ""}}}'
        return f'"[" ({item}{more}){"" if least else "?"} "]"'

    def _object(self, node: Node) -> str | None:
        required, schemas = listed(node, "required"), named(node, "properties")
        others = any_schema([node.get("additionalProperties", True), *named(node, "patternProperties").values()])
        names = sorted(dict.fromkeys([*schemas, *required]), key=str.lower)
        members = []  # each with whether it must be there
        for name in names:
            if value := self._rule_for(schemas.get(name, others)):
                members.append((f"{self._literal(_key(name))} {value}", name in required))
            elif name in required:
                return None
        if value := self._rule_for(others):
            key = self._shared("KEY", f"(/{_BARE_KEY}/" + f" & ~{any_of(names)}" * bool(names) + ') ":"')
            members.append((f'{key} {value} ("," {key} {value})*', False))
        # Commas go between members, so those before the first required one are a rule for "at least one of these".
        first = next((index for index, (_, needed) in enumerate(members) if needed), len(members))
        leading = self._some_of([member for member, _ in members[:first]])
        if first == len(members):
            return f'"{{" {leading + "?" if leading else ""} "}}"'
        later = " ".join(f'("," {member}){"" if needed else "?"}' for member, needed in members[first + 1 :])
        before = f'({leading} ",")?' if leading else ""
        return f'"{{" {before} {members[first][0]} {later} "}}"'

    def _some_of(self, members: Sequence[str]) -> str | None:
        """A rule for one or more of the members, in their order. Halving keeps its depth small."""
        if len(members) < 2:
            return self._shared("members", members[0]) if members else None
        left, right = self._some_of(members[: len(members) // 2]), self._some_of(members[len(members) // 2 :])
        return self._shared("members", f'{left} ("," {right})? | {right}')

    def _literal(self, pieces: Sequence[str | None]) -> str:
        return " ".join(self._quote if piece is None else quoted(piece) for piece in pieces if piece != "")

    def _json(self, schema: Node) -> str:
        return self._shared("json", f"%json {json.dumps(schema | {'x-guidance': self._root['x-guidance']})}")

    def _shared(self, kind: str, expression: str) -> str:
        self._add(name := named_rule(kind, expression).name, expression)
        return name

    def _add(self, name: str, expression: str) -> None:
        self._spend(len(expression))
        self._rules[f"{name}: {expression}"] = None

    def _spend(self, characters: int) -> None:
        self._size += characters
        if self._size > _MAX_RULE_CHARACTERS:
            raise ValueError("it is too costly to enforce in this model's syntax for calls")


class BareKeyScanner:
    """Turns a call's arguments into JSON, a character at a time."""

    def __init__(self) -> None:
        self.done = False
        self._open: list[str] = []  # brackets
        self._wants_key = self._escaped = False
        self._ending = ""  # inside a string or a bare key: the character that ends it

    def take(self, text: str) -> tuple[str, str]:
        pieces: list[str] = []
        for index, character in enumerate(text):
            if self.done:
                return "".join(pieces), text[index:]
            pieces.append(self._inside(character) if self._ending else self._between(character))
        return "".join(pieces), ""

    def _inside(self, character: str) -> str:
        if character == self._ending and not self._escaped:
            self._ending = ""
            return '": ' if character == ":" else '"'
        if self._ending != '"':
            return quoted(character)[1:-1]
        self._escaped = character == "\\" and not self._escaped
        return character

    def _between(self, character: str) -> str:
        if character == " ":
            return ""
        wanted_key, self._wants_key = self._wants_key, False
        if character in (_SURROGATES[_QUOTE], '"'):
            self._ending = character
            return '"'
        if character in "]}":
            self._open.pop()
            self.done = not self._open
        elif wanted_key:
            self._ending = ":"
            return '"' + self._inside(character)
        elif character in "[{,":
            self._open += character.strip(",")
            self._wants_key = self._open[-1] == "{"
        return character + " " * (character in ",:")
