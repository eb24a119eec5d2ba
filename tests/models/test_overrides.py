"""Options that replace a checkpoint's settings act as editing its files would."""

import shutil

import pytest

from tests.support.checkpoints import save_text_model
from tests.support.fp8 import edited
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import assert_same, traced
from vlm import LLM, ConfigError, SamplingParams, StructuredOutputsParams

TEXT = [{"role": "user", "content": "Describe the weather in this picture, then compare the two images."}]
LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("overrides", "rotary"),
    [
        ({"rope_theta": 500.0}, {"rope_theta": 500.0}),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, LINEAR | {"rope_theta": 1e4}),
        ({"rope_parameters": LINEAR, "architectures": ["LlamaForCausalLM"]}, LINEAR | {"rope_theta": 1e4}),
    ],
)
def test_hf_overrides(tiny_llama, tmp_path, overrides, rotary):
    with LLM(tiny_llama, hf_overrides=overrides) as llm:
        [output] = llm.chat(TEXT, traced(8))
    Oracle(edited(tiny_llama, tmp_path / "model", rope_parameters=rotary)).check(output, TEXT)


def test_a_name_that_only_the_decoder_has_goes_to_it(tiny_pixtral):
    def reply(overrides):
        with LLM(tiny_pixtral, hf_overrides=overrides) as llm:
            return llm.chat([user(noise(64, 64))], traced(8))[0]

    assert_same(reply({"sliding_window": 5}), reply({"text_config": {"sliding_window": 5}}))
    with pytest.raises(AssertionError):
        assert_same(reply({"sliding_window": 5}), reply(None))


def test_another_folders_tokenizer(tiny_llama, tmp_path):
    bare = shutil.copytree(tiny_llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    other = save_text_model(tmp_path / "other", num_hidden_layers=1)
    with LLM(bare, tokenizer=other) as llm:
        Oracle(tiny_llama).check(llm.chat(TEXT, traced(8))[0], TEXT)
        chosen = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
        assert llm.chat(TEXT, chosen)[0].outputs[0].text == "yes"


def test_override_generation_config(tiny_llama):
    with LLM(tiny_llama, override_generation_config={"temperature": 0, "max_new_tokens": 5}) as llm:
        [default], [greedy] = llm.chat(TEXT), llm.chat(TEXT, traced(8))
    assert (default.outputs[0].token_ids, default.outputs[0].finish_reason) == (greedy.outputs[0].token_ids, "length")
    assert len(greedy.outputs[0].token_ids) == 5


def test_the_sdk_takes_the_options_that_change_nothing(tiny_llama):
    with LLM(tiny_llama, trust_remote_code=True, swap_space=4, disable_log_stats=True) as llm:
        Oracle(tiny_llama).check(llm.chat(TEXT, traced(4))[0], TEXT)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hf_overrides": {"rope_thta": 1}}, "sets rope_thta, which this model's config does not have"),
        ({"hf_overrides": {"hidden_size": "wide"}}, "with hf_overrides, is not valid"),
        ({"hf_overrides": {"rope_scaling": 2}}, "rope_scaling must be an object"),
        ({"override_generation_config": {"num_beams": 2}}, "cannot set 'num_beams'"),
        ({"override_generation_config": {"top_p": 2}}, "in override_generation_config, top_p"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "max_new_tokens must be 1 or more"),
        ({"tokenizer": "./absent"}, "cannot find the tokenizer"),
        ({"lora_target_modules": ["q_proj"]}, "lora_target_modules is not supported: one adapter"),
        ({"quantization": "gguf"}, "'gguf'; use one of int8, fp8, int4, compressed-tensors"),
    ],
)
def test_refusals(tiny_llama, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_llama, **options)
