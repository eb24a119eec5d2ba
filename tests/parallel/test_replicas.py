"""Replicas in real processes."""

import asyncio
import logging
import os
import shutil
import signal

import pytest

from tests.support.drafts import predicting
from tests.support.photos import noise, user
from tests.support.processes import ENGINE, assert_gone, descendants_of, running, wait_until
from tests.support.same import assert_all_same, traced
from vlm import LLM, AsyncLLM, SamplingParams
from vlm.errors import ConfigError, EngineError

pytestmark = pytest.mark.slow

CONVERSATIONS = [
    [user(noise(100, 70), "What is this?")],
    [user("Compare ", noise(33, 120, 1), noise(64, 64, 2))],
    [user("No image at all.")],
    *[[user(noise(64, 64, 3), "And this?")]] * 4,
]
SETTINGS = [traced(), traced(temperature=0.9, seed=5, n=2), traced(prompt_logprobs=1), *[traced(temperature=1.5)] * 4]
ENDLESS = SamplingParams(n=128, ignore_eos=True)


def engines_since(before):
    return [pid for pid in running(ENGINE, os.getpid()) if pid not in before]


@pytest.fixture(scope="module")
def one_replica(tiny_pixtral):
    with LLM(tiny_pixtral, seed=3) as llm:
        return llm.chat(CONVERSATIONS, SETTINGS)


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_replicas_tokens_greedy_seeded_and_unseeded(tiny_pixtral, one_replica, ranks, caplog):
    before = descendants_of(os.getpid())
    caplog.set_level(logging.INFO, "vlm")
    with LLM(tiny_pixtral, seed=3, data_parallel_size=2, tensor_parallel_size=ranks) as llm:
        outputs = llm.chat(CONVERSATIONS, predicting(SETTINGS, one_replica))
        processes = descendants_of(os.getpid()) - before
    assert_all_same(outputs, one_replica)
    assert all(output.outputs[-1].accepted_prediction_tokens > 10 for output in outputs)
    assert len({tuple(output.outputs[0].token_ids) for output in outputs[3:]}) == 4
    assert caplog.text.count("Kernels:") == 2
    assert "failed" not in caplog.text
    assert_gone(processes)


def test_follow_ups_find_their_prefix_and_a_list_outlives_a_replica(tiny_pixtral, caplog):
    before = descendants_of(os.getpid())
    chats = [[user(noise(128, 96, seed), "What is this?")] for seed in range(4)]
    with LLM(tiny_pixtral, data_parallel_size=2) as llm:
        first = llm.chat(chats, traced(4))
        for index in (1, 3, 0, 2):  # an order in which taking turns would miss
            [output] = llm.chat([*chats[index], {"role": "assistant", "content": "Noise."}, user("Why?")], traced(4))
            assert output.num_cached_tokens > len(first[index].prompt_token_ids) - 20

        os.kill(engines_since(before)[0], signal.SIGKILL)
        wait_until(lambda: "1 of 2 replicas left" in caplog.text)
        assert_all_same(llm.chat(chats, traced(4)), first)

        os.kill(engines_since(before)[-1], signal.SIGKILL)
        with pytest.raises(EngineError, match="killed by signal 9"):
            llm.chat(chats, traced(4))


def test_a_dead_replica_fails_only_its_own_requests(tiny_llama):
    async def main(llm):
        replies = [llm.generate(prompt, ENDLESS) for prompt in ("one", "two")]
        for reply in replies:
            await reply.start()
        os.kill(engines_since(before)[1], signal.SIGKILL)
        with pytest.raises(EngineError, match=r"replica 1.*killed by signal 9"):
            await replies[1]
        replies[0].abort()
        assert "abort" in {choice.finish_reason for choice in (await replies[0]).outputs}
        outputs = await asyncio.gather(*(llm.generate("three", traced(4)) for _ in range(4)))
        assert [len(output.outputs[0].token_ids) for output in outputs] == [4] * 4
        assert llm.error is None

        await (last := llm.generate("four", ENDLESS)).start()
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            await last

    before = descendants_of(os.getpid())
    with AsyncLLM(tiny_llama, data_parallel_size=2, max_num_seqs=1) as llm:
        asyncio.run(asyncio.wait_for(main(llm), 180))
    assert not engines_since(before)


def test_a_replica_that_cannot_load_fails_the_start(tiny_llama, tmp_path):
    before = descendants_of(os.getpid())
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        LLM(folder, data_parallel_size=2)
    assert not engines_since(before)
