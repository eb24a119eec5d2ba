"""What Pydantic and zod write is enforced if it can be. If not, a strict tool is refused and any other is served."""

import datetime
import enum
import ipaddress
import json
import re
import uuid
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, ValidationError, WithJsonSchema, create_model

from vlm import RequestError, StructuredOutputsParams
from vlm.chat.grammar.structured import LenientSchema, text_rule
from vlm.chat.tools.definitions import parse_offer
from vlm.chat.tools.dialects import hermes
from vlm.chat.tools.grammar import tool_grammar

BYTES = LLTokenizer("byte")
JSON_CALLS = hermes(SimpleNamespace(added_tokens={}, control_ids=set()))


def fits(grammar, value):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return (
        matcher.consume_tokens(list(json.dumps({"x": value}, ensure_ascii=False).encode())) and matcher.is_accepting()
    )


def as_tool(schema, **options):
    tools = [{"function": {"name": "f", "parameters": schema, **options}}]
    return tool_grammar(parse_offer(tools, {"function": {"name": "f"}}, None), JSON_CALLS).grammar(None)


def check(schema, good, bad, unenforced, place="x"):
    """`unenforced` is the keyword that a strict schema is refused for, if any."""
    grammar = as_tool(schema)
    assert fits(grammar, good) and not fits(grammar, bad)
    if not unenforced:
        assert as_tool(schema, strict=True) == grammar
        return
    cause = re.escape(f"{unenforced} cannot be enforced for the property '{place}")
    with pytest.raises(RequestError, match=f"tool 'f'.*{cause}"):
        as_tool(schema, strict=True)
    with pytest.raises(RequestError, match=cause):
        text_rule(StructuredOutputsParams(json=schema))


class Colour(enum.Enum):
    RED = "red"
    DARK = "dark (blue)"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    friend: "Pet | None" = Field(None, deprecated=True)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Fish(BaseModel):
    kind: Literal["fish"]


class Tree(BaseModel):
    left: "Tree" = Field(None, json_schema_extra={"x-order": 1})


# The pattern that earlier releases of Pydantic 2 give a Decimal, and the latest leaves out.
OldDecimal = Annotated[
    Decimal,
    WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}),
]
UUID = "123e4567-e89b-42d3-a456-426614174000"
PYDANTIC = {
    "decimal": (OldDecimal, "-12.50", "twelve", "pattern"),
    "password": (Annotated[str, Field(pattern=re.compile(r"^(?=.*\d)\w{4,}$"))], "abc1", "a1", "pattern"),
    "set": (set[int], [1, 2], ["a"], "uniqueItems"),
    "frozenset": (Annotated[frozenset[Colour], Field(max_length=1)], ["red"], ["red", "dark (blue)"], None),
    "tuple": (tuple[int, str], [1, "a"], [1, "a", 2], None),
    "enum-keys": (dict[Colour, int], {"dark (blue)": 1, "red": 2}, {"green": 1}, None),
    "literal-keys": (dict[Literal["a"], int], {"a": 1}, {"a": "b"}, None),
    "short-keys": (dict[Annotated[str, Field(max_length=2)], int], {"é\n": 1}, {"abc": 1}, None),
    "pattern-keys": (dict[Annotated[str, Field(pattern="^k")], int], {"k1": 1}, {"k1": "a"}, None),
    "uuid-keys": (dict[uuid.UUID, int], {UUID: 1}, {"a": 1}, None),
    "date-keys": (dict[datetime.date, int], {"2024-02-29": 1}, {"2024-02-29": "a"}, "propertyNames"),
    "sized-dict": (Annotated[dict[str, int], Field(min_length=2)], {"a": 1, "b": 2}, {}, "minProperties"),
    "union": (Pet, {"kind": "puppy", "friend": {"kind": "cat", "lives": 9}}, {"lives": 9}, None),
    "nested-union": (Annotated[Pet | Fish, Field(discriminator="kind")], {"kind": "fish"}, {"kind": "cat"}, None),
    "recursive": (Tree, {"left": {"left": {}}}, {"left": 1}, None),
    "step": (Annotated[float, Field(gt=0, multiple_of=0.5)], 1.5, 1.25, None),
    "datetime": (datetime.datetime, "2024-02-29T12:00:00Z", "noon", None),
    "timedelta": (datetime.timedelta, "P1DT2H", "long", None),
    "uuid4": (pydantic.UUID4, UUID, 1, None),
    "url": (pydantic.HttpUrl, "https://example.com/a", "a b", None),
    "address": (ipaddress.IPv4Address, "192.0.2.1", "192.0.2", None),
    "json": (pydantic.Json[list[int]], "[1]", [1], None),
    "secret": (pydantic.SecretStr, "a", 1, None),
    "base64": (pydantic.Base64Bytes, "YWI=", 1, None),
    "long-list": (Annotated[list[bool], Field(max_length=10**6)], [True], ["a"], None),
}


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic(name):
    annotation, good, bad, unenforced = PYDANTIC[name]
    model = create_model("Arguments", x=(annotation, ...))
    model.model_validate_json(json.dumps({"x": good}))
    with pytest.raises(ValidationError):
        model.model_validate_json(json.dumps({"x": bad}))
    check(model.model_json_schema(), good, bad, unenforced)


