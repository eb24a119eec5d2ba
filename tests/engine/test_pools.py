"""The memory that windows and recurrent states take in a running engine, against what `vlm plan` says."""

import json

import pytest
import torch

from tests.support.drafts import assert_some_accepted_and_some_rejected, predicting
from tests.support.families import full_only
from tests.support.same import assert_all_same, traced
from vlm import LLM
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import forecast
from vlm.engine.worker.runner import Runner
from vlm.text.sandwich import SandwichLayer
from vlm.text.state import SharedKV

either_kind = pytest.mark.parametrize("family", ["qwen3_5", "gemma4_text"])


@pytest.fixture
def tensors(monkeypatch):
    """All of the latest engine's pools, which start full of NaN."""
    held, build = [], Runner.__init__

    def poisoned(self, *arguments, **options):
        build(self, *arguments, **options)
        parts = ([cache] if isinstance(cache, torch.Tensor) else [cache.keys, cache.values] for cache in self._caches)
        held[:] = [tensor.fill_(torch.nan) for pair in parts for tensor in pair]

    monkeypatch.setattr(Runner, "__init__", poisoned)
    return held


@either_kind
def test_the_pools_fill_the_bytes_given_and_may_start_with_anything(saved, family, tensors):
    options = {"device": "cpu", "kv_cache_memory_bytes": 2**25, "max_model_len": 512, "max_num_batched_tokens": 32}
    prompts = ["What is in this picture? " * 5, "Hi"]
    with LLM(saved(family), **options) as llm:
        held = sum(tensor.nbytes for tensor in tensors)
        outputs = llm.generate(prompts, traced(20))
    with LLM(saved(family), **options | {"max_num_batched_tokens": 512}, enforce_eager=True, speculation=False) as llm:
        for tensor in tensors:
            tensor.numpy().fill(0)
        assert_all_same(llm.generate(prompts, traced(20)), outputs)
    [rank] = forecast(EngineConfig(model=saved(family), **options)).capacity.ranks
    assert 0.98 * 2**25 < held == rank.kv_bytes + rank.state_bytes <= 2**25


@either_kind
@pytest.mark.usefixtures("every_draft")
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, id="alone"),
        full_only({"enforce_eager": True}, id="eager"),
        full_only({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, id="tp2pp2"),
    ],
)
def test_a_reply_with_rejected_drafts_can_be_continued_from_the_cache(saved, family, layout):
    prompts, settings = ["What is in this picture? " * 3, "Hi"], [traced(40)] * 2
    with LLM(saved(family), device="cpu", speculation=False, enable_prefix_caching=False) as llm:
        replies = llm.generate(prompts, settings)
        turns = [{"prompt_token_ids": [*each.prompt_token_ids, *each.outputs[0].token_ids, 60]} for each in replies]
        expected = llm.generate(turns, traced(4))
    with LLM(saved(family), device="cpu", block_size=4, **layout) as llm:
        assert_all_same(llm.generate(prompts, predicting(settings, replies)), replies)
        assert_some_accepted_and_some_rejected(llm)
        outputs = llm.generate(turns, traced(4))
    assert_all_same(outputs, expected)
    assert all(len(output.prompt_token_ids) - output.num_cached_tokens < 12 for output in outputs)


def plan(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return forecast(EngineConfig(model=str(folder), dtype="bfloat16", load_format="dummy", **options), 80 * 2**30)


def test_states_are_divided_by_head_and_by_stage(tmp_path):
    """The default config has 24 delta-nets, each with 32 matrices and the last three inputs of its convolution."""
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    result = plan(tmp_path, {"model_type": "qwen3_5_text"}, **layout)
    states, ranks = result.capacity.states, result.capacity.ranks
    assert sum(rank.state_bytes for rank in ranks) == states * 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert ranks[0].state_bytes == ranks[1].state_bytes
    assert f"Recurrent states: {states:,}, for up to 256 sequences at once." in result.text()


def test_a_long_context_costs_only_the_full_layers(tmp_path):
    """With KV for every token in all 62 layers, this context alone would take 62 GiB."""
    sizes = {"num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504, "head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16, "sliding_window": 1024}
    result = plan(tmp_path, {"model_type": "gemma3_text", "max_position_embeddings": 2**17} | sizes | heads)
    capacity, block_bytes = result.capacity, 2 * 16 * 128 * 16 * 2
    assert result.fits and capacity.requests >= 1
    assert capacity.ranks[0].kv_bytes == block_bytes * (10 * capacity.blocks + 52 * capacity.window_blocks)


def test_layers_that_only_read_kv_skip_the_prompt_and_change_no_answer(saved, monkeypatch):
    rows, run = [], SandwichLayer.__call__

    def counted(self, residual, *context):
        rows.extend([len(residual.base)] * isinstance(self.state, SharedKV))
        return run(self, residual, *context)

    monkeypatch.setattr(SandwichLayer, "__call__", counted)
    prompts = ["What is in this picture? " * 5, "Hi there"]
    with LLM(saved("gemma4_text"), max_num_batched_tokens=32, enable_prefix_caching=False, device="cpu") as llm:
        outputs = llm.generate(prompts, traced(1))
        assert sum(rows) == 2 * len(prompts)
        assert_all_same(llm.generate(prompts, traced(1, prompt_logprobs=0)), outputs)
        assert max(rows) == 32
