"""LightOnOCR: Mistral 3's tower and projector before a Qwen3 decoder, with no token between an image's rows."""

from __future__ import annotations

from typing import Any, ClassVar

from PIL import Image

from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive
from vlm.errors import ConfigError
from vlm.media.geometry import ImageGeometry, MergedPatches
from vlm.models.config import Json, MultimodalConfig, require
from vlm.models.family import Family, ReferenceImages, expand_placeholders
from vlm.models.mistral3 import Mistral3
from vlm.models.pixtral import PixtralVisionConfig, reference_batch
from vlm.tokenizer.base import TokenizerClass

_PLACEHOLDER = "<|image_pad|>"
# A config that leaves a part out means the first 1B model's.
_TEXT = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "sliding_window": None,
}
_VISION = {"model_type": "pixtral", "hidden_act": "silu", "patch_size": 14, "image_size": 1540}
# transformers' class has these built in. The published configs state them, as Mistral 3's do.
_FIXED: Json = {"projector_hidden_act": "gelu", "multimodal_projector_bias": False}


class LightOnOcrConfig(MultimodalConfig, kw_only=True):
    spatial_merge_size: Positive = 2
    tie_word_embeddings: bool = True
    image_token_id: Any = 151655  # changes no answer: the tokenizer gives the image token

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        return cls.with_parts(super().modernize(settings), _TEXT, PixtralVisionConfig, _VISION)


class LightOnOcr(Mistral3):
    config_class: ClassVar[type[MultimodalConfig]] = LightOnOcrConfig
    tokenizer_class = TokenizerClass("Qwen2Tokenizer")
    tower_names = ("model.vision_encoder",)
    projector_names = ("model.vision_projection",)
    body_names = ("model.language_model",)
    head_names = ("lm_head",)

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        require(spec.config, **_FIXED)
        self._config = spec.config | _FIXED
        step = self.image_config.get("patch_size", self.tower.patch_edge)
        self._size_step = step["height"] if isinstance(step, dict) and step["height"] == step["width"] else step
        if self._size_step not in (self.tower.patch_edge, self._token_edge):
            raise ConfigError(f"the image processor's patch_size is {step}, but the tower's is {self.tower.patch_edge}")

    @property
    def stores_head(self) -> bool:
        return not self.decoder.tied

    def geometry(self, max_edge: int | None) -> ImageGeometry:
        edge, resample = self.image_config["size"]["longest_edge"], Image.Resampling(self.image_config["resample"])
        longest = min(edge, max_edge or edge)
        return MergedPatches(longest, self._size_step, resample, _PLACEHOLDER, token_edge=self._token_edge)

    @staticmethod
    def reference_images(
        folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None
    ) -> ReferenceImages:
        batch, tiles = reference_batch(folder, images, max_edge)
        edge = config.vision_config.patch_size * config.spatial_merge_size
        runs = [_PLACEHOLDER * (tile.shape[1] // edge) * (tile.shape[2] // edge) for tile in tiles]
        return ReferenceImages(expand_placeholders(text, _PLACEHOLDER, runs), tiles, batch)
