"""A linear layer: picks the library or kernel for the product, and fuses what follows as far as that allows."""

import torch
from torch import Tensor
from torch.nn import functional

from vlm.architecture import Activation
from vlm.kernels.interface import Weight
from vlm.kernels.triton.epilogue import finish
from vlm.kernels.triton.product import product
from vlm.kernels.triton.rounding import round_rows
from vlm.kernels.triton.target import Target
from vlm.kernels.triton.tiles import FEW_ROWS
from vlm.kernels.triton.weights import FORMATS


def linear(
    target: Target,
    x: Tensor,
    weight: Weight,
    fp8_activations: bool,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    stored, activated = FORMATS[weight.format], activation is not None or weight.gated
    if not (x.numel() and weight.out_features):
        y = x.new_zeros(len(x), len(weight.data))
        y = y if weight.bias is None else y.add_(weight.bias)
    elif not stored.quantized:
        y = functional.linear(x, weight.data, weight.bias)
    elif stored.fp8_inputs and fp8_activations and _suits_scaled_mm(x, weight):
        assert weight.scales is not None
        values, scales = round_rows(target, x)
        y = torch._scaled_mm(values, weight.data.T, scales, weight.scales.view(1, -1), weight.bias, out_dtype=x.dtype)
    else:
        return product(target, x, weight, fp8_activations, activation, residual)
    if not activated and residual is None:
        return y
    return finish(target, y[None], x.dtype, activation, weight.gated, residual)


def _suits_scaled_mm(x: Tensor, weight: Weight) -> bool:
    """With a scale for each row, bfloat16 is the one result type that every GPU's version has."""
    return (
        not weight.group_size
        and len(x) > FEW_ROWS
        and all(size % 16 == 0 for size in weight.data.shape)
        and (x.dtype == torch.bfloat16 or x.is_cpu)
    )
