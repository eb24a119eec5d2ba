"""Random delta-nets, and sequences that pass through one in steps."""

from dataclasses import replace
from itertools import accumulate

import torch

from vlm.kernels import DeltaRule, StateBatch


def random_rule(heads):
    """Its memories last from under a token to hundreds."""
    rates, times = torch.logspace(-2, 1, heads.value), torch.randn(heads.value)
    return DeltaRule(heads, torch.randn(heads.taps, heads.channels), rates, times, torch.randn(heads.value_size), 1e-3)


def random_inputs(heads, *shape):
    """Rows of `x`, each followed by its row of `steps`."""
    return torch.randn(*shape, sum(heads.widths) + 2 * heads.value)


def state_batch(counts, read_slots, write_slots, device="cpu"):
    parts = [0, *accumulate(counts)], read_slots, write_slots
    return StateBatch(*(torch.tensor(part, dtype=torch.int32, device=device) for part in parts))


class DeltaNet:
    """A rule on a back end, over states that start full of NaN."""

    def __init__(self, kernels, rule, slots):
        self.kernels, self.device = kernels, kernels.device
        self.rule = replace(rule, **{name: x.to(self.device) for name, x in vars(rule).items() if torch.is_tensor(x)})
        self.states = torch.full((slots, rule.heads.state_size), torch.nan, device=self.device)

    def step(self, x, counts, read_slots, write_slots):
        parts = x.tensor_split([sum(self.rule.heads.widths)], 1)
        inputs = (part.to(self.device, self.kernels.activation_dtype, copy=True).contiguous() for part in parts)
        batch = state_batch(counts, read_slots, write_slots, self.device)
        return self.kernels.delta_rule(*inputs, self.rule, self.states, batch).float().cpu()

    def in_chunks(self, sequences, steps):
        """Each sequence's outputs. A step lists their numbers of new tokens, and sequence `i` has slot `i`."""
        done, outputs = [0] * len(sequences), []
        for counts in steps:
            x = torch.cat([rows[at : at + count] for rows, at, count in zip(sequences, done, counts, strict=True)])
            reads = [slot if at else -1 for slot, at in enumerate(done)]
            writes = [-1 if left else slot for slot, count in enumerate(counts) for left in reversed(range(count))]
            outputs.append(self.step(x, counts, reads, writes).split(counts))
            done = [at + count for at, count in zip(done, counts, strict=True)]
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]


def assert_kept_states_resume(net):
    """A snapshot inside a chunk, drafts of which one is accepted, a fork and a padded row all give the same bits."""
    x, wrong = random_inputs(net.rule.heads, 2, 8)
    whole = net.step(x, [8], [-1], [-1] * 8)
    assert net.states.isnan().all()
    net.step(x[:4], [4], [-1], [-1, 0, -1, 1])
    # The first draft replaces the state that the step began from.
    net.step(torch.cat([x[4:6], wrong[:2]]), [3, 0, 1], [1, 2, -1], [1, 2, 3, -1])
    resumed = net.step(torch.cat([x[6:], x[2:4], x[2:3], x[5:6]]), [2, 2, 1, 1], [2, 0, 0, 1], [-1, 2, -1, 3, -1, -1])
    assert torch.equal(resumed, whole[[6, 7, 2, 3, 2, 5]])
