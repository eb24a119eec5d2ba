"""Tiny models through the whole engine on a GPU."""

import pytest
import torch

from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.quantized import save_quantized
from tests.support.same import assert_all_same, traced
from vlm import LLM

pytestmark = pytest.mark.gpu

CONVERSATIONS = [[user(noise(100, 70), "What is this?")], [user("Compare ", noise(33, 120, 1), noise(64, 64, 2))]]
SMALL = {"max_num_seqs": 16, "kv_cache_memory_bytes": 2**26}


def answers(model, conversations, params, **options):
    with LLM(model, **SMALL, **options) as llm:
        return llm.chat(conversations, params)


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [("reference", "float32"), ("triton", "float32"), ("triton", "bfloat16"), ("triton", "float16")],
)
def test_cuda_gives_transformers_answer(tiny_vision_model, kernels, dtype):
    options = {"device": "cuda", "kernels": kernels, "dtype": dtype, "max_num_batched_tokens": 23}
    outputs = answers(tiny_vision_model, CONVERSATIONS, traced(), **options)
    for output, conversation in zip(outputs, CONVERSATIONS, strict=True):
        Oracle(tiny_vision_model).check(output, conversation, dtype)


def test_graphs_equal_eager_steps_as_a_batch_shrinks(tiny_pixtral):
    conversations = [[user(noise(40, 20 + 9 * seed, seed), "What is this?")] for seed in range(11)]
    params = [traced(max_tokens=4 + 3 * index) for index in range(11)]
    graphs, eager = (answers(tiny_pixtral, conversations, params, enforce_eager=off) for off in (False, True))
    assert_all_same(graphs, eager)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", ["w4a16", "awq", "gptq desc_act", "nvfp4", "w8a8"])
def test_a_quantized_checkpoint_in_graphs_gives_transformers_answer(tiny_pixtral, tmp_path, format, dtype):
    pytest.importorskip("compressed_tensors")
    model, dequantized = save_quantized(tiny_pixtral, tmp_path, format)
    outputs = answers(model, CONVERSATIONS, traced(), device="cuda", kernels="triton", dtype=dtype)
    for output, conversation in zip(outputs, CONVERSATIONS, strict=True):
        Oracle(dequantized).check(output, conversation, dtype)


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)])
def test_a_seed_gives_the_cpus_reply(tiny_vision_model, tp, pp, dp):
    if tp * pp * dp > 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = traced(temperature=0.9, top_p=0.9, seed=3, n=2, repetition_penalty=1.2, logit_bias={40: 1}, min_tokens=3)
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    assert_all_same(
        answers(tiny_vision_model, CONVERSATIONS, params, device="cuda", **layout),
        answers(tiny_vision_model, CONVERSATIONS, params, device="cpu", kernels="reference"),
    )
