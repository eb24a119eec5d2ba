"""All rows at once get the logits that they get one at a time, which tests/engine/test_sampling.py checks."""

import random

import numpy as np
import pytest
import torch

from tests.support.families import full_only
from tests.support.matrices import reference_kernels, triton_kernels
from vlm.kernels import select_kernels
from vlm.kernels.logit_rules import SampledRow, SequenceRules

ROWS, WIDTH = 5, 2100
COMMON = [0, 3, 7, 2047, 2048, WIDTH - 1]  # so that tokens repeat, in a prompt, a reply and drafts


def random_rules(rng, batch_row):
    history, window = rng.choices(COMMON, k=rng.randint(2, 6)), rng.choice([0, 1, 3, 2**31])
    penalties = {
        "repetition_penalty": rng.choice([1, 1.3]),
        "frequency_penalty": rng.choice([0, -0.4]),
        "presence_penalty": rng.choice([0, 0.7]),
        "repeat_penalty": 1.7 if window else 1,
        "window": window,
        "recent": history[1:][-window:] if window else [],
    }
    penalised = rng.random() < 0.7
    rules = SequenceRules(
        batch_row,
        bias={token: rng.uniform(-3, 3) for token in rng.sample(COMMON, rng.choice([0, 3]))},
        stop_token_ids=rng.choices(COMMON, k=rng.choice([0, 3])),
        first_stop_position=len(history) + rng.randint(0, 3),
        history=history if penalised else (),
        prompt_length=rng.randint(1, len(history)),
        **penalties if penalised else {},
    )
    return rules, len(history)


def random_step(rng, positions):
    rows, tokens = [], []
    for batch_row in rng.sample(range(ROWS), ROWS - 1):
        drafts = rng.choices(COMMON[:3], k=rng.choice([0, 1, 3]))
        masks = [rng.randbytes(-(-WIDTH // 32) * 4) for _ in range(rng.choice([0, rng.randint(1, 1 + len(drafts))]))]
        bans = [rng.sample(COMMON, rng.randint(0, 2)) for _ in range(rng.choice([0, 1 + len(drafts)]))]
        allowed = drafts[: len(masks) - 1] if masks else drafts
        rows.append(SampledRow(batch_row, len(tokens), positions[batch_row], allowed, masks, bans))
        own = [draft if rng.random() < 0.7 else COMMON[-1] for draft in drafts] + rng.choices(COMMON)
        positions[batch_row] += 1 + int(np.cumprod(np.equal(own[: len(allowed)], allowed)).sum())
        tokens += own
    return rows, torch.tensor(tokens)


@pytest.mark.parametrize(("seed", "suppressed"), [(0, [7, 2050]), full_only(1, []), full_only(2, [])])
def test_steps_of_sequences_that_come_and_go(device, seed, suppressed):
    ours = triton_kernels(device, torch.float32).logit_rules(ROWS, WIDTH, suppressed)
    reference = reference_kernels().logit_rules(ROWS, WIDTH, suppressed)
    rng, positions = random.Random(seed), {}
    for step in range(8):
        new = []
        for batch_row in rng.sample(range(ROWS), 1 if step else ROWS):
            rules, positions[batch_row] = random_rules(rng, batch_row)
            new.append(rules)
        rows, tokens = random_step(rng, positions)
        expected = torch.randn(len(tokens), WIDTH)
        actual = expected.to(device, copy=True)
        for each, logits in (ours, actual), (reference, expected):
            each.add(new)
            each.adjust(logits, rows)
            each.count(tokens.to(logits.device), rows)
        read = [row.first + offset for row in rows for offset in range(1 + len(row.drafts))]
        torch.testing.assert_close(actual.cpu()[read], expected[read], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("back_end", ["triton", "reference"])
def test_masks_of_unequal_lengths(device, back_end):
    """For a vocabulary of whole words, llguidance's mask has one more, and a thinking budget's has not."""
    kernels = select_kernels(device, torch.float32, back_end)
    rules, allowed = kernels.logit_rules(3, 64, []), [5, 63, 18]
    rules.add([SequenceRules(row, {}, [], 0, [], 1) for row in range(3)])
    masks = [(1 << token).to_bytes(size, "little") for token, size in zip(allowed, (12, 8, 12), strict=True)]
    logits = torch.zeros(3, 64, device=device)
    rules.adjust(logits, [SampledRow(row, row, 1, [], [mask], []) for row, mask in enumerate(masks)])
    assert logits.isfinite().nonzero()[:, 1].tolist() == allowed
