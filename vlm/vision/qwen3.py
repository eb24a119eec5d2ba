"""Qwen3-VL's tower: images of any shape, with learned and rotary positions, read out after several blocks."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vlm.architecture import TowerConfig
from vlm.parallel.layers import MLP, Norm, Residual
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.text.rotary import frequencies
from vlm.vision.encoder import Encoder, Pass
from vlm.vision.qwen2 import PatchOrder, block
from vlm.vision.vit import PatchEmbedding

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

    def __call__(
        self, tiles: Sequence[Tile], taps: Sequence[int], readers: Sequence[Callable[[Tensor], Tensor]]
    ) -> Pass[list[Tensor]]:
        """The outputs of the blocks in `taps`, then that of the last, each through one of `readers`."""
        grids = [self.config.grid(tile) for tile in tiles]
        order = PatchOrder(grids, self.merge, None, self._frequencies.device)
        x = self.patches(tiles, residual=torch.cat([self._learned(*grid) for grid in grids]))
        residual, rotation = Residual(x[order.patches]), order.rotation(self._frequencies)
        del x
        outputs: list[Tensor] = []
        for index, each in enumerate(self.blocks):
            residual = each(residual, order.tile_lengths, rotation)
            if index in taps:
                outputs.append(readers[len(outputs)](residual.total()))
            yield
        return [*outputs, readers[-1](residual.total())]

    def _learned(self, rows: int, columns: int) -> Tensor:
        table = self.positions.float().permute(2, 0, 1)[None]
        stretched = functional.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        return stretched[0].flatten(1).T.to(self.positions.dtype).contiguous()


class DeepStackEncoder(Encoder):
    """A token's row is the tower's merged output, then that of each block in `taps`, for the decoder's first layers."""

    def __init__(self, tower: Qwen3Tower, loader: Loader, taps: Sequence[int], output_width: int) -> None:
        self._tower, self._taps = tower, taps
        merger = partial(_Merger, config=tower.config, merge=tower.merge, output=output_width)
        self._mergers = [merger(loader.at(f"deepstack_merger_list.{i}"), joined_norm=True) for i in range(len(taps))]
        self._mergers.append(merger(loader.at("merger"), joined_norm=False))

    def start(self, tiles: Sequence[Tile]) -> Pass[Sequence[Tensor]]:
        tower = self._tower
        *levels, final = yield from tower(tiles, self._taps, self._mergers)
        return torch.cat([final, *levels], 1).split([tower.config.patches(tile) // tower.merge**2 for tile in tiles])


class _Merger:
    """Makes one row of each square of patches. The norm is over a whole square if `joined_norm`, else over a patch."""

    def __init__(self, loader: Loader, config: TowerConfig, merge: int, output: int, *, joined_norm: bool) -> None:
        self._joined = config.width * merge**2
        self._normed = self._joined if joined_norm else config.width
        self.norm = Norm(loader.at("norm"), self._normed, config.norm_eps, centred=True)
        self.mlp = MLP(loader, _MLP_NAMES, (self._joined, self._joined, output), "gelu", bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.view(-1, self._normed)).view(-1, self._joined))
