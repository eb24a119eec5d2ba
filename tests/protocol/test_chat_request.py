import pickle

import msgspec
import pytest

from vlm.errors import RequestError
from vlm.protocol.chat import ChatRequest
from vlm.protocol.common import describe_error
from vlm.sampling_params import SamplingParams, StructuredOutputsParams


def sampling(defaults=None, **fields):
    request = ChatRequest.parse({"messages": [{"role": "user", "content": "Hi"}]} | fields, ["served", "alias"])
    with request.client_field_names():
        return request.sampling_params(defaults or {})


def test_omitted_and_null_fields_take_the_models_defaults():
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20}
    assert sampling(defaults, temperature=0, top_p=None) == SamplingParams(temperature=0, top_p=0.9, top_k=20)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 5, "max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"logprobs": False}, {}),
        ({"stream_options": {"include_usage": True}}, {}),
        ({"max_completion_tokens": 7.0, "priority": 1.0, "n": 2.0}, {"max_tokens": 7, "n": 2}),
        ({"max_tokens": 3.0, "min_tokens": 1.0, "top_k": 5.0}, {"max_tokens": 3, "min_tokens": 1, "top_k": 5}),
        ({"seed": 1e3, "stop_token_ids": [4.0, 5]}, {"seed": 1000, "stop_token_ids": [4, 5]}),
        ({"logprobs": True, "top_logprobs": 3.0, "prompt_logprobs": 0.0}, {"logprobs": 3, "prompt_logprobs": 0}),
        ({"thinking_token_budget": 3.0}, {"thinking_token_budget": 3}),
        ({"reasoning_budget_tokens": 0}, {"thinking_token_budget": 0}),
        ({"thinking_budget_tokens": 3.0, "reasoning_budget_tokens": 3}, {"thinking_token_budget": 3}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logit_bias": {"17": -100}}, {"logit_bias": {17: -100}}),
        ({"stop": "END", "min_p": 0.1, "ignore_eos": True}, {"stop": ["END"], "min_p": 0.1, "ignore_eos": True}),
        ({"model": "alias", "user": "me", "sampling": {"n": 2}, "never_heard_of": 1}, {}),
        ({"response_format": {"type": "text"}, "echo": False, "guided_json": None, "best_of": 1}, {}),
        ({"mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0.0, "dry_base": 1.75, "typical_p": 1}, {}),
        ({"vllm_xargs": {"debug": True, "other": None}}, {}),
        ({"no_repeat_ngram_size": 3.0, "repeat_last_n": -1.0}, {"no_repeat_ngram_size": 3, "repeat_last_n": -1}),
        (
            {"vllm_xargs": {"ngram_size": 30.0, "whitelist_token_ids": [5.0, 4]}},
            {"extra_args": {"ngram_size": 30, "whitelist_token_ids": {4, 5}}},
        ),
    ],
)
def test_fields_map_to_sampling_params(fields, expected):
    assert sampling(**fields) == SamplingParams(**expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": None},
        {"messages": "Hi"},
        {"model": 5},
        {"stream": "yes"},
        {"stream_options": True},
        {"max_tokens": 3.5},
        {"thinking_budget_tokens": 2**63},
        {"reasoning_budget_tokens": 3, "thinking_token_budget": 4},
        {"stop_token_ids": [1.0, 2.5]},
        {"stop_token_ids": [1] * 1025},
        {"stop": ["a"] * 257},
        {"stop": "a" * 1025},
        {"logit_bias": dict.fromkeys(map(str, range(65537)), 1)},
        {"logit_bias": dict.fromkeys(map(str, range(2049)), 1), "n": 128},
        {"temperature": "hot" * 10**6},
        {"temperature": "hot"},
        {"max_completion_tokens": 0},
        {"top_logprobs": 2},
        {"logprobs": 2},
        {"logit_bias": {"word": 1}},
        {"logit_bias": {"1": "much"}},
        {"prompt_logprobs": 1, "stream": True},
        {"response_format": "json"},
        {"response_format": {"type": "json_object"}, "guided_regex": "a"},
        {"response_format": {"type": "json_object", "schema": {"required": ["a"]}}},
        {"response_format": {"type": "text", "json_schema": {"schema": {"required": ["a"]}}}},
        {"guided_regex": False},
        {"stop_token_ids": 0},
        {"structured_outputs": {}},
        {"structured_outputs": {"regex": "a", "never_heard_of": 1}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
        {"mm_processor_kwargs": 1},
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"cache_salt": 1},
        {"echo": True},
        {"functions": [{"name": "f"}]},
        *({"dry_multiplier": 0.8}, {"mirostat": 2}, {"typical_p": 0.9}, {"extra_args": {"ngram_size": 3}}),
        *({"no_repeat_ngram_size": size} for size in (-1, 1025, 2.5, "3", True)),
        *({"repeat_penalty": 0}, {"repeat_last_n": -2}, {"vllm_xargs": [1]}, {"repetition_detection": True}),
        {"vllm_xargs": {"long" * 10**4: 1}},
    ],
    ids=lambda fields: str(fields)[:80],
)
def test_a_bad_or_unsupported_field_is_named(fields):
    name = next(iter(fields))
    with pytest.raises(RequestError, match=name) as raised:
        sampling(**fields)
    error = describe_error(raised.value)["error"]
    assert (error["code"], error["type"], error["param"]) == (400, "BadRequestError", name)
    assert len(error["message"]) < 300


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("vllm_xargs", {"target_token": 0}, "vllm_xargs does not support 'target_token'"),
        ("vllm_xargs", {"ngram_size": 1025}, "vllm_xargs.ngram_size must be an integer from 0 to 1024"),
        ("vllm_xargs", {"no_repeat_ngram_size": 3, "window_size": 9}, "vllm_xargs.window_size needs ngram_size"),
        ("vllm_xargs", {"ngram_size": 3, "whitelist_token_ids": 5}, "whitelist_token_ids must hold integer"),
        ("vllm_xargs", {"ngram_size": 3, "whitelist_token_ids": [2**64]}, "whitelist_token_ids .* out of range"),
        ("vllm_xargs", {"ngram_size": 3, "whitelist_token_ids": [1] * 1025}, "whitelist_token_ids .* at most 1024"),
        ("repetition_detection", {"max_pattern_size": 9}, "min_count must be at least 2"),
        ("repetition_detection", {"min_pattern_size": 2, "min_count": 2}, "is above max_pattern_size"),
        ("repetition_detection", {"max_size": 9}, "does not support 'max_size'"),
    ],
)
def test_a_bad_key_of_a_guard_is_named(name, value, message):
    with pytest.raises(RequestError, match=message) as raised:
        sampling(**{name: value})
    assert raised.value.param == name


