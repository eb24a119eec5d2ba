"""Constraints on a model with random weights, which writes whatever its grammar lets it."""

import json
import re
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, field_validator

from vlm import LLM, RequestError, SamplingParams, StructuredOutputsParams
from vlm.sampling_params import GuidedDecodingParams

HI = [{"role": "user", "content": "Hi"}]
YES = StructuredOutputsParams(choice=["yes"])


class Point(BaseModel):
    x: int
    side: Literal["left", "right"]


@pytest.fixture(scope="module")
def llm(tiny_idefics3):
    with LLM(tiny_idefics3) as llm:
        yield llm


def replies(llm, constraint, **options):
    options = {"n": 4, "seed": 0, "max_tokens": 120} | options
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **options)
    return llm.chat(HI, params, use_tqdm=False)[0].outputs


def favouring(llm, text):
    return dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(list(text)), 100)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^\d{3}/[a-c]é$"}, "[0-9]{3}/[a-c]é"),
        ({"regex": ""}, ""),
        ({"choice": ["a|b", '"🙂"\n\x7f', ""]}, r'a\|b|"🙂"\n\x7f|'),
        ({"grammar": 'start: X "<" X  // not <a_token>\nX: /[0-9]/'}, "[0-9]<[0-9]"),
        ({"grammar": 'root ::= "(" bit{2} ")"\nbit ::= [01]'}, r"\([01]{2}\)"),
        ({"json": '{"enum": [1, null]}'}, "1|null"),
        ({"json": Point, "disable_any_whitespace": True}, r'\{"x":-?\d+,"side":"(left|right)"\}'),
    ],
)
def test_each_kind_is_followed(llm, constraint, pattern):
    for reply in replies(llm, constraint):
        assert reply.finish_reason == "stop" and re.fullmatch(pattern, reply.text)


def test_a_stop_string_may_cut_json_short(llm):
    for constraint in ({"json_object": True}, {"json": Point}):
        [reply] = replies(llm, constraint, n=1, stop="{")
        assert (reply.text, reply.stop_reason, reply.parsed) == ("", "{", None)


def test_the_name_of_a_control_token_is_written_as_text(llm):
    for reply in replies(llm, {"choice": ["<image>"]}, logit_bias={3: 100}):
        assert reply.text == "<image>" and 3 not in reply.token_ids


def test_a_pydantic_class_gives_instances_of_finished_replies(llm):
    for reply in replies(llm, {"json": Point}):
        assert reply.parsed == Point(**json.loads(reply.text))
    [cut] = replies(llm, {"json": Point}, n=1, max_tokens=3)
    assert (cut.finish_reason, cut.parsed) == ("length", None)


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_a_failing_validator_leaves_the_text(llm, caplog, error):
    class Fussy(Point):
        @field_validator("x")
        @classmethod
        def never(cls, value):
            raise error

    [reply] = replies(llm, {"json": Fussy}, n=1)
    assert reply.parsed is None and Point.model_validate_json(reply.text) and "Fussy" in caplog.text


@pytest.mark.parametrize("favourites", ["ĠĊ", "9", ".0"])  # the first are space and newline
def test_runs_of_space_and_digits_end(llm, favourites):
    properties = {"a": {"type": "number"}, "b": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    for reply in replies(llm, {"json": schema}, logit_bias=favouring(llm, favourites)):
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)


def test_the_end_token_waits_for_the_grammar_and_for_min_tokens(llm):
    eager = {"n": 1, "logit_bias": {2: 100}, "skip_special_tokens": False}
    texts = [replies(llm, {"regex": "7{2,6}"}, min_tokens=least, **eager)[0].text for least in (0, 4, 50)]
    assert texts == ["77", "7777", "777777"]


def test_constrained_and_free_replies_share_a_batch(llm):
    free = SamplingParams(temperature=0, max_tokens=8)
    outputs = llm.chat([HI, HI], [free, SamplingParams(guided_decoding=GuidedDecodingParams(choice=["yes"]))])
    assert [output.outputs[0].text for output in outputs] == [llm.chat(HI, free)[0].outputs[0].text, "yes"]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"stop": "e"}, "stop"),
        ({"stop_token_ids": [5]}, "stop_token_ids"),
        ({"ignore_eos": True}, "ignore_eos"),
        ({"include_stop_str_in_output": True, "skip_special_tokens": False}, "include_stop_str_in_output"),
        ({"guided_decoding": YES}, "guided_decoding"),
        ({"structured_outputs": {"choice": ["yes"]}}, "structured_outputs"),
    ],
)
def test_options_that_conflict_with_a_constraint_are_refused(options, param):
    with pytest.raises(RequestError, match=param) as caught:
        SamplingParams(**{"structured_outputs": YES} | options)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"json_object": False}, "exactly one"),
        ({"json": {}, "regex": "a"}, "json and regex"),
        ({"json": int}, "json must be"),
        ({"regex": 1}, "regex must be"),
        ({"choice": []}, "choice must be"),
        ({"choice": "ab"}, "choice must be"),
        ({"json_object": "yes"}, "json_object must be"),
        ({"json": {}, "whitespace_pattern": " *"}, "whitespace_pattern"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"json": {}, "backend": "outlines"}, "backend"),
    ],
)
def test_bad_fields_are_named(fields, cause):
    with pytest.raises(RequestError, match=cause):
        StructuredOutputsParams(**fields)
