"""Drafts save steps, and change no reply."""

import math
import random

import pytest

from tests.support.documents import LETTER, pdf
from tests.support.drafts import assert_some_accepted_and_some_rejected, engine_of, predicting, spoiled
from tests.support.photos import noise, user
from tests.support.same import assert_all_same, traced
from vlm import LLM, ConfigError, RequestError, SamplingParams, StructuredOutputsParams
from vlm.config import EngineConfig
from vlm.engine.executor.executor import LocalExecutor
from vlm.engine.speculation.costs import RowCosts
from vlm.engine.speculation.lookup import ContextLookup
from vlm.kernels.cpu import choose_isa
from vlm.kernels.reference import ReferenceKernels
from vlm.text.decoder import Decoder

pytestmark = pytest.mark.usefixtures("every_draft")

SCHEMA = {
    "type": "object",
    "properties": {"0123456789": {"type": "boolean"}, "weather": {"type": "string", "maxLength": 9}},
    "required": ["0123456789", "weather"],
}
SETTINGS = [
    traced(40),
    traced(40, temperature=1, seed=1, logprobs=3, prompt_logprobs=1),
    traced(40, temperature=0.8, seed=2, top_p=0.9, frequency_penalty=0.7, presence_penalty=0.3, repetition_penalty=1.2),
    traced(40, temperature=0.3, seed=3, n=3, top_k=20),
    traced(40, frequency_penalty=0.4, logit_bias={60: 5, 61: 5, 62: 5}),  # it repeats, until the penalty tells
    traced(40, ignore_eos=False, min_tokens=21, logit_bias={2: 100}),
    traced(40, temperature=1, seed=4, min_tokens=9, stop_token_ids=range(100, 130)),
    traced(40, temperature=1, seed=5, min_tokens=9, stop=list("aeiou")),
    traced(60, temperature=1, seed=6, n=2, ignore_eos=False, structured_outputs=StructuredOutputsParams(json=SCHEMA)),
    traced(40, ignore_eos=False, frequency_penalty=1, structured_outputs=StructuredOutputsParams(regex="(1[a-c]23)+")),
]
CONVERSATIONS = [[user(noise(40, 30 + index, index), "What? " * index)] for index in range(len(SETTINGS))]
PROMPT = {"prompt_token_ids": list(range(20, 40))}
LONG = {"max_tokens": 100, "temperature": 3, "seed": 7, "logprobs": None}


def assert_same_replies(actual, expected):
    assert_all_same(actual, expected)
    ends = [
        [(choice.text, choice.finish_reason, choice.stop_reason) for output in outputs for choice in output.outputs]
        for outputs in (actual, expected)
    ]
    assert ends[0] == ends[1]


@pytest.fixture(scope="module")
def plain(tiny_pixtral):
    with LLM(tiny_pixtral, speculation=False) as llm:
        outputs = llm.chat(CONVERSATIONS, SETTINGS)
        assert engine_of(llm).drafter.draft_tokens == 0
    return outputs


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def reply(llm):
    return llm.generate(PROMPT, traced(**LONG))[0].outputs[0].token_ids


@pytest.fixture
def plans(monkeypatch):
    seen, execute = [], LocalExecutor.execute
    monkeypatch.setattr(LocalExecutor, "execute", lambda self, plan: seen.append(plan) or execute(self, plan))
    return seen


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_seqs": 1},
        {"max_num_batched_tokens": 17, "enforce_eager": True},
        {"block_size": 4, "num_gpu_blocks_override": 52, "max_model_len": "auto"},
        {"kernels": "reference", "device": "cpu", "max_num_seqs": 4},
    ],
    ids=["together", "alone", "few tokens", "preempted", "padded as on a GPU"],
)
def test_every_kind_of_request_gives_its_plain_reply(tiny_pixtral, plain, monkeypatch, options, steps_in_flight):
    monkeypatch.setattr(LocalExecutor, "max_in_flight", steps_in_flight)
    monkeypatch.setattr(ReferenceKernels, "fits_graphs", True)
    with LLM(tiny_pixtral, **options) as llm:
        assert_same_replies(llm.chat(CONVERSATIONS, predicting(SETTINGS, plain, steps_in_flight)), plain)
        assert_some_accepted_and_some_rejected(llm)
        scheduler = engine_of(llm).scheduler
        assert (scheduler.preemptions > 0) == ("block_size" in options)


