"""Sampling settings, against transformers' distribution for the same model."""

from collections import Counter

import pytest
import torch
import transformers
from scipy.stats import chisquare

from tests.support.oracle import Oracle
from tests.support.same import TOLERANCE, traced
from vlm import LLM, SamplingParams
from vlm.errors import RequestError

PROMPT = {"prompt_token_ids": [1, 40, 41, 42, 40, 77]}
IDS = PROMPT["prompt_token_ids"]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, max_logprobs=-1) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return Oracle(tiny_llama)


def reply(llm, params):
    return list(llm.generate(PROMPT, params)[0].outputs[0].token_ids)


@pytest.mark.parametrize(
    ("settings", "filters"),
    [
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.4}, [transformers.TopPLogitsWarper(0.4)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"top_k": 12, "top_p": 0.7}, [transformers.TopKLogitsWarper(12), transformers.TopPLogitsWarper(0.7)]),
    ],
)
def test_draws_follow_the_filtered_distribution(llm, oracle, settings, filters):
    scores = oracle.logprobs(IDS, [], {})[-1:] / 0.7
    expected = transformers.LogitsProcessorList(filters)(None, scores)[0].double().softmax(0)
    params = [SamplingParams(n=100, seed=seed, max_tokens=1, temperature=0.7, **settings) for seed in range(8)]
    drawn = Counter(choice.token_ids[0] for output in llm.generate([PROMPT] * 8, params) for choice in output.outputs)
    kept = expected.nonzero()[:, 0].tolist()
    assert set(drawn) == set(kept)
    assert chisquare([drawn[token] for token in kept], expected[kept] * 800).pvalue > 0.001


def test_a_seed_decides_the_reply_and_choices_differ(llm):
    first, again, other = llm.generate([PROMPT] * 3, [traced(temperature=1, seed=seed, n=2) for seed in (7, 7, -7)])
    tokens = [[tuple(choice.token_ids) for choice in output.outputs] for output in (first, again, other)]
    assert tokens[0] == tokens[1]
    assert len({*tokens[0], *tokens[2]}) == 4


def test_requests_without_a_seed_differ_but_follow_the_engines_seed(tiny_llama):
    def two_replies(seed):
        with LLM(tiny_llama, seed=seed) as llm:
            return [reply(llm, traced(temperature=1)) for _ in range(2)]

    first, second = two_replies(1)
    assert first != second
    assert two_replies(1) == [first, second] != two_replies(2)


def test_the_repetition_penalty_is_transformers(llm, oracle):
    options = {"do_sample": False, "repetition_penalty": 1.7, "max_new_tokens": 40, "eos_token_id": None}
    expected = oracle.model.generate(torch.tensor([IDS]), **options)[0, len(IDS) :].tolist()
    assert reply(llm, traced(40, repetition_penalty=1.7)) == expected != reply(llm, traced(40))


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.8), (-0.5, -0.3)])
def test_presence_and_frequency_penalties_count_the_reply_only(llm, oracle, presence, frequency):
    tokens = reply(llm, traced(60, presence_penalty=presence, frequency_penalty=frequency))
    logprobs = oracle.logprobs(IDS, tokens[:-1], {})[-60:]
    for position, token in enumerate(tokens):
        counts = torch.tensor(tokens[:position], dtype=torch.int64).bincount(minlength=logprobs.shape[1])
        assert token == (logprobs[position] - frequency * counts - presence * (counts > 0)).argmax()
    assert tokens != reply(llm, traced(60))


def test_logit_bias_forces_and_bans(llm):
    assert reply(llm, traced(3, logit_bias={50: 100})) == [50] * 3
    [usual] = reply(llm, traced(1))
    assert usual not in reply(llm, traced(8, logit_bias={usual: -100}))


def test_stop_tokens_end_the_reply_unless_it_is_too_short(llm):
    def ending(**settings):
        [choice] = llm.generate(PROMPT, SamplingParams(max_tokens=9, **settings))[0].outputs
        return len(choice.token_ids), choice.finish_reason, choice.stop_reason

    assert ending(logit_bias={2: 100}) == (1, "stop", None)
    assert ending(logit_bias={2: 100}, ignore_eos=True) == (9, "length", None)
    assert ending(logit_bias={2: 100}, min_tokens=4) == (5, "stop", None)
    assert ending(logit_bias={50: 100}, stop_token_ids=[50], min_tokens=2) == (3, "stop", 50)


def test_logprobs_are_the_models_own_whatever_the_settings(llm, oracle):
    [choice] = llm.generate(PROMPT, traced(6, logprobs=-1, temperature=2, seed=0, frequency_penalty=1))[0].outputs
    expected = oracle.logprobs(IDS, list(choice.token_ids)[:-1], {})[-6:]
    for token, ours, theirs in zip(choice.token_ids, choice.logprobs, expected, strict=True):
        in_order = [ours[index].logprob for index in range(len(theirs))]
        assert in_order == pytest.approx(theirs.tolist(), abs=TOLERANCE["float32"])
        assert ours[token].rank == 1 + (theirs > theirs[token]).sum()


@pytest.mark.parametrize("step_logprobs", [2**24, 500])
def test_prompt_logprobs_cover_every_token_through_chunks_and_a_warm_cache(
    tiny_llama, oracle, monkeypatch, step_logprobs
):
    monkeypatch.setattr("vlm.engine.scheduler.budgets._STEP_LOGPROBS", step_logprobs)
    ids = [1, *range(20, 200)]
    expected = oracle.logprobs(ids, [], {})[range(len(ids) - 1), ids[1:]].tolist()
    with LLM(tiny_llama, max_num_batched_tokens=90) as llm:
        request, params = {"prompt_token_ids": ids}, traced(2, prompt_logprobs=1)
        for output in llm.generate(request, params) + llm.generate([request] * 2, params):
            assert output.prompt_logprobs[0] is None
            actual = [entry[token].logprob for token, entry in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]
            assert actual == pytest.approx(expected, abs=TOLERANCE["float32"])


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "hot")),
        *({"n": value} for value in (0, 129, 1.5, True)),
        *({"top_p": 0}, {"top_k": -2}, {"min_p": 2}, {"repetition_penalty": 0}, {"presence_penalty": 3}),
        *({"max_tokens": 0}, {"seed": 2**64}, {"stop": [""]}, {"stop": 3}, {"stop_token_ids": ["a"]}),
        *({"logit_bias": {1: float("nan")}}, {"ignore_eos": "no"}, {"min_tokens": 3, "max_tokens": 2}),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(RequestError) as caught:
        SamplingParams(**settings)
    assert caught.value.param == next(iter(settings))
