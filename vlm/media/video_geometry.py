"""Which of a video's frames a family takes, how it resizes them, and which tokens stand for them in a prompt."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

import msgspec
from PIL import Image

from vlm.config import VideoSampling
from vlm.errors import RequestError
from vlm.media.geometry import BoundedArea, ImageGeometry, Slots, SquareTiles, TokenLayout

Size = tuple[int, int]  # width and height

_MAX_ASPECT = 200  # Qwen's processor refuses thinner frames


class VideoInfo(msgspec.Struct, frozen=True):
    """What is known of a video before any frame is decoded."""

    size: Size  # in square pixels, before any rotation
    frames: int
    fps: float  # the average
    duration: float
    times: list[float] | None = None  # of each frame, unless the rate is constant

    def time_of(self, index: int) -> float:
        return self.times[index] if self.times else index / self.fps


@dataclass(frozen=True, kw_only=True)
class VideoGeometry(ABC):
    """A family's rule for videos. It is part of a cache key, like `ImageGeometry`.

    Only a decoded frame tells its rotation, so swapping a frame's sides must swap its `sizes` and change no token.
    """

    placeholder: ClassVar[str]  # stands for a video in a prompt
    wrapped_placeholder: ClassVar[str]  # the same, with what templates put around it and the layout replaces
    slot_token: ClassVar[str]

    image: ImageGeometry  # no frame is larger than an image may be
    resample: Image.Resampling
    frames_per_tile: int = 1
    # The checkpoint's sampling, and what the user asks for in its place.
    fps: float
    max_frames: int
    asked: VideoSampling = VideoSampling()  # noqa: RUF009 (it is frozen)

    @abstractmethod
    def sample(self, video: VideoInfo) -> list[int]:
        """The ascending indices of the frames to take."""

    @abstractmethod
    def sizes(self, size: Size, frames: int) -> list[Size]:
        """What each of that many frames is resized to, in turn."""

    @abstractmethod
    def layout(self, size: Size, times: Sequence[float], duration: float) -> TokenLayout:
        """What replaces the placeholder, for frames that have been resized to `size` and are shown at `times`."""

    def tile_time(self, tile: int, frames: int, duration: float) -> int | None:
        """The `Tile.time` of that tile, where that many frames are taken."""
        return None


@dataclass(frozen=True, kw_only=True)
class CaptionedFrames(VideoGeometry):
    """SmolVLM2: each frame is squeezed into one tile, and follows a line that gives its time."""

    placeholder = wrapped_placeholder = "<video>"
    slot_token = SquareTiles.placeholder

    image: SquareTiles
    longest_edge: int

    def sample(self, video: VideoInfo) -> list[int]:
        most, fps = self.asked.num_frames or self.max_frames, self.asked.fps or self.fps
        first, last = 0, video.frames - 1
        if video.duration - 2 > most * fps:  # a long video loses its first and last second
            inner = int(video.fps), min(last, int(video.frames - video.fps))
            first, last = inner if inner[0] < inner[1] else (first, last)
        count = max(1, min(round(fps * video.duration), most))
        return sorted({int(index) for index in _evenly_spaced(first, last, count)})

    def sizes(self, size: Size, frames: int) -> list[Size]:
        (width, height), edge = size, min(self.longest_edge, self.image.longest_edge, 4096)
        short = int(edge / (width / height)) if width >= height else int(edge * (width / height))
        short = max(1, short + short % 2)
        return [(edge, short) if width >= height else (short, edge), (self.image.tile_edge, self.image.tile_edge)]

    def layout(self, size: Size, times: Sequence[float], duration: float) -> TokenLayout:
        from num2words import num2words  # loads some fifty languages

        count, length, border = num2words(len(times)), timedelta(seconds=int(duration)), "<fake_token_around_image>"
        pieces: TokenLayout = [
            f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        ]
        for tile, time in enumerate(times):
            minutes, seconds = divmod(int(time), 60)
            caption = f"\nFrame from {minutes:02}:{seconds:02}:{border}<global-img>"
            pieces += [caption, Slots(tile, self.image.tokens_per_tile), border]
        return [*pieces, "\n\n"]


@dataclass(frozen=True, kw_only=True)
class _BoundedFrames(VideoGeometry):
    """Qwen: frames keep their shape, within bounds on their area."""

    placeholder = slot_token = "<|video_pad|>"

    image: BoundedArea
    min_frames: int
    min_pixels: int
    max_pixels: int

    def _within_image_bounds(self, size: Size, grid: list[int]) -> Size:
        """`grid` is the columns and rows of tokens that the video's own bounds give a frame of `size`."""
        if max(size) > _MAX_ASPECT * min(size):
            raise RequestError(f"one side of the video is more than {_MAX_ASPECT} times the other")
        edge, area = self.image.token_edge, self.image.max_pixels
        if math.prod(grid) * edge**2 > area:
            grid = [max(1, math.floor(side / math.sqrt(math.prod(size) / area) / edge)) for side in size]
        longest = min((self.image.longest_edge or area) // edge, area // edge**2)
        if max(grid) > longest:
            grid = [max(1, round(side * longest / max(size))) for side in size]
        return grid[0] * edge, grid[1] * edge


@dataclass(frozen=True, kw_only=True)
class FrameGrid(_BoundedFrames):
    """Qwen2-VL: each frame has the bounds to itself. A tile is two frames, and only its positions tell its time."""

    wrapped_placeholder = _BoundedFrames.placeholder

    max_tokens: int | None  # of all the frames, where the checkpoint has `cap_pixels_per_frame`
    positions_per_second: float | None = None  # None for one position a tile

    def sample(self, video: VideoInfo) -> list[int]:
        step, asked = self.frames_per_tile, self.asked
        if asked.num_frames and not asked.fps:
            wanted: float = round(asked.num_frames / step) * step
        else:
            at_rate = video.frames / video.fps * (asked.fps or self.fps)
            wanted = min(max(at_rate, self.min_frames), asked.num_frames or self.max_frames)
        count = int(min(wanted, video.frames) // step) * step or min(step, video.frames)
        return [index * video.frames // count for index in range(count)]

    def sizes(self, size: Size, frames: int) -> list[Size]:
        edge, most = self.image.token_edge, self.max_pixels
        if self.max_tokens:
            share = int(self.max_tokens * edge**2 * 0.9) * self.frames_per_tile // frames
            most = max(min(most, share), int(self.min_pixels * 1.05))
        fitted = BoundedArea(self.min_pixels, most, None, edge, self.resample).fit(*size)
        return [self._within_image_bounds(size, [side // edge for side in fitted])]

    def layout(self, size: Size, times: Sequence[float], duration: float) -> TokenLayout:
        tiles = range(-(-len(times) // self.frames_per_tile))
        return [Slots(tile, math.prod(size) // self.image.token_edge**2) for tile in tiles]

    def tile_time(self, tile: int, frames: int, duration: float) -> int | None:
        if tile == 0 or self.positions_per_second is None:
            return tile or None
        # The model knows these as float32 products, cut to whole numbers.
        seconds = _float32(self.frames_per_tile * duration / frames)
        return int(_float32(tile * _float32(self.positions_per_second * seconds)))


@dataclass(frozen=True, kw_only=True)
class FrameGroups(_BoundedFrames):
    """Qwen3-VL: the frames share the bounds. A tile is two of them, and follows their mean time."""

    wrapped_placeholder = "<|vision_start|><|video_pad|><|vision_end|>"

    max_frame_tokens: int | None  # set where the checkpoint has `cap_pixels_per_frame`

    def sample(self, video: VideoInfo) -> list[int]:
        count = self.asked.num_frames
        if self.asked.fps or not count:
            at_rate = int(video.frames / video.fps * (self.asked.fps or self.fps))
            count = min(max(at_rate, self.min_frames), count or self.max_frames)
        return [round(index) for index in _evenly_spaced(0, video.frames - 1, min(count, video.frames))]

    def sizes(self, size: Size, frames: int) -> list[Size]:
        edge = self.image.token_edge
        if min(size) < edge:
            size = int(size[0] * (edge / min(size))), int(size[1] * (edge / min(size)))
        return [self._within_image_bounds(size, self._grid(size, frames))]

    def layout(self, size: Size, times: Sequence[float], duration: float) -> TokenLayout:
        pieces: TokenLayout = []
        for tile, start in enumerate(range(0, len(times), self.frames_per_tile)):
            group = times[start : start + self.frames_per_tile]
            slots = Slots(tile, math.prod(size) // self.image.token_edge**2)
            pieces += [f"<{(group[0] + group[-1]) / 2:.1f} seconds><|vision_start|>", slots, "<|vision_end|>"]
        return pieces

    def _grid(self, size: Size, frames: int) -> list[int]:
        """Columns and rows of tokens, with the roundings of Qwen's processor."""
        edge, most = self.image.token_edge, self.max_pixels
        if self.max_frame_tokens:
            most = frames * max(min(self.max_frame_tokens * edge**2, most // frames), int(self.min_pixels * 1.05))
        frames += -frames % self.frames_per_tile
        grid, stored = [round(side / edge) for side in size], frames * math.prod(size)
        if (pixels := frames * math.prod(grid) * edge**2) > most:
            return [max(1, math.floor(side / math.sqrt(stored / most) / edge)) for side in size]
        if pixels < self.min_pixels:
            return [math.ceil(side * math.sqrt(self.min_pixels / stored) / edge) for side in size]
        return grid


def _float32(value: float) -> float:
    return array("f", [value])[0]


def _evenly_spaced(first: int, last: int, count: int) -> list[float]:
    """NumPy's `linspace`, to the last bit. With more points than whole numbers, every whole number."""
    count = min(count, last - first + 1)
    if count == 1:
        return [first]
    return [*(index * ((last - first) / (count - 1)) + first for index in range(count - 1)), last]
