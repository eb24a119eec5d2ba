"""A pipeline stage's part of a decoder: the embedding, a family's layers, the final norm and the head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from vlm.architecture import DecoderConfig
from vlm.kernels import KVCache, PagedBatch, Rotation
from vlm.parallel.layers import Norm, Residual, VocabParallelEmbedding
from vlm.parallel.loader import Loader
from vlm.text.layers import Layer
from vlm.text.rotary import Rotary


@dataclass(frozen=True)
class LayerFeatures:
    """Image features that are added to some tokens after each of a run of layers."""

    token_indices: Tensor
    rows: Tensor  # [tokens, layers, width]


class Decoder:
    """The first stage has the embedding, and the last the final norm and the head."""

    def __init__(
        self,
        root: Loader,
        config: DecoderConfig,
        build_layer: Callable[[Loader, int], Layer],
        layers: range,
        *,
        body_names: Sequence[str],
        head_names: Sequence[str],
    ) -> None:
        body, first, last = root.at(*body_names), layers.start == 0, layers.stop == config.layers
        self.config = config
        shape = config.vocab_size, config.width
        tied = config.tied and not any(root.has(name) for name in head_names)
        if first or (last and tied):
            self.embedding = VocabParallelEmbedding(body.at("embed_tokens"), *shape)
        if last:
            self.head = self.embedding if tied else VocabParallelEmbedding(root.at(*head_names), *shape)
        self.layers = [build_layer(body.at(f"layers.{index}"), index) for index in layers]
        self.norm = Norm(body.at("norm"), config.width, config.norm_eps) if last else None

        distinct = list(dict.fromkeys(layer.rotary for layer in self.layers))
        self._rotaries = [Rotary(rotary, root.kernels.device) for rotary in distinct]
        self._rotary_of_layer = [distinct.index(layer.rotary) for layer in self.layers]

    def rotations(self, positions: Tensor) -> list[Rotation]:
        """The tokens' angles, once for each rotary config that the layers use."""
        return [rotary(positions) for rotary in self._rotaries]

    def __call__(
        self,
        x: Tensor,
        rotations: Sequence[Rotation],
        caches: Sequence[KVCache],
        batch: PagedBatch,
        features: LayerFeatures | None = None,
    ) -> Tensor:
        """There is a cache for each layer. `features` start at this stage's first layer."""
        residual = Residual(x)
        for index, (layer, rotary, cache) in enumerate(zip(self.layers, self._rotary_of_layer, caches, strict=True)):
            residual = layer(residual, rotations[rotary], cache, batch)
            if features and index < features.rows.shape[1]:
                residual = Residual(residual.total())
                residual.base[features.token_indices] += features.rows[:, index]
        return self.norm.add_and_norm(residual)[1] if self.norm else residual.total()
