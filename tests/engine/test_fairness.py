"""What one request may cost the others: their place, the step loop's time, and the engine's memory."""

import weakref

import pytest

from tests.support import checkpoints
from tests.support.photos import noise, user
from tests.support.same import TOLERANCE, assert_all_same, traced
from vlm import LLM, RequestError
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import forecast
from vlm.engine.client import InlineEngine
from vlm.engine.executor.executor import LocalExecutor
from vlm.engine.messages import Request
from vlm.engine.worker.runner import Runner
from vlm.kernels.cpu import choose_isa, memory
from vlm.models import resolve_model
from vlm.prompt import Prompt

needs_native = pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize(
    "scarce",
    [{"max_num_seqs": 1}, {"num_gpu_blocks_override": 5, "max_model_len": 80}],
    ids=["batch row", "KV blocks"],
)
def test_an_urgent_request_preempts_and_neither_answer_changes(tiny_llama, monkeypatch, scarce, steps_in_flight):
    monkeypatch.setattr(LocalExecutor, "max_in_flight", steps_in_flight)
    params = {"long": traced(40, temperature=1, seed=1, frequency_penalty=0.5), "urgent": traced(4)}
    prompts = {"long": list(range(20, 60)), "urgent": list(range(60, 100))}
    with LLM(tiny_llama, device="cpu") as llm:
        alone = {name: llm.generate({"prompt_token_ids": prompts[name]}, params[name])[0] for name in params}

    config, engine, updates = EngineConfig(model=tiny_llama, device="cpu", **scarce), InlineEngine(), []
    engine.load(config, resolve_model(config))
    engine.send(Request("long", Prompt(prompts["long"]), params["long"], priority=100))
    while len(updates) < 5:
        updates += engine.poll().tokens
    engine.send(Request("urgent", Prompt(prompts["urgent"]), params["urgent"], priority=-5))
    while len(updates) < 44:
        updates += engine.poll().tokens
    engine.close()

    assert [update.id for update in updates].index("urgent") <= 6
    assert engine.engine.scheduler.preemptions == 1
    for name, output in alone.items():
        assert [update.token_id for update in updates if update.id == name] == list(output.outputs[0].token_ids)


def test_a_prompt_is_scored_once_for_all_its_choices(tiny_llama, monkeypatch):
    prompt, scored, execute = {"prompt_token_ids": list(range(20, 90))}, [], LocalExecutor.execute

    def counting(self, plan):
        scored.extend(token for scoring in plan.scorings for token in scoring.next_tokens)
        execute(self, plan)

    with LLM(tiny_llama, max_num_batched_tokens=32) as llm:
        [one] = llm.generate(prompt, traced(3, prompt_logprobs=0))
        unscored = llm.generate(prompt, traced(3, n=4, temperature=1, seed=1))
        monkeypatch.setattr(LocalExecutor, "execute", counting)
        [four] = llm.generate(prompt, traced(3, n=4, temperature=1, seed=1, prompt_logprobs=0))
    assert scored == prompt["prompt_token_ids"][1:]
    assert_all_same([four], unscored)
    for token, ours, expected in zip(scored, four.prompt_logprobs[1:], one.prompt_logprobs[1:], strict=True):
        assert ours[token].logprob == pytest.approx(expected[token].logprob, abs=TOLERANCE["float32"])


def test_an_image_that_memory_cannot_hold_fails_alone(tiny_pixtral, monkeypatch):
    monkeypatch.setattr("vlm.engine.worker.device.available_memory", lambda: 200_000)
    with LLM(tiny_pixtral, device="cpu", num_gpu_blocks_override=16, max_model_len=256) as llm:
        with pytest.raises(RequestError, match=r"128x128 after resizing.*max_image_edge"):
            llm.chat([user(noise(128, 128))], traced(1))
        assert llm.chat([user(noise(64, 64))], traced(1))[0].finished


@needs_native
def test_the_activations_of_a_large_image_are_given_back(tiny_pixtral, monkeypatch):
    with LLM(tiny_pixtral, device="cpu", max_num_batched_tokens=1) as llm:
        blocks, new_block = [], memory._map

        def recording(size):
            blocks.append(weakref.ref(block := new_block(size)))
            return block

        monkeypatch.setattr(memory, "_map", recording)
        monkeypatch.setattr(memory, "_SMALL", 16 << 10)  # so that a tiny tower's are large
        monkeypatch.setattr(memory, "LARGE_BYTES", 0)
        llm.chat([user(noise(128, 128))], traced(1))
        assert blocks and not any(block() for block in blocks)


@needs_native
def test_a_padded_cache_stays_within_the_bytes_given(tmp_path, monkeypatch):
    caches, build = [], Runner.__init__

    def recording(self, *arguments, **options):
        build(self, *arguments, **options)
        caches.extend(self._caches)

    monkeypatch.setattr(Runner, "__init__", recording)
    folder = checkpoints.save_text_model(tmp_path, head_dim=20)  # every instruction set pads it
    options = {"device": "cpu", "kv_cache_memory_bytes": 2**20, "max_model_len": 64}
    LLM(folder, **options).close()
    held = sum(cache.keys.nbytes + cache.values.nbytes for cache in caches)
    assert 0.95 * 2**20 < held <= 2**20
    assert forecast(EngineConfig(model=folder, **options)).capacity.ranks[0].kv_bytes == held
