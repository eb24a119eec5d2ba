"""The reference path on CUDA, against transformers on the CPU."""

import pytest
import torch

from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import assert_all_same, traced
from vlm import LLM

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

CONVERSATIONS = [[user(noise(100, 70), "What is this?")], [user("Compare ", noise(33, 120, 1), noise(64, 64, 2))]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_cuda_gives_transformers_answer(tiny_vision_model, dtype):
    with LLM(
        tiny_vision_model, device="cuda", dtype=dtype, max_num_batched_tokens=23, kv_cache_memory_bytes=2**26
    ) as llm:
        outputs = llm.chat(CONVERSATIONS, traced())
    for output, conversation in zip(outputs, CONVERSATIONS, strict=True):
        Oracle(tiny_vision_model).check(output, conversation, dtype)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_seed_gives_the_cpus_reply(tiny_vision_model, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    params = traced(temperature=0.9, top_p=0.9, seed=3, n=2, repetition_penalty=1.2, logit_bias={40: 1}, min_tokens=3)
    with (
        LLM(tiny_vision_model, device="cpu") as cpu,
        LLM(tiny_vision_model, device="cuda", tensor_parallel_size=ranks) as gpu,
    ):
        assert_all_same(gpu.chat(CONVERSATIONS, params), cpu.chat(CONVERSATIONS, params))
