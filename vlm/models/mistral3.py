"""Mistral 3: Pixtral with a token for each square of patches, which a learned layer merges."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.models.family import Encoder
from vlm.models.pixtral import PROJECTOR_NAMES, Pixtral
from vlm.parallel.layers import Norm, RowParallelLinear, own_range
from vlm.parallel.loader import Loader
from vlm.prompt import Tile


class Mistral3(Pixtral):
    def _patches_per_token_edge(self) -> int:
        if (merge := self._config["spatial_merge_size"]) < 1:
            raise ConfigError(f"spatial_merge_size is {merge}, and must be positive")
        return merge

    def load_encoder(self, loader: Loader) -> Encoder:
        width, merge, at = self.tower.width, self._merge, loader.at(*PROJECTOR_NAMES)
        tower, projector = self._load_tower(loader), self._load_projector(loader)
        norm = Norm(at.at("norm"), width, self.decoder.norm_eps)
        mine = own_range(loader, width * merge**2)
        merger = RowParallelLinear(at.at("patch_merger.merging_layer"), (width, width * merge**2), mine, bias=False)

        def encode(tiles: Sequence[Tile]) -> Sequence[Tensor]:
            grids = [self.tower.grid(tile) for tile in tiles]
            images = norm(tower(tiles)).split([rows * columns for rows, columns in grids])
            squares = [_squares(image, columns, merge) for image, (_, columns) in zip(images, grids, strict=True)]
            merged = merger(torch.cat([part[:, mine.start : mine.stop] for part in squares]))
            return projector(merged).split([len(part) for part in squares])

        return encode


def _squares(patches: Tensor, columns: int, merge: int) -> Tensor:
    """A row for each square of patches, ordered by channel, then by the patch's place in the square."""
    grid = patches.reshape(-1, merge, columns // merge, merge, patches.shape[1])
    return grid.permute(0, 2, 4, 1, 3).flatten(2).flatten(0, 1)
