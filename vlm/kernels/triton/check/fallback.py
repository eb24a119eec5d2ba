"""The reference's operations over the Triton back end's weights and caches. It needs no Triton."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlm.architecture import Activation, Heads
from vlm.kernels.formats import ENCODINGS, FP8, QuantizedMatrix
from vlm.kernels.interface import KVCache, Rotation, Weight
from vlm.kernels.reference import ReferenceKernels
from vlm.kernels.triton.weights import FORMATS

# These read values on the host, so no CUDA graph can hold them.
EAGER_ONLY = ("paged_attention", "experts", "delta_rule")
_WIDENED_AT_ONCE = 2**24  # weights


class FallbackKernels(ReferenceKernels):
    """A block of the cache and a recurrent state are laid out otherwise inside, so it cannot read what Triton wrote."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = dtype
        self._levels: dict[str, Tensor] = {}

    def lookup(self, weight: Weight, rows: Tensor) -> Tensor:
        return self._widened(weight, rows) if FORMATS[weight.format].quantized else weight.data[rows]

    def linear(
        self, x: Tensor, weight: Weight, *, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if not FORMATS[weight.format].quantized:
            return super().linear(x, weight, activation=activation, residual=residual)
        rows = torch.arange(weight.out_features * (2 if weight.gated else 1), device=x.device)
        pieces = rows.split(max(1, _WIDENED_AT_ONCE // max(1, weight.in_features)))
        y = torch.cat([functional.linear(x, self._widened(weight, piece)) for piece in pieces], 1)
        y, width = y if weight.bias is None else y + weight.bias, weight.out_features
        y = self.gate(y[:, width:] if weight.gated else y.new_ones(()), y[:, :width], activation)
        return y if residual is None else y + residual

    def paged_attention(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, cache: KVCache, *rest: Any, **options: Any
    ) -> Tensor:
        shape = cache.blocks * cache.block_size, heads.kv, heads.size
        by_slot = replace(cache, keys=cache.keys.view(shape), values=cache.values.view(shape))
        return super().paged_attention(qkv, heads, rotation, by_slot, *rest, **options)

    def _widened(self, weight: Weight, rows: Tensor) -> Tensor:
        """These rows of a quantized matrix, as floats."""
        assert weight.scales is not None
        if not (len(rows) and weight.in_features):
            return rows.new_zeros(len(rows), weight.in_features, dtype=self.dtype)
        if not FORMATS[weight.format].four_bit:
            matrix = QuantizedMatrix(weight.format, weight.data, weight.scales, weight.group_size, weight.group_offset)
            return matrix[rows].dequantize().to(self.dtype)
        halves = weight.data[:, rows].view(torch.int16).transpose(0, 1)
        codes = torch.cat([halves >> shift & 15 for shift in (0, 4, 8, 12)], 2)
        if weight.format not in self._levels:  # kept, as a graph cannot copy from the host
            self._levels[weight.format] = torch.tensor(ENCODINGS[weight.format].levels, device=rows.device).float()
        values = self._levels[weight.format][codes.int()].reshape(len(rows), -1, weight.group_size)

        def by_group(part: Tensor) -> Tensor:
            part = part[:, rows]
            return (part.view(FP8) if part.dtype == torch.uint8 else part).float().transpose(0, 1).flatten(1)[..., None]

        if weight.zeros is not None:
            values -= by_group(weight.zeros)
        values = (values * by_group(weight.scales)).flatten(1)
        if weight.factors is not None:
            values *= weight.factors[rows, None]
        if weight.order is not None:  # padding goes to a spare last column
            places = (weight.order.long() % (weight.in_features + 1)).expand_as(values)
            values = values.new_zeros(len(rows), weight.in_features + 1).scatter_(1, places, values)
        return values[:, : weight.in_features].to(self.dtype).contiguous()
