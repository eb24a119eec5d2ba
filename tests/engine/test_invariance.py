"""A reply depends on its request alone: not on batch-mates, chunks, caches or preemption."""

import pytest
import torch
from PIL import Image

from tests.support.photos import noise, user
from tests.support.same import assert_all_same, assert_same, traced
from vlm import LLM
from vlm.engine.executor.executor import LocalExecutor
from vlm.engine.scheduler.scheduler import Scheduler
from vlm.engine.worker.runner import Runner

SHARED = noise(100, 70)
CONVERSATIONS = [
    [user(SHARED, "What is this?")],
    [user("Compare ", noise(33, 120, 1), " and ", SHARED, noise(17, 17, 2))],
    [user("No image at all.")],
    [user(SHARED, "What is this? Say more.")],
    [user(noise(64, 64, 3), noise(64, 64, 3))],
]
SETTINGS = [
    traced(24),
    traced(24, temperature=1, seed=1),
    traced(24, temperature=0.8, seed=2, top_p=0.9, frequency_penalty=0.7, repetition_penalty=1.2),
    traced(24, temperature=1, seed=3, n=3, top_k=20),
    traced(24),
]
SMALL_POOL = {"block_size": 4, "num_gpu_blocks_override": 52, "max_model_len": "auto"}


@pytest.fixture(scope="module")
def alone(tiny_vision_model):
    plain = {"enable_prefix_caching": False, "mm_encoder_cache_gb": 0, "max_num_seqs": 1, "enforce_eager": True}
    with LLM(tiny_vision_model, **plain) as llm:
        return llm.chat(CONVERSATIONS, SETTINGS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 7, "block_size": 3},
        {"step_pixels": 1},
        {"mm_encoder_cache_gb": 0, "max_num_batched_tokens": 11},
    ],
    ids=str,
)
def test_batches_chunks_and_cache_hits(tiny_vision_model, alone, monkeypatch, options):
    options = dict(options)
    if pixels := options.pop("step_pixels", None):  # a tiny model's tiles never fill the real budget
        monkeypatch.setattr("vlm.engine.scheduler.budgets.step_budgets", lambda *_, on_cpu: (512, pixels))
    with LLM(tiny_vision_model, **options) as llm:
        cold, warm = llm.chat(CONVERSATIONS, SETTINGS), llm.chat(CONVERSATIONS, SETTINGS)
    assert_all_same(cold, alone)
    assert_all_same(warm, alone)
    assert warm[1].num_cached_tokens > len(warm[1].prompt_token_ids) - 17


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("caching", [True, False])
def test_preemption(tiny_vision_model, alone, monkeypatch, caching, steps_in_flight):
    schedulers, schedule = set(), Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda self: schedulers.add(self) or schedule(self))
    monkeypatch.setattr(LocalExecutor, "max_in_flight", steps_in_flight)
    with LLM(tiny_vision_model, enable_prefix_caching=caching, **SMALL_POOL) as llm:
        assert_all_same(llm.chat(CONVERSATIONS * 2, SETTINGS * 2), alone * 2)
    assert schedulers.pop().preemptions > 0


def test_a_cache_hit_may_end_at_any_offset_in_an_image(tiny_pixtral):
    conversation = [user(noise(48, 48), "Hm?")]
    with LLM(tiny_pixtral) as llm:
        [cold] = llm.chat(conversation, traced(2))
    length = len(cold.prompt_token_ids)
    for hit in range(length // 2 + 1, length):
        with LLM(tiny_pixtral, block_size=hit, mm_encoder_cache_gb=0) as llm:
            [warm] = [llm.chat(conversation, traced(2))[0] for _ in range(2)][1:]
        assert warm.num_cached_tokens == hit
        assert_same(warm, cold)


def test_only_the_same_image_reuses_blocks(tiny_vision_model):
    chats = [[user(Image.new("RGB", (96, 96), colour), "What colour?")] for colour in ("red", "blue", "red")]
    with LLM(tiny_vision_model) as llm:
        outputs = [llm.chat(chat, traced(8))[0] for chat in chats]
    with LLM(tiny_vision_model, enable_prefix_caching=False) as llm:
        assert_all_same(outputs, llm.chat(chats, traced(8)))
    assert [output.num_cached_tokens > 0 for output in outputs] == [False, False, True]


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_fresh_memory_may_hold_anything(tiny_vision_model, alone, monkeypatch, kernels):
    build = Runner.__init__

    def poisoned(self, *arguments, **options):
        build(self, *arguments, **options)
        for cache in self._caches:
            cache.keys.fill_(torch.nan)
            cache.values.fill_(torch.nan)

    monkeypatch.setattr(Runner, "__init__", poisoned)
    with LLM(tiny_vision_model, kernels=kernels, device="cpu", num_gpu_blocks_override=128) as llm:
        assert_all_same(llm.chat(CONVERSATIONS, SETTINGS), alone)
