"""The parts from which a family builds each layer of its decoder."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from vlm.architecture import Activation, Heads, RotaryConfig
from vlm.kernels import Kernels, KVCache, PagedBatch, Rotation
from vlm.kernels.formats import dtype_name
from vlm.parallel.layers import MLP, AttentionWeights, Norm, Residual
from vlm.parallel.loader import Loader
from vlm.text.experts import MixtureOfExperts


@dataclass(frozen=True)
class PagedKV:
    """The state that an attention layer needs on this rank: keys and values for every token, in blocks."""

    heads: Heads
    format: str  # "fp8", or the name of the model's dtype
    scales: Tensor | None  # of an FP8 cache

    def block_bytes(self, kernels: Kernels, block_size: int) -> int:
        item_bytes = 1 if self.format == "fp8" else kernels.dtype.itemsize
        return 2 * self.heads.kv * kernels.cached_head_size(self.heads.size) * block_size * item_bytes

    def allocate(self, kernels: Kernels, blocks: int, block_size: int) -> KVCache:
        return kernels.new_kv_cache(blocks, block_size, self.heads, self.scales)


class Layer(Protocol):
    """What the decoder asks of a layer."""

    rotary: RotaryConfig
    state: PagedKV

    def __call__(self, residual: Residual, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Residual: ...


class Attention:
    """Causal attention over the paged KV cache, for this rank's heads."""

    def __init__(
        self,
        loader: Loader,
        width: int,
        heads: Heads,
        rotary: RotaryConfig,
        *,
        window: int | None = None,
        bias: bool = False,
        fused: str | None = None,
        qk_norm_eps: float | None = None,
    ) -> None:
        """`fused` names a module that holds q, k and v. With `qk_norm_eps`, queries and keys get an RMSNorm by head."""
        self._kernels, self._window, self._qk_norm_eps = loader.kernels, window, qk_norm_eps
        self._weights = weights = AttentionWeights(loader, width, heads, bias=bias, fused=fused)
        if qk_norm_eps is not None:
            self._q_norm, self._k_norm = (loader.keep(loader.read(f"{x}_norm.weight", (heads.size,))) for x in "qk")
        self.rotary = rotary
        kv_format = "fp8" if loader.fp8_kv_cache else dtype_name(loader.kernels.dtype)
        self.state = PagedKV(weights.heads, kv_format, loader.kv_scales(heads.kv, weights.shard.kv))

    def add_to(self, residual: Tensor, x: Tensor, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Residual:
        weights = self._weights
        qkv = self._kernels.linear(x, weights.qkv)
        if self._qk_norm_eps is not None:
            self._kernels.norm_heads(qkv, weights.heads, self._q_norm, self._k_norm, self._qk_norm_eps)
        attended = self._kernels.paged_attention(qkv, weights.heads, rotation, cache, batch, self._window)
        return weights.output.add_to(residual, attended)


FeedForward = MLP | MixtureOfExperts


class DecoderLayer:
    """Attention, then a feed-forward. Each reads an RMSNorm of the residual, and adds to it."""

    def __init__(self, loader: Loader, attention: Attention, mlp: FeedForward, width: int, norm_eps: float) -> None:
        self._attention, self._mlp = attention, mlp
        self._attention_norm = Norm(loader.at("input_layernorm"), width, norm_eps)
        self._mlp_norm = Norm(loader.at("post_attention_layernorm"), width, norm_eps)
        self.rotary, self.state = attention.rotary, attention.state

    def __call__(self, residual: Residual, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Residual:
        x, normed = self._attention_norm.add_and_norm(residual)
        x, normed = self._mlp_norm.add_and_norm(self._attention.add_to(x, normed, rotation, cache, batch))
        return self._mlp.add_to(x, normed)
