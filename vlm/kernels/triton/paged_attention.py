# mypy: allow-untyped-defs
"""Causal attention over the paged cache. A tile's rows are the query heads of one KV head, token after token.

Prompts are divided by queries. One token has too few to fill a GPU, so decoding splits its context instead.
Grids depend only on shapes, and programs find their own work, so a launch can be captured and replayed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.architecture import Heads
from vlm.kernels.interface import KVCache, PagedBatch
from vlm.kernels.triton.flash import LOWEST, attend_tile, load_queries, score_scale, store_output, tiling
from vlm.kernels.triton.target import Target

_PROGRAMS_PER_PROCESSOR = 4
_MAX_SPLITS = 64
_SHORTEST_SPLIT = 128
# A batch that fills the GPU unsplit still splits very long contexts, or all would wait for them.
_MIN_SPLITS = 4
_SHORTEST_SPARE_SPLIT = 2048
_MERGED_AT_ONCE = 8192  # elements

# These change from step to step, and must not choose a variant of a kernel.
_jit = triton.jit(
    do_not_specialize=["tokens", "sequences", "window", "table_stride", "splits", "shortest"],
    do_not_specialize_on_alignment=["starts", "lengths", "last", "tables", "scales"],
)


def attend_paged(
    target: Target,
    qkv: Tensor,
    out: Tensor,
    heads: Heads,
    cache: KVCache,
    batch: PagedBatch,
    window: int | None,
    scale: float | None,
) -> None:
    """`qkv` may hold queries alone. A token sees ahead to `batch.last_visible`, if there is one."""
    tokens, (sequences, table_width) = qkv.shape[0], batch.block_tables.shape
    group, window = heads.query // heads.kv, window or 2**30
    extents = (batch.query_starts, batch.context_lengths, batch.last_visible, tokens, sequences, window)
    pool = (cache.keys, cache.values, cache.scales, batch.block_tables, batch.block_tables.stride(0))
    shape: dict[str, float] = {"GROUP": group, "KV": heads.kv, "BLOCK": cache.block_size, "HAS_FP8": target.has_fp8}
    shape |= {"FUSED": qkv.shape[1] // heads.size, "SCALE": score_scale(heads.size, scale)}  # FUSED heads in a row
    if tokens > sequences:
        tiles = tiling(target, qkv.dtype, heads.size, "prefill", fp8=cache.format == "fp8")
        programs = (tokens * group // tiles["ROWS"] + sequences) * heads.kv
        _prefill_attention[(programs,)](qkv, out, *pool, *extents, **shape, **tiles)

    rows = min(tokens, sequences)
    splits, shortest = -(-_PROGRAMS_PER_PROCESSOR * target.processors // (rows * heads.kv)), _SHORTEST_SPLIT
    if splits == 1:
        splits, shortest = _MIN_SPLITS, _SHORTEST_SPARE_SPLIT
    splits = min(splits, _MAX_SPLITS, -(-min(window, table_width * cache.block_size) // shortest))
    means = qkv.new_empty((rows, splits, heads.query, heads.size), dtype=torch.float32)
    # Each split's largest score and sum of weights, by which `_merge_splits` combines their means.
    stats = qkv.new_empty((rows, splits, heads.query, 2), dtype=torch.float32)
    tiles = tiling(target, qkv.dtype, heads.size, "decode")
    group_tile, size_tile = 1 << (group - 1).bit_length(), 1 << (heads.size - 1).bit_length()
    _decode_attention[(heads.kv, rows, splits)](
        qkv, out, means, stats, *pool, *extents, splits, shortest,
        **shape, **(tiles | {"ROWS": max(tiles["ROWS"], group_tile)}),
    )  # fmt: skip
    _merge_splits[(heads.kv, rows)](
        out, means, stats, *extents, splits, shortest,
        GROUP=group, KV=heads.kv, SIZE=heads.size, KEYS=tiles["KEYS"], GROUP_TILE=group_tile, SIZE_TILE=size_tile,
        SPLIT_TILE=min(32, max(1, _MERGED_AT_ONCE // (group_tile * size_tile))),
    )  # fmt: skip


@triton.jit
def find_sequence(index, starts, sequences, GROUP: tl.constexpr, ROWS: tl.constexpr, SPARE: tl.constexpr):
    """The last sequence `s` for which `starts[s] * GROUP // ROWS + s * SPARE` is at most `index`."""
    count = 0
    for first in tl.range(0, sequences, 256, num_stages=1):
        s = first + tl.arange(0, 256)
        begins = tl.load(starts + s, s < sequences, 0) * GROUP // ROWS + s * SPARE
        count += tl.sum(((s < sequences) & (begins <= index)).to(tl.int32))
    return count - 1


@triton.jit
def _cache_offsets(table, position, end, head, KV: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    """Offsets into the pool. Positions from `end` on read no table entry, as those hold garbage."""
    index = position.to(tl.uint32)  # divides faster
    block = tl.load(table + index // BLOCK) if end is None else tl.load(table + index // BLOCK, position < end, 0)
    return block.to(tl.int64) * (KV * BLOCK * SIZE) + (head * BLOCK + (index % BLOCK).to(tl.int32)) * SIZE


@triton.jit
def _scales(scales, head, KV: tl.constexpr, SCALE: tl.constexpr):
    """What scores and outputs are multiplied by. An FP8 cache's scales go here, not on each key and value."""
    of_scores, of_outputs = SCALE, 1.0
    if scales is not None:
        of_scores, of_outputs = tl.load(scales + head) * of_scores, tl.load(scales + KV + head)
    return of_scores, of_outputs


