import pytest

from vlm.errors import RequestError
from vlm.protocol.chat_request import ChatRequest
from vlm.protocol.errors import describe_error
from vlm.sampling_params import SamplingParams


def sampling(defaults=None, **fields):
    request = ChatRequest.parse({"messages": [{"role": "user", "content": "Hi"}]} | fields, ["served", "alias"])
    return request.sampling_params(defaults or {})


def test_omitted_and_null_fields_take_the_models_defaults():
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20}
    assert sampling(defaults, temperature=0, top_p=None) == SamplingParams(temperature=0, top_p=0.9, top_k=20)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 5, "max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"logprobs": False}, {}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logit_bias": {"17": -100}}, {"logit_bias": {17: -100}}),
        ({"stop": "END", "min_p": 0.1, "ignore_eos": True}, {"stop": ["END"], "min_p": 0.1, "ignore_eos": True}),
        ({"model": "alias", "user": "me", "sampling": {"n": 2}, "never_heard_of": 1}, {}),
        ({"response_format": {"type": "text"}, "echo": False, "guided_json": None, "best_of": 1}, {}),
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
        {"stream_options": {"include_usage": True}},
        {"temperature": "hot"},
        {"max_completion_tokens": 0},
        {"top_logprobs": 2},
        {"logprobs": 2},
        {"logit_bias": {"word": 1}},
        {"logit_bias": {"1": "much"}},
        {"prompt_logprobs": 1, "stream": True},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "a"}},
        {"guided_json": {}},
        {"mm_processor_kwargs": {"size": 1}},
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"cache_salt": "mine"},
        {"echo": True},
        {"functions": [{"name": "f"}]},
    ],
    ids=str,
)
def test_a_bad_or_unsupported_field_is_named(fields):
    name = next(iter(fields))
    with pytest.raises(RequestError, match=name) as raised:
        sampling(**fields)
    error = describe_error(raised.value)["error"]
    assert (error["code"], error["type"], error["param"]) == (400, "BadRequestError", name)
