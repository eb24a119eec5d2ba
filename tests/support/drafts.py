"""Predictions that are partly right, and a look at what the engine made of them."""

import random

from msgspec.structs import replace


def spoiled(token_ids, seed=0, share=0.15):
    """With some tokens replaced, some left out and some added."""
    rng, result = random.Random(seed), []
    for token in token_ids:
        other = rng.randrange(50, 300)
        result += rng.choice([[other], [], [other, token]]) if rng.random() < share else [token]
    return result


def predicting(settings, outputs, seed=0):
    """Each request's settings, with a spoiled copy of its last choice as the prediction."""
    pairs = zip(settings, outputs, strict=True)
    return [replace(params, prediction=spoiled(output.outputs[-1].token_ids, seed)) for params, output in pairs]


def engine_of(llm):
    return llm._frontend.engine.engine


def assert_some_accepted_and_some_rejected(llm):
    drafter = engine_of(llm).drafter
    assert 0 < sum(drafter.accepted) < drafter.draft_tokens
