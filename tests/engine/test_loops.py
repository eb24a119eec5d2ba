"""The guards against a reply that loops: against transformers, and however the engine comes to compute the reply."""

import json
import random
import shutil

import pytest
import torch
import transformers

from tests.support.drafts import assert_some_accepted_and_some_rejected, engine_of, predicting
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.processes import forked_ranks
from tests.support.same import assert_all_same, traced
from vlm import LLM, SamplingParams, StructuredOutputsParams
from vlm.engine.executor.executor import LocalExecutor
from vlm.kernels.cpu import choose_isa
from vlm.sampling_params import RepetitionDetectionParams

pytestmark = pytest.mark.usefixtures("every_draft")

IDS = [1, 60, 61, 62, 60, 60, 62, 77, 61, 61]
PROMPT = {"prompt_token_ids": IDS}
# The reply keeps to these tokens until something forbids them, so it is full of repeats.
FEW = {60: 30, 61: 30, 62: 30}
ONE = {60: 100}


@pytest.fixture(scope="module")
def llm(tiny_pixtral):
    with LLM(tiny_pixtral) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny_pixtral):
    return Oracle(tiny_pixtral)


def choice_of(llm, params, prompt=PROMPT):
    return llm.generate(prompt, params)[0].outputs[0]


def assert_greedy(oracle, prompt, reply, bias, process):
    """Each token is the best of transformers' logits after `process(tokens before it, logits)`."""
    # Penalties depend on a logit's sign, so logprobs will not do.
    with torch.no_grad():
        logits = oracle.model(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
    logits[:, list(bias)] += torch.tensor(list(bias.values()))
    assert reply == [process(prompt + reply[:at], row[None]).argmax().item() for at, row in enumerate(logits)]


def as_batch(tokens):
    return torch.tensor([tokens], dtype=torch.int64)


@pytest.mark.parametrize("size", [1, 2, 3, 12])
def test_no_repeat_ngram_size_is_transformers(llm, oracle, size):
    bias = ONE if size > len(IDS) else FEW
    options = {"no_repeat_ngram_size": size, "sequence_bias": [[[token], float(by)] for token, by in bias.items()]}
    generated = oracle.model.generate(as_batch(IDS), do_sample=False, max_new_tokens=40, eos_token_id=None, **options)
    banned, free = (choice_of(llm, traced(40, logit_bias=bias, no_repeat_ngram_size=n)).token_ids for n in (size, 0))
    assert banned == generated[0, len(IDS) :].tolist() != free


def test_a_checkpoint_may_set_no_repeat_ngram_size(llm, tiny_pixtral, tmp_path):
    folder = shutil.copytree(tiny_pixtral, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"no_repeat_ngram_size": 2}))
    with LLM(folder) as other:
        params = other.get_default_sampling_params()
        params.temperature, params.max_tokens, params.logit_bias = 0, 20, FEW
        reply = choice_of(other, params).token_ids
    assert reply == choice_of(llm, traced(20, logit_bias=FEW, no_repeat_ngram_size=2)).token_ids


@pytest.mark.parametrize(
    "extra",
    [
        {"no_repeat_ngram_size": 3, "debug": False},
        {"ngram_size": 2},
        {"ngram_size": 1, "window_size": 4},
        {"ngram_size": 3, "window_size": 3},
        {"ngram_size": 2, "window_size": 12, "whitelist_token_ids": {62, 128821}},
    ],
    ids=str,
)
def test_extra_args_count_only_the_reply(llm, oracle, extra):
    ban = transformers.NoRepeatNGramLogitsProcessor(extra.get("ngram_size") or extra["no_repeat_ngram_size"])
    window = extra.get("window_size", 100 if "ngram_size" in extra else 1000)

    def process(tokens, logits):
        scores = ban(as_batch(tokens[len(IDS) :][-window:]), logits)
        if "whitelist_token_ids" in extra:
            scores[0, 62] = logits[0, 62]
        return scores

    bias = {60: 40, 61: 30, 62: 20}
    reply = choice_of(llm, traced(130, logit_bias=bias, extra_args=extra)).token_ids
    assert_greedy(oracle, IDS, reply, bias, process)


