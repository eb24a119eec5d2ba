"""The interface's attention operations, for a given target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm.architecture import Heads
from vlm.kernels.interface import KVCache, PagedBatch, Rotation
from vlm.kernels.triton.packed_attention import attend_runs
from vlm.kernels.triton.paged_attention import attend_cache
from vlm.kernels.triton.rotary import normalize, rotate
from vlm.kernels.triton.target import Target


def new_kv_cache(
    target: Target,
    device: torch.device,
    dtype: torch.dtype,
    blocks: int,
    block_size: int,
    heads: Heads,
    scales: Tensor | None = None,
) -> KVCache:
    """Each head's part of a block is contiguous. An FP8 cache holds its codes as uint8."""
    if scales is not None:
        dtype, scales = torch.uint8, scales.to(device).contiguous()
    keys = torch.empty(blocks, heads.kv, block_size, heads.size, dtype=dtype, device=device)
    return KVCache(keys, torch.empty_like(keys), block_size, scales)


def norm_heads(target: Target, qkv: Tensor, heads: Heads, query_scale: Tensor, key_scale: Tensor, eps: float) -> None:
    if qkv.numel():
        normalize(qkv, heads, query_scale, key_scale, eps)


def packed_attention(
    target: Target, qkv: Tensor, heads: Heads, lengths: Sequence[int], rotation: Rotation | None
) -> Tensor:
    out = qkv.new_empty(qkv.shape[0], heads.query * heads.size)
    if out.numel():
        if rotation is not None:
            rotate(target, qkv, heads, rotation)
        attend_runs(target, qkv, out, heads, lengths)
    return out


def paged_attention(
    target: Target, qkv: Tensor, heads: Heads, rotation: Rotation, cache: KVCache, batch: PagedBatch, window: int | None
) -> Tensor:
    out = qkv.new_empty(qkv.shape[0], heads.query * heads.size)
    if out.numel():
        rotate(target, qkv, heads, rotation, cache, batch.slots)
        attend_cache(target, qkv, out, heads, cache, batch, window)
    return out
