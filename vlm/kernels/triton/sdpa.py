"""PyTorch's fused attention, for a tower's long sequences. It takes a launch for each, so short ones stay packed."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from vlm.architecture import Heads
from vlm.kernels.lengths import PaddedLengths
from vlm.kernels.triton.target import Target

LONG = 2048  # tokens
# cuDNN builds a plan for each new length, which can outlast a whole tower. Images of ever new sizes must not pay that.
_MOST_PLANS = 32


class FusedAttention:
    def __init__(self, backend: SDPBackend) -> None:
        self._backend = backend
        self._planned: set[tuple[Heads, int]] = set()

    @classmethod
    def of(cls, target: Target, device: torch.device, dtype: torch.dtype) -> "FusedAttention | None":
        """PyTorch's FlashAttention 2 does not use the tensor cores that sm_90 and sm_100 added, and cuDNN does."""
        if target.backend != "cuda" or dtype == torch.float32 or device.type == "meta":
            return None
        cudnn = device.type == "cuda" and target.has_async_products
        return cls(SDPBackend.CUDNN_ATTENTION if cudnn else SDPBackend.FLASH_ATTENTION)

    def attend(
        self, qkv: Tensor, out: Tensor, heads: Heads, lengths: Sequence[int], scale: float | None
    ) -> frozenset[int]:
        """Fill the rows of the sequences that suit it, and return their lengths."""
        if isinstance(lengths, PaddedLengths):  # a graph would repeat these calls' shapes for every image
            return frozenset()
        taken = frozenset(length for length in set(lengths) if self._takes(heads, length))
        if not taken:
            return taken
        with sdpa_kernel(self._backend):
            for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
                if length in taken:
                    # Sliced first: cuDNN's plan also depends on the strides, which must not vary with the batch.
                    fused, output = (
                        rows[start : start + length].view(1, length, -1, heads.size) for rows in (qkv, out)
                    )
                    q, k, v = fused.transpose(1, 2).split([heads.query, heads.kv, heads.kv], 1)
                    y = functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=heads.query > heads.kv)
                    output.copy_(y.transpose(1, 2))
        return taken

    def _takes(self, heads: Heads, length: int) -> bool:
        if length < LONG or heads.size % 8 or heads.size > 128:
            return False
        if len(self._planned) < _MOST_PLANS:
            self._planned.add((heads, length))
        return self._backend != SDPBackend.CUDNN_ATTENTION or (heads, length) in self._planned
