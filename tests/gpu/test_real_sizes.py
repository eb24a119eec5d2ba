"""Triton against the reference kernels at Pixtral-12B's sizes, which the interpreter is too slow for."""

from operator import methodcaller

import pytest
import torch

from benchmarks import gpu_cases, pixtral_12b
from benchmarks.gpu_cases import BLOCK_SIZE, CASES, HEADS, paged_batch, random, rotation
from tests.support.photos import noise, user
from tests.support.same import assert_all_same, traced
from vlm import LLM
from vlm.kernels import PagedBatch, select_kernels

pytestmark = pytest.mark.gpu

# These read a cache that nothing has written, or draw tokens; they have tests of their own.
COMPARABLE = [name for name in CASES if not name.startswith(("attention decode", "attention prefill", "sample"))]


@pytest.fixture(autouse=True)
def free_memory():
    yield
    gpu_cases.weight.cache_clear()
    gpu_cases.mixtral.cache_clear()
    torch.cuda.empty_cache()


def assert_back_ends_agree(device, run, tolerance):
    """By each row's relative error, so that one bad row cannot hide among thousands."""
    results = []
    for choice in ("triton", "reference"):
        torch.manual_seed(0)
        result = run(select_kernels(device, torch.bfloat16, choice))
        results.append(result if isinstance(result, tuple) else (result,))
    for ours, theirs in zip(*results, strict=True):
        assert ((ours.float() - theirs).norm(dim=1) / theirs.float().norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("tokens", [1, 37, 4500])
@pytest.mark.parametrize("name", COMPARABLE)
def test_an_operation(device, name, tokens):
    # FP8 products round their inputs to three bits of mantissa, and the reference does not.
    tolerance = 0.1 if "fp8" in name else 0.02
    assert_back_ends_agree(device, lambda kernels: CASES[name].prepare(kernels, tokens)(), tolerance)


@pytest.mark.parametrize(("fp8", "window"), [(False, None), (True, 4096)])
def test_paged_attention_past_32_bit_offsets(device, fp8, window):
    first_block = 2**31 // (BLOCK_SIZE * HEADS.kv * HEADS.size)
    # A prefill, a mixed step, then a decode; the longest context stays in one block, so the tables stay the same.
    steps = [[9000, 1, 700, 33], [1, 300, 1, 17], [1, 1, 1, 1]]

    def run(kernels):
        scales = torch.full((2, HEADS.kv), 0.5, device=device) if fp8 else None
        cache, contexts, outputs = None, [0] * 4, []
        for queries in steps:
            contexts = [before + more for before, more in zip(contexts, queries, strict=True)]
            low, blocks = paged_batch(device, queries, contexts)
            slots, tables = low.slots + first_block * BLOCK_SIZE, low.block_tables + first_block
            batch = PagedBatch(slots, low.query_starts, low.context_lengths, tables)
            cache = cache or kernels.new_kv_cache(first_block + blocks, BLOCK_SIZE, HEADS, scales)
            qkv, angles = random(kernels, len(slots), sum(HEADS.widths)), rotation(kernels, len(slots), HEADS.size)
            outputs.append(kernels.paged_attention(qkv, HEADS, angles, cache, batch, window))
        return tuple(outputs)

    assert_back_ends_agree(device, run, 0.04 if fp8 else 0.02)


def both_engines(folder, fp8, ask, **flags):
    """Two layers each of tower and decoder: random layers amplify rounding, and more would test no other shape."""
    config = pixtral_12b.resized({"num_hidden_layers": 2}, {"num_hidden_layers": 2})
    model = pixtral_12b.save(folder, fp8=fp8, config=config)
    options = {"load_format": "dummy", "max_model_len": 8192, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**28}
    for kernels in ("triton", "reference"):
        with LLM(model, kernels=kernels, **options, **flags) as llm:
            yield ask(llm)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_pixtral_in_bf16(tmp_path, quantization):
    conversations = [[user(noise(*size), "What is this?")] for size in ((1680, 2240), (640, 480), (480, 360))]
    ask = methodcaller("chat", conversations, traced(max_tokens=8))
    ours, theirs = both_engines(tmp_path, False, ask, quantization=quantization)
    assert_all_same(ours, theirs, "bfloat16")


def test_pixtral_in_fp8(tmp_path):
    tokens = list(range(2000, 2600))

    def logprobs(llm):
        [output] = llm.generate({"prompt_token_ids": tokens}, traced(max_tokens=1, prompt_logprobs=0))
        return torch.tensor([at[token].logprob for token, at in zip(tokens, output.prompt_logprobs, strict=True) if at])

    ours, theirs = both_engines(tmp_path, True, logprobs)
    # Unrelated logprobs would differ by more than their spread.
    assert (ours - theirs).abs().mean() < 0.3 * theirs.std()
