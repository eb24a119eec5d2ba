"""Prompts that are scored in one step each get their own logprobs."""

import random

import pytest

from tests.support.oracle import Oracle
from tests.support.same import TOLERANCE, traced
from vlm import LLM
from vlm.kernels.cpu import choose_isa

LENGTHS, TOPS = [70, 1, 9, 2, 61, 30, 40], [2, 2, -1, 0, 2, 40, 1]
PROMPTS = [{"prompt_token_ids": random.Random(length).choices(range(20, 200), k=length)} for length in LENGTHS]
SETTINGS = [traced(1, prompt_logprobs=top) for top in TOPS]


def test_each_prompt_has_its_own_tokens_and_its_own_number_of_likeliest(tiny_llama):
    oracle = Oracle(tiny_llama)
    with LLM(tiny_llama, max_logprobs=-1) as llm:
        outputs = llm.generate(PROMPTS, SETTINGS)
    for output, top in zip(outputs, TOPS, strict=True):
        ids = output.prompt_token_ids
        expected = oracle.logprobs(ids, [], {})[:-1]
        for token, ours, theirs in zip(ids[1:], output.prompt_logprobs[1:], expected, strict=True):
            assert set(ours) == {token, *theirs.topk(len(theirs) if top < 0 else top).indices.tolist()}
            actual = [entry.logprob for entry in ours.values()]
            assert actual == pytest.approx(theirs[list(ours)].tolist(), abs=TOLERANCE["float32"])


@pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")
def test_other_prompts_change_no_bit(tiny_llama):
    with LLM(tiny_llama, max_logprobs=-1, device="cpu", kernels="native", dtype="bfloat16") as llm:
        alone = [llm.generate(*request)[0].prompt_logprobs for request in zip(PROMPTS, SETTINGS, strict=True)]
        assert [output.prompt_logprobs for output in llm.generate(PROMPTS, SETTINGS)] == alone
