"""Tiny models through the whole engine on a GPU. A rehearsal runs some under Triton's interpreter."""

from functools import partial
from statistics import mean

import pytest
import torch

from tests.support.families import FAMILIES, takes_images
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.quantized import save_quantized
from tests.support.same import TOLERANCE, assert_all_same, trace_of, traced
from vlm import LLM

pytestmark = pytest.mark.gpu

CONVERSATIONS = [[user(noise(100, 70), "What is this?")], [user("Compare ", noise(33, 120, 1), noise(64, 64, 2))]]
TEXTS = [[user("What is in this picture? Describe the image, then compare the two images.")], [user("Hi")]]
SMALL = {"max_num_seqs": 16, "kv_cache_memory_bytes": 2**26}
ON_GPU = torch.cuda.is_available()
# Longer than any tiny model's window, but the interpreter takes seconds for each token.
TOKENS = 32 if ON_GPU else 2
# Deep-stack features and M-RoPE, experts, recurrent states, windows and shared KV, and a tied head.
UNLIKE = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4_small", "gemma4_moe", "lighton_ocr"]


def answers(model, conversations, params, **options):
    with LLM(model, **SMALL | options) as llm:
        return llm.chat(conversations, params)


def conversations_for(model):
    return (CONVERSATIONS if takes_images(model) else TEXTS)[: 2 if ON_GPU else 1]


def assert_transformers_answer(model, dtype, unquantized=None, **options):
    conversations = conversations_for(model)
    outputs, oracle = (
        answers(model, conversations, traced(TOKENS), dtype=dtype, **options),
        Oracle(unquantized or model),
    )
    for output, conversation in zip(outputs, conversations, strict=True):
        oracle.check(output, conversation, dtype)


def assert_graphs_equal_eager_steps(model):
    """As a batch shrinks."""
    seeds = range(11 if ON_GPU else 3)
    conversations = [[user(noise(40, 20 + 9 * seed, seed), "What is this?")] for seed in seeds]
    params = [traced(max_tokens=4 + 3 * seed) for seed in seeds]
    graphs, eager = (answers(model, conversations, params, enforce_eager=off) for off in (False, True))
    assert_all_same(graphs, eager)


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [("reference", "float32"), ("triton", "float32"), ("triton", "bfloat16"), ("triton", "float16")],
)
def test_transformers_answer(tiny_vision_model, device, kernels, dtype):
    assert_transformers_answer(tiny_vision_model, dtype, device=device.type, kernels=kernels, max_num_batched_tokens=23)


def test_graphs_equal_eager_steps(tiny_pixtral):
    assert_graphs_equal_eager_steps(tiny_pixtral)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_a_family_gives_transformers_answer(saved, device, name, kernels):
    assert_transformers_answer(saved(name), "float32", device=device.type, kernels=kernels, max_num_batched_tokens=23)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_in_bfloat16_is_near_transformers(saved, device, name):
    """On average: with activations rounded as on a GPU, even the reference exceeds the tolerance at a rare token."""
    model, gaps = saved(name), []
    conversations, oracle = conversations_for(model), Oracle(model)
    outputs = answers(model, conversations, traced(TOKENS), device=device.type, dtype="bfloat16")
    for output, conversation in zip(outputs, conversations, strict=True):
        (prompt, pixels), ours = oracle.inputs(conversation), trace_of(output)
        theirs = oracle.logprobs(prompt, ours.token_ids[:-1], pixels)[-TOKENS:].tolist()
        for top, wanted in zip(ours.logprobs, theirs, strict=True):
            gaps.append(max(abs(logprob - wanted[token]) for token, logprob in top.items()))
    assert mean(gaps) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("name", UNLIKE)
def test_the_graphs_of_a_family_equal_eager_steps(saved, name):
    assert_graphs_equal_eager_steps(saved(name))


@pytest.mark.parametrize("name", UNLIKE)
def test_a_family_quantized_to_4_bits_gives_the_cpus_reply(saved, device, name):
    ask = partial(answers, saved(name), conversations_for(saved(name)), traced(TOKENS), quantization="int4")
    assert_all_same(ask(device=device.type, kernels="triton"), ask(device="cpu", kernels="reference"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", ["w4a16", "awq", "gptq desc_act", "nvfp4", "w8a8"])
def test_a_quantized_checkpoint_gives_transformers_answer(tiny_pixtral, tmp_path, device, format, dtype):
    pytest.importorskip("compressed_tensors")
    model, dequantized = save_quantized(tiny_pixtral, tmp_path, format)
    assert_transformers_answer(model, dtype, dequantized, device=device.type, kernels="triton")


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)])
def test_a_seed_gives_the_cpus_reply(tiny_vision_model, device, tp, pp, dp):
    if tp * pp * dp > 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = traced(temperature=0.9, top_p=0.9, seed=3, n=2, repetition_penalty=1.2, logit_bias={40: 1}, min_tokens=3)
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    assert_all_same(
        answers(tiny_vision_model, CONVERSATIONS, params, device=device.type, **layout),
        answers(tiny_vision_model, CONVERSATIONS, params, device="cpu", kernels="reference"),
    )