def test_a_long_ngram_is_broken_at_its_last_token_and_drafts_go_on(llm, monkeypatch):
    plans, execute = [], LocalExecutor.execute
    monkeypatch.setattr(LocalExecutor, "execute", lambda self, plan: plans.append(plan) or execute(self, plan))
    reply = choice_of(llm, traced(150, logit_bias=ONE, extra_args={"no_repeat_ngram_size": 100})).token_ids
    assert [at for at, token in enumerate(reply) if token != 60] == [100]
    assert len(plans) < 40


@pytest.mark.parametrize("last_n", [1, 3, 64, -1])
def test_repeat_penalty_is_transformers_penalty_on_the_last_tokens(llm, oracle, last_n):
    penalty, bias = transformers.RepetitionPenaltyLogitsProcessor(3.0), {60: 9, 61: 9, 62: 9}
    window = {} if last_n == 64 else {"repeat_last_n": last_n}
    reply = choice_of(llm, traced(90, logit_bias=bias, repeat_penalty=3, **window)).token_ids
    start = 0 if last_n < 0 else -last_n
    assert_greedy(oracle, IDS, reply, bias, lambda tokens, logits: penalty(as_batch(tokens[start:]), logits))


def test_the_window_of_repeat_penalty_leaves_out_image_slots(llm, oracle):
    chat = [user("~", noise(64, 64))]
    prompt, slot = oracle.inputs(chat)[0], oracle.model.config.image_token_id
    tilde = oracle.tokenizer.convert_tokens_to_ids("~")
    distance = sum(token != slot for token in prompt[prompt.index(tilde) :])
    settings = [traced(1, logit_bias={tilde: 100}, repeat_penalty=1e6, repeat_last_n=distance - n) for n in (0, 1)]
    inside, outside = (output.outputs[0].token_ids for output in llm.chat([chat] * 2, settings))
    assert inside != outside == [tilde]


def test_a_token_is_weakened_once(llm):
    def reply(**penalties):
        return choice_of(llm, traced(40, logit_bias={60: 9, 61: 9}, **penalties)).token_ids

    assert reply(repetition_penalty=1.5, repeat_penalty=1.5) == reply(repetition_penalty=1.5)
    assert reply(repetition_penalty=1.5) != reply(repetition_penalty=1.5**2)
    assert reply(repeat_penalty=3, repeat_last_n=0) == reply()


def test_a_ban_gives_way_only_where_a_grammar_allows_nothing_else(llm):
    def text(regex):
        constraint = StructuredOutputsParams(regex=regex)
        params = SamplingParams(temperature=0, extra_args={"no_repeat_ngram_size": 1}, structured_outputs=constraint)
        return choice_of(llm, params).text

    assert text("~{9}") == "~" * 9
    digits = text("[0-9]{14}")
    assert len(set(digits[:10])) == 10 and digits.isdigit() and len(digits) == 14


def test_a_ban_on_the_whole_vocabulary_is_lifted(llm, oracle):
    text = [
        token
        for token in range(oracle.model.config.text_config.vocab_size)
        if token != oracle.model.config.image_token_id
    ]
    params = traced(3, logit_bias=ONE, no_repeat_ngram_size=1)
    assert choice_of(llm, params, {"prompt_token_ids": text}).token_ids == [oracle.model.config.image_token_id, 60, 60]


def loop_end(reply, low, high, count, least):
    """The length of the first beginning of `reply` that ends in `count` copies of a pattern."""
    for end in range(least, len(reply)):
        if any(reply[:end][-size * count :] == reply[:end][-size:] * count for size in range(low, min(high, end) + 1)):
            return end
    return len(reply)


