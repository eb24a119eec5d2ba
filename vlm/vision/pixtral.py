"""Pixtral's tower: images of any shape, packed into one sequence, with rotary positions on two axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm.kernels import Rotation
from vlm.parallel.layers import MLP, AttentionWeights, Norm, Residual
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.vision.vit import Block, PatchEmbedding, TowerConfig


class PixtralTower:
    def __init__(self, loader: Loader, config: TowerConfig, frequencies: Tensor) -> None:
        self._config = config
        self._frequencies = frequencies.to(loader.kernels.device)
        self.patches = PatchEmbedding(loader.at("patch_conv"), config, bias=False)
        self.norm = _norm(loader.at("ln_pre"), config)
        self.blocks = [_block(loader.at(f"transformer.layers.{index}"), config) for index in range(config.layers)]

    def __call__(self, tiles: Sequence[Tile]) -> Tensor:
        grids = [self._config.grid(tile) for tile in tiles]
        angles = torch.cat([self._angles(*grid) for grid in grids])
        rotation = Rotation(angles.cos(), angles.sin())
        stream = Residual(self.norm(self.patches(tiles)))
        for block in self.blocks:
            stream = block(stream, [rows * columns for rows, columns in grids], rotation)
        return stream.total()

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
