"""Pixtral in the transformers layout, which calls it `llava`: a token for every patch, through a two-layer MLP."""

import math
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from vlm.models.family import Encoder, VisionFamily, decoder_config, require, tower_config
from vlm.models.spec import ModelSpec
from vlm.parallel.layers import MLP, activation_named
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.text.rotary import frequencies
from vlm.vision.geometry import ImageGeometry, PatchRows
from vlm.vision.pixtral import PixtralTower

_IMAGE_DEFAULTS: dict[str, Any] = {
    "size": {"longest_edge": 1024},
    "resample": Image.Resampling.BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class Pixtral(VisionFamily):
    body_names = ("language_model.model", "model.language_model")
    head_names = ("language_model.lm_head", "lm_head")

    def __init__(self, spec: ModelSpec) -> None:
        self._config = config = spec.config
        require(config["vision_config"], model_type="pixtral")
        require(config, vision_feature_layer=-1, vision_feature_select_strategy="full")
        self._images = _IMAGE_DEFAULTS | spec.image_config
        self.decoder = decoder_config(spec)
        self.tower = tower_config(config["vision_config"], self._images)

    def geometry(self, max_edge: int | None) -> ImageGeometry:
        edge = self._images["size"]["longest_edge"]
        return PatchRows(min(edge, max_edge or edge), self.tower.patch_edge, Image.Resampling(self._images["resample"]))

    def load_encoder(self, loader: Loader) -> Encoder:
        theta = self._config["vision_config"]["rope_parameters"]["rope_theta"]
        rotary = frequencies(self.tower.heads.size, theta)
        tower = PixtralTower(loader.at("vision_tower", "model.vision_tower"), self.tower, rotary)
        projector = MLP(
            loader.at("multi_modal_projector", "model.multi_modal_projector"),
            ("linear_1", "linear_2"),
            (self.tower.width, self.decoder.width, self.decoder.width),
            activation_named(self._config["projector_hidden_act"]),
            bias=self._config["multimodal_projector_bias"],
        )

        def encode(tiles: Sequence[Tile]) -> Sequence[Tensor]:
            return projector(tower(tiles)).split([math.prod(self.tower.grid(tile)) for tile in tiles])

        return encode