ZOD = {name: case for name, *case in json.loads(Path(__file__).with_name("zod_schemas.json").read_bytes())}
ZOD_UNENFORCED = {
    **dict.fromkeys(
        ("email-lookahead-4", "emoji-4", "duration-4", "hostname-4", "password-3", "password-4"), "pattern"
    ),
    "set-3": "uniqueItems",
    "xor-4": "oneOf",
}


@pytest.mark.parametrize("name", ZOD)
def test_zod(name):
    check(*ZOD[name], ZOD_UNENFORCED.get(name))


NUMBERS = {"type": "array", "items": {"type": "integer"}}
A_AND_B = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TAG = {"type": "object", "properties": {"t": {"enum": [1, 2]}}, "required": ["t"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "unenforced"),
    [
        (NUMBERS | {"contains": {"const": 1}, "minContains": 2}, [1, 1], ["a"], "contains"),
        (NUMBERS | {"uniqueItems": False, "maxItems": 2.0}, [1, 1], [1, 1, 1], None),
        ({"type": "integer", "not": {"const": 1}}, 2, "a", "not"),
        (A_AND_B | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 2}, {"a": "1"}, "if"),
        (A_AND_B | {"if": {"required": ["a"]}, "then": {"required": ["c"]}}, {"a": 1, "c": 2}, {"a": "1"}, "if"),
        (A_AND_B | {"dependentRequired": {"a": ["c"]}}, {"a": 1, "c": 2}, {"a": "1"}, "dependentRequired"),
        (A_AND_B | {"dependencies": {"a": {"required": ["b"]}}}, {"b": 2}, {"b": "1"}, "dependencies"),
        (A_AND_B | {"unevaluatedProperties": False}, {"a": 1}, {"c": 1}, None),
        (A_AND_B | {"maxProperties": 2, "additionalProperties": True}, {"a": 1}, {"a": "1"}, "maxProperties"),
        (
            {"type": "object", "patternProperties": {"^(?!a)": NUMBERS}, "additionalProperties": False},
            {"b": [1]},
            {"b": 1},
            "patternProperties",
        ),
        ({"type": "string", "pattern": r"^(a|b)\1$", "maxLength": 2}, "aa", "aaa", "pattern"),
        ({"type": "string", "pattern": r"^\ba[(?=]+(?<!\))$"}, "a(?=", "a", "pattern"),
        ({"oneOf": [TAG, TAG | {"properties": {"t": {"enum": [2, 3]}}}]}, {"t": 1}, {"t": 2.5}, "oneOf"),
        ({"oneOf": [{"type": "string"}, NUMBERS]}, [1], 1, None),
        ({"type": "array", "items": {"$ref": "#/properties/x", "maxItems": 1}}, [[]], [1], "maxItems"),
        ({"type": "integer", "$defs": {"unused": {"uniqueItems": True}}}, 1, "a", None),
        ({"properties": {"not": {"const": {"if": 1}}}, "required": ["not"]}, {"not": {"if": 1}}, {"not": {}}, None),
    ],
)
def test_other_keywords(schema, good, bad, unenforced):
    schema = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    draft = jsonschema.Draft7Validator if unenforced == "dependencies" else jsonschema.Draft202012Validator
    assert draft(schema).is_valid({"x": good}) and not draft(schema).is_valid({"x": bad})
    check(schema, good, bad, unenforced)


def test_the_error_names_a_nested_property_and_only_that_pattern_is_lost():
    line = create_model("Line", code=(str, Field(pattern="^[A-Z]+$")), price=(OldDecimal, ...))
    schema = create_model("Order", x=(list[line], ...)).model_json_schema()
    good, bad = [{"code": "A", "price": "1.5"}], [{"code": "a", "price": "1.5"}]
    check(schema, good, bad, "pattern", "x[].price'")
    grammar = f"start: {text_rule(StructuredOutputsParams(json=LenientSchema(schema)))}"
    assert fits(grammar, good) and not fits(grammar, bad)
