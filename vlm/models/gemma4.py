"""Gemma 4: images of any shape within a budget of tokens, through a tower or, in the unified models, through none."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from PIL import Image

from vlm.architecture import TowerConfig, activation_named
from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive, VideoSampling
from vlm.errors import ConfigError
from vlm.media.gemma_geometry import TOKEN_BUDGETS, StampedFrames, TokenBudget
from vlm.models.config import Config, Json, MultimodalConfig, RopeConfig, require
from vlm.models.family import Family, ReferenceImages, VideoConfig, VisionFamily
from vlm.prompt import Tile
from vlm.tokenizer.base import TokenizerClass
from vlm.vision.encoder import Encoder, ProjectedTower, Tower

if TYPE_CHECKING:
    from torch import Tensor

    from vlm.parallel.loader import Loader


class Gemma4VisionConfig(RopeConfig, kw_only=True):
    default_theta = 100.0

    hidden_size: Positive = 768
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 16
    num_attention_heads: Positive = 12
    num_key_value_heads: Positive = 12
    head_dim: Positive = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    position_embedding_size: Positive = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    # These change no answer.
    max_position_embeddings: Any = 131072
    attention_bias: Any = False
    attention_dropout: Any = 0.0
    initializer_range: Any = 0.02


class Gemma4UnifiedVisionConfig(Config, kw_only=True):
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    mm_embed_dim: Positive = 3840
    mm_posemb_size: Positive = 1120
    output_proj_dims: Positive = 3840
    rms_norm_eps: float = 1e-6
    initializer_range: Any = 0.02  # changes no answer


class Gemma4Config(MultimodalConfig, kw_only=True):
    vision_class: ClassVar[type[Config]] = Gemma4VisionConfig

    tie_word_embeddings: bool = True
    # These change no answer: audio is refused, and the tokenizer gives the tokens.
    audio_config: Any = None
    boi_token_id: Any = 255999
    eoi_token_id: Any = 258882
    image_token_id: Any = 258880
    video_token_id: Any = 258884
    boa_token_id: Any = 256000
    eoa_token_index: Any = 258883
    audio_token_id: Any = 258881
    initializer_range: Any = 0.02

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        kind = settings["model_type"]
        if settings.get("vision_config") is None:
            raise ConfigError(f"a {kind} model needs a vision_config; a decoder alone has the model_type {kind}_text")
        text, vision = {"model_type": f"{kind}_text"}, {"model_type": f"{kind}_vision"}
        return cls.with_parts(super().modernize(settings), text, cls.vision_class, vision)


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    vision_class = Gemma4UnifiedVisionConfig


class Gemma4VideoConfig(VideoConfig, kw_only=True):
    default_resample = Image.Resampling.BICUBIC
    default_statistics = 0.0, 1.0

    num_frames: Positive = 32
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 70


class _Gemma4(VisionFamily):
    tokenizer_class = TokenizerClass()
    body_names = ("model.language_model",)
    takes_video = True
    has_published_defaults = True
    image_defaults: ClassVar[Json] = {
        "max_soft_tokens": 280,
        "resample": Image.Resampling.BICUBIC,
        "do_normalize": False,
        "image_mean": 0.0,
        "image_std": 1.0,
    }
    merges_patches: ClassVar[bool]  # whether transformers' processor joins a token's patches into one

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        vision = spec.config["vision_config"]
        self._patch_sizes = {name: vision[name] for name in ("patch_size", "pooling_kernel_size")}
        require(self.image_config, **self._patch_sizes)
        if self.image_config["max_soft_tokens"] not in TOKEN_BUDGETS:
            raise ConfigError(f"max_soft_tokens must be one of {', '.join(map(str, TOKEN_BUDGETS))}")
        self._token_edge = vision["patch_size"] * vision["pooling_kernel_size"]
        self._longest_edge = TOKEN_BUDGETS[-1] * self._token_edge  # the table of positions may lower it
        self.unused_names = [r"model\.(audio_tower|embed_audio)\.", *text.unused_names]
        if spec.config["text_config"].get("use_bidirectional_attention"):
            self.decoder = replace(self.decoder, bidirectional_tokens=TOKEN_BUDGETS[-1])

    def geometry(self, max_edge: int | None) -> TokenBudget:
        return TokenBudget(
            tokens=self.image_config["max_soft_tokens"],
            token_edge=self._token_edge,
            longest_edge=min(self._longest_edge, max_edge or self._longest_edge),
            resample=Image.Resampling(self.image_config["resample"]),
        )

    def video_geometry(self, max_edge: int | None) -> StampedFrames:
        video = self.read_video_config(Gemma4VideoConfig, **self._patch_sizes)
        return StampedFrames(
            image=self.geometry(max_edge),
            resample=video.filter,
            max_frames=video.num_frames,
            frame_tokens=video.max_soft_tokens,
        )

    def feature_rows(self, tile: Tile) -> int:
        return tile.width * tile.height // self._token_edge**2

    def _projected(self, loader: Loader, features: Tower) -> Encoder:
        from vlm.vision.gemma4 import Projector

        names = "embedding_projection", "multimodal_embedder.embedding_projection"
        projector = Projector(loader.at("model.embed_vision").at(*names), self.tower, self.decoder.width)
        return ProjectedTower(features, lambda x, _: projector(x), self.feature_rows)

    @classmethod
    def reference_images(
        cls, folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None
    ) -> ReferenceImages:
        from vlm.models.reference_gemma4 import ReferenceProcessor

        return ReferenceProcessor(folder, max_edge, cls.merges_patches).images(text, images)

    @classmethod
    def reference_videos(
        cls, folder: str, text: str, paths: list[str], max_edge: int | None, sampling: VideoSampling
    ) -> ReferenceImages:
        from vlm.models.reference_gemma4 import ReferenceProcessor

        return ReferenceProcessor(folder, max_edge, cls.merges_patches).videos(text, paths, sampling)

    @staticmethod
    def reference_masking(model: Any, token_ids: Tensor) -> dict[str, Any]:
        config = model.config
        kinds = (token_ids == config.image_token_id).long() + 2 * (token_ids == config.video_token_id).long()
        return {"mm_token_type_ids": kinds}


class Gemma4(_Gemma4):
    config_class = Gemma4Config
    merges_patches = False

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        self._vision = vision = Gemma4VisionConfig.read(spec.config["vision_config"])
        heads = vision.num_attention_heads
        require(spec.config["vision_config"], num_key_value_heads=heads, head_dim=vision.hidden_size / heads)
        if vision.head_dim % 4 or vision.rope_parameters["rope_type"] not in ("default", "axial"):
            raise ConfigError("the tower needs axial rotary positions, and a head_dim that is a multiple of 4")
        self._longest_edge = min(self._longest_edge, vision.position_embedding_size * vision.patch_size)
        mean, std = self.pixel_statistics()
        self.tower = TowerConfig(
            width=vision.hidden_size,
            mlp_width=vision.intermediate_size,
            layers=vision.num_hidden_layers,
            head_count=heads,
            patch_edge=vision.patch_size,
            activation=activation_named(vision.hidden_activation),
            norm_eps=vision.rms_norm_eps,
            pixel_mean=mean,
            pixel_std=std,
        )

    def load_encoder(self, loader: Loader) -> Encoder:
        from vlm.vision.gemma4 import Gemma4Tower, Gemma4TowerOptions

        vision = self._vision
        options = Gemma4TowerOptions(
            pool=vision.pooling_kernel_size,
            table_size=vision.position_embedding_size,
            longest_side=self._longest_edge // vision.patch_size,
            rope_theta=vision.rope_parameters["rope_theta"],
            clipped=vision.use_clipped_linears,
            standardized=vision.standardize,
        )
        return self._projected(loader, Gemma4Tower(loader.at("model.vision_tower"), self.tower, options))


class Gemma4Unified(_Gemma4):
    config_class = Gemma4UnifiedConfig
    merges_patches = True

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        vision = Gemma4UnifiedVisionConfig.read(spec.config["vision_config"])
        require(spec.config["vision_config"], output_proj_dims=vision.mm_embed_dim)
        self._table_size = vision.mm_posemb_size
        self._longest_edge = min(self._longest_edge, self._table_size * self._token_edge)
        mean, std = self.pixel_statistics()
        # A tower of no layers, whose patch is a whole token.
        self.tower = TowerConfig(
            width=vision.mm_embed_dim,
            mlp_width=0,
            layers=0,
            head_count=1,
            patch_edge=self._token_edge,
            activation="gelu",
            norm_eps=vision.rms_norm_eps,
            pixel_mean=mean,
            pixel_std=std,
        )

    def load_encoder(self, loader: Loader) -> Encoder:
        from vlm.vision.gemma4 import PatchEmbedder

        embedder = loader.at("model.vision_embedder", "model.embed_vision")
        return self._projected(loader, PatchEmbedder(embedder, self.tower, self._table_size))

    @staticmethod
    def reference_masking(model: Any, token_ids: Tensor) -> dict[str, Any]:
        """The masks that transformers' `generate` makes for a static cache, which are Gemma 4's.

        Left to itself, this model's forward pass lets an image's tokens see each other in the full layers too.
        """
        shaped, kinds = token_ids.new_empty(*token_ids.shape, 0, dtype=model.dtype), _Gemma4.reference_masking
        masks = model.create_masks_for_generate(model.config, shaped, None, None, None, **kinds(model, token_ids))
        return {"attention_mask": masks}
