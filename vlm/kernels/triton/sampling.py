# mypy: allow-untyped-defs
"""Gumbel sampling with no sort: a search finds each filtered row's cutoff, then each chunk finds its best token."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.interface import Draw
from vlm.kernels.triton.target import Target

_CHUNK = 4096  # logits for each program, so that one row alone spreads over many processors
# A row of settings: the key's two halves and top-k as integers, then the bits of temperature, top-p and min-p.
_FIELDS = tl.constexpr(6)
_WAYS = tl.constexpr(8)  # parts that each pass of the search cuts its interval into
_INFINITY_BITS = tl.constexpr(0x7F800000)


def sample(target: Target, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """One int64 token for each row of float32 logits, with the reference's noise and filters."""
    rows, width = logits.shape
    if all(draw.temperature == 0 for draw in draws):
        return logits.argmax(1)
    logits, settings = logits.contiguous(), _settings(draws, width, logits.device)
    row_maxima, chunks = logits.amax(1), triton.cdiv(width, _CHUNK)
    cutoffs = torch.full_like(row_maxima, torch.inf)
    if any(draw.temperature and (0 < draw.top_k < width or draw.top_p < 1) for draw in draws):
        _find_cutoffs[(rows,)](
            logits, settings, row_maxima, cutoffs, width, BLOCK=2048, num_warps=512 // target.warp_size
        )
    scores, tokens = row_maxima.new_empty(rows, chunks), row_maxima.new_empty(rows, chunks, dtype=torch.int64)
    _best_of_chunks[(rows, chunks)](
        logits, settings, row_maxima, cutoffs, scores, tokens, width, BLOCK=_CHUNK, num_warps=8
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _settings(draws: Sequence[Draw], width: int, device: torch.device) -> Tensor:
    # Pinned, so that the copy does not wait for the step that makes the logits.
    host = torch.empty(len(draws), _FIELDS.value, dtype=torch.int32, pin_memory=device.type == "cuda")
    fields = host.numpy()
    fields.view(np.uint32)[:, :3] = [
        (draw.key & 0xFFFFFFFF, draw.key >> 32 & 0xFFFFFFFF, draw.top_k if 0 < draw.top_k < width else 0)
        for draw in draws
    ]
    fields.view(np.float32)[:, 3:] = [(draw.temperature, draw.top_p, draw.min_p) for draw in draws]
    return host.to(device, non_blocking=True)


@triton.jit
def _load_float(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _find_cutoffs(logits, settings, row_maxima, cutoffs, width, BLOCK: tl.constexpr):
    """How far under a row's largest logit its last kept logit may lie, after top-k and top-p."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    settings += row * _FIELDS
    top_k, temperature, top_p = tl.load(settings + 2), _load_float(settings + 3), _load_float(settings + 4)
    if temperature > 0:
        row_max = tl.load(row_maxima + row)
        cutoff = tl.full((), _INFINITY_BITS, tl.int32)
        if top_k > 0:
            cutoff = _search(logits, width, row_max, temperature, cutoff, top_k.to(tl.float32), False, BLOCK)
        if top_p < 1:
            cutoff = _search(logits, width, row_max, temperature, cutoff, top_p, True, BLOCK)
        tl.store(cutoffs + row, cutoff.to(tl.float32, bitcast=True))


@triton.jit
def _search(logits, width, row_max, temperature, high, goal, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The least gap under `row_max` that takes in `goal` tokens, or that share of the probability within `high`.

    Gaps are never negative, so their bits order as integers, and eleven passes find the exact one.
    """
    low = tl.zeros((), tl.int32)
    first = tl.full((), 1, tl.int1)
    while low < high:
        step = (high - low) // _WAYS + 1
        bounds = low + tl.minimum((tl.arange(0, _WAYS) + 1) * step - 1, high - low)
        sums = tl.zeros((_WAYS, BLOCK), tl.float32)
        for start in tl.range(0, width, BLOCK, num_stages=3):
            tokens = start + tl.arange(0, BLOCK)[None, :]
            gaps = tl.abs(row_max - tl.load(logits + tokens, tokens < width, float("-inf")))
            weights = tl.exp(-gaps / temperature) if BY_MASS else 1.0
            sums += tl.where(gaps.to(tl.int32, bitcast=True) <= bounds[:, None], weights, 0.0)
        totals = tl.sum(sums, 1)
        if BY_MASS:
            goal = tl.where(first, goal * tl.max(totals), goal)
            first = tl.full((), 0, tl.int1)
        enough = (totals >= goal) | (bounds == high)
        low, high = tl.max(tl.where(enough, low, bounds + 1)), tl.min(tl.where(enough, bounds, high))
    return high


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(tokens, settings):
    low, high = tl.load(settings).to(tl.uint32, bitcast=True), tl.load(settings + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ low) ^ high)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1 / 8388608)
    # The winners' draws are near 1, where a hardware logarithm has few correct digits, but the series is exact.
    rest = 1 - uniform
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4 + rest * (1 / 5)))))
    return -tl.log(tl.where(rest < 1 / 32, series, -tl.log(uniform)))


@triton.jit
def _best_of_chunks(logits, settings, row_maxima, cutoffs, best_scores, best_tokens, width, BLOCK: tl.constexpr):
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    settings += row * _FIELDS
    tokens = chunk * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * width + tokens, tokens < width, float("-inf"))
    temperature = _load_float(settings + 3)
    if temperature > 0:
        gaps = tl.load(row_maxima + row) - scores
        scaled = -gaps / temperature
        kept = (gaps <= tl.load(cutoffs + row)) & (tl.exp(scaled) >= _load_float(settings + 5))
        scores = tl.where(kept, scaled + _gumbel(tokens, settings), float("-inf"))
    best = tl.max(scores)
    place = row * tl.num_programs(1) + chunk
    tl.store(best_scores + place, best)
    # Even a row of NaN must give a token of the vocabulary.
    tl.store(best_tokens + place, tl.min(tl.where(scores == best, tokens, width - 1)))
