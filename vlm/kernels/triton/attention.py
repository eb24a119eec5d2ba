"""The interface's attention operations, for a given target."""

from collections.abc import Sequence

from torch import Tensor

from vlm.architecture import Heads
from vlm.kernels.interface import KVCache, PagedBatch, Rotation
from vlm.kernels.triton.packed_attention import attend_runs
from vlm.kernels.triton.paged_attention import attend_cache
from vlm.kernels.triton.rotary import normalize, rotate
from vlm.kernels.triton.target import Target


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
