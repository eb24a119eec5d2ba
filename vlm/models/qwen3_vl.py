"""Dense Qwen3-VL: positions on three axes, and image features for the input and for the first layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from PIL import Image

from vlm.architecture import TowerConfig, activation_named
from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive, VideoSampling
from vlm.errors import ConfigError
from vlm.media.geometry import BoundedArea
from vlm.media.video_geometry import FrameGroups, VideoGeometry
from vlm.models.config import Json, MultimodalConfig, RopeConfig, TextConfig, require
from vlm.models.family import (
    Encoder,
    Family,
    PlacedTile,
    ReferenceImages,
    VideoConfig,
    VisionFamily,
    expand_placeholders,
)
from vlm.models.llama import Llama
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from torch import Tensor

    from vlm.parallel.loader import Loader
    from vlm.text.layers import Attention
    from vlm.text.positions import Positions


class Qwen3VLTextConfig(TextConfig, kw_only=True):
    default_theta = 5e5

    vocab_size: Positive = 151936
    intermediate_size: Positive = 22016
    num_key_value_heads: Positive | None = 32
    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 128000
    eos_token_id: int | list[int] | None = None
    bos_token_id: Any = None


class Qwen3VLVisionConfig(RopeConfig, kw_only=True):
    depth: Positive = 27
    hidden_size: Positive = 1152
    intermediate_size: Positive = 4304
    num_heads: Positive = 16
    in_channels: int = 3
    patch_size: Positive = 16
    spatial_merge_size: Positive = 2
    temporal_patch_size: Positive = 2
    out_hidden_size: Positive = 3584
    num_position_embeddings: Positive = 2304
    deepstack_visual_indexes: list[int] = msgspec.field(default_factory=lambda: [8, 16, 24])
    hidden_act: str = "gelu_pytorch_tanh"
    initializer_range: Any = 0.02  # changes no answer

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        for alias, name in (("num_attention_heads", "num_heads"), ("num_hidden_layers", "depth")):
            if alias in settings:
                settings[name] = settings.pop(alias)
        return super().modernize(settings)


class Qwen3VLConfig(MultimodalConfig, kw_only=True):
    # These change no answer: the tokenizer and the template give the tokens.
    image_token_id: Any = 151655
    video_token_id: Any = 151656
    vision_start_token_id: Any = 151652
    vision_end_token_id: Any = 151653

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        text, vision = {"model_type": "qwen3_vl_text"}, {"model_type": "qwen3_vl_vision"}
        settings = cls.with_parts(super().modernize(settings), text, Qwen3VLVisionConfig, vision)
        # Published configs give a part the whole model's type.
        return settings | {"text_config": settings["text_config"] | text}


class _Areas(msgspec.Struct, frozen=True):
    shortest_edge: Positive = 128 * 32 * 32
    longest_edge: Positive = 768 * 32 * 32


class Qwen3VLVideoConfig(VideoConfig, kw_only=True):
    default_resample = Image.Resampling.BICUBIC

    size: _Areas = _Areas()  # of all the frames together
    fps: Annotated[float, msgspec.Meta(gt=0)] = 2
    min_frames: Positive = 4
    max_frames: Positive = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: Positive = 768
    patch_size: int = 16
    merge_size: int = 2
    temporal_patch_size: int = 2
    num_frames: None = None  # transformers cannot use it beside `fps`


class Qwen3VLText(Llama):
    """Llama with a norm on each head of queries and keys, and with M-RoPE."""

    config_class = Qwen3VLTextConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        rope = self.config.rope_parameters
        require(rope, mrope_interleaved=True)
        axes = interleaved_axes(self.heads.size // 2, rope.get("mrope_section", (24, 20, 20)))
        self.rotary = msgspec.structs.replace(self.rotary, axes=axes)

    def build_attention(self, loader: Loader, index: int, **choices: Any) -> Attention:
        return super().build_attention(loader, index, qk_norm_eps=self.config.rms_norm_eps, **choices)


def interleaved_axes(pairs: int, sections: Sequence[int]) -> tuple[int, ...]:
    """Time, row and column take turns, and time gets the pairs that are left."""
    axes = [0] * pairs
    for axis, count in enumerate(sections):
        for pair in range(axis, min(pairs, 3 * count), 3):
            axes[pair] = axis
    return tuple(axes)


class Qwen3VL(VisionFamily):
    config_class = Qwen3VLConfig
    tokenizer_class = TokenizerClass("Qwen2Tokenizer")
    body_names = ("model.language_model",)
    takes_video = True
    image_defaults: ClassVar[Json] = {
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},  # areas, whatever the names say
        "resample": Image.Resampling.BICUBIC,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        self._vision = vision = Qwen3VLVisionConfig.read(spec.config["vision_config"])
        images, taps, layers = self.image_config, vision.deepstack_visual_indexes, self.decoder.layers
        require(spec.config["vision_config"], in_channels=3, out_hidden_size=self.decoder.width)
        require(images, patch_size=vision.patch_size, merge_size=vision.spatial_merge_size)
        if taps != sorted(set(taps) & set(range(vision.depth))) or len(taps) > layers:
            raise ConfigError(
                f"deepstack_visual_indexes is {taps}, but must be at most {layers} "
                f"ascending blocks of the tower's {vision.depth}"
            )
        self.decoder = replace(self.decoder, image_layers=len(taps))
        self._token_edge = vision.patch_size * vision.spatial_merge_size
        self._min_pixels = images.get("min_pixels") or images["size"]["shortest_edge"]
        self._max_pixels = images.get("max_pixels") or images["size"]["longest_edge"]
        mean, std = self.pixel_statistics()
        self.tower = TowerConfig(
            width=vision.hidden_size,
            mlp_width=vision.intermediate_size,
            layers=vision.depth,
            head_count=vision.num_heads,
            patch_edge=vision.patch_size,
            activation=activation_named(vision.hidden_act),
            norm_eps=1e-6,
            pixel_mean=mean,
            pixel_std=std,
        )

    def geometry(self, max_edge: int | None) -> BoundedArea:
        resample = Image.Resampling(self.image_config["resample"])
        return BoundedArea(self._min_pixels, self._max_pixels, max_edge, self._token_edge, resample)

    def video_geometry(self, max_edge: int | None) -> VideoGeometry:
        video, vision = self.read_video_config(Qwen3VLVideoConfig), self._vision
        require(
            msgspec.structs.asdict(video),
            patch_size=vision.patch_size,
            merge_size=vision.spatial_merge_size,
            temporal_patch_size=vision.temporal_patch_size,
        )
        return FrameGroups(
            image=self.geometry(max_edge),
            resample=video.filter,
            frames_per_tile=vision.temporal_patch_size,
            fps=video.fps,
            min_frames=video.min_frames,
            max_frames=video.max_frames,
            min_pixels=video.size.shortest_edge,
            max_pixels=video.size.longest_edge,
            max_frame_tokens=video.max_video_tokens if video.cap_pixels_per_frame else None,
        )

    def positions(self, tiles: Sequence[PlacedTile]) -> Positions:
        from vlm.text.positions import Positions

        edge = self._token_edge
        return Positions.around_grids((tile.first_slot, tile.height // edge, tile.width // edge) for tile in tiles)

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

    @staticmethod
    def reference_images(
        folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None
    ) -> ReferenceImages:
        import torch
        import transformers

        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        merge, edge = processor.merge_size, processor.patch_size
        batches, runs, tiles = [], [], []
        for image in images:
            batch = processor(image, return_tensors="pt")
            if max_edge and batch["image_grid_thw"].max() * edge > max_edge:  # transformers can bound only the area
                resized = image.resize(_with_edge(image.size, max_edge, edge * merge), processor.resample)
                batch = processor(resized, do_resize=False, return_tensors="pt")
            batches.append(batch)
            patches, (_, rows, columns) = batch["pixel_values"], batch["image_grid_thw"][0].tolist()
            runs.append("<|image_pad|>" * (len(patches) // merge**2))
            tiles.append(_as_tile(patches, rows, columns, processor)[:3])
        arguments = {name: torch.cat([batch[name] for batch in batches]) for name in ("pixel_values", "image_grid_thw")}
        return ReferenceImages(expand_placeholders(text, "<|image_pad|>", runs), tiles, arguments)

    @classmethod
    def reference_videos(
        cls, folder: str, text: str, paths: list[str], max_edge: int | None, sampling: VideoSampling
    ) -> ReferenceImages:
        import transformers
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor

        from vlm.models.reference_video import joined_processor, load_video_processor

        def limited(source: tuple[int, int], target: tuple[int, int]) -> tuple[int, int]:
            token_edge = videos.patch_size * videos.merge_size
            return _with_edge(source, max_edge, token_edge) if max_edge and max(target) > max_edge else target

        videos = load_video_processor(Qwen3VLVideoProcessor, folder, limited)
        videos.cap_pixels_per_frame = bool(videos.cap_pixels_per_frame)  # None is False with a warning
        if sampling.fps:
            videos.fps, videos.max_frames = sampling.fps, sampling.num_frames or videos.max_frames
        elif sampling.num_frames:
            videos.fps, videos.num_frames = None, sampling.num_frames
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        processor = joined_processor(transformers.Qwen3VLProcessor, folder, images, videos)
        batch = processor(text=text, videos=paths, add_special_tokens=False, return_tensors="pt")
        grids = [(rows, columns) for count, rows, columns in batch["video_grid_thw"].tolist() for _ in range(count)]
        patches = batch["pixel_values_videos"].split([rows * columns for rows, columns in grids])
        return ReferenceImages(
            processor.tokenizer.decode(batch["input_ids"][0], clean_up_tokenization_spaces=False),
            [_as_tile(part, *grid, videos) for part, grid in zip(patches, grids, strict=True)],
            {name: batch[name] for name in ("pixel_values_videos", "video_grid_thw")},
        )


def _with_edge(sides: tuple[int, int], max_edge: int, token_edge: int) -> tuple[int, int]:
    """For the reference: whole tokens, with the longer side at `max_edge`."""
    first, second = (max(1, round(side * (max_edge // token_edge) / max(sides))) * token_edge for side in sides)
    return first, second


def _as_tile(patches: Tensor, rows: int, columns: int, processor: Any) -> Tensor:
    """transformers' rows of patches, as [RGB of each frame, height, width]."""
    merge, edge = processor.merge_size, processor.patch_size
    squares = patches.view(rows // merge, columns // merge, merge, merge, 3, -1, edge, edge)
    return squares.permute(5, 4, 0, 2, 6, 1, 3, 7).reshape(-1, rows * edge, columns * edge)
