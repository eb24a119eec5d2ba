"""The sampler draws the reference's tokens."""

from dataclasses import replace

import pytest
import torch

from vlm.kernels import Draw, ReferenceKernels
from vlm.kernels.triton import sampling
from vlm.kernels.triton.sampling import sample
from vlm.kernels.triton.target import Target

PLAIN = Draw(1.0, 0, 1.0, 0.0, 0)


def keyed(draws):
    return [replace(draw, key=(row + 1) * 0x9E3779B97F4A7C15 % 2**64) for row, draw in enumerate(draws)]


def check(device, logits, draws):
    tokens = sample(Target.of(device), logits.to(device), draws)
    assert (tokens.device.type, tokens.dtype) == (device.type, torch.int64)
    assert tokens.tolist() == ReferenceKernels(torch.device("cpu"), torch.float32).sample(logits, draws).tolist()
    return tokens.tolist()


def test_a_mixed_batch_over_ragged_pieces(device):
    changes = [{}, {"temperature": 0, "top_k": 3}, {"temperature": 1e-6}, {"top_k": 10**12}, {"min_p": 0.3}]
    changes += [{"top_p": 0.2}, {"temperature": 3, "top_k": 40, "top_p": 0.5, "min_p": 0.01}]
    logits = torch.randn(len(changes), 4500)
    logits[:, ::3] = -torch.inf
    logits[:, -2] = 4
    check(device, logits, keyed([replace(PLAIN, **change) for change in changes]))


@pytest.mark.parametrize("change", [{"top_k": 2}, {"top_p": 0.4}, {"min_p": 0.9}, {"top_k": 5, "top_p": 0.6}])
def test_filters_keep_ties_and_nothing_under_them(device, change):
    logits = torch.tensor([-0.2, 0.0, -0.05, -0.05, -0.2, -torch.inf]) + 7
    # Keys under which each tied token wins, and ones under which a filtered token would.
    draws, reference = keyed([PLAIN] * 64), ReferenceKernels(torch.device("cpu"), torch.float32)
    winners = reference.sample(logits.expand(64, -1), draws).tolist()
    draws = [replace(draws[winners.index(token)], **change) for token in (2, 3, 0)]
    tokens = check(device, logits.expand(3, -1), draws)
    assert tokens[:2] == [2, 3] and tokens[2] in (1, 2, 3)


@pytest.mark.parametrize("other", [0.0, 1.0])
def test_a_greedy_row_takes_the_first_largest(device, other):
    logits = torch.randn(2, 9000)
    logits[:, [4200, 4300, 8999]] = 9
    assert check(device, logits, [replace(PLAIN, temperature=0), replace(PLAIN, temperature=other)])[0] == 4200


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_still_give_tokens(device):
    logits = torch.tensor([torch.nan, -torch.inf], device=device)[:, None].expand(2, 10)
    tokens = sample(Target.of(device), logits, [replace(PLAIN, top_p=0.5)] * 2)
    assert all(0 <= token < 10 for token in tokens.tolist())


SHAPES_OF_ROWS = {
    "peaked": lambda width: 4 * torch.randn(width),
    "flat": lambda width: 0.01 * torch.randn(width),
    "sorted": lambda width: torch.linspace(0, 9, width),
    "tied": lambda width: torch.randn(width).bfloat16().float(),
    "masked": lambda width: torch.randn(width).masked_fill(torch.rand(width) < 0.99, -torch.inf),
}


@pytest.mark.parametrize("kind", SHAPES_OF_ROWS)
def test_cutoffs_are_those_of_a_sort(device, kind):
    logits = SHAPES_OF_ROWS[kind](5000)
    draws = [replace(PLAIN, top_k=k, top_p=p) for k, p in [(1, 1), (3000, 1), (0, 0.9), (50, 0.8)]]
    gaps = (logits.max() - logits).sort().values
    for draw, cutoff in zip(draws, cutoffs(device, logits, draws).tolist(), strict=True):
        kept = gaps[gaps <= gaps[draw.top_k - 1]]
        mass = (-kept.double()).softmax(0)
        assert cutoff == (kept[-1] if draw.top_p == 1 else kept[mass.cumsum(0) - mass < draw.top_p][-1])


def cutoffs(device, logits, draws):
    logits = logits.to(device).repeat(len(draws), 1)
    settings = sampling._settings(draws, logits.shape[1], device)
    return sampling.find_cutoffs(Target.of(device), logits, settings, logits.amax(1)).cpu()


@pytest.mark.parametrize("kind", ["peaked", "flat", "sorted"])
def test_top_k_with_top_p_reads_the_vocabulary_a_few_times(device, kind, monkeypatch):
    if device.type != "cpu":
        pytest.skip("the interpreter counts the loads")
    from triton.runtime.interpreter import interpreter_builder as builder

    loads, load = [], builder.create_masked_load
    monkeypatch.setattr(builder, "create_masked_load", lambda *given: loads.append(given[1].data.sum()) or load(*given))
    cutoffs(device, SHAPES_OF_ROWS[kind](2**15), [replace(PLAIN, top_k=50, top_p=0.9)])
    assert 3 <= sum(loads) / 2**15 < 4


@pytest.mark.gpu
def test_a_full_batch_of_a_real_vocabulary(device):
    kinds = [PLAIN, Draw(0.7, 50, 1, 0, 0), Draw(0.7, 0, 0.9, 0, 0), Draw(1.3, 2000, 0.8, 0.001, 0)]
    check(device, 3 * torch.randn(256, 131072), keyed(kinds * 64))
