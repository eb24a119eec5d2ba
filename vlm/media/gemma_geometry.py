"""How the Gemma families size images and frames, and which tokens stand for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from PIL import Image

from vlm.media.geometry import Slots, TokenLayout, flat_settings, int_setting, settings_error, tile_of
from vlm.media.video_geometry import Size, VideoGeometry, VideoInfo
from vlm.prompt import Tile

MAX_CROPS = 16
TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # those that Gemma 4 was trained on

_CROP_SETTINGS = ("pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate")


@dataclass(frozen=True, kw_only=True)
class SquareWithCrops:
    """Gemma 3: the image squeezed into one square tile. With pan and scan, crops along its longer side follow."""

    tile_edge: int
    tokens_per_tile: int
    resample: Image.Resampling
    longest_edge: int | None  # a larger image is shrunk first
    crops: bool = False
    min_crop_edge: int = 256
    max_crops: int = 4
    min_aspect: float = 1.2
    placeholder: str = "<start_of_image>"

    def with_settings(self, settings: object, more_tiles: bool = False) -> Self:
        flat = flat_settings(settings, "do_pan_and_scan", *_CROP_SETTINGS)
        edge, count, aspect = _CROP_SETTINGS
        if not isinstance(crops := flat.get("do_pan_and_scan", self.crops), bool):
            raise settings_error("do_pan_and_scan", "must be true or false")
        if type(min_aspect := flat.get(aspect, self.min_aspect)) not in (int, float) or not min_aspect > 0:
            raise settings_error(aspect, "must be a positive number")
        return replace(
            self,
            crops=crops,
            min_crop_edge=int_setting(flat, edge, self.min_crop_edge, 2**16),
            max_crops=int_setting(flat, count, self.max_crops, MAX_CROPS),
            min_aspect=min_aspect,
        )

    def low_detail(self) -> Self:
        return replace(self, crops=False)

    def layout(self, width: int, height: int) -> TokenLayout:
        def shown(tile: int, before: str = "") -> TokenLayout:
            slots = Slots(tile, self.tokens_per_tile, "<image_soft_token>")
            return [f"{before}\n\n{self.placeholder}", slots, "<end_of_image>\n\n"]

        if not (crops := len(self._boxes(*self._shrunk(width, height)))):
            return shown(0)
        pieces = [*shown(0, "Here is the original image "), " and here are some crops to help you see better"]
        return pieces + [piece for tile in range(crops) for piece in shown(1 + tile, " ")]

    def fit(self, width: int, height: int) -> Size:
        width, height = self._shrunk(width, height)
        # Crops depend on the size. Without them, nothing finer than the tile is kept of the shorter side.
        shrink = 1 if self.crops else max(1, min(width, height) / self.tile_edge)
        return round(width / shrink), round(height / shrink)

    def cut(self, image: Image.Image) -> list[Tile]:
        if (size := self._shrunk(*image.size)) != image.size:
            image = image.resize(size, self.resample)
        parts = [image, *map(image.crop, self._boxes(*size))]
        return [tile_of(part.resize((self.tile_edge, self.tile_edge), self.resample)) for part in parts]

    def _shrunk(self, width: int, height: int) -> Size:
        if (edge := self.longest_edge) is None or (longer := max(width, height)) <= edge:
            return width, height
        return max(1, width * edge // longer), max(1, height * edge // longer)

    def _boxes(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        longer, shorter = max(width, height), min(width, height)
        if not self.crops or longer / shorter < self.min_aspect:
            return []
        count = min(max(2, min(longer // self.min_crop_edge, math.floor(longer / shorter + 0.5))), self.max_crops)
        if min(step := -(-longer // count), shorter) < self.min_crop_edge:
            return []
        spans = [(start, min(start + step, longer)) for start in range(0, longer, step)]
        return [(start, 0, stop, height) if width >= height else (0, start, width, stop) for start, stop in spans]


@dataclass(frozen=True, kw_only=True)
class TokenBudget:
    """Gemma 4: the image whole, near its own shape, and as large as a budget of tokens allows."""

    tokens: int
    token_edge: int
    longest_edge: int
    resample: Image.Resampling
    asked_tokens: int | None = None  # replaces `tokens`, and a frame's own budget too
    placeholder: str = "<|image|>"

    def with_settings(self, settings: object, more_tiles: bool = False) -> Self:
        if (asked := flat_settings(settings, "max_soft_tokens").get("max_soft_tokens")) is None:
            return self
        if asked not in TOKEN_BUDGETS:
            raise settings_error("max_soft_tokens", f"must be one of {', '.join(map(str, TOKEN_BUDGETS))}")
        return replace(self, asked_tokens=int(asked))

    def low_detail(self) -> Self:
        return replace(self, asked_tokens=TOKEN_BUDGETS[0])

    def layout(self, width: int, height: int) -> TokenLayout:
        return self.wrapped(0, self.fit(width, height))

    def wrapped(self, tile: int, size: Size) -> TokenLayout:
        """The tokens of a tile that has been resized to `size`."""
        return ["<|image>", Slots(tile, math.prod(size) // self.token_edge**2), "<image|>"]

    def cut(self, image: Image.Image) -> list[Tile]:
        return [tile_of(image.resize(self.fit(*image.size), self.resample))]

    def fit(self, width: int, height: int) -> Size:
        budget, edge, sides = self.asked_tokens or self.tokens, self.token_edge, (width, height)
        scale = math.sqrt(budget * edge**2 / (width * height))
        grid = [math.floor(scale * side / edge) for side in sides]
        if not min(grid):  # a strip is one token thick
            grid = [min(max(1, side // min(sides)), budget) for side in sides]
        if max(grid) > (most := max(1, self.longest_edge // edge)):
            grid = [max(1, count * most // max(grid)) for count in grid]
        return grid[0] * edge, grid[1] * edge


@dataclass(frozen=True, kw_only=True)
class StampedFrames(VideoGeometry):
    """Gemma 4: a fixed number of frames, each a small image that follows its time."""

    placeholder = wrapped_placeholder = slot_token = "<|video|>"

    image: TokenBudget
    frame_tokens: int
    fps: float = math.inf

    def sample(self, video: VideoInfo) -> list[int]:
        count = min(self.asked.num_frames or self.max_frames, video.frames)
        count = max(1, int(min(count, video.frames / video.fps * (self.asked.fps or self.fps))))
        return [index * video.frames // count for index in range(count)]

    def sizes(self, size: Size, frames: int) -> list[Size]:
        return [replace(self.image, tokens=self.frame_tokens).fit(*size)]

    def layout(self, size: Size, times: Sequence[float], duration: float) -> TokenLayout:
        pieces: TokenLayout = []
        for tile, time in enumerate(times):
            minutes, seconds = divmod(int(time), 60)
            pieces += [f"{' ' * bool(tile)}{minutes:02}:{seconds:02} ", *self.image.wrapped(tile, size)]
        return pieces