def test_guards_survive_the_trip_through_a_request():
    params = SamplingParams(
        no_repeat_ngram_size=0,
        repeat_penalty=1.1,
        repeat_last_n=0,
        extra_args={"ngram_size": 30, "window_size": 90, "whitelist_token_ids": {8, 7}},
        repetition_detection={"max_pattern_size": 20, "min_count": 4},
    )
    assert sampling({"no_repeat_ngram_size": 3}, **msgspec.json.decode(msgspec.json.encode(params))) == params


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {}}}}, {"json": {}}),
        ({"structured_outputs": {"regex": "a", "json": None, "disable_fallback": False, "x": False}}, {"regex": "a"}),
        ({"guided_json": {"type": "integer"}, "response_format": {"type": "text"}}, {"json": {"type": "integer"}}),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, {"json_object": True}),
        ({"response_format": {"type": "json_object"}, "stop": "END"}, {"json_object": True}),
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
    ],
)
def test_each_spelling_of_a_constraint(fields, expected):
    assert sampling(**fields).structured_outputs == StructuredOutputsParams(**expected)


@pytest.mark.parametrize(
    ("response_format", "param"),
    [
        ({"type": "xml"}, "response_format.type"),
        ({"type": "json_schema"}, "response_format.json_schema"),
        ({"type": "json_schema", "json_schema": {"schema": 1}}, "response_format.json_schema.schema"),
        ({"type": "json_schema", "json_schema": {"name": "x"}, "schema": {}}, "response_format.schema"),
    ],
)
def test_a_nested_field_is_named_by_its_path(response_format, param):
    with pytest.raises(RequestError, match=param) as raised:
        sampling(response_format=response_format)
    assert raised.value.param == param


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"guided_regex": "("}, RequestError.about("structured_outputs", "is bad", key="regex"), "guided_regex is bad"),
        ({"guided_regex": "("}, RequestError("it {is} bad", "structured_outputs"), "guided_regex: it {is} bad"),
        ({"max_completion_tokens": 9}, RequestError.about("max_tokens", "is bad"), "max_completion_tokens is bad"),
        (
            {"top_logprobs": 21, "logprobs": True},
            RequestError.about("logprobs", "is 21, but max_logprobs allows at most 20"),
            "top_logprobs is 21, but max_logprobs allows at most 20",
        ),
        (
            {"max_completion_tokens": 9},
            RequestError.about("max_tokens", "is bad").in_item("request 2"),
            "request 2: max_completion_tokens is bad",
        ),
    ],
)
def test_an_error_of_the_sdk_names_the_field_that_was_sent(fields, error, message):
    request = ChatRequest.parse({"messages": []} | fields, [])
    with pytest.raises(RequestError) as raised, request.client_field_names():
        raise pickle.loads(pickle.dumps(error))
    assert (str(raised.value), raised.value.param) == (message, next(iter(fields)))


@pytest.mark.parametrize("fields", [{"\ud800": 1}, {"response_format": {"type": "\ud800"}}], ids=["key", "tag"])
def test_a_lone_surrogate_in_a_key_or_a_tag_is_a_bad_request(fields):
    with pytest.raises(RequestError, match="lone surrogate"):
        ChatRequest.parse({"messages": []} | fields, ["m"])
