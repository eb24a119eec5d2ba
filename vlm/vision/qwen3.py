"""Qwen3-VL's tower: images of any shape, with learned and rotary positions, read out after several blocks."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vlm.architecture import TowerConfig
from vlm.kernels import Rotation
from vlm.parallel.layers import MLP, Norm, Residual
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.text.rotary import frequencies
from vlm.vision.encoder import Encoder, Pass
from vlm.vision.padded import PaddedLayers
from vlm.vision.qwen2 import PatchOrder, block
from vlm.vision.vit import Block, PatchEmbedding

_MLP_NAMES = ("linear_fc1", "linear_fc2")


class Qwen3Tower:
    def __init__(
        self, loader: Loader, config: TowerConfig, rope_theta: float, *, frames: int, side: int, merge: int
    ) -> None:
        """The position table is `side` by `side`. Patches come out in squares of `merge` by `merge`."""
        self.config, self.merge = config, merge
        self._frequencies = frequencies(config.heads.size // 2, rope_theta).to(loader.kernels.device)
        self.patches = PatchEmbedding(loader.at("patch_embed.proj"), config, bias=True, frames=frames)
        table = loader.at("pos_embed").floats((side * side, config.width))
        self.positions = loader.keep(table).view(side, side, -1)
        self.blocks = [block(loader.at(f"blocks.{i}"), config, _MLP_NAMES, centred=True) for i in range(config.layers)]

    def embed(self, tiles: Sequence[Tile]) -> tuple[Residual, Rotation, list[int]]:
        """What the blocks take."""
        grids = [self.config.grid(tile) for tile in tiles]
        order = PatchOrder(grids, self.merge, None, self._frequencies.device)
        x = self.patches(tiles, residual=torch.cat([self._learned(*grid) for grid in grids]))
        return Residual(x[order.patches]), order.rotation(self._frequencies), order.tile_lengths

    def _learned(self, rows: int, columns: int) -> Tensor:
        table = self.positions.float().permute(2, 0, 1)[None]
        stretched = functional.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        return stretched[0].flatten(1).T.to(self.positions.dtype).contiguous()


class DeepStackEncoder(Encoder):
    """A token's row is the tower's merged output, then that of each block in `taps`, for the decoder's first layers."""

    def __init__(self, tower: Qwen3Tower, loader: Loader, taps: Sequence[int], output_width: int) -> None:
        self._tower = tower
        merger = partial(_Merger, config=tower.config, merge=tower.merge, output=output_width)
        mergers = [merger(loader.at(f"deepstack_merger_list.{i}"), joined_norm=True) for i in range(len(taps))]
        mergers.append(merger(loader.at("merger"), joined_norm=False))
        layers = partial(_layers, tower.blocks, taps, mergers)
        self._layers = PaddedLayers(loader.kernels, tower.config, layers, joined=tower.merge**2)

    def capture(self) -> None:
        self._layers.capture()

    def start(self, tiles: Sequence[Tile]) -> Pass[Sequence[Tensor]]:
        tower = self._tower
        rows = yield from self._layers(*tower.embed(tiles))
        return rows.split([tower.config.patches(tile) // tower.merge**2 for tile in tiles])


class _Merger:
    """Makes one row of each square of patches. The norm is over a whole square if `joined_norm`, else over a patch."""

    def __init__(self, loader: Loader, config: TowerConfig, merge: int, output: int, *, joined_norm: bool) -> None:
        self._joined = config.width * merge**2
        self._normed = self._joined if joined_norm else config.width
        self.norm = Norm(loader.at("norm"), self._normed, config.norm_eps, centred=True)
        self.mlp = MLP(loader, _MLP_NAMES, (self._joined, self._joined, output), "gelu", bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.view(-1, self._normed)).view(-1, self._joined))


def _layers(
    blocks: Sequence[Block],
    taps: Sequence[int],
    mergers: Sequence[_Merger],
    residual: Residual,
    rotation: Rotation,
    lengths: Sequence[int],
) -> Pass[Tensor]:
    levels: list[Tensor] = []
    for index, each in enumerate(blocks):
        residual = each(residual, lengths, rotation)
        if index in taps:
            levels.append(mergers[len(levels)](residual.total()))
        yield
    return torch.cat([mergers[-1](residual.total()), *levels], 1)
