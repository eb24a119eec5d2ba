"""A pipeline stage's part of a decoder: the embedding, a family's layers, the final norm and the head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from vlm.architecture import DecoderConfig
from vlm.kernels import Rotation
from vlm.parallel.layers import Norm, Residual, VocabParallelEmbedding
from vlm.parallel.loader import Loader
from vlm.text.rotary import Rotary
from vlm.text.state import Batches, Cache, Layer, PagedKV, RecurrentState, SharedKV

PAGED, WINDOWED, RECURRENT = range(3)  # the pools, as indices in `Batches`
# From token ids and their embeddings to every layer's own input, side by side.
LayerInputs = Callable[[Tensor, Tensor], Tensor]


class Hidden(NamedTuple):
    """What enters a stage, with a row for each token."""

    x: Tensor
    layer_inputs: Tensor | None = None  # of this stage's layers and of all later ones

    def first(self, rows: int) -> "Hidden":
        return Hidden(self.x[:rows], None if self.layer_inputs is None else self.layer_inputs[:rows])

    def fill(self, other: "Hidden") -> None:
        """Copy another's rows over the first of these."""
        self.x[: len(other.x)] = other.x
        if self.layer_inputs is not None and other.layer_inputs is not None:
            self.layer_inputs[: len(other.x)] = other.layer_inputs


