# mypy: allow-untyped-defs
"""What happens to each head before attention: its norm, its rotation, and its write to the cache."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from vlm.architecture import Heads
from vlm.kernels.interface import KVCache, Rotation
from vlm.kernels.triton.fp8 import to_fp8
from vlm.kernels.triton.target import Target

_ELEMENTS = 4096  # of queries, that one program aims to take


def norm_heads(qkv: Tensor, heads: Heads, query_scale: Tensor, key_scale: Tensor, eps: float, values: bool) -> None:
    tiles, tokens = _tiling(heads), qkv.shape[0]
    _norm_heads[(-(-tokens // tiles["TOKENS"]),)](qkv, query_scale, key_scale, eps, tokens, VALUES=values, **tiles)


def rotate(
    target: Target,
    qkv: Tensor,
    heads: Heads,
    rotation: Rotation,
    cache: KVCache | None = None,
    slots: Tensor | None = None,
) -> None:
    """Rotate queries in place. Keys are rotated in place too, or with a cache are written there with the values."""
    tiles, tokens = _tiling(heads), qkv.shape[0]
    pool = (None, None, None) if cache is None else (cache.keys, cache.values, cache.scales)
    _rotate_heads[(-(-tokens // tiles["TOKENS"]),)](
        qkv, rotation.cos.contiguous(), rotation.sin.contiguous(), rotation.query_gain, *pool, slots, tokens,
        BLOCK=0 if cache is None else cache.block_size, HAS_FP8=target.has_fp8,
        PAIRS=rotation.cos.shape[1], **tiles,
    )  # fmt: skip


@cache
def _tiling(heads: Heads) -> dict[str, int]:
    query, kv, size = (triton.next_power_of_2(max(1, count)) for count in (heads.query, heads.kv, heads.size))
    return {
        "QUERY": heads.query,
        "KV": heads.kv,
        "SIZE": heads.size,
        "TOKENS": max(1, _ELEMENTS // (query * size)),
        "QUERY_TILE": query,
        "KV_TILE": kv,
        "SIZE_TILE": size,
        "num_warps": 4 if query * size <= _ELEMENTS else 8,
    }


@triton.jit
def _heads(tokens, COUNT: tl.constexpr, TILE: tl.constexpr, TOKENS: tl.constexpr):
    """For each of this program's rows: its token, its head, and whether both exist."""
    row = tl.arange(0, TOKENS * TILE)[:, None]
    token, head = tl.program_id(0).to(tl.int64) * TOKENS + row // TILE, row % TILE
    return token, head, (token < tokens) & (head < COUNT)


@triton.jit
def _norm(rows, valid, scale, eps, SIZE: tl.constexpr, SIZE_TILE: tl.constexpr):
    column = tl.arange(0, SIZE_TILE)[None, :]
    x = tl.load(rows + column, valid & (column < SIZE), 0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    if scale is not None:
        x = x.to(rows.dtype.element_ty).to(tl.float32) * tl.load(scale + column, column < SIZE, 0).to(tl.float32)
    tl.store(rows + column, x, valid & (column < SIZE))


@triton.jit(do_not_specialize=["tokens"])
def _norm_heads(
    qkv, query_scale, key_scale, eps, tokens,
    VALUES: tl.constexpr, QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr,
    TOKENS: tl.constexpr, QUERY_TILE: tl.constexpr, KV_TILE: tl.constexpr, SIZE_TILE: tl.constexpr,
):  # fmt: skip
    token, head, valid = _heads(tokens, QUERY, QUERY_TILE, TOKENS)
    _norm(qkv + (token * (QUERY + 2 * KV) + head) * SIZE, valid, query_scale, eps, SIZE, SIZE_TILE)
    token, head, valid = _heads(tokens, KV, KV_TILE, TOKENS)
    _norm(qkv + (token * (QUERY + 2 * KV) + QUERY + head) * SIZE, valid, key_scale, eps, SIZE, SIZE_TILE)
    if VALUES:
        _norm(qkv + (token * (QUERY + 2 * KV) + QUERY + KV + head) * SIZE, valid, None, eps, SIZE, SIZE_TILE)


@triton.jit
def _load_rotated(at, apart, cos, sin, token, pair, mask, PAIRS: tl.constexpr):
    first, second = tl.load(at, mask, 0).to(tl.float32), tl.load(at + apart, mask, 0).to(tl.float32)
    angle, turns = token * PAIRS + pair, mask & (pair < PAIRS)
    c, s = tl.load(cos + angle, turns, 1), tl.load(sin + angle, turns, 0)
    return first * c - second * s, second * c + first * s


@triton.jit
def _write(at, x, mask, scale, HAS_FP8: tl.constexpr):
    if scale is not None:
        x = to_fp8(tl.div_rn(x.to(tl.float32), tl.broadcast_to(scale, x.shape)), HAS_FP8)
    tl.store(at, x, mask)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["gain", "scales", "slots"])
def _rotate_heads(
    qkv, cos, sin, gain, keys, values, scales, slots, tokens, PAIRS: tl.constexpr,
    BLOCK: tl.constexpr, HAS_FP8: tl.constexpr, QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr,
    TOKENS: tl.constexpr, QUERY_TILE: tl.constexpr, KV_TILE: tl.constexpr, SIZE_TILE: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = SIZE // 2
    pair = tl.arange(0, SIZE_TILE // 2)[None, :]
    column, apart = pair, HALF
    if PAIRS < HALF:  # the elements that do not turn are paired too, at an angle of zero
        column, apart = tl.where(pair < PAIRS, pair, pair + PAIRS), tl.where(pair < PAIRS, PAIRS, HALF - PAIRS)

    token, head, valid = _heads(tokens, QUERY, QUERY_TILE, TOKENS)
    at, mask = qkv + (token * (QUERY + 2 * KV) + head) * SIZE + column, valid & (pair < HALF)
    first, second = _load_rotated(at, apart, cos, sin, token, pair, mask, PAIRS)
    if gain is not None:
        factor = tl.load(gain + token, valid, 0)
        first, second = first * factor, second * factor
    tl.store(at, first, mask)
    tl.store(at + apart, second, mask)

    token, head, valid = _heads(tokens, KV, KV_TILE, TOKENS)
    at, mask = qkv + (token * (QUERY + 2 * KV) + QUERY + head) * SIZE + column, valid & (pair < HALF)
    first, second = _load_rotated(at, apart, cos, sin, token, pair, mask, PAIRS)
    first, second = first.to(qkv.dtype.element_ty), second.to(qkv.dtype.element_ty)
    if keys is None:
        tl.store(at, first, mask)
        tl.store(at + apart, second, mask)
    else:
        value_first, value_second = tl.load(at + KV * SIZE, mask, 0), tl.load(at + KV * SIZE + apart, mask, 0)
        slot = tl.load(slots + token, valid, 0)
        place = ((slot // BLOCK * KV + head) * BLOCK + slot % BLOCK) * SIZE + column
        key_scale = None if scales is None else tl.load(scales + head, valid, 1)
        value_scale = None if scales is None else tl.load(scales + KV + head, valid, 1)
        _write(keys + place, first, mask, key_scale, HAS_FP8)
        _write(keys + place + apart, second, mask, key_scale, HAS_FP8)
        _write(values + place, value_first, mask, value_scale, HAS_FP8)
        _write(values + place + apart, value_second, mask, value_scale, HAS_FP8)
