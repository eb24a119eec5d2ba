"""What a layer keeps between steps, and what the decoder asks of a layer."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from vlm.architecture import Heads, RotaryConfig
from vlm.kernels import Kernels, KVCache, PagedBatch, StateBatch
from vlm.parallel.layers import Residual

Cache = KVCache | Tensor


@dataclass(frozen=True)
class PagedKV:
    """The state of an attention layer on this rank: keys and values for each token, in blocks."""

    heads: Heads
    format: str  # "fp8", or the name of the model's dtype
    scales: Tensor | None  # of an FP8 cache
    window: int | None = None

    def unit_bytes(self, kernels: Kernels, block_size: int) -> int:
        item_bytes = 1 if self.format == "fp8" else kernels.dtype.itemsize
        return 2 * self.heads.kv * kernels.cached_head_size(self.heads.size) * block_size * item_bytes

    def allocate(self, kernels: Kernels, blocks: int, block_size: int) -> KVCache:
        return kernels.new_kv_cache(blocks, block_size, self.heads, self.scales)


@dataclass(frozen=True)
class RecurrentState:
    """The state of a recurrent layer on this rank: `size` floats for each sequence, however long."""

    size: int

    def unit_bytes(self, kernels: Kernels, block_size: int) -> int:
        return 4 * self.size

    def allocate(self, kernels: Kernels, slots: int, block_size: int) -> Tensor:
        return torch.empty(slots, self.size, dtype=torch.float32, device=kernels.device)


@dataclass(frozen=True)
class SharedKV:
    """No state of its own: the layer reads the keys and values that an earlier one wrote."""

    layer: int


class Batches(NamedTuple):
    """Where a step's tokens sit in each of the pools, in the order of `Pools`."""

    paged: PagedBatch
    windowed: PagedBatch | None = None
    states: StateBatch | None = None

    @property
    def all_paged(self) -> list[PagedBatch]:
        """They share their `query_starts` and `context_lengths`."""
        return [self.paged, self.windowed] if self.windowed else [self.paged]

    def only(self, tokens: Tensor) -> "Batches":
        """For layers that only read KV: these tokens, each the last of its sequence, without the others."""
        starts = self.paged.query_starts
        rows = torch.searchsorted(starts, tokens.to(starts.dtype), right=True) - 1
        one_each = torch.arange(len(tokens) + 1, dtype=starts.dtype, device=starts.device)
        lengths = self.paged.context_lengths[rows]
        paged, *windowed = (
            PagedBatch(batch.slots[tokens], one_each, lengths, batch.block_tables[rows]) for batch in self.all_paged
        )
        return Batches(paged, windowed[0] if windowed else None)


class Layer(Protocol):
    """It is called with the residual, its `Rotation` or None, its cache, and its part of the `Batches`.

    Where the decoder has a `layer_input_width`, the layer's own columns of those inputs come last.
    """

    @property
    def rotary(self) -> RotaryConfig | None: ...

    @property
    def state(self) -> PagedKV | RecurrentState | SharedKV: ...

    def __call__(self, residual: Residual, /, *args: Any, **kwargs: Any) -> Residual: ...
