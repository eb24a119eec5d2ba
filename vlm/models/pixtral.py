"""Pixtral, which transformers calls `llava`: a token for every patch, through a two-layer MLP."""

import math
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from vlm.architecture import activation_named
from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.media.geometry import ImageGeometry, MistralPatchRows, PatchRows
from vlm.models.family import Encoder, VisionFamily, decoder_config, require, tower_config
from vlm.parallel.layers import MLP
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.text.rotary import frequencies
from vlm.vision.pixtral import PixtralTower

PROJECTOR_NAMES = ("multi_modal_projector", "model.multi_modal_projector")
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
        self._merge = self._patches_per_token_edge()
        self._token_edge = self.tower.patch_edge * self._merge
        self._rows = MistralPatchRows if spec.mistral_tokenizer else PatchRows
        if (edge := self._images.get("token_edge", self._token_edge)) != self._token_edge:
            raise ConfigError(
                f"{spec.mistral_tokenizer} has an image token for every {edge} pixels, but the model for every "
                f"{self._token_edge}; it is the tokenizer of another model"
            )

    def geometry(self, max_edge: int | None) -> ImageGeometry:
        edge = self._images["size"]["longest_edge"]
        return self._rows(min(edge, max_edge or edge), self._token_edge, Image.Resampling(self._images["resample"]))

    def load_encoder(self, loader: Loader) -> Encoder:
        tower, projector = self._load_tower(loader), self._load_projector(loader)

        def encode(tiles: Sequence[Tile]) -> Sequence[Tensor]:
            return projector(tower(tiles)).split([math.prod(self.tower.grid(tile)) for tile in tiles])

        return encode

    def _patches_per_token_edge(self) -> int:
        return 1

    def _load_tower(self, loader: Loader) -> PixtralTower:
        rotary = frequencies(self.tower.heads.size, self._config["vision_config"]["rope_parameters"]["rope_theta"])
        return PixtralTower(loader.at("vision_tower", "model.vision_tower"), self.tower, rotary)

    def _load_projector(self, loader: Loader) -> MLP:
        return MLP(
            loader.at(*PROJECTOR_NAMES),
            ("linear_1", "linear_2"),
            (self.tower.width, self.decoder.width, self.decoder.width),
            activation_named(self._config["projector_hidden_act"]),
            bias=self._config["multimodal_projector_bias"],
        )
