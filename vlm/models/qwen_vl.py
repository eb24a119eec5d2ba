"""What Qwen's vision models share: whole images within an area, patches two frames deep, positions on three axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec
from PIL import Image

from vlm.architecture import TowerConfig, activation_named
from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive, VideoSampling
from vlm.media.geometry import BoundedArea
from vlm.models.config import Json, MultimodalConfig, RopeConfig, require
from vlm.models.family import Family, PlacedTile, ReferenceImages, VideoConfig, VisionFamily, expand_placeholders
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from torch import Tensor

    from vlm.text.positions import Positions


class QwenVisionConfig(RopeConfig, kw_only=True):
    depth: Positive = 32
    hidden_size: Positive = 3584
    num_heads: Positive = 16
    in_channels: int = 3
    patch_size: Positive = 14
    spatial_merge_size: Positive = 2
    temporal_patch_size: Positive = 2
    hidden_act: str = "silu"
    initializer_range: Any = 0.02  # changes no answer

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        for alias, name in (("num_attention_heads", "num_heads"), ("num_hidden_layers", "depth")):
            if alias in settings:
                settings[name] = settings.pop(alias)
        return super().modernize(settings)

    def widths(self) -> tuple[int, int]:
        """Of a patch, and of a block's MLP."""
        raise NotImplementedError


class QwenVLConfig(MultimodalConfig, kw_only=True):
    text_type: ClassVar[str]
    vision_class: ClassVar[type[QwenVisionConfig]]

    # These change no answer: the tokenizer and the template give the tokens.
    image_token_id: Any = 151655
    video_token_id: Any = 151656
    vision_start_token_id: Any = 151652
    vision_end_token_id: Any = 151653

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        text, vision = {"model_type": cls.text_type}, {"model_type": cls.text_type.replace("_text", "_vision")}
        settings = cls.with_parts(super().modernize(settings), text, cls.vision_class, vision)
        # Published configs give a part the whole model's type.
        return settings | {"text_config": settings["text_config"] | text}


class QwenVideoConfig(VideoConfig, kw_only=True):
    default_resample = Image.Resampling.BICUBIC

    min_frames: Positive = 4
    max_frames: Positive = 768
    cap_pixels_per_frame: bool = False
    patch_size: int = 14
    merge_size: int = 2
    temporal_patch_size: int = 2
    num_frames: None = None  # transformers cannot use it beside `fps`


V = TypeVar("V", bound=QwenVideoConfig)


class QwenVL(VisionFamily):
    config_class: ClassVar[type[QwenVLConfig]]
    tokenizer_class = TokenizerClass("Qwen2Tokenizer")
    takes_video = True
    image_defaults: ClassVar[Json] = {
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},  # areas, whatever the names say
        "resample": Image.Resampling.BICUBIC,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        self._vision = vision = self.config_class.vision_class.read(spec.config["vision_config"])
        images = self.image_config
        require(spec.config["vision_config"], in_channels=3, out_hidden_size=self.decoder.width)
        require(images, patch_size=vision.patch_size, merge_size=vision.spatial_merge_size)
        self._token_edge = vision.patch_size * vision.spatial_merge_size
        self._min_pixels = images.get("min_pixels") or images["size"]["shortest_edge"]
        self._max_pixels = images.get("max_pixels") or images["size"]["longest_edge"]
        (width, mlp_width), (mean, std) = vision.widths(), self.pixel_statistics()
        self.tower = TowerConfig(
            width=width,
            mlp_width=mlp_width,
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

    def _video_settings(self, config_class: type[V]) -> V:
        video, vision = self.read_video_config(config_class), self._vision
        require(
            msgspec.structs.asdict(video),
            patch_size=vision.patch_size,
            merge_size=vision.spatial_merge_size,
            temporal_patch_size=vision.temporal_patch_size,
        )
        return video

    def positions(self, tiles: Sequence[PlacedTile]) -> Positions:
        from vlm.text.positions import Positions

        edge = self._token_edge
        return Positions.around_grids((t.first_slot, t.height // edge, t.width // edge, t.time) for t in tiles)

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


def reference_video_processor(
    kind: type, folder: str, max_edge: int | None, sampling: VideoSampling, fps: float | None = None
) -> Any:
    """The checkpoint's video processor, of transformers' class `kind`. `fps` is for one that has no rate of its own."""
    from vlm.models.reference_video import load_video_processor

    def limited(source: tuple[int, int], target: tuple[int, int]) -> tuple[int, int]:
        token_edge = videos.patch_size * videos.merge_size
        return _with_edge(source, max_edge, token_edge) if max_edge and max(target) > max_edge else target

    videos = load_video_processor(kind, folder, limited)
    videos.cap_pixels_per_frame = bool(videos.cap_pixels_per_frame)  # None is False with a warning
    if sampling.num_frames and not sampling.fps:
        videos.fps, videos.num_frames = None, sampling.num_frames
    else:
        videos.fps, videos.max_frames = sampling.fps or videos.fps or fps, sampling.num_frames or videos.max_frames
    return videos


def processed_videos(kind: type, videos: Any, folder: str, text: str, paths: list[str]) -> ReferenceImages:
    """What transformers' processor of class `kind` makes of these files, with the video processor `videos`."""
    import transformers

    from vlm.models.reference_video import joined_processor

    processor = joined_processor(kind, folder, transformers.Qwen2VLImageProcessorPil.from_pretrained(folder), videos)
    batch = processor(text=text, videos=paths, add_special_tokens=False, return_tensors="pt")
    grids = [(rows, columns) for count, rows, columns in batch["video_grid_thw"].tolist() for _ in range(count)]
    patches = batch["pixel_values_videos"].split([rows * columns for rows, columns in grids])
    names = ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")
    return ReferenceImages(
        processor.tokenizer.decode(batch["input_ids"][0], clean_up_tokenization_spaces=False),
        [_as_tile(part, *grid, videos) for part, grid in zip(patches, grids, strict=True)],
        {name: batch[name] for name in names if name in batch},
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
