"""The parts that vision transformers share: patches in, and blocks of attention within each tile."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vlm.architecture import TowerConfig
from vlm.kernels import Kernels, Rotation
from vlm.kernels.staging import to_device
from vlm.parallel.layers import MLP, AttentionWeights, Norm, Residual
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.vision.encoder import Pass

# About what a large GPU computes while the host launches one layer's kernels. Past it a graph would save nothing.
LAUNCH_MULTIPLY_ADDS = 5 * 10**10
MOST_CAPTURED_TILES = 8


class Patches:
    """Tiles as float32 rows on the device, one for each patch, with channels last."""

    def __init__(self, config: TowerConfig, kernels: Kernels) -> None:
        self._config, self._device = config, kernels.device
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=kernels.device).repeat(config.patch_edge**2)
            for values in (config.pixel_mean, config.pixel_std)
        )

    def normalised(self, tiles: Sequence[Tile]) -> Tensor:
        """Of each tile's first frame."""
        return self._levels(tiles, 0).sub_(self._mean).div_(self._std)

    def change(self, tile: Tile, frame: int) -> Tensor:
        """How that frame differs from the first, once both are normalised."""
        return self._levels([tile], frame).sub_(self._levels([tile], 0)).div_(self._std)

    def _levels(self, tiles: Sequence[Tile], frame: int) -> Tensor:
        pixels = torch.from_numpy(np.concatenate([self._bytes(tile, frame) for tile in tiles]))
        return to_device(pixels, self._device).float()

    def _bytes(self, tile: Tile, frame: int) -> np.ndarray:
        (rows, columns), edge = self._config.grid(tile), self._config.patch_edge
        pixels = np.frombuffer(tile.pixels, np.uint8).reshape(-1, tile.height, tile.width, 3)[frame]
        whole_patches = pixels[: rows * edge, : columns * edge]
        return whole_patches.reshape(rows, edge, columns, edge * 3).swapaxes(1, 2).reshape(rows * columns, -1)


class PatchEmbedding:
    """The strided convolution, as a linear layer over flattened patches. Whole on every rank."""

    def __init__(self, loader: Loader, config: TowerConfig, *, bias: bool, frames: int | None = None) -> None:
        """`frames` is the depth in time of a convolution that was made for video."""
        self._kernels, self._config = loader.kernels, config
        patch = config.patch_edge, config.patch_edge
        self._change_weights = []  # for each frame but the first
        if frames is None:
            matrix = loader.read("weight", (config.width, 3, *patch))
        else:
            # An image is the same in every frame, so the frames' weights add up. A video's tile is its first frame as
            # an image, plus how each other frame differs from that.
            by_frame = loader.read("weight", (config.width, 3, frames, *patch)).float()
            matrix = by_frame.sum(2)
            self._change_weights = [loader.pack(_as_rows(later)) for later in by_frame.unbind(2)[1:]]
        self._weight = loader.pack(_as_rows(matrix), loader.read("bias", (config.width,)) if bias else None)
        self._patches = Patches(config, loader.kernels)

    def __call__(self, tiles: Sequence[Tile], residual: Tensor | None = None) -> Tensor:
        kernels, patches, start = self._kernels, self._patches, 0
        x = kernels.linear(patches.normalised(tiles).to(kernels.activation_dtype), self._weight, residual=residual)
        for tile in tiles:
            rows = x[start : (start := start + self._config.patches(tile))]
            for frame in range(1, tile.frames):
                change = patches.change(tile, frame).to(kernels.activation_dtype)
                rows += kernels.linear(change, self._change_weights[frame - 1])
        return x


def _as_rows(weight: Tensor) -> Tensor:
    """Channels go last, as they are in the pixels."""
    return weight.permute(0, 2, 3, 1).flatten(1)


class Block:
    def __init__(self, loader: Loader, norms: tuple[Norm, Norm], attention: AttentionWeights, mlp: MLP) -> None:
        self._kernels = loader.kernels
        self.attention_norm, self.mlp_norm = norms
        self.attention = attention
        self.mlp = mlp

    def __call__(self, residual: Residual, lengths: Sequence[int], rotation: Rotation | None = None) -> Residual:
        x, normed = self.attention_norm.add_and_norm(residual, self.attention.qkv)
        qkv = self._kernels.linear(normed, self.attention.qkv)
        attended = self._kernels.packed_attention(qkv, self.attention.heads, lengths, rotation)
        x, normed = self.mlp_norm.add_and_norm(self.attention.output.add_to(x, attended), self.mlp.up)
        return self.mlp.add_to(x, normed)


def run_blocks(
    blocks: Sequence[Callable[..., Residual]], residual: Residual, rotation: Rotation, lengths: Sequence[int]
) -> Pass[Tensor]:
    for block in blocks:
        residual = block(residual, lengths, rotation)
        yield
    return residual.total()


def layer_multiply_adds(config: TowerConfig, patches: int) -> int:
    """Roughly, for one tile."""
    return patches * config.width * (4 * config.width + 2 * config.mlp_width + 2 * patches)


def average_squares(patches: Tensor, columns: int, edge: int) -> Tensor:
    """The float32 mean of each square of `edge` by `edge` patches, in a grid of that many columns."""
    return (
        patches.view(-1, edge, columns // edge, edge, patches.shape[1]).mean((1, 3), dtype=torch.float32).flatten(0, 1)
    )
