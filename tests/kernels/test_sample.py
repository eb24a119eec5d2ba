import random

import pytest
import torch
from transformers.generation.logits_process import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from vlm.kernels import Draw
from vlm.kernels.cpu import CpuKernels, available_isas
from vlm.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(params=["reference", *available_isas()])
def sampler(request):
    return REFERENCE if request.param == "reference" else CpuKernels(torch.float32, request.param)


def test_tokens_equal_the_reference(kernels):
    rng = random.Random(0)
    for vocabulary, rows in [(1, 5), (2, 20), (17, 150), (1003, 150), (49280, 10)]:
        logits = torch.randn(rows, vocabulary) * torch.rand(rows, 1) * 6
        logits[::3] = logits[::3].round()  # ties
        logits[:, 1:][torch.rand(rows, vocabulary - 1) < torch.rand(rows, 1) * 1.1] = -torch.inf
        draws = [
            Draw(
                temperature=rng.choice([0, 1e-6, 0.3, 1, 1, 2, 100]),
                top_k=rng.choice([0, 0, 1, 5, 50, 10**6]),
                top_p=rng.choice([1, 1, 1e-9, rng.random(), rng.random()]),
                min_p=rng.choice([0, 0, 0, 0.05, 1]),
                key=rng.getrandbits(64),
            )
            for _ in range(rows)
        ]
        assert torch.equal(kernels.sample(logits, draws), REFERENCE.sample(logits, draws))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0.0), (0.7, 4, 1.0, 0.0), (1.5, 0, 0.7, 0.0), (1.0, 0, 1.0, 0.3), (2.0, 7, 0.8, 0.2)],
)
def test_frequencies_follow_transformers_filters(sampler, temperature, top_k, top_p, min_p):
    logits = torch.tensor([[0.3, 1.9, -torch.inf, 1.2, -0.4, 0.8, -1.0, 1.5, 0.0, -torch.inf, -0.7]])
    scores = logits
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or logits.shape[1]),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    count, rng = 1000 if sampler is REFERENCE else 10_000, random.Random(0)
    draws = [Draw(temperature, top_k, top_p, min_p, rng.getrandbits(64)) for _ in range(count)]

    observed = sampler.sample(logits.repeat(count, 1), draws).bincount(minlength=logits.shape[1])
    expected = scores[0].softmax(0) * count
    assert torch.equal(observed > 0, expected > 0)
    assert ((observed - expected).abs() <= 4 * expected.sqrt()).all()


def test_greedy_takes_the_first_largest(sampler):
    logits = torch.zeros(1, 40)
    logits[0, [21, 22, 39]] = 1
    assert sampler.sample(logits, [Draw(0, 0, 1, 0, 0)]).tolist() == [21]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token(kernels, value):
    logits = torch.full((4, 19), value)
    logits[2:, 7] = 0
    tokens = kernels.sample(logits, [Draw(0, 0, 1, 0, 0), Draw(1, 3, 0.5, 0.1, 1)] * 2)
    assert ((tokens >= 0) & (tokens < 19)).all()
