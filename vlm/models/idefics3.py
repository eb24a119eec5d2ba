"""SmolVLM and Idefics3: a SigLIP tower over square tiles, whose patches are merged in squares and projected."""

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.media.geometry import ImageGeometry, SquareTiles
from vlm.models.family import Encoder, VisionFamily, decoder_config, require, tower_config
from vlm.parallel.layers import RowParallelLinear, own_range
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.vision.siglip import SiglipTower

_IMAGE_DEFAULTS: dict[str, Any] = {
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
    "resample": Image.Resampling.LANCZOS,
    "image_mean": 0.5,
    "image_std": 0.5,
}


class Idefics3(VisionFamily):
    body_names = ("model.text_model",)

    def __init__(self, spec: ModelSpec) -> None:
        config = spec.config
        self._images = _IMAGE_DEFAULTS | spec.image_config
        self.decoder = decoder_config(spec)
        self.tower = tower_config(config["vision_config"], self._images)
        self._tile_edge = config["vision_config"]["image_size"]
        require(self._images, max_image_size={"longest_edge": self._tile_edge})
        self._side = self._tile_edge // self.tower.patch_edge
        self._merge = config["scale_factor"]

    def geometry(self, max_edge: int | None) -> ImageGeometry:
        edge = self._images["size"]["longest_edge"]
        return SquareTiles(
            longest_edge=min(edge, max_edge or edge),
            tile_edge=self._tile_edge,
            tokens_per_tile=(self._side // self._merge) ** 2,
            split=self._images["do_image_splitting"],
            resample=Image.Resampling(self._images["resample"]),
        )

    def load_encoder(self, loader: Loader) -> Encoder:
        tower = SiglipTower(loader.at("model.vision_model"), self.tower, self._side)
        merge, squares = self._merge, self._side // self._merge
        merged_width = self.tower.width * merge**2
        mine = own_range(loader, merged_width)
        shape = (self.decoder.width, merged_width)
        projector = RowParallelLinear(loader.at("model.connector.modality_projection.proj"), shape, mine, bias=False)

        def encode(tiles: Sequence[Tile]) -> Sequence[Tensor]:
            patches = tower(tiles).view(len(tiles) * squares, merge, squares, -1)
            merged = patches.transpose(1, 2).reshape(-1, merged_width)
            return projector(merged[:, mine.start : mine.stop].contiguous()).chunk(len(tiles))

        return encode
