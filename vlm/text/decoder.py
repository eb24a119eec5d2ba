"""A Llama-style decoder over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vlm.kernels import Activation, Heads, KVCache, PagedBatch, Rotation
from vlm.parallel.layers import MLP, AttentionWeights, Norm, Residual, VocabParallelEmbedding
from vlm.parallel.loader import Loader
from vlm.text.experts import MixtureOfExperts, Routing
from vlm.text.rotary import Rotary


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
    rotary: Rotary
    window: int | None
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    fused: bool = False  # q, k and v are stored as one tensor, and so are gate and up
    head_norms: bool = False  # an RMSNorm on each head of queries and keys
    routing: Routing | None = None
    image_layers: int = 0  # how many layers, from the first, have image features added to their output

    @property
    def feature_width(self) -> int:
        """Of a row of encoder output: the input's features, then those of each image layer."""
        return self.width * (1 + self.image_layers)


@dataclass(frozen=True)
class LayerFeatures:
    """What is added to some tokens after each of a run of layers."""

    token_indices: Tensor
    rows: Tensor  # [tokens, layers, width]


class DecoderLayer:
    def __init__(self, loader: Loader, config: DecoderConfig, fp8_cache: bool) -> None:
        width, heads, attention = config.width, config.heads, loader.at("self_attn")
        self._kernels, self._config = loader.kernels, config
        self.attention_norm = Norm(loader.at("input_layernorm"), width, config.norm_eps)
        fused = "qkv_proj" if config.fused else None
        self.attention = AttentionWeights(attention, width, heads, bias=config.attention_bias, fused=fused)
        norms = ("q_norm.weight", "k_norm.weight") if config.head_norms else ()
        self.head_scales = [attention.keep(attention.read(name, (heads.size,))) for name in norms]
        self.kv_scales = attention.kv_scales(heads.kv, self.attention.shard.kv) if fp8_cache else None
        self.mlp_norm = Norm(loader.at("post_attention_layernorm"), width, config.norm_eps)
        self.mlp = _feed_forward(loader, config)

    def __call__(self, stream: Residual, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Residual:
        heads, config = self.attention.heads, self._config
        x, normed = self.attention_norm.read(stream)
        qkv = self._kernels.linear(normed, self.attention.qkv)
        if self.head_scales:
            self._kernels.norm_heads(qkv, heads, self.head_scales[0], self.head_scales[1], config.norm_eps)
        attended = self._kernels.paged_attention(qkv, heads, rotation, cache, batch, config.window)
        x, normed = self.mlp_norm.read(self.attention.output.add_to(x, attended))
        return self.mlp.add_to(x, normed)


def _feed_forward(loader: Loader, config: DecoderConfig) -> MLP | MixtureOfExperts:
    width, inner = config.width, config.mlp_width
    if config.routing:
        return MixtureOfExperts(loader.at("block_sparse_moe"), width, inner, config.activation, config.routing)
    ups = ("gate_up_proj", "gate_up_proj") if config.fused else ("gate_proj", "up_proj")
    return MLP(loader.at("mlp"), (*ups, "down_proj"), (width, inner, width), config.activation, bias=config.mlp_bias)


class Decoder:
    """A pipeline stage's layers. The first stage also has the embedding, and the last the final norm and the head."""

    def __init__(
        self,
        root: Loader,
        config: DecoderConfig,
        body: Sequence[str],
        head: Sequence[str],
        layers: range,
        *,
        fp8_cache: bool = False,
    ) -> None:
        """`body` and `head` are the names that checkpoints give those two modules."""
        loader, first, last = root.at(*body), layers.start == 0, layers.stop == config.layers
        self.config = config
        self.rotation = config.rotary.to(root.kernels.device)
        tied = config.tied and not any(root.has(name) for name in head)
        if first or (last and tied):
            self.embedding = VocabParallelEmbedding(loader.at("embed_tokens"), config.vocab_size, config.width)
        if last:
            self.head = (
                self.embedding if tied else VocabParallelEmbedding(root.at(*head), config.vocab_size, config.width)
            )
        self.layers = [DecoderLayer(loader.at(f"layers.{index}"), config, fp8_cache) for index in layers]
        self.norm = Norm(loader.at("norm"), config.width, config.norm_eps) if last else None

    def __call__(
        self,
        x: Tensor,
        rotation: Rotation,
        caches: Sequence[KVCache],
        batch: PagedBatch,
        features: LayerFeatures | None = None,
    ) -> Tensor:
        """`features` start at this stage's first layer."""
        stream = Residual(x)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            stream = layer(stream, rotation, cache, batch)
            if features and index < features.rows.shape[1]:
                stream = Residual(stream.total())
                stream.base[features.token_indices] += features.rows[:, index]
        return self.norm.read(stream)[1] if self.norm else stream.total()
