"""The parts from which a family builds each layer of its decoder."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from vlm.architecture import Heads, RotaryConfig
from vlm.kernels import KVCache, PagedBatch, Rotation
from vlm.kernels.formats import dtype_name
from vlm.parallel.layers import MLP, PROJECTIONS, AttentionWeights, Norm, Residual
from vlm.parallel.loader import Loader
from vlm.text.delta_net import DeltaNet
from vlm.text.experts import MixtureOfExperts
from vlm.text.state import PagedKV, SharedKV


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
        qk_norm_eps: float | None = None,
        norm_plus_one: bool = False,
        value_norm: bool = False,
        scale: float | None = None,
        bidirectional: bool = False,
        kv_source: int | None = None,
        **projections: Any,
    ) -> None:
        """With `qk_norm_eps`, queries and keys get an RMSNorm by head, and so do values if `value_norm`.

        `scale` multiplies the scores. If `bidirectional`, an image's tokens see each other. `projections` are keywords
        of `AttentionWeights`; a layer with a `kv_source` projects only queries, and reads the cache of that layer.
        """
        self._kernels, self._window, self._scale, self._bidirectional = loader.kernels, window, scale, bidirectional
        self._qk_norm_eps, self._value_norm = qk_norm_eps, value_norm
        self._read_only = kv_source is not None
        if self._read_only:
            projections["inputs"] = PROJECTIONS[:1]
        self._weights = weights = AttentionWeights(loader, width, heads, bias=bias, **projections)
        self._normed_heads = replace(weights.heads, kv=0) if self._read_only else weights.heads
        if qk_norm_eps is not None:
            self._q_norm = self._k_norm = loader.norm_scale("q_norm.weight", heads.size, norm_plus_one)
            if not self._read_only:
                self._k_norm = loader.norm_scale("k_norm.weight", heads.size, norm_plus_one)
        self.rotary, self.inputs = rotary, weights.qkv
        kv_format = "fp8" if loader.fp8_kv_cache else dtype_name(loader.kernels.dtype)
        own = PagedKV(weights.heads, kv_format, loader.kv_scales(heads.kv, weights.shard.kv), window)
        self.state = own if kv_source is None else SharedKV(kv_source)

    def add_to(self, residual: Tensor, x: Tensor, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Residual:
        return self._weights.output.add_to(residual, self._attend(x, rotation, cache, batch))

    def __call__(self, x: Tensor, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Tensor:
        """The output alone, for a layer that does more to it before adding it."""
        return self._weights.output(self._attend(x, rotation, cache, batch))

    def _attend(self, x: Tensor, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Tensor:
        kernels, weights = self._kernels, self._weights
        qkv = kernels.linear(x, weights.qkv)
        if (eps := self._qk_norm_eps) is not None:
            kernels.norm_heads(qkv, self._normed_heads, self._q_norm, self._k_norm, eps, values=self._value_norm)
        attended = kernels.paged_attention(
            qkv,
            weights.heads,
            rotation,
            cache,
            batch,
            self._window,
            scale=self._scale,
            bidirectional=self._bidirectional,
            read_only=self._read_only,
        )
        return kernels.gate(attended, kernels.linear(x, weights.gate), "sigmoid") if weights.gate else attended


Mixer = Attention | DeltaNet
FeedForward = MLP | MixtureOfExperts


class DecoderLayer:
    """A mixer of tokens, then a feed-forward. Each reads an RMSNorm of the residual, and adds to it."""

    def __init__(
        self, loader: Loader, mixer: Mixer, mlp: FeedForward, width: int, norm_eps: float, norm_plus_one: bool = False
    ) -> None:
        self._mixer, self._mlp = mixer, mlp
        self._mixer_norm = Norm(loader.at("input_layernorm"), width, norm_eps, plus_one=norm_plus_one)
        self._mlp_norm = Norm(loader.at("post_attention_layernorm"), width, norm_eps, plus_one=norm_plus_one)
        self.rotary, self.state = mixer.rotary, mixer.state

    def __call__(self, residual: Residual, /, *context: Any) -> Residual:
        """`context` is the mixer's: its rotation, its cache and its batch."""
        x, normed = self._mixer_norm.add_and_norm(residual, self._mixer.inputs)
        x, normed = self._mlp_norm.add_and_norm(self._mixer.add_to(x, normed, *context), self._mlp.up)
        return self._mlp.add_to(x, normed)
