"""Qwen3-VL, dense or with experts: image features for the input and for the first layers, and times as text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec

from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive, VideoSampling
from vlm.errors import ConfigError
from vlm.media.video_geometry import FrameGroups, VideoGeometry
from vlm.models.config import Json, require
from vlm.models.family import Family, ReferenceImages
from vlm.models.qwen import ExpertsConfig, Qwen3, Qwen3WithExperts, QwenConfig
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


class Qwen3VLTextConfig(QwenConfig, kw_only=True):
    default_theta = 5e5

    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 128000


class Qwen3VLMoeTextConfig(ExpertsConfig, kw_only=True):
    default_theta = 5e5

    intermediate_size: Positive = 5632
    num_attention_heads: Positive = 16
    num_key_value_heads: Positive | None = 16
    moe_intermediate_size: Positive = 1408
    num_local_experts: Positive = 60
    num_experts_per_tok: Positive = 4
    max_position_embeddings: Positive = 128000
    tie_word_embeddings: bool | None = True  # the whole model's setting decides
    sliding_window: Any = None  # changes no answer


class Qwen3VLVisionConfig(QwenVisionConfig, kw_only=True):
    depth: Positive = 27
    hidden_size: Positive = 1152
    intermediate_size: Positive = 4304
    patch_size: Positive = 16
    out_hidden_size: Positive = 3584
    num_position_embeddings: Positive = 2304
    deepstack_visual_indexes: list[int] = msgspec.field(default_factory=lambda: [8, 16, 24])
    hidden_act: str = "gelu_pytorch_tanh"

    def widths(self) -> tuple[int, int]:
        return self.hidden_size, self.intermediate_size


class Qwen3VLConfig(QwenVLConfig, kw_only=True):
    text_type = "qwen3_vl_text"
    vision_class = Qwen3VLVisionConfig


class Qwen3VLMoeConfig(Qwen3VLConfig, kw_only=True):
    text_type = "qwen3_vl_moe_text"


class _Areas(msgspec.Struct, frozen=True):
    shortest_edge: Positive = 128 * 32 * 32
    longest_edge: Positive = 768 * 32 * 32


class Qwen3VLVideoConfig(QwenVideoConfig, kw_only=True):
    size: _Areas = _Areas()  # of all the frames together
    fps: Annotated[float, msgspec.Meta(gt=0)] = 2
    max_video_tokens: Positive = 768
    patch_size: int = 16


class Qwen3VLText(Qwen3):
    """Qwen3 with M-RoPE."""

    config_class: ClassVar[type[QwenConfig]] = Qwen3VLTextConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        rope = self.config.rope_parameters
        require(rope, mrope_interleaved=True)
        axes = interleaved_axes(self.heads.size // 2, rope.get("mrope_section", (24, 20, 20)))
        self.rotary = msgspec.structs.replace(self.rotary, axes=axes)


class Qwen3VLMoeText(Qwen3WithExperts, Qwen3VLText):
    config_class = Qwen3VLMoeTextConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        self.decoder = replace(self.decoder, tied=False)


def interleaved_axes(pairs: int, sections: Sequence[int]) -> tuple[int, ...]:
    """Time, row and column take turns, and time gets the pairs that are left."""
    axes = [0] * pairs
    for axis, count in enumerate(sections):
        for pair in range(axis, min(pairs, 3 * count), 3):
            axes[pair] = axis
    return tuple(axes)


class Qwen3VL(QwenVL):
    config_class: ClassVar[type[QwenVLConfig]] = Qwen3VLConfig
    body_names = ("model.language_model",)

    _vision: Qwen3VLVisionConfig

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        taps, blocks, layers = self._vision.deepstack_visual_indexes, self._vision.depth, self.decoder.layers
        if taps != sorted(set(taps) & set(range(blocks))) or len(taps) > layers:
            raise ConfigError(
                f"deepstack_visual_indexes is {taps}, but must be at most {layers} "
                f"ascending blocks of the tower's {blocks}"
            )
        self.decoder = replace(self.decoder, image_layers=len(taps))

    def video_geometry(self, max_edge: int | None) -> VideoGeometry:
        video = self._video_settings(Qwen3VLVideoConfig)
        return FrameGroups(
            image=self.geometry(max_edge),
            resample=video.filter,
            frames_per_tile=video.temporal_patch_size,
            fps=video.fps,
            min_frames=video.min_frames,
            max_frames=video.max_frames,
            min_pixels=video.size.shortest_edge,
            max_pixels=video.size.longest_edge,
            max_frame_tokens=video.max_video_tokens if video.cap_pixels_per_frame else None,
        )

    def load_encoder(self, loader: Loader) -> Encoder:
        from vlm.vision.qwen3 import DeepStackEncoder, Qwen3Tower

        loader, vision = loader.at("model.visual"), self._vision
        tower = Qwen3Tower(
            loader,
            self.tower,
            vision.rope_parameters["rope_theta"],
            frames=vision.temporal_patch_size,
            side=math.isqrt(vision.num_position_embeddings),
            merge=vision.spatial_merge_size,
        )
        return DeepStackEncoder(tower, loader, vision.deepstack_visual_indexes, self.decoder.width)

    @classmethod
    def reference_videos(
        cls, folder: str, text: str, paths: list[str], max_edge: int | None, sampling: VideoSampling
    ) -> ReferenceImages:
        import transformers
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor

        videos = reference_video_processor(Qwen3VLVideoProcessor, folder, max_edge, sampling)
        return processed_videos(transformers.Qwen3VLProcessor, videos, folder, text, paths)


class Qwen3VLMoe(Qwen3VL):
    config_class = Qwen3VLMoeConfig
