# mypy: allow-untyped-defs
"""Bidirectional attention inside each of several sequences laid end to end, for vision towers."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.architecture import Heads
from vlm.kernels.lengths import PaddedLengths, query_tiles
from vlm.kernels.staging import to_device
from vlm.kernels.triton.flash import attend_tile, load_queries, score_scale, store_output, tiling
from vlm.kernels.triton.target import Target

_IN_GRAPHS: set[Tensor] = set()  # work lists whose addresses CUDA graphs hold, which must outlive their cache


def attend_packed(
    target: Target,
    qkv: Tensor,
    out: Tensor,
    heads: Heads,
    lengths: Sequence[int],
    scale: float | None,
    skipped: frozenset[int],
) -> None:
    """Leaves out the sequences whose lengths are `skipped`."""
    tiles = tiling(target, qkv.dtype, heads.size, "packed")
    if isinstance(lengths, PaddedLengths):
        work = lengths.table(tiles["ROWS"])
    elif skipped.issuperset(lengths):
        return
    else:
        work = _work_list(tuple(lengths), skipped, tiles["ROWS"], qkv.device)
        if qkv.is_cuda and torch.cuda.is_current_stream_capturing():
            _IN_GRAPHS.add(work)
    _packed_attention[(work.shape[0], heads.query)](
        qkv, out, work, QUERY=heads.query, KV=heads.kv, SCALE=score_scale(heads.size, scale), **tiles
    )


@lru_cache(maxsize=4)  # every layer of a tower asks for the same
def _work_list(lengths: tuple[int, ...], skipped: frozenset[int], rows: int, device: torch.device) -> Tensor:
    return to_device(torch.tensor(query_tiles(lengths, rows, skipped), dtype=torch.int32, device="cpu"), device)


@triton.jit
def _packed_attention(
    qkv, out, work, QUERY: tl.constexpr, KV: tl.constexpr, SCALE: tl.constexpr,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = (QUERY + 2 * KV) * SIZE
    work += 3 * tl.program_id(0)
    start, length, first, head = tl.load(work).to(tl.int64), tl.load(work + 1), tl.load(work + 2), tl.program_id(1)
    row = first + tl.arange(0, ROWS)
    queries, state = load_queries(qkv + (start + tl.minimum(row, length - 1)) * WIDTH + head * SIZE, SIZE, MAIN, REST)
    keys = qkv + start * WIDTH + (QUERY + head // (QUERY // KV)) * SIZE
    key = tl.arange(0, KEYS)
    whole = length // KEYS * KEYS
    for _ in range(0, whole, KEYS):
        at = keys + key * WIDTH
        state = attend_tile(state, queries, at, at + KV * SIZE, None, None, SCALE, SIZE, REST, False)
        keys += KEYS * WIDTH
    if whole < length:
        at, present = keys + key * WIDTH, key < length - whole
        state = attend_tile(state, queries, at, at + KV * SIZE, present, present[None, :], SCALE, SIZE, REST, False)
    store_output(state, out + ((start + row) * QUERY + head) * SIZE, row < length, 1.0, SIZE, REST)
