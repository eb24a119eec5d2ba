"""A request's images and videos, counted against the limits and each given the geometry that its settings ask for."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from vlm.chat.messages import ImagePart, VideoPart
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig, VideoSampling
from vlm.errors import ConfigError, RequestError, excerpt
from vlm.media.geometry import ImageGeometry
from vlm.media.loader import ImageInput, ImageLoader
from vlm.media.video_geometry import VideoGeometry
from vlm.models.registry import video_geometry

_SAMPLING_PARAM = "media_io_kwargs"


class MediaInputs:
    def __init__(self, config: EngineConfig, spec: ModelSpec, geometry: ImageGeometry | None) -> None:
        self._config, self._takes_images = config, geometry is not None
        self.loader = ImageLoader(config, geometry)
        self.video: VideoGeometry | None = None
        self._why_no_video = ""
        # A server that never gets a video must still start, so settings that spoil only videos refuse only them.
        try:
            video = video_geometry(spec, config.max_image_edge) if geometry else None
            sampling, unknown = VideoSampling.of(config.media_io_kwargs or {})
            if video and unknown:
                raise ConfigError(f"the engine's {_SAMPLING_PARAM} {_unsupported(unknown)}")
            self.video = video and replace(video, asked=sampling)
        except ConfigError as error:
            self._why_no_video = f", since {error}"
            if config.max_videos:
                logging.getLogger("vlm").warning("This model takes no videos%s", self._why_no_video)

    def check_counts(self, parts: Sequence[ImagePart], param: str) -> None:
        videos = sum(isinstance(part, VideoPart) for part in parts)
        if videos and self.video is None:
            raise RequestError(f"this model takes no videos{self._why_no_video}", param)
        if parts and not self._takes_images:
            raise RequestError("this model takes no images", param)
        counts = ("images", len(parts) - videos, self._config.max_images), ("videos", videos, self._config.max_videos)
        for kind, count, allowed in counts:
            if count > allowed:
                raise RequestError(
                    f"too many {kind}: the request has {count}, and limit_mm_per_prompt allows {allowed}", param
                )

    def of(self, parts: Sequence[ImagePart], settings: object, sampling: object) -> list[ImageInput]:
        """`settings` and `sampling` are `mm_processor_kwargs` and `media_io_kwargs`, checked even if unused."""
        usual, video = self.loader.geometry_for(settings), self.video
        if asked := _requested_sampling(sampling):
            video = video and replace(video, asked=asked)
        if usual is None:
            return []
        inputs = []
        for part in parts:
            geometry = usual.low_detail() if part.low_detail else usual
            frames = replace(video, image=geometry) if video and isinstance(part, VideoPart) else None
            inputs.append(ImageInput(part.source, part.param, geometry, part.pages, frames))
        return inputs


def _requested_sampling(given: object) -> VideoSampling | None:
    """As in vLLM, a request that gives either key drops both of the engine's. None if it gives neither."""
    if given is None:
        return None
    try:
        sampling, unknown = VideoSampling.of(given)
    except ConfigError as error:
        raise RequestError(str(error), _SAMPLING_PARAM) from None
    if unknown:
        raise RequestError.about(_SAMPLING_PARAM, _unsupported(unknown))
    keys = given.get("video") or {}  # type: ignore[attr-defined]
    return sampling if any(keys.get(name) is not None for name in sampling.__struct_fields__) else None


def _unsupported(keys: Sequence[str]) -> str:
    return f"has {excerpt(keys[0])} under video, where only num_frames and fps are supported"
