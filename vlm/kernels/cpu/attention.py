"""The operands of attention and of the delta rule, checked and described in the library's structures."""

import ctypes

import torch
from torch import Tensor

from vlm.architecture import Heads
from vlm.kernels.cpu import ops
from vlm.kernels.cpu.ops import Kind, matrix_shape, pointer
from vlm.kernels.cpu.weights import FORMATS
from vlm.kernels.interface import DeltaRule, KVCache, Rotation, StateBatch

_PAGE_KEYS = 16  # see csrc/pages.h


def cache_shape(slots: int, heads: Heads, padded_size: int) -> tuple[int, int, int]:
    return heads.kv, slots + -slots % _PAGE_KEYS, padded_size


def describe_cache(cache: KVCache, heads: Heads, padded_size: int) -> ctypes.Structure:
    if cache.block_size < 1:
        raise ValueError(f"block_size must be positive, not {cache.block_size}")
    slots = cache.blocks * cache.block_size
    stored, shape = FORMATS[cache.format], cache_shape(slots, heads, padded_size)
    if (cache.format == "fp8") != (cache.scales is not None):
        raise ValueError("an FP8 cache must have scales, and no other cache may")
    keys = pointer("cache.keys", cache.keys, shape, stored.dtype)
    values = pointer("cache.values", cache.values, shape, stored.dtype)
    scales = pointer("cache.scales", cache.scales, (2, heads.kv))
    return ops.Cache(keys, values, stored.code, slots, cache.block_size, scales)


def describe_attention(
    qkv: Tensor,
    heads: Heads,
    rotation: Rotation | None,
    starts: Tensor,
    sequences: int,
    scale: float | None,
    rounded: bool,
    out: Tensor,
    only_queries: bool = False,
) -> ctypes.Structure:
    tokens, pairs = qkv.shape[0], rotation.cos.shape[-1] if rotation else 0
    if heads.kv < 1 or heads.query % heads.kv or heads.size < 1 or 2 * pairs > heads.size:
        raise ValueError(f"{heads} needs whole groups of query heads, and room for its {pairs} rotated pairs")
    return ops.Attention(
        pointer("qkv", qkv, (tokens, heads.widths[0] if only_queries else sum(heads.widths))),
        tokens,
        heads.query,
        heads.kv,
        heads.size,
        pointer("cos", rotation.cos if rotation else None, (tokens, pairs)),
        pointer("sin", rotation.sin if rotation else None, (tokens, pairs)),
        pointer("query_gain", rotation.query_gain if rotation else None, (tokens,)),
        pairs,
        heads.size**-0.5 if scale is None else scale,
        only_queries,
        pointer("query_starts", starts, (sequences + 1,), torch.int32),
        sequences,
        rounded,
        out.data_ptr(),
    )


def describe_delta_rule(
    x: Tensor, steps: Tensor, rule: DeltaRule, states: Tensor, batch: StateBatch, out: Tensor
) -> ctypes.Structure:
    heads, sequences = rule.heads, len(batch.read_slots)
    (tokens, _), (slots, _) = matrix_shape("x", x), matrix_shape("states", states)
    if min(heads.key, heads.key_size, heads.value_size, heads.taps) < 1 or heads.value % heads.key:
        raise ValueError(f"{heads} needs positive sizes, and whole groups of value heads")
    return ops.DeltaRule(
        Kind.DELTA_RULE,
        pointer("x", x, (tokens, sum(heads.widths))),
        pointer("steps", steps, (tokens, 2 * heads.value)),
        tokens,
        heads.key,
        heads.value,
        heads.key_size,
        heads.value_size,
        heads.taps,
        pointer("convolution", rule.convolution, (heads.taps, heads.channels)),
        pointer("decay_rates", rule.decay_rates, (heads.value,)),
        pointer("time_bias", rule.time_bias, (heads.value,)),
        pointer("norm_scale", rule.norm_scale, (heads.value_size,)),
        rule.norm_eps,
        pointer("states", states, (slots, heads.state_size)),
        slots,
        pointer("query_starts", batch.query_starts, (sequences + 1,), torch.int32),
        pointer("read_slots", batch.read_slots, (sequences,), torch.int32),
        pointer("write_slots", batch.write_slots, (tokens,), torch.int32),
        sequences,
        out.data_ptr(),
    )
