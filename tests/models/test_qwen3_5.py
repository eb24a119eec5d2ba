"""What is particular to Qwen3.5. test_matrix.py has what every family must do."""

import asyncio
import json
import re

import pytest
import torch
import transformers
from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import parse_response

from tests.support import fp8
from tests.support.families import full_only
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.qwen3_5 import delta_heads, save_qwen3_5, save_qwen3_5_moe, save_qwen3_5_text
from tests.support.same import traced
from tests.support.scripted import ScriptedLLM
from vlm import LLM, ConfigError, SamplingParams
from vlm.config import EngineConfig
from vlm.models.discovery import resolve_settings
from vlm.models.registry import family_of

TEXT = [{"role": "user", "content": "What is in this picture? Describe the weather."}]
PHOTO = [user("What is this?", noise(90, 70))]
SMALL = delta_heads(2, 4, 16, 8) | {"num_hidden_layers": 4, "head_dim": 64}
# What the published FP8 checkpoints quantize.
FP8_LAYERS = r"language_model.*(_proj|in_proj_qkv|in_proj_z)\.weight"


def check(model, chat, reference=None, **options):
    with LLM(model, **options) as llm:
        Oracle(reference or model).check(llm.chat(chat, traced(6))[0], chat)


def renamed(source, folder, pattern, replacement, **more):
    def rename(tensors):
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)
        tensors.update(more)

    return fp8.edited(source, folder, rename)


@pytest.mark.families
@pytest.mark.parametrize("ranks", [3, 5])
def test_more_ranks_than_key_heads(tmp_path, ranks):
    """Of five ranks, one has no head of the delta-net."""
    check(save_qwen3_5_text(tmp_path, **SMALL), TEXT, tensor_parallel_size=ranks)


@pytest.mark.families
def test_stages_with_one_kind_of_layer(tmp_path):
    check(save_qwen3_5(tmp_path, **SMALL), PHOTO, pipeline_parallel_size=4)


