"""Triton against the reference kernels at published sizes.

The interpreter is too slow for those, so a rehearsal has short contexts and tiny models.
"""

from operator import methodcaller

import pytest
import torch

from benchmarks import dummy_models, gpu_cases
from benchmarks.dummy_models import PIXTRAL
from benchmarks.gpu_cases import BLOCK_SIZE, CASES, HEADS, paged_batch, rotation
from benchmarks.gpu_timing import dtype_on
from tests.support.photos import noise, user
from tests.support.same import assert_all_same, traced
from vlm import LLM
from vlm.kernels import PagedBatch, select_kernels

pytestmark = pytest.mark.gpu

# These read a cache or a state that nothing has written, or draw tokens; they have tests of their own.
APART = "attention decode", "attention prefill", "delta rule", "sample"
COMPARABLE = [name for name in CASES if not name.startswith(APART)]
ON_GPU = torch.cuda.is_available()
FAMILIES = [name for name in dummy_models.NAMES if name != PIXTRAL]
WITH_EXPERTS = {"Qwen3-VL-30B-A3B": "fp8", "Qwen3.5-35B-A3B": "gptq", "gemma-4-26B-A4B": "awq"}  # and a form of each
# In bfloat16 a last bit may change a token's experts, and Gemma's dummy logits are so large that one is worth 0.25.
SENSITIVE = [name for name in FAMILIES if name in WITH_EXPERTS or name.startswith("gemma")]
STEADY = [name for name in FAMILIES if name not in SENSITIVE]


@pytest.fixture(autouse=True)
def free_memory():
    yield
    gpu_cases.weight.cache_clear()
    gpu_cases.mixtral.cache_clear()
    torch.cuda.empty_cache()


def random(kernels, *shape, dtype=None):
    """The same numbers for both back ends, though on a CPU the reference keeps activations in float32."""
    return torch.randn(shape, device=kernels.device).to(dtype or kernels.dtype).to(dtype or kernels.activation_dtype)


def assert_back_ends_agree(device, run, tolerance):
    """By each row's relative error, so that one bad row cannot hide among thousands."""
    results = []
    for choice in ("triton", "reference"):
        torch.manual_seed(0)
        result = run(select_kernels(device, dtype_on(device), choice))
        results.append(result if isinstance(result, tuple) else (result,))
    for ours, theirs in zip(*results, strict=True):
        error = ((ours.float() - theirs).norm(dim=1) / theirs.float().norm(dim=1)).max().item()
        assert error < tolerance


@pytest.mark.parametrize("tokens", [1, 37, 4500])
@pytest.mark.parametrize("name", COMPARABLE)
def test_an_operation(device, monkeypatch, name, tokens):
    monkeypatch.setattr(gpu_cases, "random", random)
    # FP8 products round their inputs to three bits of mantissa, and the reference does not.
    tolerance = 0.1 if "fp8" in name else 0.02
    assert_back_ends_agree(device, lambda kernels: CASES[name].prepare(kernels, tokens)(), tolerance)


@pytest.mark.parametrize("tokens", [3, 4500])
def test_the_delta_rule_continues_from_its_own_state(device, monkeypatch, tokens):
    monkeypatch.setattr(gpu_cases, "random", random)

    def run(kernels):
        x, steps, rule, states, batch = gpu_cases.delta_rule(kernels, tokens).args
        states.zero_()  # each back end has its own layout
        return tuple(kernels.delta_rule(x.clone(), steps.clone(), rule, states, batch) for _ in range(2))

    assert_back_ends_agree(device, run, 0.02)


@pytest.mark.parametrize(("fp8", "window"), [(False, None), (True, 4096)])
def test_paged_attention_past_32_bit_offsets(device, fp8, window):
    first_block = 2**31 // (BLOCK_SIZE * HEADS.kv * HEADS.size)
    # A prefill, a mixed step, then a decode; the longest context stays in one block, so the tables stay the same.
    steps = [[9000, 1, 700, 33], [1, 300, 1, 17], [1, 1, 1, 1]]
    if not ON_GPU:
        first_block, steps = 3, [[20, 1], [1, 1]]

    def run(kernels):
        scales = torch.full((2, HEADS.kv), 0.5, device=device) if fp8 else None
        cache, contexts, outputs = None, [0] * len(steps[0]), []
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


def both_engines(folder, name, form, ask, **flags):
    options = dummy_models.save(folder, name, form, "shallow" if ON_GPU else "tiny") | flags
    options |= {"max_model_len": 8192, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**30 if ON_GPU else 2**27}
    # The reference holds all of an image's attention scores, so none is larger than Pixtral's.
    options["max_image_edge"] = 1024 if ON_GPU else 32
    for kernels in ("triton", "reference"):
        with LLM(kernels=kernels, **options) as llm:
            yield ask(llm)
        torch.cuda.empty_cache()


def assert_same_replies(folder, name, form, **flags):
    sizes = [(1680, 2240), (640, 480), (480, 360)] if ON_GPU else [(48, 36)]
    conversations = [[user(noise(*size), "What is this?")] for size in sizes]
    ask = methodcaller("chat", conversations, traced(max_tokens=8 if ON_GPU else 2))
    dtype = flags.get("dtype", "bfloat16" if ON_GPU else "float16")
    assert_all_same(*both_engines(folder, name, form, ask, **flags), dtype)


def assert_near_on_average(folder, name, form):
    """For where a last bit may move a single logprob far, as by flipping the rounding of an FP8 input."""
    tokens = list(range(2000, 2600) if ON_GPU else range(1000, 1020))

    def logprobs(llm):
        [output] = llm.generate({"prompt_token_ids": tokens}, traced(max_tokens=1, prompt_logprobs=0))
        return torch.tensor([at[token].logprob for token, at in zip(tokens, output.prompt_logprobs, strict=True) if at])

    ours, theirs = both_engines(folder, name, form, logprobs)
    # Unrelated logprobs would differ by more than their spread.
    assert (ours - theirs).abs().mean() < 0.3 * theirs.std()


@pytest.mark.parametrize("form", ["bf16", "int4", "awq", "gptq", "nvfp4"])
def test_pixtral(tmp_path, form):
    assert_same_replies(tmp_path, PIXTRAL, form)


def test_pixtral_in_fp8(tmp_path):
    assert_near_on_average(tmp_path, PIXTRAL, "fp8")


@pytest.mark.parametrize(("name", "form"), [*((name, "bf16") for name in STEADY), ("Qwen3-VL-8B", "awq")])
def test_a_family(tmp_path, name, form):
    assert_same_replies(tmp_path, name, form)


@pytest.mark.parametrize("name", SENSITIVE)
def test_a_family_in_float32(tmp_path, name):
    assert_same_replies(tmp_path, name, "bf16", dtype="float32")


@pytest.mark.parametrize(("name", "form"), [*((name, "bf16") for name in SENSITIVE), *WITH_EXPERTS.items()])
def test_a_family_on_average(tmp_path, name, form):
    assert_near_on_average(tmp_path, name, form)