@_jit
def _prefill_attention(
    qkv, out, keys, values, scales, tables, table_stride, starts, lengths, last, tokens, sequences, window,
    GROUP: tl.constexpr, KV: tl.constexpr, FUSED: tl.constexpr,
    SCALE: tl.constexpr, BLOCK: tl.constexpr, HAS_FP8: tl.constexpr,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # Backwards, since a prompt's last tiles take longest. Each sequence has one spare tile, for its remainder.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, head = program // KV, program % KV
    sequence = find_sequence(tile, starts, sequences, GROUP, ROWS, 1)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    first_row = (tile - start * GROUP // ROWS - sequence) * ROWS
    if (count == 1) | (first_row >= count * GROUP):
        return
    row = first_row + tl.arange(0, ROWS)
    token, query_head = tl.minimum(row // GROUP, count - 1), head * GROUP + row % GROUP
    queries, state = load_queries(qkv + ((start + token).to(tl.int64) * FUSED + query_head) * SIZE, SIZE, MAIN, REST)
    table = tables + sequence.to(tl.int64) * table_stride
    scale, out_scale = _scales(scales, head, KV, SCALE)

    # Some row sees each key from `low` to `high`, and every row sees the whole tiles from `inner` to `outer`.
    past = tl.load(lengths + sequence) - count
    earliest, latest = past + first_row // GROUP, past + tl.minimum((first_row + ROWS - 1) // GROUP, count - 1)
    low, high = tl.maximum(earliest + 1 - window, 0), latest + 1
    inner = low + tl.cdiv(tl.maximum(high - window, 0) - low, KEYS) * KEYS
    if last is not None:
        ends = tl.load(last + start + token)
        high = tl.max(ends) + 1
    outer = inner + tl.maximum(earliest + 1 - inner, 0) // KEYS * KEYS
    for first in range(inner, outer, KEYS):
        at = _cache_offsets(table, first + tl.arange(0, KEYS), None, head, KV, BLOCK, SIZE)
        state = attend_tile(state, queries, keys + at, values + at, None, None, scale, SIZE, REST, HAS_FP8)
    # The edges on both sides are a tile or two, and pipelining them would spill registers.
    for edge in tl.range(low, high - (outer - inner), KEYS, num_stages=1):
        position = tl.where(edge < inner, edge, edge + outer - inner) + tl.arange(0, KEYS)
        at = _cache_offsets(table, position, high, head, KV, BLOCK, SIZE)
        visible = ((past + token)[:, None] - position[None, :]).to(tl.uint32) < window.to(tl.uint32)
        if last is not None:
            visible |= (position[None, :] > (past + token)[:, None]) & (position[None, :] <= ends[:, None])
        state = attend_tile(
            state, queries, keys + at, values + at, position < high, visible, scale, SIZE, REST, HAS_FP8
        )
    rows = out + ((start + token).to(tl.int64) * GROUP * KV + query_head) * SIZE
    store_output(state, rows, row < count * GROUP, out_scale, SIZE, REST)


@triton.jit
def _decode_range(row, starts, lengths, last, tokens, sequences, window, splits, shortest, KEYS: tl.constexpr):
    """A row's token and sequence, the range of keys that it sees, and the length of its splits.

    Beside prompts, a row is a sequence, and its range is empty unless it has one token. Otherwise a row is a token.
    """
    sequence, token = row, tl.load(starts + row)
    following = tl.load(starts + row + 1)
    single = following == token + 1
    if (tokens <= sequences) & ((token != row) | (following != row + 1)):
        sequence, token = find_sequence(row, starts, sequences, 1, 1, 0), row
        following = tl.load(starts + sequence + 1)
    high = tl.where(single | (tokens <= sequences), tl.load(lengths + sequence) - (following - 1 - token), 0)
    low = tl.maximum(high - window, 0)
    if last is not None:
        high = tl.where(high > 0, tl.load(last + token, high > 0, 0) + 1, 0)
    span = tl.maximum(tl.cdiv(high - low, splits * KEYS) * KEYS, shortest)
    return token.to(tl.int64), sequence.to(tl.int64), low, high, span


@_jit
def _decode_attention(
    qkv, out, means, stats, keys, values, scales, tables, table_stride,
    starts, lengths, last, tokens, sequences, window, splits, shortest,
    GROUP: tl.constexpr, KV: tl.constexpr, FUSED: tl.constexpr,
    SCALE: tl.constexpr, BLOCK: tl.constexpr, HAS_FP8: tl.constexpr,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token, sequence, low, high, span = _decode_range(
        row, starts, lengths, last, tokens, sequences, window, splits, shortest, KEYS
    )
    unsplit = high - low <= span
    low += split * span
    high = tl.minimum(high, low + span)
    if low >= high:
        return
    member = tl.arange(0, ROWS)
    query_head = head * GROUP + tl.minimum(member, GROUP - 1)
    queries, state = load_queries(qkv + (token * FUSED + query_head) * SIZE, SIZE, MAIN, REST)
    table = tables + sequence * table_stride
    scale, out_scale = _scales(scales, head, KV, SCALE)
    # Memory bounds this loop, so masking every tile costs less than leaving the last one out of the pipeline.
    for first in range(low, high, KEYS):
        position = first + tl.arange(0, KEYS)
        at, present = _cache_offsets(table, position, high, head, KV, BLOCK, SIZE), position < high
        state = attend_tile(
            state, queries, keys + at, values + at, present, present[None, :], scale, SIZE, REST, HAS_FP8
        )
    if unsplit:
        store_output(state, out + (token * GROUP * KV + query_head) * SIZE, member < GROUP, out_scale, SIZE, REST)
        return
    part = (row * splits + split).to(tl.int64) * GROUP * KV + query_head
    store_output(state, means + part * SIZE, member < GROUP, out_scale, SIZE, REST)
    tl.store(stats + 2 * part, state[0], member < GROUP)
    tl.store(stats + 2 * part + 1, state[1], member < GROUP)


@_jit
def _merge_splits(
    out, means, stats, starts, lengths, last, tokens, sequences, window, splits, shortest,
    GROUP: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr,
    GROUP_TILE: tl.constexpr, SIZE_TILE: tl.constexpr, SPLIT_TILE: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1)
    token, _, low, high, span = _decode_range(
        row, starts, lengths, last, tokens, sequences, window, splits, shortest, KEYS
    )
    used = tl.cdiv(high - low, span)
    if used <= 1:
        return
    member, column = tl.arange(0, GROUP_TILE)[:, None], tl.arange(0, SIZE_TILE)[None, :]
    query_head = head * GROUP + tl.minimum(member, GROUP - 1)
    row_max, row_sum = tl.full([GROUP_TILE, 1], LOWEST, tl.float32), tl.zeros([GROUP_TILE, 1], tl.float32)
    acc = tl.zeros([GROUP_TILE, SIZE_TILE], tl.float32)
    for first in range(0, used, SPLIT_TILE):
        split = first + tl.arange(0, SPLIT_TILE)[:, None, None]
        part = (row * splits + split).to(tl.int64) * GROUP * KV + query_head[None, :, :]
        maxima, sums = (
            tl.load(stats + 2 * part, split < used, LOWEST),
            tl.load(stats + 2 * part + 1, split < used, 0),
        )
        mean = tl.load(means + part * SIZE + column[None, :, :], (split < used) & (column[None, :, :] < SIZE), 0)
        new_max = tl.maximum(row_max, tl.max(maxima, 0))
        weights, decay = sums * tl.exp2(maxima - new_max[None, :, :]), tl.exp2(row_max - new_max)
        row_max, row_sum, acc = new_max, row_sum * decay + tl.sum(weights, 0), acc * decay + tl.sum(weights * mean, 0)
    tl.store(out + (token * GROUP * KV + query_head) * SIZE + column, acc / row_sum, (member < GROUP) & (column < SIZE))
