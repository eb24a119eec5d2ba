"""A mixture of experts in a fixed number of launches, whatever the routing, so that a CUDA graph can hold it."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vlm.architecture import Activation
from vlm.kernels.interface import Experts, Weight
from vlm.kernels.triton.epilogue import finish
from vlm.kernels.triton.linear import address_table, linear, product
from vlm.kernels.triton.routing import route
from vlm.kernels.triton.target import Target

# Made by the first call, which therefore must come before any capture.
_TABLES: WeakKeyDictionary[Experts, tuple[Tensor, Tensor] | None] = WeakKeyDictionary()


def mix(
    target: Target,
    x: Tensor,
    scores: Tensor,
    experts: Experts,
    chosen: int,
    fp8_activations: bool,
    activation: Activation,
    residual: Tensor | None,
) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    routes = route(scores, chosen)
    if tables := _tables(experts):
        inner = product(target, x, experts.up[0], fp8_activations, activation, routes=routes, table=tables[0])
        y = product(target, inner, experts.down[0], fp8_activations, routes=routes, table=tables[1])
    else:  # every expert takes every token
        inners = (linear(target, x, up, fp8_activations, activation) for up in experts.up)
        each = [linear(target, inner, down, fp8_activations) for inner, down in zip(inners, experts.down, strict=True)]
        y = torch.stack(each).gather(0, routes.choices.long()[:, :, None].expand(chosen, *x.shape))
    return finish(target, y.view(chosen, *x.shape), x.dtype, residual=residual, shares=routes.shares)


def _tables(experts: Experts) -> tuple[Tensor, Tensor] | None:
    """None if the experts are empty, or if a checkpoint has spared some of them from rounding."""
    if experts not in _TABLES:
        grouped = experts.up[0].out_features and _alike(experts.up) and _alike(experts.down)
        _TABLES[experts] = (address_table(experts.up), address_table(experts.down)) if grouped else None
    return _TABLES[experts]


def _alike(weights: Sequence[Weight]) -> bool:
    return (
        len({(weight.format, weight.group_size, weight.group_offset, weight.bias is None) for weight in weights}) == 1
    )
