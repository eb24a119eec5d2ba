import random
from functools import cache

import pytest
import torch
from torch.nn.functional import softplus
from torch.testing import assert_close

from tests.support.delta import DeltaNet, assert_kept_states_resume, random_inputs, random_rule, state_batch
from vlm.kernels import DeltaHeads
from vlm.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
HEADS = [DeltaHeads(1, 1, 3, 1, 1), DeltaHeads(2, 6, 20, 70, 2), DeltaHeads(2, 4, 128, 128, 4)]
STEPS = [[1, 2, 40], [1, 0, 1], [1, 30, 2], [5, 1, 1]]


def by_transformers(x, rule):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    heads = rule.heads
    inputs, gates, strengths, steps = x[None].split([heads.channels, heads.widths[3], heads.value, heads.value], -1)
    mixed = qwen.causal_conv1d_fn(inputs.mT, rule.convolution.T, activation="silu").mT.split(heads.widths[:3], -1)
    q, k, v = (part.unflatten(-1, (n, -1)) for part, n in zip(mixed, (heads.key, heads.key, heads.value), strict=True))
    decays = -rule.decay_rates * softplus(steps + rule.time_bias)
    y, _ = qwen.torch_recurrent_gated_delta_rule(q, k, v, decays, strengths.sigmoid(), use_qk_l2norm_in_kernel=True)
    norm = qwen.Qwen3_5RMSNormGated(heads.value_size, rule.norm_eps)
    norm.weight.data = rule.norm_scale
    return norm(y, gates.view_as(y)).detach().view(len(x), -1)


@cache
def example(heads):
    rule = random_rule(heads)
    sequences = [random_inputs(heads, sum(counts)) for counts in zip(*STEPS, strict=True)]
    # Time steps that erase the state, and that leave it whole.
    sequences[2][20, -heads.value :], sequences[2][21, -heads.value :] = 200, -200
    return rule, sequences, [by_transformers(x, rule) for x in sequences]


def check(kernels, heads):
    rule, sequences, expected = example(heads)
    assert_close(DeltaNet(kernels, rule, 3).in_chunks(sequences, STEPS), expected, atol=1e-5, rtol=1e-5)
    assert_kept_states_resume(DeltaNet(kernels, rule, 4))


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_the_reference_matches_transformers(heads):
    check(REFERENCE, heads)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_the_delta_rule_matches_transformers(kernels, heads):
    check(kernels, heads)


def test_a_rank_may_have_no_heads(kernels):
    for each in (kernels, REFERENCE):
        net = DeltaNet(each, random_rule(DeltaHeads(0, 0, 8, 8, 4)), 1)
        assert net.step(torch.ones(2, 0), [2], [-1], [-1, 0]).shape == (2, 0)


@pytest.mark.parametrize("heads", HEADS[1:], ids=str)
def test_no_bit_depends_on_chunks_batch_mates_or_threads(kernels, heads):
    rule, sequences, choose = random_rule(heads), random_inputs(heads, 2, 90), random.Random(0).choice
    [whole] = DeltaNet(kernels, rule, 1).in_chunks(sequences[1:], [[90]])
    for threads, sizes in [(3, [1, 1, 2, 3, 30]), (2, [1])]:
        torch.set_num_threads(threads)
        steps = []
        while left := 90 - sum(count for _, count in steps):
            count = min(left, choose(sizes))
            steps.append([choose([0, 1, count]), count])
        assert torch.equal(DeltaNet(kernels, rule, 2).in_chunks(sequences, steps)[1], whole)


def test_a_captured_step_reads_its_slots_anew(kernels):
    rule, sequences, _ = example(HEADS[1])
    [whole] = DeltaNet(kernels, rule, 1).in_chunks(sequences[:1], [[8]])
    net, batch, x = DeltaNet(kernels, rule, 2), state_batch([1], [-1], [0]), torch.empty_like(sequences[0][:1])
    inputs = x.tensor_split([sum(rule.heads.widths)], 1)
    replay = kernels.capture(lambda _: kernels.delta_rule(*inputs, rule, net.states, batch), 1)
    for token, (row, expected) in enumerate(zip(sequences[0], whole, strict=True)):
        x[0], batch.write_slots[0] = row, token % 2
        assert torch.equal(replay(1)[0], expected)
        batch.read_slots[0] = token % 2


@pytest.mark.parametrize(
    ("counts", "reads", "writes", "message"),
    [
        ([1, 2], [0, 1], [0, 1], "query_starts must rise"),
        ([1, 1], [0, 2], [0, 1], "slot is outside"),
        ([1, 1], [0, 1], [0, -2], "slot is outside"),
        ([2], [0], [0, 0], "written twice"),
        ([1, 1], [0, 0], [0, 1], "another writes"),
    ],
)
def test_bad_slots_are_refused(kernels, counts, reads, writes, message):
    net = DeltaNet(kernels, random_rule(HEADS[0]), 2)
    with pytest.raises(IndexError, match=message):
        net.step(random_inputs(HEADS[0], 2), counts, reads, writes)
    assert net.states.isnan().all()
