"""Gemma's layer, which norms each branch before and after, and the parts that Gemma 4 adds to it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vlm.architecture import Activation, Heads
from vlm.kernels import KVCache, PagedBatch, Rotation, Weight
from vlm.parallel.layers import MLP, Norm, Residual, VocabParallelEmbedding, all_reduce
from vlm.parallel.loader import Loader
from vlm.text.experts import load_experts
from vlm.text.layers import Attention

_NORMS = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")


class Sandwich:
    """Attention, then a feed-forward, each between two RMSNorms. Towers are made of it too."""

    def __init__(
        self,
        loader: Loader,
        attention: Callable[..., Tensor],
        mlp: Callable[[Tensor], Tensor],
        width: int,
        norm_eps: float,
        *,
        plus_one: bool = False,
        experts: "ParallelExperts | None" = None,
        readers: tuple[Weight | None, Weight | None] = (None, None),
    ) -> None:
        """`readers` are the matrices that the attention and the feed-forward begin with."""
        self._attention, self._mlp, self._experts, self._readers = attention, mlp, experts, readers
        self._norms = [Norm(loader.at(name), width, norm_eps, plus_one=plus_one) for name in _NORMS]

    def __call__(self, residual: Residual, *context: Any) -> Residual:
        """`context` is what the attention takes after its input."""
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        x, normed = before_attention.add_and_norm(residual, self._readers[0])
        attended = after_attention(self._attention(normed, *context))
        x, normed = before_mlp.add_and_norm(Residual(x, attended), self._readers[1])
        update = self._mlp(normed)
        return Residual(x, after_mlp(self._experts(x, update) if self._experts else update))


class SandwichLayer:
    """A decoder's `Sandwich`. Gemma 4 may follow it with the layer's own input, and scales the whole residual."""

    def __init__(
        self,
        loader: Loader,
        attention: Attention,
        mlp: MLP,
        width: int,
        norm_eps: float,
        *,
        gain: float = 1.0,
        input_gate: "LayerInputGate | None" = None,
        **choices: Any,
    ) -> None:
        """`choices` are keywords of `Sandwich`."""
        self._kernels, self._gain, self._input_gate = loader.kernels, gain, input_gate
        self._sandwich = Sandwich(
            loader, attention, mlp, width, norm_eps, readers=(attention.inputs, mlp.up), **choices
        )
        self.rotary, self.state = attention.rotary, attention.state

    def __call__(
        self, residual: Residual, rotation: Rotation, cache: KVCache, batch: PagedBatch, own_input: Tensor | None = None
    ) -> Residual:
        residual = self._sandwich(residual, rotation, cache, batch)
        if self._input_gate and own_input is not None:
            x = self._kernels.add(residual.base, residual.update)
            residual = Residual(x, self._input_gate(x, own_input))
        return residual if self._gain == 1 else Residual(self._kernels.add(residual.base, residual.update, self._gain))


class ParallelExperts:
    """A mixture of experts beside the dense MLP. Each of the two has its output normed before they are summed."""

    def __init__(
        self, loader: Loader, width: int, inner: int, activation: Activation, eps: float, *, count: int, top_k: int
    ) -> None:
        self._kernels, self._group = loader.kernels, loader.group
        self._activation, self._top_k, self._eps = activation, top_k, eps
        self._before = Norm(loader.at("pre_feedforward_layernorm_2"), width, eps)
        self._after_dense, self._after = (Norm(loader.at(f"post_feedforward_layernorm_{n}"), width, eps) for n in "12")
        router = loader.at("router").unquantized()
        self._router_scale = router.keep(router.read("scale", (width,)).float() * width**-0.5)
        self._router = router.pack(router.at("proj").matrix((count, width)))
        gains = router.keep(router.read("per_expert_scale", (count,)), torch.float32)
        self._experts = replace(load_experts(loader.at("experts"), width, inner, count), gains=gains)

    def __call__(self, x: Tensor, dense: Tensor) -> Tensor:
        """`x` is the residual, and `dense` the MLP's output."""
        kernels = self._kernels
        scores = kernels.linear(kernels.norm(x, self._router_scale, None, self._eps), self._router)
        y = kernels.experts(self._before(x), scores, self._experts, self._top_k, self._activation, None)
        return kernels.add(self._after_dense(dense), self._after(all_reduce(y, kernels, self._group)))


class LayerEmbeddings:
    """A second input for each layer: a token's row of another table, plus a projection of its first embedding."""

    def __init__(self, body: Loader, tokens: int, width: int, layers: int, size: int, eps: float) -> None:
        self._kernels, self._heads = body.kernels, Heads(layers, 0, size)
        self._table = VocabParallelEmbedding(body.at("embed_tokens_per_layer"), tokens, layers * size)
        projection = body.at("per_layer_model_projection").unquantized("fp8")
        self._projection = projection.pack(projection.matrix((layers * size, width)))
        # The sum is (norm(projection / sqrt(width)) + row * sqrt(size)) / sqrt(2). Its factors are folded together.
        self._scale = body.keep(body.read("per_layer_projection_norm.weight", (size,)).float() * size**-0.5)
        self._eps, self._gain = eps * width, (size / 2) ** 0.5

    def __call__(self, token_ids: Tensor, x: Tensor) -> Tensor:
        projected = self._kernels.linear(x, self._projection)
        self._kernels.norm_heads(projected, self._heads, self._scale, self._scale, self._eps)
        return self._kernels.add(projected, self._table.embed(token_ids), self._gain)


class LayerInputGate:
    """The branch that lets a layer's own input in, as far as the residual opens it. Whole on every rank."""

    def __init__(self, loader: Loader, width: int, size: int, activation: Activation, eps: float) -> None:
        self._kernels, self._activation = loader.kernels, activation
        self._gate = loader.pack(loader.at("per_layer_input_gate").matrix((size, width)))
        self._projection = loader.pack(loader.at("per_layer_projection").matrix((width, size)))
        self._norm = Norm(loader.at("post_per_layer_input_norm"), width, eps)

    def __call__(self, x: Tensor, layer_input: Tensor) -> Tensor:
        kernels = self._kernels
        gated = kernels.gate(layer_input, kernels.linear(x, self._gate), self._activation)
        return self._norm(kernels.linear(gated, self._projection))
