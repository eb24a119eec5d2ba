"""The guards against loops, as clients send them and read their results."""

import csv

import openai
import pytest

import vlm
from tests.server.asking import ask, question

pytestmark = pytest.mark.slow

LOOPING = {"temperature": 0, "logit_bias": {"60": 100}}
DETECTION = {"repetition_detection": {"max_pattern_size": 4, "min_count": 3}}


@pytest.mark.parametrize(
    "guard",
    [
        {"no_repeat_ngram_size": 4},
        {"vllm_xargs": {"no_repeat_ngram_size": 4, "debug": False}},
        {"vllm_xargs": {"ngram_size": 4, "window_size": 90, "whitelist_token_ids": [128821, 128822]}},
    ],
    ids=["transformers", "MinerU", "DeepSeek-OCR"],
)
def test_a_ban_breaks_the_loop(client, guard):
    extra = guard | {"return_token_ids": True}
    chat = ask(client, **LOOPING, max_tokens=5, extra_body=extra)
    text = client.completions.create(model="tiny", prompt="Hello", **LOOPING, max_tokens=5, extra_body=extra)
    for reply in (chat, text):
        assert [token == 60 for token in reply.choices[0].token_ids] == [True] * 4 + [False]


def test_openai_reads_a_reply_that_detection_ended(client):
    request = {"model": "tiny", "max_tokens": 9, "extra_body": DETECTION, **LOOPING}
    with client.chat.completions.stream(messages=question("Hello"), **request) as stream:
        streamed = stream.get_final_completion()
    whole, text = ask(client, **request), client.completions.create(prompt="Hello", **request)
    assert streamed.choices[0].message.content == whole.choices[0].message.content == text.choices[0].text
    assert {reply.choices[0].finish_reason for reply in (streamed, whole, text)} == {"repetition"}
    assert (whole.choices[0].stop_reason, whole.usage.completion_tokens) == ("repetition_detected", 3)


def test_an_unknown_key_of_vllm_xargs_is_named(client):
    with pytest.raises(openai.BadRequestError, match="vllm_xargs does not support 'target_token'") as raised:
        ask(client, extra_body={"vllm_xargs": {"target_token": 7}})
    assert raised.value.param == "vllm_xargs"


def test_a_table_job_sends_its_guards(server, tmp_path):
    (tmp_path / "in.csv").write_text("q\nHello\n")
    settings = {"temperature": 0, "max_tokens": 9, "logit_bias": {60: 100}, **DETECTION}

    def finish_reason(name, **more):
        params = vlm.SamplingParams(**settings, **more)
        options = {"url": server.url, "prompt": "{q}", "sampling_params": params, "progress": False}
        assert vlm.run_batch(tmp_path / "in.csv", tmp_path / name, "tiny", **options).failed == 0
        with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
            return next(csv.DictReader(file))["finish_reason"]

    assert finish_reason("looped.csv") == "repetition"
    assert finish_reason("banned.csv", extra_args={"ngram_size": 1}, ignore_eos=True) == "length"
