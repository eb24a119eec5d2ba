"""The layers of a tower whose shape follows its images, padded to one of the sizes that CUDA graphs are captured for.

Padding is one more image, of zeros. Only attention mixes rows, and it keeps each image to itself.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

import torch
from torch import Tensor

from vlm.architecture import TowerConfig
from vlm.kernels import Kernels, Rotation, graphs
from vlm.kernels.lengths import PaddedLengths
from vlm.parallel.layers import Residual
from vlm.vision.encoder import Pass, finish
from vlm.vision.vit import LAUNCH_MULTIPLY_ADDS, MOST_CAPTURED_TILES, layer_multiply_adds

_STEP = 128  # patches from one graph to the next
_MOST_PATCHES = 4096  # bounds the start-up of a narrow tower
# From the embedded patches, their angles, the lengths of the tiles, and those of the windows if there are any.
Layers = Callable[..., Pass[Tensor]]


class PaddedLayers:
    """Runs `layers`, from a graph if one holds the pass."""

    def __init__(
        self, kernels: Kernels, config: TowerConfig, layers: Layers, *, joined: int = 1, window: int | None = None
    ) -> None:
        """`layers` gives a row for each `joined` patches. A whole `window` has that many patches.

        It must not refer to the tower, or a cycle would keep the weights alive.
        """
        self._kernels, self._config, self._layers = kernels, config, layers
        self._joined, self._window, self._step = joined, window, math.lcm(_STEP, joined)
        self._inputs: dict[int, _Inputs] = {}  # by the number of patches

    def __call__(self, residual: Residual, rotation: Rotation, *lengths: Sequence[int]) -> Pass[Tensor]:
        """The result is valid until the next pass."""
        patches = len(residual.base)
        size = patches + -patches % self._step
        if not ((inputs := self._inputs.get(size)) and inputs.holds(lengths)):
            return self._layers(residual, rotation, *lengths)
        inputs.fill(residual.total(), rotation, lengths)
        return self._replayed(size, patches)

    def capture(self) -> None:
        """Record the layers for the sizes that take less time to compute than to launch."""
        kernels, config, layers, joined = self._kernels, self._config, self._layers, self._joined
        if not (kernels.pads_lengths and (sizes := [*self._sizes()])):
            return
        x = torch.zeros(sizes[-1], config.width, dtype=kernels.activation_dtype, device=kernels.device)
        cos, sin = (x.new_zeros(len(x), config.heads.size // 2, dtype=torch.float32) for _ in range(2))
        inputs = {size: _Inputs(x[:size], Rotation(cos[:size], sin[:size]), self._window) for size in sizes}

        def step(shape: graphs.Shape) -> Tensor:
            given = inputs[shape.tokens * joined]
            return finish(layers(Residual(given.x), given.rotation, *given.lengths))

        self._replay = graphs.capture_shapes(kernels.device, step, [*map(self._shape, sizes)])
        self._inputs = inputs

    def _sizes(self) -> Iterator[int]:
        """They follow from the config alone, so that all ranks pad alike."""
        for size in range(self._step, _MOST_PATCHES + 1, self._step):
            yield size
            if layer_multiply_adds(self._config, size) >= LAUNCH_MULTIPLY_ADDS:
                return

    def _shape(self, size: int) -> graphs.Shape:
        return graphs.Shape(size // self._joined, size // self._joined)

    def _replayed(self, size: int, patches: int) -> Pass[Tensor]:
        output = self._replay(self._shape(size))
        yield from repeat(None, self._config.layers)
        return output[: patches // self._joined]


class _Inputs:
    """What one graph reads, in memory that never moves."""

    def __init__(self, x: Tensor, rotation: Rotation, window: int | None) -> None:
        self.x, self.rotation = x, rotation
        self.lengths = [PaddedLengths(len(x), MOST_CAPTURED_TILES, x.device)]
        if window:  # those at a tile's edges are not whole
            self.lengths.append(PaddedLengths(len(x), MOST_CAPTURED_TILES + 2 * len(x) // window, x.device))

    def holds(self, lengths: Sequence[Sequence[int]]) -> bool:
        return all(len(given) <= padded.most for padded, given in zip(self.lengths, lengths, strict=True))

    def fill(self, x: Tensor, rotation: Rotation, lengths: Sequence[Sequence[int]]) -> None:
        """The padding keeps earlier angles, which are as good as any."""
        patches = len(x)
        self.x[:patches], self.rotation.cos[:patches], self.rotation.sin[:patches] = x, rotation.cos, rotation.sin
        self.x[patches:].zero_()
        for padded, given in zip(self.lengths, lengths, strict=True):
            padded.fill(given)