def test_a_reply_ends_at_its_first_loop(llm):
    rng, reasons = random.Random(0), set()
    for seed in range(40):
        low, count, least = rng.randint(0, 3), rng.randint(2, 4), rng.choice([0, 0, 9])
        high, common = low + rng.randint(1, 3), {"temperature": 3, "seed": seed, "logit_bias": {60: 100, 61: 100}}
        detection = RepetitionDetectionParams(high, low, count)
        free = choice_of(llm, traced(24, **common)).token_ids
        choice = choice_of(llm, traced(24, **common, min_tokens=least, repetition_detection=detection, prediction=free))
        end = loop_end(free, max(low, 1), high, count, least)
        assert choice.token_ids == free[:end]
        reasons.add(reason := (choice.finish_reason, choice.stop_reason))
        assert reason == (("repetition", "repetition_detected") if end < 24 else ("length", None))
    assert len(reasons) == 2


def test_detection_is_off_without_a_pattern_size(llm):
    assert choice_of(llm, traced(9, logit_bias=ONE, repetition_detection={"min_count": 2})).finish_reason == "length"


SAMPLED = {"temperature": 1, "logit_bias": FEW}
DIGITS = StructuredOutputsParams(regex="([0-2]{3}~~~)+")
SETTINGS = [
    traced(40, logit_bias=FEW, no_repeat_ngram_size=3),
    traced(40, **SAMPLED, seed=1, n=3, no_repeat_ngram_size=4, top_p=0.9),
    traced(40, **SAMPLED, seed=2, extra_args={"ngram_size": 2, "window_size": 9, "no_repeat_ngram_size": 4}),
    traced(40, **SAMPLED, seed=3, repeat_penalty=1.5, repeat_last_n=2, frequency_penalty=0.1),
    traced(40, **SAMPLED, seed=4, n=2, min_tokens=20, repetition_detection={"max_pattern_size": 4, "min_count": 3}),
    traced(40, ignore_eos=False, min_tokens=30, no_repeat_ngram_size=2, structured_outputs=DIGITS),
    traced(40),
]
CONVERSATIONS = [[user(noise(40, 30 + index, index), "What? " * index)] for index in range(len(SETTINGS))]
TIGHT = {"block_size": 4, "num_gpu_blocks_override": 44, "max_model_len": "auto", "max_num_batched_tokens": 37}


def answer_alone(model, **options):
    with LLM(model, speculation=False, max_num_seqs=1, **options) as llm:
        outputs = llm.chat(CONVERSATIONS, SETTINGS)
    assert "repetition" in {choice.finish_reason for choice in outputs[4].outputs}
    return outputs


def answer_with_drafts_and_preemption(model, alone, **options):
    with LLM(model, **TIGHT, **options) as llm:
        outputs = llm.chat(CONVERSATIONS, predicting(SETTINGS, alone))
        assert_some_accepted_and_some_rejected(llm)
        assert engine_of(llm).scheduler.preemptions > 0
    return outputs


@pytest.fixture(scope="module")
def alone(tiny_pixtral):
    return answer_alone(tiny_pixtral)


@pytest.mark.parametrize(
    "options",
    [{"kernels": "reference", "device": "cpu"}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}],
    ids=lambda options: next(iter(options)),
)
def test_other_kernels_and_layouts_give_the_same_replies(tiny_pixtral, alone, options):
    with forked_ranks():
        assert_all_same(answer_with_drafts_and_preemption(tiny_pixtral, alone, **options), alone)


@pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")
@pytest.mark.parametrize(("dtype", "steps_in_flight"), [("bfloat16", 1), ("float32", 2)])
def test_drafts_and_preemption_change_no_bit(tiny_pixtral, monkeypatch, dtype, steps_in_flight):
    def bits(outputs):
        return [(each.token_ids, each.logprobs, each.finish_reason) for output in outputs for each in output.outputs]

    options = {"device": "cpu", "kernels": "native", "dtype": dtype}
    alone = answer_alone(tiny_pixtral, **options)
    monkeypatch.setattr(LocalExecutor, "max_in_flight", steps_in_flight)
    assert bits(answer_with_drafts_and_preemption(tiny_pixtral, alone, **options)) == bits(alone)
