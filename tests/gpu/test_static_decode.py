"""What a GPU's engine does differently gives the same replies: padded buckets, and two steps in flight."""

import pytest
import torch

from tests.support.drafts import assert_some_accepted_and_some_rejected, predicting
from tests.support.photos import noise, user
from tests.support.qwen import save_qwen3_vl
from tests.support.same import assert_all_same, traced
from vlm import LLM, StructuredOutputsParams
from vlm.engine.executor.executor import LocalExecutor
from vlm.engine.speculation.costs import RowCosts
from vlm.engine.worker.runner import PaddedDecode
from vlm.kernels import graphs
from vlm.kernels.reference import ReferenceKernels

CONVERSATIONS = [[user(noise(40 + 9 * index, 50, index), "What?" * index)] for index in range(6)] + [[user("Hi")]]
# They end at different times, so batches shrink, and freed blocks pass to the sequences that waited.
SETTINGS = [
    traced(3),
    traced(14, temperature=1, seed=1, logprobs=3),
    traced(6, temperature=0.8, seed=2, frequency_penalty=0.7, repetition_penalty=1.2),
    traced(12, min_tokens=4, logit_bias={40: 2}),
    traced(2),
    traced(9, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="[a-z]{40}")),
    traced(5),
]
OPTIONS = {"device": "cpu", "kernels": "reference", "max_num_seqs": 6, "block_size": 4, "max_num_batched_tokens": 40}


@pytest.fixture(scope="module", params=["pixtral", "qwen3_vl"])
def model_and_replies(request, tiny_pixtral, tmp_path_factory):
    model = tiny_pixtral if request.param == "pixtral" else save_qwen3_vl(tmp_path_factory.mktemp("qwen"))
    with LLM(model, enforce_eager=True, **OPTIONS) as llm:
        return model, llm.chat(CONVERSATIONS, SETTINGS)


@pytest.fixture
def paddings(monkeypatch):
    """Runs the reference kernels in buckets, and lists how many rows were added to each step."""
    added, run = [], PaddedDecode.__call__

    def checked(self, rows):
        batch, filled, scratch = self._batches.paged, self._filled, self._pools.blocks
        assert (batch.slots[:filled] // OPTIONS["block_size"] < scratch).all()
        assert (batch.slots[filled:] // OPTIONS["block_size"] == scratch).all()
        assert (batch.block_tables[filled:, 0] == scratch).all()
        assert (batch.context_lengths[filled:] == 1).all()
        added.append(rows - filled)
        return run(self, rows)

    monkeypatch.setattr(ReferenceKernels, "capture", lambda self, *given: graphs.capture(torch.device("cpu"), *given))
    monkeypatch.setattr(PaddedDecode, "__call__", checked)
    return added


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_padded_steps_equal_eager_ones(model_and_replies, paddings, monkeypatch, steps_in_flight):
    model, expected = model_and_replies
    monkeypatch.setattr(LocalExecutor, "max_in_flight", steps_in_flight)
    with LLM(model, **OPTIONS) as llm:
        assert_all_same(llm.chat(CONVERSATIONS, SETTINGS), expected)
    assert max(paddings) > 0


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_small"])
def test_padding_and_drafts_leave_windows_and_states_alone(saved, family, paddings, monkeypatch):
    chats, settings = [[user("What is it? " * index)] for index in range(1, 6)], SETTINGS[:5]
    with LLM(saved(family), enforce_eager=True, speculation=False, **OPTIONS) as llm:
        expected = llm.chat(chats, settings)
    monkeypatch.setattr(LocalExecutor, "max_in_flight", 2)
    monkeypatch.setattr(RowCosts, "worthwhile", lambda self, sequences, chances: len(chances))
    with LLM(saved(family), **OPTIONS) as llm:
        assert_all_same(llm.chat(chats, settings), expected)
        assert_all_same(llm.chat(chats, predicting(settings, expected)), expected)
        assert_some_accepted_and_some_rejected(llm)
    assert max(paddings) > 0


@pytest.mark.parametrize("batch_rows", [1, 3, 8, 100, 256, 1000])
def test_buckets_rise_to_the_number_of_batch_rows(batch_rows):
    sizes = graphs.buckets(batch_rows)
    assert sizes == sorted(set(sizes))
    assert (sizes[0], sizes[-1]) == (1, batch_rows)
