"""Schemas of many kinds, tool calls, and the docs' examples, on real weights."""

import json
import re
from pathlib import Path
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

import vlm
from tests.support.checkpoints import SMOLVLM
from tests.support.photos import photo, user
from vlm import LLM, SamplingParams, StructuredOutputsParams

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
OPTIONS = {"max_image_edge": 512}  # as in the examples
TEXT, INTEGER, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items, **limits):
    return {"type": "array", "items": items, **limits}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    trained: bool


class Owner(BaseModel):
    name: str
    pet: Cat | Dog = Field(discriminator="kind")
    age: int | None = None


SCHEMAS = {
    "a person": record(name=TEXT, age=INTEGER),
    "a city": record(city=TEXT, country=TEXT, population=INTEGER),
    "a price": record(amount=NUMBER, currency={"enum": ["USD", "EUR"]}),
    "a place": record(latitude=NUMBER | {"minimum": -90, "maximum": 90}, longitude=NUMBER),
    "a rating": record(stars=INTEGER | {"minimum": 1, "maximum": 5}, recommended=FLAG),
    "a probability": NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
    "a multiple of five": INTEGER | {"multipleOf": 5},
    "whether snow is white": FLAG,
    "a fruit": TEXT,
    "a short title": TEXT | {"minLength": 5, "maxLength": 30},
    "a mixed value": {"enum": ["red", 1, None, [True]]},
    "a version": record(version={"const": 2}, stable=FLAG),
    "three colours": array(TEXT, minItems=3, maxItems=3),
    "a few numbers": array(INTEGER),
    "a matrix": array(array(INTEGER | {"minimum": 0, "maximum": 9}, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "a name and a score": array(False, prefixItems=[TEXT, NUMBER], minItems=2),
    "two friends": array(record(name=TEXT), minItems=1, maxItems=2),
    "a birthday": record(date=TEXT | {"format": "date"}),
    "a meeting": record(start=TEXT | {"format": "date-time"}),
    "an email address": record(email=TEXT | {"format": "email"}),
    "an identifier": record(id=TEXT | {"format": "uuid"}),
    "a server": record(ip=TEXT | {"format": "ipv4"}, port=INTEGER | {"format": "int32"}),
    "a licence plate": record(plate=TEXT | {"pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "a nickname": record(nickname={"type": ["string", "null"]}),
    "a size": {"anyOf": [record(width=INTEGER), record(radius=NUMBER)]},
    "a book": {"allOf": [record(title=TEXT), record(year=INTEGER)]},
    "a customer": record(address=record(street=TEXT, location=record(floor=INTEGER))),
    "settings": {"type": "object", "properties": {"dark": FLAG, "volume": INTEGER}},
    "word counts": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 2},
    "a linked list": record(value=INTEGER, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "a line": record(a={"$ref": "#/$defs/P"}, b={"$ref": "#/$defs/P"}) | {"$defs": {"P": record(x=INTEGER)}},
    "a translation": record(**{"français": TEXT, "日本語": FLAG}),
    "a pet's owner": Owner.model_json_schema(),
    "anything": {"type": "object"},
}


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOLVLM, **OPTIONS) as llm:
        yield llm


def test_most_replies_finish_and_all_of_those_validate(llm):
    prompts = [[{"role": "user", "content": f"Give {subject} as JSON."}] for subject in SCHEMAS]
    params = [
        SamplingParams(temperature=1, seed=seed, max_tokens=96, structured_outputs=StructuredOutputsParams(json=schema))
        for seed, schema in enumerate(SCHEMAS.values())
    ]
    replies = [output.outputs[0] for output in llm.chat(prompts, params, use_tqdm=False)]
    unfinished = {}
    for (subject, schema), reply in zip(SCHEMAS.items(), replies, strict=True):
        if reply.finish_reason == "stop":
            jsonschema.validate(json.loads(reply.text), schema)
        else:
            assert reply.finish_reason == "length"
            unfinished[subject] = reply.text
    print(f"{len(SCHEMAS) - len(unfinished)} of {len(SCHEMAS)} finished; not {unfinished}")
    assert len(SCHEMAS) >= 30 and len(unfinished) <= 0.2 * len(SCHEMAS)


def test_a_tool_is_called_about_a_photo(llm):
    properties = {"location": {"type": "string"}, "format": {"type": "string", "enum": ["celsius", "fahrenheit"]}}
    schema = {"type": "object", "properties": properties, "required": ["location", "format"]}
    tool = {"type": "function", "function": {"name": "get_current_weather", "parameters": schema}}
    messages = [user(photo("rocket"), "What is the weather like where this photo was taken?")]
    params = [SamplingParams(temperature=0, max_tokens=100), SamplingParams(seed=1, max_tokens=100)]
    for choice, reason in ((tool, "stop"), ("required", "tool_calls")):
        for output in llm.chat([messages] * 2, params, tools=[tool], tool_choice=choice, parallel_tool_calls=False):
            [call] = output.outputs[0].tool_calls
            assert (output.outputs[0].finish_reason, call.name) == (reason, "get_current_weather")
            jsonschema.validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize(
    ("page", "printed"), [("sdk.md", "Animal(kind='cat')"), ("structured-output.md", "animal='cat'")]
)
def test_the_examples_run(llm, page, printed, tmp_path, monkeypatch, capsys):
    def shared_llm(model, **options):
        assert (model, options) == (SMOLVLM, OPTIONS)
        return llm

    monkeypatch.setattr(vlm, "LLM", shared_llm)
    monkeypatch.setattr(llm, "close", lambda: None)
    monkeypatch.chdir(tmp_path)
    photo("chelsea").save("photo.jpg")
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)), {"__name__": __name__})
    assert printed in capsys.readouterr().out
