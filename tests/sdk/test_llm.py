import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest

from tests.support.photos import noise, user
from vlm import LLM, ConfigError, EngineArgs, EngineError, RequestError, SamplingParams, TextPrompt, TokensPrompt
from vlm.engine.client import InlineEngine

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_pixtral):
    with LLM(tiny_pixtral, max_num_seqs=2) as llm:
        yield llm


@pytest.fixture
def steps(monkeypatch):
    """The ids of the requests that each engine step advanced."""
    seen, poll = [], InlineEngine.poll

    def recording(engine):
        updates = poll(engine)
        seen.append({update.id for update in updates.tokens})
        return updates

    monkeypatch.setattr(InlineEngine, "poll", recording)
    return seen


def test_a_list_longer_than_the_engine_holds_comes_back_in_order(llm):
    conversations = [[user(noise(32, 32, seed), "What is this?")] for seed in range(9)]
    params = [SamplingParams(temperature=0, max_tokens=12 - index, ignore_eos=True) for index in range(9)]
    alone = [llm.chat(*request)[0].outputs for request in zip(conversations, params, strict=True)]
    together = llm.chat(conversations, params)
    assert [output.outputs for output in together] == alone
    assert together[0].prompt == "<s>[INST][IMG]What is this?[/INST]"


def test_logprobs_describe_each_token(llm):
    [output] = llm.generate("the image", SamplingParams(n=2, seed=1, max_tokens=6, logprobs=3, prompt_logprobs=1))
    assert output.prompt_logprobs[0] is None
    assert [next(iter(entry)) for entry in output.prompt_logprobs[1:]] == output.prompt_token_ids[1:]
    assert [choice.index for choice in output.outputs] == [0, 1]
    for choice in output.outputs:
        chosen = [entry[id_] for id_, entry in zip(choice.token_ids, choice.logprobs, strict=True)]
        assert choice.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
        text = b"".join(entry.token_bytes for entry in chosen).decode(errors="replace")
        assert text == llm.get_tokenizer().decode(choice.token_ids)
        assert all({1, 2, 3} <= {top.rank for top in entry.values()} for entry in choice.logprobs)


def test_a_stop_string_ends_the_work_in_the_engine(llm, steps):
    [letter] = llm.get_tokenizer().encode("z", add_special_tokens=False)
    stopping = SamplingParams(stop="zzz", logit_bias={letter: 100}, max_tokens=1000)
    choice = llm.generate(["a", "b"], [stopping, GREEDY])[0].outputs[0]
    assert (choice.text, choice.token_ids, choice.stop_reason) == ("", [letter] * 3, "zzz")
    assert len(steps[-1]) == 1


def test_a_late_bad_request_leaves_nothing_running(llm, steps):
    with pytest.raises(RequestError, match=r"request 2: .*not an image"):
        llm.chat([[user("a")], [user("b")], [user(b"junk")]], ENDLESS)
    llm.generate("a", GREEDY)
    assert len(set().union(*steps)) == 1


def test_an_interrupt_leaves_nothing_running(llm, steps, monkeypatch):
    def interrupt(engine):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(InlineEngine, "poll", interrupt)
        llm.generate("a", ENDLESS)
    llm.generate("a", GREEDY)
    assert len(set().union(*steps)) == 1


@pytest.mark.parametrize(
    ("prompt", "params", "param"),
    [
        ("", {}, "prompt"),
        ({"prompt_token_ids": []}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": [1, 10**6]}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": [1] * 2048}, {}, "prompt_token_ids"),
        ({"prompt": "a", "multi_modal_data": {"audio": []}}, {}, "audio"),
        ("a", {"max_tokens": 2047}, "max_tokens"),
        ("a", {"min_tokens": 2047}, "min_tokens"),
        ("a", {"stop_token_ids": [-1]}, "stop_token_ids"),
        ("a", {"logit_bias": {10**6: 1}}, "logit_bias"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"prompt_logprobs": -1}, "prompt_logprobs"),
        ("a", {"stop": "\ud800"}, "stop"),
    ],
)
def test_what_the_engine_cannot_take_is_refused(llm, prompt, params, param):
    with pytest.raises(RequestError) as caught:
        llm.generate(prompt, SamplingParams(**params))
    assert caught.value.param == param


def test_ignore_eos_is_refused_where_tools_would_end_the_reply(llm):
    tools = [{"type": "function", "function": {"name": "f"}}]
    with pytest.raises(RequestError, match="ignore_eos cannot be used with tools"):
        llm.chat([user("a")], GREEDY, tools=tools)
    assert llm.chat([user("a")], GREEDY, tools=tools, tool_choice="none")[0].outputs[0].finish_reason == "length"


def test_stop_token_ids_may_be_an_array(llm):
    for ids in ([0], [0, 7]):
        params = SamplingParams(stop_token_ids=np.array(ids), logit_bias={0: 100}, max_tokens=2)
        assert llm.generate("a", params)[0].outputs[0].stop_reason == 0


def test_an_image_too_large_to_encode_is_the_prompts_fault(llm, monkeypatch):
    monkeypatch.setattr(llm._frontend.engine.engine, "_tile_pixels", 100)
    with pytest.raises(RequestError, match=r"^an image is 32x32 after resizing") as raised:
        llm.chat([user(noise(32, 32))], GREEDY)
    assert raised.value.param == "messages"


def test_a_script_written_for_vllm(llm, tiny_pixtral):
    args = EngineArgs(model=tiny_pixtral, max_model_len=64, trust_remote_code=True)
    args.limit_mm_per_prompt = {"image": 1}
    image, media = noise(32, 32), {"multi_modal_uuids": {"image": "uuid_0"}}
    [expected] = llm.generate({"prompt": "[INST][IMG]", "multi_modal_data": {"image": image}}, GREEDY)
    media["multi_modal_data"] = {"image": np.asarray(image)}
    with LLM(**asdict(replace(args, seed=1))) as ported:
        params = ported.get_default_sampling_params()
        params.temperature, params.max_tokens, params.ignore_eos = 0, 8, True
        prompts = [TextPrompt(prompt="[INST][IMG]", **media), TokensPrompt(prompt_token_ids=[1, 3, 10], **media)]
        assert [each.outputs for each in ported.generate(prompts, params, lora_request=None)] == [expected.outputs] * 2
        with pytest.raises(RequestError, match="allows 1"):
            ported.chat([user(image, image)], lora_request=None)
        with pytest.raises(RequestError, match="lora_request is not supported"):
            ported.generate("a", lora_request=object())
        params.top_p = 7
        with pytest.raises(RequestError, match="top_p"):
            ported.generate("a", params)
    with pytest.raises(ConfigError, match="max_model_length"):
        EngineArgs(model=tiny_pixtral, max_model_length=64)
    with pytest.raises(ConfigError, match="default_mm_loras"):
        args.default_mm_loras = {}


def test_a_text_model_refuses_images_and_a_closed_one_everything(tiny_llama):
    with LLM(tiny_llama) as llm, pytest.raises(RequestError, match="takes no images"):
        llm.chat([user(noise(4, 4))])
    with pytest.raises(EngineError, match="closed"):
        llm.generate("a")


@pytest.mark.slow
def test_importing_the_sdk_is_light():
    heavy = "torch transformers numpy PIL httpx jinja2 tokenizers rich huggingface_hub vlm.models vlm.chat"
    code = (
        "import sys, vlm.sdk.serving; from vlm import LLM, AsyncLLM, SamplingParams, __version__; print(*sys.modules)"
    )
    assert not set(heavy.split()) & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
