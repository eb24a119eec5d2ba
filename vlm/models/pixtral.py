"""Pixtral, which transformers calls `llava`: a token for every patch, through a two-layer MLP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from PIL import Image

from vlm.architecture import TowerConfig, activation_named
from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive
from vlm.errors import ConfigError
from vlm.media.geometry import ImageGeometry, MistralPatchRows, PatchRows
from vlm.models.config import Json, MultimodalConfig, RopeConfig, require
from vlm.models.family import Family, ReferenceImages, VisionFamily, expand_placeholders
from vlm.tokenizer.base import TokenizerClass
from vlm.vision.encoder import Encoder, ProjectedTower

if TYPE_CHECKING:
    from torch import Tensor

    from vlm.parallel.layers import MLP
    from vlm.parallel.loader import Loader
    from vlm.vision.pixtral import PixtralTower


class PixtralVisionConfig(RopeConfig, kw_only=True):
    hidden_size: Positive = 1024
    intermediate_size: Positive = 4096
    num_hidden_layers: Positive = 24
    num_attention_heads: Positive = 16
    num_channels: int = 3
    patch_size: Positive = 16
    hidden_act: str = "gelu"
    # These change no answer.
    image_size: Any = 1024
    head_dim: Any = None
    attention_dropout: Any = 0.0
    initializer_range: Any = 0.02


class LlavaConfig(MultimodalConfig, kw_only=True):
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = True
    vision_feature_layer: int | list[int] = -2
    vision_feature_select_strategy: str = "default"
    # These change no answer: the tokenizer gives the image token.
    image_token_index: Any = 32000
    image_seq_length: Any = 576

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        text, vision = {"model_type": "llama"}, {"model_type": "clip_vision_model"}
        return cls.with_parts(super().modernize(settings), text, PixtralVisionConfig, vision)


class Pixtral(VisionFamily):
    config_class: ClassVar[type[MultimodalConfig]] = LlavaConfig
    tokenizer_class = TokenizerClass(forced=True)
    body_names: ClassVar[Sequence[str]] = ("language_model.model", "model.language_model")
    head_names: ClassVar[Sequence[str]] = ("language_model.lm_head", "lm_head")
    tower_names: ClassVar[Sequence[str]] = ("vision_tower", "model.vision_tower")
    projector_names: ClassVar[Sequence[str]] = ("multi_modal_projector", "model.multi_modal_projector")
    has_published_defaults = True
    image_defaults: ClassVar[Json] = {
        "size": {"longest_edge": 1024},
        "resample": Image.Resampling.BICUBIC,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }

    def __init__(self, spec: ModelSpec, text: Family, merge: int = 1) -> None:
        """A token stands for a square of `merge` by `merge` patches."""
        super().__init__(spec, text)
        self._config = spec.config
        require(spec.config["vision_config"], model_type="pixtral", num_channels=3)
        require(spec.config, vision_feature_layer=-1, vision_feature_select_strategy="full")
        vision = PixtralVisionConfig.read(spec.config["vision_config"])
        mean, std = self.pixel_statistics()
        self.tower = TowerConfig(
            width=vision.hidden_size,
            mlp_width=vision.intermediate_size,
            layers=vision.num_hidden_layers,
            head_count=vision.num_attention_heads,
            patch_edge=vision.patch_size,
            activation=activation_named(vision.hidden_act),
            norm_eps=spec.config["vision_config"].get("layer_norm_eps", 1e-5),
            pixel_mean=mean,
            pixel_std=std,
        )
        self._rope_theta = vision.rope_parameters["rope_theta"]
        self._merge, self._token_edge = merge, vision.patch_size * merge
        self._geometry = MistralPatchRows if spec.mistral_tokenizer else PatchRows
        if (edge := self.image_config.get("token_edge", self._token_edge)) != self._token_edge:
            raise ConfigError(
                f"{spec.mistral_tokenizer} has an image token for every {edge} pixels, but the model for every "
                f"{self._token_edge}; it is the tokenizer of another model"
            )

    def geometry(self, max_edge: int | None) -> ImageGeometry:
        edge, resample = self.image_config["size"]["longest_edge"], Image.Resampling(self.image_config["resample"])
        return self._geometry(min(edge, max_edge or edge), self._token_edge, resample)

    def load_encoder(self, loader: Loader) -> Encoder:
        tower, projector = self._load_tower(loader), self._load_projector(loader)
        return ProjectedTower(tower, lambda x, _: projector(x), self.tower.patches)

    def _load_tower(self, loader: Loader) -> PixtralTower:
        from vlm.vision.pixtral import PixtralTower

        return PixtralTower(loader.at(*self.tower_names), self.tower, self._rope_theta)

    def _load_projector(self, loader: Loader) -> MLP:
        from vlm.parallel.layers import MLP

        return MLP(
            loader.at(*self.projector_names),
            ("linear_1", "linear_2"),
            (self.tower.width, self.decoder.width, self.decoder.width),
            activation_named(self._config["projector_hidden_act"]),
            bias=self._config["multimodal_projector_bias"],
        )

    @staticmethod
    def reference_images(
        folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None
    ) -> ReferenceImages:
        edge = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
        batch, tiles = reference_batch(folder, images, max_edge, patch_size=edge)
        rows = (["[IMG]" * (tile.shape[2] // edge)] * (tile.shape[1] // edge) for tile in tiles)
        runs = ["[IMG_BREAK]".join(each) + "[IMG_END]" for each in rows]
        return ReferenceImages(expand_placeholders(text, "[IMG]", runs), tiles, batch)


def reference_batch(
    folder: str, images: list[Image.Image], max_edge: int | None, **settings: Any
) -> tuple[Json, list[Tensor]]:
    """What transformers' image processor gives the model, and each image in that without its padding."""
    import transformers

    processor: Any = transformers.PixtralImageProcessorPil.from_pretrained(folder)
    longest = processor.size["longest_edge"]
    batch = processor(images, size={"longest_edge": min(longest, max_edge or longest)}, **settings, return_tensors="pt")
    sizes = zip(batch["pixel_values"], batch["image_sizes"].tolist(), strict=True)
    return dict(batch), [padded[:, :height, :width] for padded, (height, width) in sizes]
