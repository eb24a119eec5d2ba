# mypy: allow-untyped-defs
"""Gumbel sampling with no sort: a search finds each filtered row's cutoff, then each chunk finds its best token."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.interface import Draw
from vlm.kernels.triton.logit_rules import load_float
from vlm.kernels.triton.target import Target

_CHUNK = 4096  # logits for each program, so that one row alone spreads over many processors
# A row of settings: the key's two halves and top-k as integers, then the bits of temperature, top-p and min-p.
_FIELDS = tl.constexpr(6)
_LANES = 1024
_PIVOTS = tl.constexpr(8)  # in each round of the search
_INFINITY_BITS = tl.constexpr(0x7F800000)


def sample(target: Target, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """One int64 token for each row of float32 logits, with the reference's noise and filters."""
    rows, width = logits.shape
    if all(draw.temperature == 0 for draw in draws):
        return logits.argmax(1)
    logits, settings = logits.contiguous(), _settings(draws, width, logits.device)
    row_maxima, chunks = logits.amax(1), triton.cdiv(width, _CHUNK)
    if any(draw.temperature and (0 < draw.top_k < width or draw.top_p < 1) for draw in draws):
        cutoffs = find_cutoffs(target, logits, settings, row_maxima)
    else:
        cutoffs = torch.full_like(row_maxima, torch.inf)
    scores, tokens = row_maxima.new_empty(rows, chunks), row_maxima.new_empty(rows, chunks, dtype=torch.int64)
    _best_of_chunks[(rows, chunks)](
        logits, settings, row_maxima, cutoffs, scores, tokens, width, BLOCK=_CHUNK, num_warps=8
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def find_cutoffs(target: Target, logits: Tensor, settings: Tensor, row_maxima: Tensor) -> Tensor:
    """How far under each row's largest logit its last kept logit may lie, after top-k and top-p."""
    cutoffs, lists = torch.empty_like(row_maxima), torch.empty_like(logits)
    _find_cutoffs[(len(logits),)](
        logits, settings, row_maxima, cutoffs, lists, logits.shape[1], LANES=_LANES, num_warps=512 // target.warp_size
    )
    return cutoffs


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
def _find_cutoffs(logits, settings, row_maxima, cutoffs, lists, width, LANES: tl.constexpr):
    """Gaps under the largest logit are never negative, so they are compared by their bits.

    A list of logits is a matrix with a column for each lane, and the length of each column. So a lane can drop some of
    its own without knowing of the others.
    """
    row = tl.program_id(0).to(tl.int64)
    # Through integers, since Triton 3.6 for AMD cannot compile a choice between two pointers that are arguments.
    logits = (logits.to(tl.int64) + 4 * row * width).to(logits.dtype)
    lists = (lists.to(tl.int64) + 4 * row * width).to(lists.dtype)
    settings += row * _FIELDS
    top_k, temperature, top_p = tl.load(settings + 2), load_float(settings + 3), load_float(settings + 4)
    if temperature > 0:
        row_max, lengths = tl.load(row_maxima + row), (width + LANES - 1 - tl.arange(0, LANES)) // LANES
        cutoff = tl.full((), _INFINITY_BITS, tl.int32)
        if top_k > 0:
            cutoff = _search(logits, lengths, lists, row_max, temperature, cutoff, top_k.to(tl.float32), False)
        if top_p < 1:
            if top_k > 0:
                lengths = _keep(logits, lengths, lists, row_max, -1, cutoff + 1)
                logits = lists
            cutoff = _search(logits, lengths, lists, row_max, temperature, cutoff, top_p, True)
        tl.store(cutoffs + row, cutoff.to(tl.float32, bitcast=True))


@triton.jit
def _search(source, lengths, rest, row_max, temperature, high, goal, BY_MASS: tl.constexpr):
    """The least gap up to `high` that takes in `goal` of the listed logits, or that share of their probability.

    A quickselect: each round weighs a few random pivots, and moves the logits between two of them to `rest`. So only
    the first round, which makes two passes, reads the whole list.
    """
    LANES: tl.constexpr = lengths.shape[0]
    lane, low, rounds = tl.arange(0, LANES), tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    depth = tl.max(lengths)
    while depth > 0:
        pivots = _pivots(source, lengths, row_max, rounds)
        sums, whole = tl.zeros((_PIVOTS, LANES), tl.float32), tl.zeros((LANES,), tl.float32)
        for level in tl.range(0, depth, num_stages=5):
            gaps = tl.abs(row_max - tl.load(source + level * LANES + lane, level < lengths, float("-inf")))
            within = gaps.to(tl.int32, bitcast=True)[None, :] <= pivots[:, None]
            if BY_MASS:
                weights = tl.exp(-gaps / temperature)
                whole += weights
                sums += tl.where(within, weights[None, :], 0.0)
            else:
                sums += within.to(tl.float32)
        totals = tl.sum(sums, 1)
        if BY_MASS:
            goal = tl.where(rounds == 0, goal * tl.sum(whole), goal)
        enough = (totals >= goal) | (pivots >= high)
        low, high = tl.max(tl.where(enough, low, pivots)), tl.min(tl.where(enough, tl.minimum(pivots, high), high))
        goal -= tl.max(tl.where(enough, 0.0, totals))
        lengths = _keep(source, lengths, rest, row_max, low, high)
        source, depth, rounds = rest, tl.max(lengths), rounds + 1
    return high


@triton.jit
def _pivots(source, lengths, row_max, seed):
    """The gaps of a few random logits of the list. A group of lanes that has none gives infinity."""
    LANES: tl.constexpr = lengths.shape[0]
    lane = tl.arange(0, LANES)
    random = (_mix((seed * LANES + lane + 1).to(tl.uint32)) >> 2).to(tl.int32)
    picked = tl.load(source + random % tl.maximum(lengths, 1) * LANES + lane, lengths > 0, 0.0)
    gaps = tl.where(lengths > 0, tl.abs(row_max - picked).to(tl.int32, bitcast=True), _INFINITY_BITS)
    tickets = (tl.where(lengths > 0, random + 1, 0).to(tl.int64) << 32) | gaps.to(tl.int64)
    return tl.max(tl.reshape(tickets, (LANES // _PIVOTS, _PIVOTS)), 0).to(tl.int32)


@triton.jit
def _keep(source, lengths, out, row_max, low, high):
    """List in `out`, which may be `source`, the logits whose gaps lie strictly between two. Returns its lengths."""
    LANES: tl.constexpr = lengths.shape[0]
    lane, kept = tl.arange(0, LANES), tl.zeros_like(lengths)
    tl.debug_barrier()  # the compiler may give a lane's loads and its stores to different threads
    for level in tl.range(0, tl.max(lengths), num_stages=5):
        logit = tl.load(source + level * LANES + lane, level < lengths, 0.0)
        gaps = tl.abs(row_max - logit).to(tl.int32, bitcast=True)
        wanted = (level < lengths) & (gaps > low) & (gaps < high)
        tl.store(out + kept * LANES + lane, logit, wanted)
        kept += wanted.to(tl.int32)
    tl.debug_barrier()
    return kept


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
    temperature = load_float(settings + 3)
    if temperature > 0:
        gaps = tl.load(row_maxima + row) - scores
        scaled = -gaps / temperature
        kept = (gaps <= tl.load(cutoffs + row)) & (tl.exp(scaled) >= load_float(settings + 5))
        scores = tl.where(kept, scaled + _gumbel(tokens, settings), float("-inf"))
    best = tl.max(scores)
    place = row * tl.num_programs(1) + chunk
    tl.store(best_scores + place, best)
    # Even a row of NaN must give a token of the vocabulary.
    tl.store(best_tokens + place, tl.min(tl.where(scores == best, tokens, width - 1)))
