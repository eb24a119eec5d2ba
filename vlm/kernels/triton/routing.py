# mypy: allow-untyped-defs
"""Chooses each token's experts and lists each expert's tokens, on the device, with no copy to the host.

A pair is a token with one of its choices, and has the number `choice * tokens + token`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True)
class Routes:
    choices: Tensor  # int32 [chosen, tokens]: expert ids
    weights: Tensor  # float32 [chosen, tokens]: the softmax of those experts' scores, times their gains
    pairs: Tensor  # int32 [experts, tokens]: each expert's pairs, then garbage
    counts: Tensor  # int32 [experts]


def route(scores: Tensor, chosen: int, gains: Tensor | None) -> Routes:
    tokens, experts = scores.shape
    choices, pairs, counts = (
        scores.new_empty(shape, dtype=torch.int32) for shape in ((chosen, tokens), (experts, tokens), (experts,))
    )
    weights = torch.empty_like(choices, dtype=torch.float32)
    span = triton.next_power_of_2(experts)
    block = max(1, 512 // span)
    _top_k_softmax[(triton.cdiv(tokens, block),)](
        scores.contiguous(), gains, choices, weights, tokens, experts, CHOSEN=chosen, EXPERTS_TILE=span, BLOCK=block
    )
    _list_pairs[(experts,)](choices, pairs, counts, tokens, CHOSEN=chosen, BLOCK=1024)
    return Routes(choices, weights, pairs, counts)


@triton.jit(do_not_specialize=["tokens"])
def _top_k_softmax(
    scores, gains, choices, weights, tokens, experts,
    CHOSEN: tl.constexpr, EXPERTS_TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    expert = tl.arange(0, EXPERTS_TILE)[None, :]
    valid = (token < tokens) & (expert < experts)
    score = tl.load(scores + token.to(tl.int64) * experts + expert, valid, 0.0).to(tl.float32)
    # A padded row may hold anything, and must still choose distinct experts that exist.
    score = tl.where((score == score) & (expert < experts), score, -float("inf"))
    place = tl.full([BLOCK, EXPERTS_TILE], CHOSEN, tl.int32)
    for choice in range(CHOSEN):
        free = place == CHOSEN
        best = tl.max(tl.where(free, score, -float("inf")), 1, keep_dims=True)
        first = tl.min(tl.where(free & (score == best), expert, EXPERTS_TILE), 1, keep_dims=True)
        place = tl.where(expert == first, choice, place)
    taken = place < CHOSEN
    weight = tl.where(taken, tl.exp(score - tl.max(score, 1, keep_dims=True)), 0.0)
    weight /= tl.sum(weight, 1, keep_dims=True)
    if gains is not None:
        weight *= tl.load(gains + expert, expert < experts, 0.0)
    tl.store(choices + place * tokens + token, expert, taken & valid)
    tl.store(weights + place * tokens + token, weight, taken & valid)


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(choices, pairs, counts, tokens, CHOSEN: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.program_id(0)
    count = 0
    for start in range(0, CHOSEN * tokens, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = (tl.load(choices + pair, pair < CHOSEN * tokens, -1) == expert).to(tl.int32)
        tl.store(pairs + expert.to(tl.int64) * tokens + count + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def find_tile(tile, pairs, counts, tokens, EXPERTS: tl.constexpr, EXPERTS_TILE: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, its pairs, and which of those are valid, when each expert's pairs are cut into tiles of ROWS.

    A tile past the last gets an expert of `EXPERTS` or more.
    """
    experts = tl.arange(0, EXPERTS_TILE)
    count = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(count, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    places = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    valid = places < tl.sum(tl.where(experts == expert, count, 0))
    return expert, tl.load(pairs + expert.to(tl.int64) * tokens + places, valid, 0), valid
