"""A Llama-style decoder over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vlm.kernels import Activation, Heads, KVCache, PagedBatch, Rotation
from vlm.parallel.layers import MLP, AttentionWeights, Norm, Vocabulary
from vlm.parallel.loader import Loader


@dataclass(frozen=True, eq=False)
class DecoderConfig:
    width: int
    mlp_width: int
    layers: int
    heads: Heads
    vocab_size: int
    max_positions: int
    norm_eps: float
    activation: Activation
    frequencies: Tensor
    window: int | None
    attention_bias: bool
    mlp_bias: bool
    tied: bool


class DecoderLayer:
    def __init__(self, loader: Loader, config: DecoderConfig) -> None:
        width = config.width
        self._kernels = loader.kernels
        self._window = config.window
        self.attention_norm = Norm(loader.at("input_layernorm"), width, config.norm_eps)
        self.attention = AttentionWeights(loader.at("self_attn"), width, config.heads, bias=config.attention_bias)
        self.mlp_norm = Norm(loader.at("post_attention_layernorm"), width, config.norm_eps)
        names, widths = ("gate_proj", "up_proj", "down_proj"), (width, config.mlp_width, width)
        self.mlp = MLP(loader.at("mlp"), names, widths, config.activation, bias=config.mlp_bias)

    def __call__(self, x: Tensor, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Tensor:
        qkv = self._kernels.linear(self.attention_norm(x), self.attention.qkv)
        attended = self._kernels.paged_attention(qkv, self.attention.heads, rotation, cache, batch, self._window)
        x = self.attention.output(attended, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Decoder:
    """A pipeline stage's layers. The first stage also has the embedding, and the last the final norm and the head."""

    def __init__(
        self, root: Loader, config: DecoderConfig, body: Sequence[str], head: Sequence[str], layers: range
    ) -> None:
        """`body` and `head` are the names that checkpoints give those two modules."""
        loader, first, last = root.at(*body), layers.start == 0, layers.stop == config.layers
        self.config = config
        self._frequencies = config.frequencies.to(root.kernels.device)
        tied = config.tied and not any(root.has(name) for name in head)
        if first or (last and tied):
            self.embedding = Vocabulary(loader.at("embed_tokens"), config.vocab_size, config.width)
        if last:
            self.head = self.embedding if tied else Vocabulary(root.at(*head), config.vocab_size, config.width)
        self.layers = [DecoderLayer(loader.at(f"layers.{index}"), config) for index in layers]
        self.norm = Norm(loader.at("norm"), config.width, config.norm_eps) if last else None

    def rotation(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self._frequencies
        return Rotation(angles.cos(), angles.sin())

    def __call__(self, x: Tensor, rotation: Rotation, caches: Sequence[KVCache], batch: PagedBatch) -> Tensor:
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, rotation, cache, batch)
        return self.norm(x) if self.norm else x
