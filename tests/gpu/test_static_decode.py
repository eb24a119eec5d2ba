"""What a GPU's engine does differently gives the same replies: padded buckets, and two steps in flight."""

import pytest

from tests.support.drafts import assert_some_accepted_and_some_rejected, predicting
from tests.support.families import FAMILIES, full_only, takes_images
from tests.support.photos import noise, user
from tests.support.qwen import save_qwen3_vl
from tests.support.same import TOLERANCE, assert_all_same, traced
from vlm import LLM, StructuredOutputsParams
from vlm.engine.executor.executor import LocalExecutor
from vlm.engine.speculation.costs import RowCosts
from vlm.engine.worker.padded import CapturedSteps, PaddedDecode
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
    """Runs the reference kernels in a GPU's shapes. Lists the tokens added to each decode step, and to each other."""
    added, run, run_chunks = {"decode": [], "chunks": []}, PaddedDecode.__call__, CapturedSteps.chunks

    def checked(self, rows):
        batch, filled, scratch = self._batches.paged, self._filled, self._pools.blocks
        assert (batch.slots[:filled] // OPTIONS["block_size"] < scratch).all()
        assert (batch.slots[filled:] // OPTIONS["block_size"] == scratch).all()
        assert (batch.block_tables[filled:, 0] == scratch).all()
        assert (batch.context_lengths[filled:] == 1).all()
        added["decode"] += [rows - filled] * bool(filled)
        return run(self, rows)

    def never_eager(self, step, *rest):
        output = run_chunks(self, step, *rest)
        assert output is not None or step.scores
        added["chunks"].append(-len(step.token_ids) % 16)
        return output

    def run_first(device, step, shapes):
        """A capture runs each shape before anything has been filled."""
        for shape in shapes:
            step(shape)
        return step

    monkeypatch.setattr(ReferenceKernels, "fits_graphs", True)
    monkeypatch.setattr(graphs, "capture_shapes", run_first)
    monkeypatch.setattr(PaddedDecode, "__call__", checked)
    monkeypatch.setattr(CapturedSteps, "chunks", never_eager)
    return added


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_padded_steps_equal_eager_ones(model_and_replies, paddings, monkeypatch, steps_in_flight):
    model, expected = model_and_replies
    monkeypatch.setattr(LocalExecutor, "max_in_flight", steps_in_flight)
    with LLM(model, **OPTIONS) as llm:
        assert_all_same(llm.chat(CONVERSATIONS, SETTINGS), expected)
    assert max(paddings["decode"]) > 0 < max(paddings["chunks"])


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
    assert max(paddings["decode"]) > 0 < max(paddings["chunks"])


@pytest.mark.parametrize("family", ["gemma4_moe", *(full_only(name) for name in FAMILIES if name != "gemma4_moe")])
def test_padded_chunks_equal_eager_ones(saved, family, paddings):
    """Gemma 4's mixture has windows, experts, and image tokens that see each other."""
    images = takes_images(saved(family))
    chats = [[user(*[noise(40, 50, index)] * (images and index != 1), "What is it? " * index)] for index in (4, 1, 9)]
    settings = [traced(4), traced(3, prompt_logprobs=1), traced(2)]
    with LLM(saved(family), enforce_eager=True, **OPTIONS) as llm:
        expected = llm.chat(chats, settings)
    with LLM(saved(family), **OPTIONS | {"speculation": False}) as llm:
        actual = llm.chat(chats, settings)
    assert_all_same(actual, expected)
    scores = [
        [
            each[token].logprob
            for token, each in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        ]
        for output in (actual[1], expected[1])
    ]
    assert scores[0] == pytest.approx(scores[1], abs=TOLERANCE["float32"])
    assert max(paddings["chunks"]) > 0


@pytest.mark.parametrize(("tokens", "sequences"), [(1, 2), (40, 7), (700, 33), (8192, 257)])
def test_a_shape_holds_every_step_within_the_limits(tokens, sequences):
    shapes = graphs.chunk_shapes(tokens, sequences)
    assert all(shape.tokens > shape.sequences for shape in shapes)
    assert min(tokens, 2048) <= shapes[-1].tokens < tokens + 128
    assert shapes[-1].sequences == sequences


@pytest.mark.parametrize("batch_rows", [1, 3, 8, 100, 256, 1000])
def test_buckets_rise_to_the_number_of_batch_rows(batch_rows):
    sizes = graphs.buckets(batch_rows)
    assert sizes == sorted(set(sizes))
    assert (sizes[0], sizes[-1]) == (1, batch_rows)
