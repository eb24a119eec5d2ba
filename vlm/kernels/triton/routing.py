# mypy: allow-untyped-defs
"""Chooses each token's experts and lists each expert's work, without the host learning either.

A pair is a token with one of its choices, and has the number `choice * tokens + token`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True)
class Routes:
    choices: Tensor  # int32 [chosen, tokens]
    shares: Tensor  # float32 [chosen, tokens]
    pairs: Tensor  # int32 [experts, tokens]: each expert's pairs, then garbage
    counts: Tensor  # int32 [experts]


def route(scores: Tensor, chosen: int) -> Routes:
    tokens, experts = scores.shape
    choices, pairs, counts = (
        scores.new_empty(shape, dtype=torch.int32) for shape in ((chosen, tokens), (experts, tokens), (experts,))
    )
    shares = torch.empty_like(choices, dtype=torch.float32)
    span = triton.next_power_of_2(experts)
    block = max(1, 512 // span)
    _choose[(triton.cdiv(tokens, block),)](
        scores.contiguous(), choices, shares, tokens, experts, CHOSEN=chosen, SPAN=span, BLOCK=block
    )
    _list_pairs[(experts,)](choices, pairs, counts, tokens, CHOSEN=chosen, BLOCK=1024)
    return Routes(choices, shares, pairs, counts)


@triton.jit(do_not_specialize=["tokens"])
def _choose(scores, choices, shares, tokens, experts, CHOSEN: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr):
    token = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    expert = tl.arange(0, SPAN)[None, :]
    real = (token < tokens) & (expert < experts)
    score = tl.load(scores + token.to(tl.int64) * experts + expert, real, 0.0).to(tl.float32)
    # A padded row may hold anything, and must still choose distinct experts that exist.
    score = tl.where((score == score) & (expert < experts), score, -float("inf"))
    place = tl.full([BLOCK, SPAN], CHOSEN, tl.int32)
    for choice in range(CHOSEN):
        free = place == CHOSEN
        best = tl.max(tl.where(free, score, -float("inf")), 1, keep_dims=True)
        first = tl.min(tl.where(free & (score == best), expert, SPAN), 1, keep_dims=True)
        place = tl.where(expert == first, choice, place)
    taken = place < CHOSEN
    share = tl.where(taken, tl.exp(score - tl.max(score, 1, keep_dims=True)), 0.0)
    tl.store(choices + place * tokens + token, expert, taken & real)
    tl.store(shares + place * tokens + token, share / tl.sum(share, 1, keep_dims=True), taken & real)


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
def find_tile(tile, pairs, counts, tokens, EXPERTS: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr):
    """With each expert's pairs cut into tiles: this one's expert, or `EXPERTS` or more past the last, and its pairs."""
    experts = tl.arange(0, SPAN)
    count = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(count, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    places = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    real = places < tl.sum(tl.where(experts == expert, count, 0))
    return expert, tl.load(pairs + expert.to(tl.int64) * tokens + places, real, 0), real