def test_biases_other_taps_and_the_long_context_setting(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    check(save_qwen3_5(tmp_path, rope=yarn, attention_bias=True, linear_conv_kernel_dim=3, **SMALL), PHOTO)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_a_text_model_under_either_name(tmp_path, prefix):
    source, tower = save_qwen3_5_text(tmp_path / "source", **SMALL), {"model.visual.pos_embed.weight": torch.ones(2)}
    check(renamed(source, tmp_path / "model", r"^model\.(language_model\.)?", prefix, **tower), TEXT, source)


def test_other_tensors_are_still_refused(saved, tmp_path):
    with pytest.raises(ConfigError, match=r"does not call for, such as not_mtp"):
        LLM(renamed(saved("qwen3_5"), tmp_path / "model", "^mtp", "not_mtp"))


def unstack(tensors):
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        module = name.removesuffix("down_proj")
        gates, ups = tensors.pop(module + "gate_up_proj").chunk(2, 1)
        for part, stack in (("gate", gates), ("up", ups), ("down", tensors.pop(name))):
            tensors |= {f"{module}{index}.{part}_proj.weight": each.clone() for index, each in enumerate(stack)}


@pytest.mark.parametrize("ranks", [1, full_only(3)])
def test_the_published_fp8_form(tmp_path, ranks):
    """It has a module for each expert, and blocks of scales in all but the delta-net's smallest projections."""
    source = fp8.edited(save_qwen3_5_moe(tmp_path / "stacked", original=False, **SMALL), tmp_path / "modules", unstack)
    block = [24, 40]
    folder, dequantized = fp8.save_fp8_method(
        source, tmp_path, lambda _: block, "weight_scale_inv", FP8_LAYERS, weight_block_size=block
    )
    check(folder, PHOTO, dequantized, tensor_parallel_size=ranks)


def test_a_delta_net_in_fp8_stays_in_eight_bits(tmp_path):
    source = save_qwen3_5_text(tmp_path / "source", layer_types=["linear_attention"] * 3 + ["full_attention"])
    stored, _ = fp8.save_fp8_method(source, tmp_path, lambda shape: shape, "weight_scale", r"in_proj_(qkv|z)\.weight")

    def held(folder):
        with LLM(folder, kernels="native", dtype="bfloat16") as llm:
            return sum(llm._frontend.engine.engine.limits.weight_bytes)

    assert held(source) - held(stored) > 0.9 * 3 * (4 * 16 * 128) * 96


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"layer_types": ["full_attention"]}, "layer_types lists 1 of 32"),
        ({"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ({"linear_num_value_heads": 24}, "multiple of linear_num_key_heads"),
        ({"partial_rotary_factor": 0}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
    ],
)
def test_a_setting_that_would_change_the_answer_is_refused(tmp_path, setting, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_text"} | setting))
    with pytest.raises(ConfigError, match=cause):
        family_of(resolve_settings(EngineConfig(model=str(tmp_path))))


def test_a_reply_ends_at_the_tokenizers_end_token_too(tmp_path):
    """The published configs name only <|endoftext|>, and transformers 5 lists added tokens only in tokenizer.json."""
    model = save_qwen3_5_text(tmp_path, eos_token_id=0, **SMALL)
    assert resolve_settings(EngineConfig(model=model)).stop_token_ids == [0, 2]


@pytest.mark.parametrize("thinking", [True, False])
def test_a_follow_up_reuses_the_image_though_the_template_drops_the_reasoning(saved, thinking):
    model, options = saved("qwen3_5"), {"chat_template_kwargs": {"enable_thinking": thinking}}
    chat = [user("What is this?", noise(190, 190), "Describe the weather in it.")]
    follow_up = [*chat, {"role": "assistant", "content": "Noise."}, user("And why?")]
    with LLM(model) as cached, LLM(model, enable_prefix_caching=False) as plain:
        [first], [second] = (cached.chat(each, traced(20), **options) for each in (chat, follow_up))
        assert second.outputs[0].logprobs == plain.chat(follow_up, traced(20), **options)[0].outputs[0].logprobs
    shared = [a == b for a, b in zip(first.prompt_token_ids, second.prompt_token_ids, strict=False)].index(False)
    assert shared - 32 < second.num_cached_tokens <= shared


def test_an_agents_turn_as_transformers_parses_it(saved):
    schema = {"properties": {"side": {"type": "string"}, "zoom": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": schema}}]
    call = "<tool_call>\n<function=look>\n<parameter=side>\n1\n</parameter>\n<parameter=zoom>\n2\n</parameter>\n"
    call += "</function>\n</tool_call>"
    model = saved("qwen3_5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    template = get_response_template(tokenizer, transformers.AutoConfig.from_pretrained(model))
    with ScriptedLLM(model) as llm:

        def reply(text, chat=PHOTO, **options):
            async def ask():
                return await llm.chat(chat, SamplingParams(temperature=0, max_tokens=300), tools=tools, **options)

            llm.script.say(text)
            [choice] = asyncio.run(ask()).outputs
            return choice.reasoning, choice.text, [json.loads(each.arguments) for each in choice.tool_calls]

        whole = f"Hm.\n</think>\n\nLet me see.\n\n{call}\n{call}"
        ours = reply(whole)
        theirs = parse_response(whole + "<|im_end|>", template, prefix=llm.script.prompt_texts[0], tools=tools)
        arguments = [each["function"]["arguments"] for each in theirs["tool_calls"]]
        assert ours == (theirs["reasoning_content"], theirs["content"], arguments)
        assert arguments == [{"side": "1", "zoom": 2}] * 2
        for choice in ("auto", "required", tools[0]):
            assert reply(f"Hm.\n{call}", tool_choice=choice) == ("Hm.", "", arguments[:1])
            off = {"chat_template_kwargs": {"enable_thinking": False}}
            assert reply(call, tool_choice=choice, **off) == ("", "", arguments[:1])

        history = [*TEXT, {"role": "assistant", "content": "", "reasoning_content": "Hm."}]
        history[1]["tool_calls"] = [{"id": "a", "function": {"name": "look", "arguments": arguments[0]}}]
        history.append({"role": "tool", "tool_call_id": "a", "content": "A cat."})
        assert reply("So.\n</think>\n\nA cat.", history) == ("So.", "A cat.", [])
        expected = tokenizer.apply_chat_template(history, tools=tools, add_generation_prompt=True, return_dict=False)
        assert llm.script.prompts[0].token_ids == expected
