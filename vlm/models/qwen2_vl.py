"""Qwen2-VL, and Qwen2.5-VL with its windowed tower. A video is one grid of positions, with time as its first axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec

from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive, VideoSampling
from vlm.errors import ConfigError
from vlm.media.video_geometry import FrameGrid
from vlm.models.config import Json
from vlm.models.family import Family, ReferenceImages
from vlm.models.qwen import Qwen2, Qwen2Config
from vlm.models.qwen_vl import (
    QwenVideoConfig,
    QwenVisionConfig,
    QwenVL,
    QwenVLConfig,
    processed_videos,
    reference_video_processor,
)
from vlm.vision.encoder import Encoder

if TYPE_CHECKING:
    from vlm.parallel.loader import Loader

_FPS = 2.0  # Qwen's own tools sample at this rate. transformers would take every frame.
_STATISTICS = ("image_mean", "image_std")  # the video processor's defaults are the image processor's


class Qwen2VLTextConfig(Qwen2Config, kw_only=True):
    default_theta = 1e6

    vocab_size: Positive = 152064
    hidden_size: Positive = 8192
    intermediate_size: Positive = 29568
    num_hidden_layers: Positive = 80
    num_attention_heads: Positive = 64
    num_key_value_heads: Positive | None = 8
    rms_norm_eps: float = 1e-5
    max_window_layers: int | None = 80
    eos_token_id: int | list[int] | None = 151645
    bos_token_id: Any = 151643

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        settings = super().modernize(settings)
        if settings["rope_parameters"]["rope_type"] == "mrope":
            settings["rope_parameters"]["rope_type"] = "default"
        return settings


class Qwen2VLVisionConfig(QwenVisionConfig, kw_only=True):
    """Its `hidden_size` is the decoder's width."""

    embed_dim: Positive = 1280
    mlp_ratio: Positive = 4
    hidden_act: str = "quick_gelu"

    def widths(self) -> tuple[int, int]:
        return self.embed_dim, int(self.embed_dim * self.mlp_ratio)


class Qwen25VLVisionConfig(QwenVisionConfig, kw_only=True):
    intermediate_size: Positive = 3420
    out_hidden_size: Positive = 3584
    window_size: Positive = 112  # in pixels
    fullatt_block_indexes: list[int] = msgspec.field(default_factory=lambda: [7, 15, 23, 31])
    tokens_per_second: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 4

    def widths(self) -> tuple[int, int]:
        return self.hidden_size, self.intermediate_size


class Qwen2VLConfig(QwenVLConfig, kw_only=True):
    text_type = "qwen2_vl_text"
    vision_class: ClassVar[type[QwenVisionConfig]] = Qwen2VLVisionConfig

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        """The published configs have the decoder's settings at the top. Later ones repeat them there, to no effect."""
        names = {*Qwen2VLTextConfig.__struct_fields__, "rope_scaling", "rope_theta"} - set(cls.__struct_fields__)
        flat = {name: settings.pop(name) for name in names & settings.keys()}
        if settings.get("text_config") is None:
            settings["text_config"] = flat | {"dtype": settings.get("torch_dtype") or settings.get("dtype")}
        return super().modernize(settings)


class Qwen25VLConfig(Qwen2VLConfig, kw_only=True):
    text_type = "qwen2_5_vl_text"
    vision_class = Qwen25VLVisionConfig


class _Areas(msgspec.Struct, frozen=True):
    shortest_edge: Positive = 128 * 28 * 28
    longest_edge: Positive = 768 * 28 * 28


class Qwen2VLVideoConfig(QwenVideoConfig, kw_only=True):
    size: _Areas = _Areas()  # of each frame, unless the next two are given
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    fps: Annotated[float, msgspec.Meta(gt=0)] = _FPS
    max_video_tokens: Positive = 128000


class Qwen2VLText(Qwen2):
    """Qwen2 with M-RoPE: time turns a head's first pairs, row the next and column the last."""

    config_class = Qwen2VLTextConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        sections = msgspec.convert(self.config.rope_parameters.get("mrope_section", [16, 24, 24]), list[Positive])
        if sum(sections) != self.heads.size // 2:
            raise ConfigError(f"mrope_section is {sections}, but must add up to {self.heads.size // 2}, half a head")
        axes = tuple(index % 3 for index, pairs in enumerate(sections) for _ in range(pairs))
        self.rotary = msgspec.structs.replace(self.rotary, axes=axes)


class Qwen2VL(QwenVL):
    config_class: ClassVar[type[QwenVLConfig]] = Qwen2VLConfig
    body_names = ("model.language_model", "model")
    reference_processor: ClassVar[str] = "Qwen2VLProcessor"

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        self._video_config = {name: self.image_defaults[name] for name in _STATISTICS} | self._video_config

    def video_geometry(self, max_edge: int | None) -> FrameGrid:
        video = self._video_settings(Qwen2VLVideoConfig)
        return FrameGrid(
            image=self.geometry(max_edge),
            resample=video.filter,
            frames_per_tile=video.temporal_patch_size,
            fps=video.fps,
            min_frames=video.min_frames,
            max_frames=video.max_frames,
            min_pixels=video.min_pixels or video.size.shortest_edge,
            max_pixels=video.max_pixels or video.size.longest_edge,
            max_tokens=video.max_video_tokens if video.cap_pixels_per_frame else None,
        )

    def load_encoder(self, loader: Loader) -> Encoder:
        return self._load_encoder(loader, ("fc1", "fc2"), centred=True)

    def _load_encoder(self, loader: Loader, mlp_names: Sequence[str], **choices: Any) -> Encoder:
        from vlm.vision.qwen2 import Qwen2Encoder

        return Qwen2Encoder(
            loader.at("model.visual", "visual"),
            self.tower,
            self._vision.rope_parameters["rope_theta"],
            mlp_names,
            frames=self._vision.temporal_patch_size,
            merge=self._vision.spatial_merge_size,
            output_width=self.decoder.width,
            **choices,
        )

    @classmethod
    def reference_videos(
        cls, folder: str, text: str, paths: list[str], max_edge: int | None, sampling: VideoSampling
    ) -> ReferenceImages:
        import transformers

        videos = reference_video_processor(reference_video_class(), folder, max_edge, sampling, _FPS)
        videos.do_sample_frames = True
        return processed_videos(getattr(transformers, cls.reference_processor), videos, folder, text, paths)


class Qwen25VL(Qwen2VL):
    config_class = Qwen25VLConfig
    reference_processor = "Qwen2_5_VLProcessor"

    _vision: Qwen25VLVisionConfig

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        if (size := self._vision.window_size) < self._token_edge:
            raise ConfigError(f"window_size is {size}, which is less than a token's {self._token_edge} pixels")

    def video_geometry(self, max_edge: int | None) -> FrameGrid:
        return replace(super().video_geometry(max_edge), positions_per_second=self._vision.tokens_per_second)

    def load_encoder(self, loader: Loader) -> Encoder:
        return self._load_encoder(
            loader,
            ("gate_proj", "up_proj", "down_proj"),
            centred=False,
            window=self._vision.window_size // self._token_edge,
            whole_blocks=self._vision.fullatt_block_indexes,
        )


def reference_video_class() -> type:
    from vlm.models.reference_video import import_without_torchvision

    return import_without_torchvision("transformers.models.qwen2_vl.video_processing_qwen2_vl").Qwen2VLVideoProcessor
