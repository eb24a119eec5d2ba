"""Dense Qwen3-VL, for images: positions on three axes, and features for the input and for the first layers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.media.geometry import BoundedArea, ImageGeometry
from vlm.models.family import Encoder, PlacedTile, VisionFamily, decoder_config, require, tower_config
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.text.positions import Positions
from vlm.text.rotary import frequencies
from vlm.vision.qwen3 import Merger, Qwen3Tower

_IMAGE_DEFAULTS: dict[str, Any] = {
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},  # areas, whatever the names say
    "resample": Image.Resampling.BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class Qwen3VL(VisionFamily):
    body_names = ("model.language_model",)

    def __init__(self, spec: ModelSpec) -> None:
        self._vision = vision = spec.config["vision_config"]
        self._images = images = _IMAGE_DEFAULTS | spec.image_config
        self._merge, self._taps = vision["spatial_merge_size"], list(vision["deepstack_visual_indexes"])
        self._token_edge = vision["patch_size"] * self._merge
        self._min_pixels = images.get("min_pixels") or images["size"]["shortest_edge"]
        self._max_pixels = images.get("max_pixels") or images["size"]["longest_edge"]
        decoder, rope = decoder_config(spec), spec.config["text_config"]["rope_parameters"]
        require(rope, mrope_interleaved=True)
        require(vision, in_channels=3, out_hidden_size=decoder.width)
        require(images, patch_size=vision["patch_size"], merge_size=self._merge)
        if self._taps != sorted(set(self._taps) & set(range(vision["depth"]))) or len(self._taps) > decoder.layers:
            raise ConfigError(
                f"deepstack_visual_indexes is {self._taps}, but must be at most {decoder.layers} "
                f"ascending blocks of the tower's {vision['depth']}"
            )
        axes = _interleaved_axes(decoder.heads.size // 2, rope.get("mrope_section", (24, 20, 20)))
        self.decoder = replace(decoder, rotary=replace(decoder.rotary, axes=axes), image_layers=len(self._taps))
        sizes = {"num_hidden_layers": vision["depth"], "num_attention_heads": vision["num_heads"]}
        self.tower = tower_config(vision | sizes | {"layer_norm_eps": 1e-6}, images)

    def geometry(self, max_edge: int | None) -> ImageGeometry:
        resample = Image.Resampling(self._images["resample"])
        return BoundedArea(self._min_pixels, self._max_pixels, max_edge, self._token_edge, resample)

    def positions(self, tiles: Sequence[PlacedTile]) -> Positions:
        edge = self._token_edge
        return Positions.around_grids((tile.first_slot, tile.height // edge, tile.width // edge) for tile in tiles)

    def load_encoder(self, loader: Loader) -> Encoder:
        loader, vision, merge = loader.at("model.visual"), self._vision, self._merge
        rotary = frequencies(self.tower.heads.size // 2, vision["rope_parameters"]["rope_theta"])
        frames, side = vision["temporal_patch_size"], math.isqrt(vision["num_position_embeddings"])
        tower = Qwen3Tower(loader, self.tower, rotary, frames=frames, side=side, merge=merge)

        def merger(name: str, joined_norm: bool) -> Merger:
            return Merger(loader.at(name), self.tower, merge, self.decoder.width, joined_norm=joined_norm)

        mergers = [merger(f"deepstack_merger_list.{level}", True) for level in range(len(self._taps))]
        mergers.append(merger("merger", False))

        def encode(tiles: Sequence[Tile]) -> Sequence[Tensor]:
            *levels, final = (join(x) for join, x in zip(mergers, tower(tiles, self._taps), strict=True))
            rows = torch.cat([final, *levels], 1)
            return rows.split([math.prod(self.tower.grid(tile)) // merge**2 for tile in tiles])

        return encode


def _interleaved_axes(pairs: int, sections: Sequence[int]) -> Tensor:
    """Time, row and column take turns, and time gets the pairs that are left."""
    axes = torch.zeros(pairs, dtype=torch.int64)
    for axis, count in enumerate(sections):
        axes[axis : 3 * count : 3] = axis
    return axes
