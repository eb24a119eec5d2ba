"""Pixtral's tower: images of any shape, packed into one sequence, with rotary positions on two axes."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from vlm.architecture import TowerConfig
from vlm.kernels import Rotation
from vlm.parallel.layers import MLP, AttentionWeights, Norm, Residual, RowParallelLinear, rank_range
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.text.rotary import frequencies
from vlm.vision.encoder import Pass, Tower
from vlm.vision.padded import PaddedLayers
from vlm.vision.vit import Block, PatchEmbedding, run_blocks


class PixtralTower(Tower):
    def __init__(self, loader: Loader, config: TowerConfig, rope_theta: float) -> None:
        self._config = config
        self._frequencies = frequencies(config.heads.size, rope_theta).to(loader.kernels.device)
        self.patches = PatchEmbedding(loader.at("patch_conv"), config, bias=False)
        self.norm = _norm(loader.at("ln_pre"), config)
        blocks = [_block(loader.at(f"transformer.layers.{index}"), config) for index in range(config.layers)]
        self._layers = PaddedLayers(loader.kernels, config, partial(run_blocks, blocks))

    def __call__(self, tiles: Sequence[Tile]) -> Pass[Tensor]:
        grids = [self._config.grid(tile) for tile in tiles]
        angles = torch.cat([self._angles(*grid) for grid in grids])
        rotation, lengths = Rotation(angles.cos(), angles.sin()), [rows * columns for rows, columns in grids]
        return self._layers(Residual(self.norm(self.patches(tiles))), rotation, lengths)

    def capture(self) -> None:
        self._layers.capture()

    def _angles(self, rows: int, columns: int) -> Tensor:
        """A patch's row takes the even frequencies, and its column the odd ones."""
        patch = torch.arange(rows * columns, device=self._frequencies.device)[:, None]
        return torch.cat([patch // columns * self._frequencies[0::2], patch % columns * self._frequencies[1::2]], 1)


def _norm(loader: Loader, config: TowerConfig) -> Norm:
    return Norm(loader, config.width, config.norm_eps)


def _block(loader: Loader, config: TowerConfig) -> Block:
    names = ("gate_proj", "up_proj", "down_proj")
    return Block(
        loader,
        (_norm(loader.at("attention_norm"), config), _norm(loader.at("ffn_norm"), config)),
        AttentionWeights(loader.at("attention"), config.width, config.heads, bias=False),
        MLP(loader.at("feed_forward"), names, config.mlp_widths, config.activation, bias=False),
    )


class PatchMerger:
    """Mistral 3's step from tower to projector: a norm, then a learned layer over each square of patches."""

    def __init__(self, loader: Loader, config: TowerConfig, merge: int, norm_eps: float) -> None:
        self._config, self._merge = config, merge
        self._norm = Norm(loader.at("norm"), config.width, norm_eps)
        shape = config.width, config.width * merge**2
        self._columns = rank_range(loader, shape[1])
        self._linear = RowParallelLinear(loader.at("patch_merger.merging_layer"), shape, self._columns, bias=False)

    def __call__(self, patches: Tensor, tiles: Sequence[Tile]) -> Tensor:
        grids = [self._config.grid(tile) for tile in tiles]
        images = self._norm(patches).split([rows * columns for rows, columns in grids])
        squares = [self._squares(image, columns) for image, (_, columns) in zip(images, grids, strict=True)]
        return self._linear(torch.cat([part[:, self._columns.start : self._columns.stop] for part in squares]))

    def _squares(self, patches: Tensor, columns: int) -> Tensor:
        """A row for each whole square of patches, ordered by channel, then by the patch's place in the square."""
        merge, grid = self._merge, patches.unflatten(0, (-1, columns))
        return grid.unfold(0, merge, merge).unfold(1, merge, merge).flatten(2).flatten(0, 1)
