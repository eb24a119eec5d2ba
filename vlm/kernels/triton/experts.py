"""A mixture of experts in a fixed number of launches, whatever the routing, so that a CUDA graph can hold it."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vlm.architecture import Activation
from vlm.kernels.interface import Experts, Weight
from vlm.kernels.triton.epilogue import epilogue
from vlm.kernels.triton.fp8 import Rounded, quantize_per_token
from vlm.kernels.triton.linear import linear, matmul, matmul_to_fp8
from vlm.kernels.triton.routing import route
from vlm.kernels.triton.target import Target
from vlm.kernels.triton.weights import FORMATS, address_table

# Address tables are copied from the host on first use, which must therefore come before any graph capture.
_TABLES: WeakKeyDictionary[Experts, list[tuple[Weight, Tensor]] | None] = WeakKeyDictionary()


def fused_experts(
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
    routes = route(scores, chosen, experts.gains)
    if tables := _address_tables(experts):
        (up, up_table), (down, down_table) = tables
        inner: Tensor | Rounded
        if fp8_activations and not target.cautious and all(FORMATS[side.format].fp8_inputs for side in (up, down)):
            inner = matmul_to_fp8(target, quantize_per_token(target, x), up, activation, routes, up_table)
        else:
            inner = matmul(target, x, up, fp8_activations, activation, routes=routes, table=up_table)
        y = matmul(target, inner, down, fp8_activations, routes=routes, table=down_table)
    else:  # every expert takes every token
        inners = (linear(target, x, up, fp8_activations, activation) for up in experts.up)
        each = [linear(target, inner, down, fp8_activations) for inner, down in zip(inners, experts.down, strict=True)]
        y = torch.stack(each).gather(0, routes.choices.long()[:, :, None].expand(chosen, *x.shape))
    return epilogue(target, y.view(chosen, *x.shape), x.dtype, residual=residual, weights=routes.weights)


def _address_tables(experts: Experts) -> list[tuple[Weight, Tensor]] | None:
    """For the up and down matrices, each with its largest: padding 4-bit groups can leave them unequal.

    None if the experts are empty, or if the checkpoint mixes their formats.
    """
    if experts not in _TABLES:
        grouped = experts.up[0].out_features and _same_format(experts.up) and _same_format(experts.down)
        sides = experts.up, experts.down
        tables = [(max(side, key=lambda weight: len(weight.data)), address_table(side)) for side in sides]
        _TABLES[experts] = tables if grouped else None
    return _TABLES[experts]


def _same_format(weights: Sequence[Weight]) -> bool:
    def scheme(weight: Weight) -> tuple[object, ...]:
        parts = weight.scales, weight.bias, weight.zeros, weight.factors, weight.order
        return weight.format, weight.group_size, weight.group_offset, *(part is None or part.dtype for part in parts)

    return len(set(map(scheme, weights))) == 1
