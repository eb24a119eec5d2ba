"""Gemma 3: a SigLIP tower over square tiles, whose patches are averaged in squares and projected."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from PIL import Image

from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive
from vlm.errors import ConfigError, RequestError
from vlm.media.gemma_geometry import SquareWithCrops
from vlm.models.config import Json, MultimodalConfig, require
from vlm.models.family import Family, ReferenceImages, VisionFamily
from vlm.models.idefics3 import SiglipConfig
from vlm.tokenizer.base import TokenizerClass
from vlm.vision.encoder import Encoder

if TYPE_CHECKING:
    from torch import Tensor

    from vlm.parallel.loader import Loader

_TOWER_NAMES = ("vision_tower.vision_model", "model.vision_tower.vision_model", "vision_tower", "model.vision_tower")
_PUBLISHED_EDGE = 896


class Gemma3VisionConfig(SiglipConfig, kw_only=True):
    hidden_size: Positive = 768
    num_attention_heads: Positive = 12
    patch_size: Positive = 16
    vision_use_head: Any = True  # changes no answer: the head's output is not used


class Gemma3Config(MultimodalConfig, kw_only=True):
    mm_tokens_per_image: Positive = 256
    tie_word_embeddings: bool = True
    # These change no answer: the tokenizer gives the image's tokens.
    boi_token_index: Any = 255999
    eoi_token_index: Any = 256000
    image_token_index: Any = 262144
    initializer_range: Any = 0.02

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        text, vision = {"model_type": "gemma3_text"}, {"model_type": "siglip_vision_model"}
        return cls.with_parts(super().modernize(settings), text, Gemma3VisionConfig, vision)


class Gemma3(VisionFamily):
    config_class = Gemma3Config
    tokenizer_class = TokenizerClass("GemmaTokenizer")
    body_names = ("language_model.model", "model.language_model")
    head_names = ("language_model.lm_head", "lm_head")
    unused_names = (r"(model\.)?vision_tower\.(vision_model\.)?head\.",)
    image_defaults: ClassVar[Json] = {"resample": Image.Resampling.BILINEAR, "image_mean": 0.5, "image_std": 0.5}

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        vision = Gemma3VisionConfig.read(spec.config["vision_config"])
        # transformers caps the logits only where the decoder stands alone.
        require(spec.config["text_config"], final_logit_softcapping=None)
        require(self.image_config, size={"height": vision.image_size, "width": vision.image_size})
        require(spec.config["vision_config"], num_channels=3)
        self.has_published_defaults = vision.image_size == _PUBLISHED_EDGE
        self.tower = vision.tower(*self.pixel_statistics())
        self._tile_edge, self._tokens = vision.image_size, spec.config["mm_tokens_per_image"]
        self._side, squares = vision.image_size // vision.patch_size, math.isqrt(self._tokens)
        if squares**2 != self._tokens or self._side % squares:
            raise ConfigError(f"mm_tokens_per_image must cut {self._side} by {self._side} patches into equal squares")
        self._pool = self._side // squares
        self.decoder = replace(self.decoder, bidirectional_tokens=self._tokens)

    def geometry(self, max_edge: int | None) -> SquareWithCrops:
        resample = Image.Resampling(self.image_config["resample"])
        usual = SquareWithCrops(
            tile_edge=self._tile_edge, tokens_per_tile=self._tokens, resample=resample, longest_edge=max_edge
        )
        try:
            return usual.with_settings(_crop_settings(self.image_config))
        except RequestError as error:
            raise ConfigError(f"its image processor has a bad setting: {error}") from None

    def load_encoder(self, loader: Loader) -> Encoder:
        from vlm.vision.siglip import PoolingEncoder, SiglipTower

        tower = SiglipTower(loader.at(*_TOWER_NAMES), self.tower, self._side, bucketed=False)
        projector = loader.at("multi_modal_projector", "model.multi_modal_projector")
        return PoolingEncoder(tower, projector, self._pool, self.decoder.width, self.tower.norm_eps)

    @staticmethod
    def reference_images(
        folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None
    ) -> ReferenceImages:
        import transformers

        pixels = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        processor = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=config.mm_tokens_per_image)

        def shrunk(image: Image.Image) -> Image.Image:
            longer = max(image.size)
            width, height = (max(1, side * min(longer, max_edge or longer) // longer) for side in image.size)
            return image.resize((width, height), pixels.resample)

        crops = _crop_settings(pixels.to_dict())  # which the processor's own defaults would override
        batch = processor(
            text=text, images=[*map(shrunk, images)], add_special_tokens=False, return_tensors="pt", **crops
        )
        text = str(tokenizer.decode(batch["input_ids"][0], clean_up_tokenization_spaces=False))
        return ReferenceImages(text, list(batch["pixel_values"]), {"pixel_values": batch["pixel_values"]})

    @staticmethod
    def reference_masking(model: Any, token_ids: Tensor) -> dict[str, Any]:
        return {"token_type_ids": (token_ids == model.config.image_token_id).long()}


def _crop_settings(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if "pan_and_scan" in name and value is not None}