@dataclass(frozen=True)
class LayerFeatures:
    """Image features that are added to some tokens after each of a run of layers."""

    token_indices: Tensor | None  # None for all
    rows: Tensor  # [tokens, layers, width]

    def add_to(self, x: Tensor, layer: int) -> Tensor:
        """In place."""
        if self.token_indices is None:
            return x.add_(self.rows[:, layer])
        x[self.token_indices] += self.rows[:, layer]
        return x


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
        load_layer_inputs: Callable[[Loader], LayerInputs | None],
    ) -> None:
        body, first, last = root.at(*body_names), layers.start == 0, layers.stop == config.layers
        self.config, self._kernels = config, root.kernels
        shape = config.vocab_size, config.width
        tied = config.tied and not any(root.has(name) for name in head_names)
        if first or (last and tied):
            table = body.at("embed_tokens")
            self._embedding = VocabParallelEmbedding(table.in_eight_bits() if tied else table, *shape)
        if last and tied:
            self._head = self._embedding
        elif last:
            self._head = VocabParallelEmbedding(root.at(*head_names).in_eight_bits(), *shape)
        self._layer_inputs = load_layer_inputs(body) if first else None
        self.layers = [build_layer(body.at(f"layers.{index}"), index) for index in layers]
        self.norm = (
            Norm(body.at("norm"), config.width, config.norm_eps, plus_one=config.norm_plus_one) if last else None
        )
        self._inputs_width = (config.layers - layers.start) * config.layer_input_width
        self.row_width = config.width + self._inputs_width  # of a message from the stage before

        distinct = list(dict.fromkeys(layer.rotary for layer in self.layers if layer.rotary))
        self._rotaries = [Rotary(rotary, root.kernels.device) for rotary in distinct]
        self._rotary_of_layer = [distinct.index(layer.rotary) if layer.rotary else None for layer in self.layers]
        self.position_axes = max((max(rotary.axes) + 1 for rotary in distinct if rotary.axes), default=0)
        self.feature_layers = len(range(layers.start, min(layers.stop, config.image_layers)))  # of `LayerFeatures`

        # Each state that this stage holds, with its pool. A layer that shares KV has none.
        self.states: list[tuple[PagedKV | RecurrentState, int]] = []
        self._state_of_layer: list[int] = []
        for state in (layer.state for layer in self.layers):
            if isinstance(state, SharedKV):
                assert state.layer in layers, "last_cut must keep the layers that share KV on one stage"
                self._state_of_layer.append(self._state_of_layer[state.layer - layers.start])
                continue
            self._state_of_layer.append(len(self.states))
            if isinstance(state, RecurrentState):
                self.states.append((state, RECURRENT))
            else:
                self.states.append((state, WINDOWED if config.window and state.window == config.window else PAGED))

        # The model's last layers may leave nothing for later tokens. Then they need only run where there are logits.
        stateless = takewhile(lambda layer: isinstance(layer.state, SharedKV), reversed(self.layers))
        self._first_stateless = len(self.layers) - (len(list(stateless)) if last else 0)
        self.skips = self._first_stateless < len(self.layers)  # tokens that are not `wanted`

    def uses(self, pool: int) -> bool:
        return any(used == pool for _, used in self.states)

    def embed(self, token_ids: Tensor, images: tuple[Tensor, Tensor] | None = None) -> Hidden:
        """On the first stage. `images` has the indices of some tokens, and the features that replace them."""
        x = self._embedding.embed(token_ids)
        if self.config.embedding_scale != 1:
            x = self._kernels.add(x, None, self.config.embedding_scale)
        if images:
            x[images[0]] = images[1]
        return Hidden(x, self._layer_inputs(token_ids, x) if self._layer_inputs else None)

    def rotations(self, positions: Tensor) -> list[Rotation]:
        """The tokens' angles, once for each rotary config that the layers use."""
        return [rotary(positions) for rotary in self._rotaries]

    def __call__(
        self,
        hidden: Hidden,
        rotations: Sequence[Rotation],
        caches: Sequence[Cache],
        batches: Batches,
        features: LayerFeatures | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """There is a cache for each of `states`. `features` start at this stage's first layer.

        If only some tokens are `wanted`, each its sequence's last, a decoder that `skips` gives just their rows.
        """
        residual, inputs, width = Residual(hidden.x), hidden.layer_inputs, self.config.layer_input_width
        for index, layer in enumerate(self.layers):
            if wanted is not None and index == self._first_stateless:
                residual = Residual(self._total(residual)[wanted])
                if len(wanted) == 0:
                    return residual.base
                rotations, batches = [_of_tokens(each, wanted) for each in rotations], batches.only(wanted)
                inputs = None if inputs is None else inputs[wanted]
            rotary, state = self._rotary_of_layer[index], self._state_of_layer[index]
            rotation = None if rotary is None else rotations[rotary]
            own = () if inputs is None else (inputs[:, index * width : (index + 1) * width],)
            residual = layer(residual, rotation, caches[state], batches[self.states[state][1]], *own)
            if features and index < features.rows.shape[1]:
                residual = Residual(features.add_to(self._total(residual), index))
        return self.norm.add_and_norm(residual)[1] if self.norm else self._total(residual)

    def _total(self, residual: Residual) -> Tensor:
        return residual.base if residual.update is None else self._kernels.add(residual.base, residual.update)

    def logits(self, x: Tensor) -> Tensor | None:
        """On the last stage: float32 logits on its leader, and nothing on the other ranks."""
        logits, cap = self._head.logits(x), self.config.logit_cap
        return self._kernels.soft_cap(logits, cap) if cap and logits is not None else logits

    def output_rows(self, x: Tensor, hidden: Hidden) -> Tensor:
        """The stage's output `x`, beside the inputs that `hidden` has for later stages' layers."""
        if self.norm or hidden.layer_inputs is None:
            return x
        return torch.cat([x, hidden.layer_inputs[:, len(self.layers) * self.config.layer_input_width :]], 1)

    def from_rows(self, rows: Tensor) -> Hidden:
        """From the `output_rows` of the stage before."""
        width = self.config.width
        return Hidden(rows[:, :width].contiguous(), rows[:, width:]) if self._inputs_width else Hidden(rows)

    def blank_hidden(self, rows: int) -> Hidden:
        """Buffers for a captured step."""
        kernels = self._kernels
        return self.from_rows(torch.zeros(rows, self.row_width, dtype=kernels.activation_dtype, device=kernels.device))


def _of_tokens(rotation: Rotation, tokens: Tensor) -> Rotation:
    gain = rotation.query_gain
    return Rotation(rotation.cos[tokens], rotation.sin[tokens], None if gain is None else gain[tokens])