def test_the_prefix_cache_holds_the_reply_and_no_rejected_draft(tiny_llama, reply):
    prediction = spoiled(reply)
    replied, predicted = ({"prompt_token_ids": PROMPT["prompt_token_ids"] + ids} for ids in (reply, prediction))
    with LLM(tiny_llama, speculation=False, enable_prefix_caching=False) as llm:
        expected = llm.generate([replied, predicted], traced(4))
    with LLM(tiny_llama, block_size=2) as llm:
        llm.generate(PROMPT, traced(**LONG, prediction=prediction))
        assert_some_accepted_and_some_rejected(llm)
        outputs = llm.generate([replied, predicted], traced(4))
    assert_all_same(outputs, expected)
    agreed = next(index for index, pair in enumerate(zip(reply, prediction, strict=False)) if pair[0] != pair[1])
    assert [output.num_cached_tokens for output in outputs] == [118, (20 + agreed) // 2 * 2]


OTHER = [14, 15, 16, 17, 18, 19]


@pytest.mark.parametrize(
    ("edit", "accepted", "most_steps"),
    [
        (lambda ids: ids, 100, 8),
        (lambda ids: ids[:50] + OTHER[:1] + ids[51:], 99, 10),
        (lambda ids: ids[:50] + OTHER + ids[50:], 99, 10),
        (lambda ids: ids[:50] + ids[56:], 93, 17),
        (lambda ids: OTHER * 200 + ids + OTHER, 98, 11),
        (lambda ids: ids[50:] + ids[:50], 96, 14),
        (lambda ids: OTHER[:1], 0, 100),
    ],
    ids=["right", "one wrong", "some extra", "some missing", "in a long text", "halves swapped", "unrelated"],
)
def test_a_prediction_is_found_again_after_a_difference(llm, reply, plans, edit, accepted, most_steps):
    [choice] = llm.generate(PROMPT, traced(**LONG, prediction=edit(reply)))[0].outputs
    assert choice.token_ids == reply
    assert choice.accepted_prediction_tokens == accepted
    assert choice.rejected_prediction_tokens == len(edit(reply)) - accepted
    assert len(plans) <= most_steps


def test_a_pdfs_text_layer_is_its_draft_and_changes_nothing(tiny_pixtral, plans):
    def ask(hidden_text, **settings):
        def draw(canvas):
            line = canvas.beginText(10, 400)
            line.setFont("Helvetica", 4), line.setTextRenderMode(3), line.textOut(hidden_text)  # as OCR leaves it
            canvas.drawText(line)

        plans.clear()
        content = [{"type": "image", "image": pdf((LETTER, draw))}]
        params = traced(100, temperature=9, seed=1, logit_bias=dict.fromkeys(symbols, 100), top_k=20, **settings)
        return llm.chat([{"role": "user", "content": content}], params)[0], len(plans)

    with LLM(tiny_pixtral, enable_prefix_caching=False) as llm:
        symbols = llm.get_tokenizer().convert_tokens_to_ids(list("0123456789BCFGHJKLMN"))
        scan, scan_steps = ask("")
        drafted, drafted_steps = ask(scan.outputs[0].text)
        overruled, overruled_steps = ask(scan.outputs[0].text, prediction="???")
    assert_all_same([drafted, overruled], [scan, scan])
    assert drafted_steps <= 10 and min(scan_steps, overruled_steps) > 80
    assert (drafted.outputs[0].accepted_prediction_tokens, drafted.outputs[0].rejected_prediction_tokens) == (0, 0)
    assert overruled.outputs[0].rejected_prediction_tokens == 3


def test_markup_is_drafted_around_numbers_that_never_repeat():
    tokens, lookup = [], ContextLookup("", range(2, 9))
    for number in range(100, 130):
        tokens += [1, 2, 3, number]
        lookup.catch_up(tokens)
    assert lookup.guess(15).tokens == [1, 2, 3]


def test_a_large_batch_takes_turns_to_search_and_keeps_drafting_what_copies(tiny_pixtral, monkeypatch):
    searches, catch_up = [], ContextLookup.catch_up
    monkeypatch.setattr(ContextLookup, "catch_up", lambda *a, **k: (searches.append(1), catch_up(*a, **k)))
    free = [traced(40, temperature=100, seed=seed, logprobs=None) for seed in range(63)]
    with LLM(tiny_pixtral) as llm:
        *_, copier = llm.generate([PROMPT] * 64, [*free, traced(40, logit_bias={60: 100})])
        assert sum(engine_of(llm).drafter.accepted) > 20
    assert copier.outputs[0].token_ids == [60] * 40 and len(searches) < 64 * 40 / 2


def test_a_predicted_token_counts_once(llm):
    [choice] = llm.generate(PROMPT, traced(30, logit_bias={60: 100}, prediction=[60] * 5))[0].outputs
    assert (choice.accepted_prediction_tokens, choice.rejected_prediction_tokens) == (5, 0)


def test_a_reply_that_repeats_itself_needs_no_prediction(llm, plans):
    [choice] = llm.generate(PROMPT, traced(100, logit_bias={60: 100}))[0].outputs
    assert choice.token_ids == [60] * 100
    assert len(plans) < 20


def test_drafts_are_copied_from_the_prompt(llm, plans):
    llm.generate({"prompt_token_ids": [59, 60, 61, 62, 63, 59]}, traced(4, logit_bias={60: 100}))
    assert next(plan.drafts for plan in plans if plan.drafts) == {0: [61]}


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_text_that_a_grammar_forces_takes_few_steps(llm, plans, monkeypatch, steps_in_flight):
    monkeypatch.setattr(engine_of(llm)._executor, "max_in_flight", steps_in_flight)
    text = "".join(random.Random(0).sample("0123456789!#$%&*+-/<=>@^_~|BCFGHJKLMNOPQ", 40))
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=[text]))
    assert llm.generate(PROMPT, params)[0].outputs[0].text == text
    assert len(plans) <= 8


@pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")
def test_steps_with_drafts_are_replayed(llm, reply, plans, monkeypatch):
    params, eager, run = traced(**LONG, prediction=spoiled(reply)), [], Decoder.__call__
    llm.generate(PROMPT, params)
    monkeypatch.setattr(Decoder, "__call__", lambda *given: eager.append(1) or run(*given))
    llm.generate(PROMPT, params)
    assert any(plan.drafts for plan in plans) and len(eager) == 1  # the prompt


def test_speculative_config_bounds_the_drafts(tiny_llama, reply, plans):
    tuning = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1, "disable_by_batch_size": 2}
    with LLM(tiny_llama, speculative_config=tuning) as llm:
        llm.generate([PROMPT] * 3, [traced(**LONG | {"max_tokens": n}, prediction=reply) for n in (20, 60, 60)])
    assert {len(plan.counts) for plan in plans if plan.drafts} <= {1, 2} < {len(plan.counts) for plan in plans} | {1}
    assert max(len(draft) for plan in plans for draft in plan.drafts.values()) == 3


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"method": "eagle3", "model": "some/head"}, "'eagle3' is not supported"),
        ({"model": "some/draft-model"}, "'some/draft-model' is not supported"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"draft_tensor_parallel_size": 1}, "draft_tensor_parallel_size"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 4}, r"prompt_lookup_min \(5\) is above"),
    ],
)
def test_other_speculative_configs_are_refused_by_name(tuning, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig.from_options(model="m", speculative_config=tuning)


def test_tuning_is_refused_when_speculation_is_off():
    with pytest.raises(ConfigError, match="turned off"):
        EngineConfig.from_options(model="m", speculation=False, speculative_config={"num_speculative_tokens": 3})


@pytest.mark.parametrize(
    "prediction",
    [5, b"text", {"content": "text"}, ["text"], [10**6], [-1], "\ud800", "é" * 2**17 + ".", range(2**18 + 1)],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_prediction_is_refused(llm, prediction):
    with pytest.raises(RequestError) as caught:
        llm.generate(PROMPT, SamplingParams(prediction=prediction))
    assert caught.value.param == "prediction"


MACHINES = {
    "16 rows for one": lambda rows: math.ceil(rows / 16) + 0.01 * rows,
    "4 rows for one": lambda rows: max(1, rows / 4) + 0.01 * rows,
    "no row is free": lambda rows: rows,
}


@pytest.mark.parametrize("sequences", [1, 16])
@pytest.mark.parametrize("machine", MACHINES)
def test_the_number_of_drafts_suits_the_machine(monkeypatch, machine, sequences):
    """Against the best choice that full knowledge allows, with noisy times that slowly double."""
    monkeypatch.undo()
    costs, seconds, rng, speeds, best_speeds = RowCosts(64), MACHINES[machine], random.Random(0), [], []
    for step in range(1500):
        hit_rate = rng.choice([0.3, 0.3, 0.6, 0.9])
        chances = [hit_rate**place for place in range(1, 16) if hit_rate**place > 0.1]
        count = costs.worthwhile(sequences, chances)
        options = [(sequences + sum(chances[:n])) / seconds(sequences + n) for n in range(len(chances) + 1)]
        speeds.append(options[count])
        best_speeds.append(max(options))
        costs.record(sequences, sequences + count, seconds(sequences + count) * rng.gauss(1, 0.03) * (1 + step / 1500))
    assert sum(speeds[500:]) > 0.96 * sum(best_speeds[500:])
