"""Text completions and the token routes, on a real server."""

import httpx
import openai
import pytest

from tests.server.asking import ENDLESS, WEATHER_CALL, ask, png, question

pytestmark = pytest.mark.slow

TEXT = "The café is 猫 open"


def complete(client, prompt=TEXT, **fields):
    return client.completions.create(prompt=prompt, **{"model": "tiny", "temperature": 0} | fields)


def post(server, path, **body):
    return httpx.post(server.url + path, json=body, timeout=60).json()


def test_each_form_of_prompt(server, client):
    ids = [post(server, "/tokenize", prompt=text)["tokens"] for text in (TEXT, "Hello")]
    fields = {"extra_body": {"ignore_eos": True}}
    alone = [complete(client, prompt, **fields) for prompt in (TEXT, ids[1])]
    assert [reply.usage.completion_tokens for reply in alone] == [16, 16]
    for prompts in ([TEXT, "Hello"], ids):
        reply = complete(client, prompts, n=2, **fields)
        assert [(choice.index, choice.text) for choice in reply.choices] == [
            (index, alone[index // 2].choices[0].text) for index in range(4)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 64)


@pytest.mark.parametrize(("prompt", "max_tokens"), [(TEXT, 6), ([TEXT, "Hello"], 6), (TEXT, 0)])
def test_streamed_equals_not_streamed(client, prompt, max_tokens):
    fields = {"n": 2, "seed": 3, "temperature": 1, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    whole = complete(client, prompt, **fields)
    *chunks, last = complete(client, prompt, stream=True, stream_options={"include_usage": True}, **fields)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset", "token_logprobs"):
            streamed = [item for part in parts for item in getattr(part.logprobs, name)]
            assert streamed == pytest.approx(getattr(choice.logprobs, name), abs=1e-3)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_scoring_a_continuation_gives_the_logprobs_of_generating_it(client):
    (made,) = complete(client, max_tokens=5, logprobs=1, extra_body={"return_token_ids": True}).choices
    reply = complete(client, [made.prompt_token_ids + made.token_ids], max_tokens=0, echo=True, logprobs=1)
    scored, count = reply.choices[0].logprobs, len(made.token_ids)
    assert (reply.usage.completion_tokens, len(scored.tokens)) == (0, reply.usage.prompt_tokens)
    assert (scored.token_logprobs[0], scored.top_logprobs[0]) == (None, None)
    assert scored.token_logprobs[-count:] == pytest.approx(made.logprobs.token_logprobs, abs=1e-3)
    assert [max(top.values()) for top in scored.top_logprobs[-count:]] == scored.token_logprobs[-count:]


def test_offsets_point_into_the_echoed_text(client):
    (choice,) = complete(client, max_tokens=0, echo=True, logprobs=0).choices
    assert (choice.text, choice.finish_reason) == (TEXT, "length")
    _, *pairs = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all(TEXT.startswith(token, offset) for token, offset in pairs if token.isascii())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": ["a", 1]}, "list of one of those"),
        ({"prompt": [[1], [10**9]]}, r"prompt\[1\].*outside"),
        ({"prompt": ["a", "many words " * 4000]}, r"prompt\[1\].*maximum context length"),
        ({"prompt": ["a"] * 9, "n": 128}, "the limit is 1024"),
        ({"n": 129}, "from 1 to 128"),
        ({"max_tokens": 0}, "unless echo"),
        ({"logprobs": 21}, "at most 20"),
        ({"suffix": "end"}, "not supported"),
    ],
)
def test_a_bad_request_fails_before_its_stream(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as raised:
        complete(client, stream=True, **fields)
    assert raised.value.param == next(iter(fields))


def test_leaving_aborts_every_prompt(client):
    with complete(client, ["a", "b"], stream=True, **ENDLESS | {"max_tokens": 2000}) as stream:
        next(stream)
    assert ask(client, timeout=30).usage.completion_tokens > 0


def test_tokenize_gives_the_prompt_that_chat_uses(server, client):
    messages = question("Compare", png("astronaut"), png("chelsea"))
    counted = post(server, "/tokenize", messages=messages, **WEATHER_CALL)
    reply = ask(client, messages, max_tokens=1, extra_body={"return_token_ids": True}, **WEATHER_CALL)
    assert (counted["tokens"], counted["count"]) == (reply.prompt_token_ids, reply.usage.prompt_tokens)
    assert counted["image_tokens"] == [64, 48]
    assert reply.usage.prompt_tokens_details.image_tokens == 112


@pytest.mark.parametrize("text", ["", " a", TEXT, "many words " * 4000], ids=len)
def test_detokenize_undoes_tokenize(server, text):
    tokens = post(server, "/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    assert post(server, "/detokenize", tokens=tokens) == {"prompt": text}
    assert post(server, "/tokenize", prompt=text)["tokens"][1:] == tokens


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"messages": question("Hi"), "chat_template": "{{ 1 }}"}, "chat_template"),
        (
            "/tokenize",
            {"messages": question("Hi"), "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "chat_template_kwargs",
        ),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
)
def test_the_token_routes_name_a_bad_field(server, path, body, param):
    error = post(server, path, **body)["error"]
    assert (error["code"], error["param"]) == (400, param)
