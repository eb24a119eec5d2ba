# mypy: allow-untyped-defs
"""FlashAttention's loop, which all attention kernels share: one tile of queries, tiles of keys, an online softmax.

Tiles are powers of two, so a head is held in two parts, of MAIN and REST columns: 72 costs 64 + 16, not 128.
"""

from functools import cache
from typing import Literal

import torch
import triton
import triton.language as tl

from vlm.kernels.triton.fp8 import from_fp8
from vlm.kernels.triton.target import Target

LOWEST = tl.constexpr(-1e38)  # finite, so that a row that has seen no key yet does not compute inf - inf
_MIN_TILE = 16  # the smallest side that tl.dot takes
_SPARE_BYTES = 2048  # of shared memory, for block ids and reductions

Kind = Literal["packed", "prefill", "decode"]


@cache
def tiling(target: Target, dtype: torch.dtype, size: int, kind: Kind, fp8: bool = False) -> dict[str, int]:
    """Launch arguments for heads of `size`. They do not depend on the batch, so each kernel compiles once."""
    main, rest = _head_parts(size)
    rows, keys = _tile(target, dtype, main + rest, kind, fp8)
    buffers = 3 if target.backend == "cuda" and not target.cautious else 1  # tiles of keys and values in shared memory
    while (rows + 2 * buffers * keys) * (main + rest) * dtype.itemsize > target.shared_bytes - _SPARE_BYTES:
        if buffers > 2:
            buffers -= 1
        elif keys > _MIN_TILE:
            keys //= 2
        elif rows > _MIN_TILE:
            rows //= 2
        else:
            break
    arguments = {"SIZE": size, "MAIN": main, "REST": rest, "ROWS": rows, "KEYS": keys}
    few_sums = (kind == "decode" or target.cautious) and main + rest <= 256
    arguments["num_warps"] = 4 if few_sums else 256 // target.warp_size
    # Triton divides the stages between a load from the block table and the loads that depend on it.
    arguments["num_stages"] = buffers if kind == "packed" else 2 * buffers - 1
    if target.arch == 90 and kind == "packed" and dtype.itemsize == 2 and main + rest <= 80:
        arguments["maxnreg"] = 128  # two programs to a processor: one multiplies during the other's softmax
    return arguments


def score_scale(size: int, scale: float | None) -> float:
    """With a factor of log2(e), since the softmax uses exp2."""
    return 1.4426950408889634 * (size**-0.5 if scale is None else scale)


def _head_parts(size: int) -> tuple[int, int]:
    whole = max(_MIN_TILE, triton.next_power_of_2(size))
    main, rest = whole // 2, max(_MIN_TILE, triton.next_power_of_2(max(1, size - whole // 2)))
    return (main, rest) if main + rest < whole else (whole, 0)


def _tile(target: Target, dtype: torch.dtype, width: int, kind: Kind, fp8: bool) -> tuple[int, int]:
    """Rows of queries, and keys, that fit in registers."""
    if dtype == torch.float32:  # IEEE products get no tensor cores
        return (_MIN_TILE if kind == "decode" else 32), (32 if width <= 32 else 16)
    if target.cautious:  # under 64 rows, which asynchronous products need
        return (_MIN_TILE if kind == "decode" or width > 128 else 32), (_MIN_TILE if width > 128 else 32)
    if kind == "decode":
        return _MIN_TILE, (64 if width <= 128 else 32)
    if width > 256:
        return 32, 32
    if width > 128:
        return 64, 32
    if kind == "packed":
        return 128, 64
    if target.arch == 90:  # its products read keys and values straight from shared memory
        return 128, (128 if width == 128 and not fp8 else 64)
    if target.has_async_products:  # Blackwell's sums are in tensor memory
        return 128, 64
    return 128, (16 if fp8 and not target.has_fp8 else 32)


@triton.jit
def _load(
    dtype: tl.constexpr,
    rows,
    present,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """COUNT columns from each pointer in `rows`, with zeros for what is absent."""
    columns = FIRST + tl.arange(0, COUNT)[None, :]
    if present is not None:
        part = tl.load(rows[:, None] + columns, present[:, None] & (columns < SIZE), 0)
    elif FIRST + COUNT > SIZE:
        part = tl.load(rows[:, None] + columns, columns < SIZE, 0)
    else:
        part = tl.load(rows[:, None] + columns)
    if part.dtype == tl.uint8:  # an FP8 cache
        part = from_fp8(part, dtype, HAS_FP8)
    return part


@triton.jit
def load_queries(rows, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr):
    """The queries at `rows`, and a state: each row's largest score, its sum of weights, and its weighted values."""
    count: tl.constexpr = rows.shape[0]
    dtype: tl.constexpr = rows.dtype.element_ty
    query = _load(dtype, rows, None, 0, MAIN, SIZE, False)
    query_rest, acc_rest = query, tl.zeros([count, 1], tl.float32)  # placeholders
    if REST:
        query_rest = _load(dtype, rows, None, MAIN, REST, SIZE, False)
        acc_rest = tl.zeros([count, REST], tl.float32)
    row_max, row_sum = tl.full([count], LOWEST, tl.float32), tl.zeros([count], tl.float32)
    return (query, query_rest), (row_max, row_sum, tl.zeros([count, MAIN], tl.float32), acc_rest)


@triton.jit
def attend_tile(
    state, queries, keys, values, present, visible, scale, SIZE: tl.constexpr, REST: tl.constexpr, HAS_FP8: tl.constexpr
):
    """Update the state with one tile of keys and values, given as pointers. `scale` gives scores in base 2.

    The masks `present` [keys] and `visible` [rows or 1, keys] are None for a tile that needs none.
    """
    row_max, row_sum, acc, acc_rest = state
    query, query_rest = queries
    dtype: tl.constexpr = query.dtype
    MAIN: tl.constexpr = query.shape[1]
    scores = tl.dot(query, _load(dtype, keys, present, 0, MAIN, SIZE, HAS_FP8).T, input_precision="ieee")
    if REST:
        key_rest = _load(dtype, keys, present, MAIN, REST, SIZE, HAS_FP8)
        # Loaded later, these would reuse the keys' buffer, and ptxas 12.8 then gives Hopper a wrong address for them.
        value_rest = _load(dtype, values, present, MAIN, REST, SIZE, HAS_FP8)
        scores = tl.dot(query_rest, key_rest.T, scores, input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
    row_sum = row_sum * decay + tl.sum(weights, 1)
    weights = weights.to(dtype)
    value = _load(dtype, values, present, 0, MAIN, SIZE, HAS_FP8)
    acc = tl.dot(weights, value, acc * decay[:, None], input_precision="ieee")
    if REST:
        acc_rest = tl.dot(weights, value_rest, acc_rest * decay[:, None], input_precision="ieee")
    return new_max, row_sum, acc, acc_rest


@triton.jit
def store_output(state, rows, wanted, scale, SIZE: tl.constexpr, REST: tl.constexpr):
    """Store the weighted means of the values, times `scale`, at those pointers in `rows` that are `wanted`."""
    _, row_sum, acc, acc_rest = state
    MAIN: tl.constexpr = acc.shape[1]
    factor = (scale / row_sum)[:, None]
    columns = tl.arange(0, MAIN)[None, :]
    tl.store(rows[:, None] + columns, acc * factor, wanted[:, None] & (columns < SIZE))
    if REST:
        others = MAIN + tl.arange(0, REST)[None, :]
        tl.store(rows[:, None] + others, acc_rest * factor, wanted[:, None] & (others < SIZE))
