"""How a family resizes and cuts an image, and which tokens stand for it in a prompt."""

import math
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from vlm.prompt import Tile

_MAX_TILED_EDGE = 4096  # Idefics3's processor never goes above this, whatever its settings
_MAX_ASPECT = 200  # Qwen's processor refuses thinner images


@dataclass(frozen=True)
class Slots:
    """A run of prompt positions that take the next `count` encoder rows of one of the image's tiles."""

    tile: int
    count: int


class ImageGeometry(Protocol):
    @property
    def placeholder(self) -> str:
        """The control token that a template writes for an image. It also fills each slot."""

    def layout(self, width: int, height: int) -> list[str | Slots]:
        """What replaces the placeholder: control text and slots. It needs no pixels, so refusals are quick."""

    def cut(self, image: Image.Image) -> list[Tile]:
        """The tiles of an RGB image."""


def _tile(image: Image.Image) -> Tile:
    return Tile.of(image.width, image.height, image.tobytes())


def _round_up(length: int, step: int) -> int:
    return max(1, math.ceil(length / step)) * step


@dataclass(frozen=True)
class SquareTiles:
    """Idefics3: a grid of square tiles, then the whole image squeezed into one more."""

    longest_edge: int
    tile_edge: int
    tokens_per_tile: int
    split: bool
    resample: Image.Resampling
    placeholder: str = "<image>"

    def layout(self, width: int, height: int) -> list[str | Slots]:
        edge = "<fake_token_around_image>"
        columns, rows = (side // self.tile_edge for side in self._sizes(width, height)[-1])
        grid = rows * columns if rows * columns > 1 else 0
        pieces: list[str | Slots] = []
        for tile in range(grid):
            row, column = divmod(tile, columns)
            row_break = "\n" if row and not column else ""
            pieces += [f"{row_break}{edge}<row_{row + 1}_col_{column + 1}>", Slots(tile, self.tokens_per_tile)]
        return [*pieces, ("\n\n" if grid else "") + edge + "<global-img>", Slots(grid, self.tokens_per_tile), edge]

    def cut(self, image: Image.Image) -> list[Tile]:
        for size in self._sizes(*image.size):
            image = image.resize(size, self.resample)
        edge = self.tile_edge
        if image.size == (edge, edge):
            return [_tile(image)]
        corners = [(x, y) for y in range(0, image.height, edge) for x in range(0, image.width, edge)]
        crops = [image.crop((x, y, x + edge, y + edge)) for x, y in corners]
        return [_tile(part) for part in [*crops, image.resize((edge, edge), self.resample)]]

    def _sizes(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The two resizes, as (width, height). The model was trained on both, with these roundings."""
        wide, high = _with_longest_edge(width, height, self.longest_edge)
        # The derived side is made even, and for a square that is the height.
        width, height = (wide, high + high % 2) if width >= height else (wide + wide % 2, high)
        if max(width, height) > _MAX_TILED_EDGE:
            width, height = _with_longest_edge(width, height, _MAX_TILED_EDGE)
        width, height = max(1, width), max(1, height)
        if not self.split:
            return (width, height), (self.tile_edge, self.tile_edge)
        wide, high = _with_longest_edge(width, height, _round_up(max(width, height), self.tile_edge))
        return (width, height), (_round_up(wide, self.tile_edge), _round_up(high, self.tile_edge))


def _with_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    aspect = width / height
    return (edge, int(edge / aspect)) if width >= height else (int(edge * aspect), edge)


@dataclass(frozen=True)
class PatchRows:
    """Pixtral: the image whole, at its own shape, with a token after each row of patches."""

    longest_edge: int
    patch_edge: int
    resample: Image.Resampling
    placeholder: str = "[IMG]"

    def layout(self, width: int, height: int) -> list[str | Slots]:
        columns, rows = (side // self.patch_edge for side in self._size(width, height))
        row: list[str | Slots] = [Slots(0, columns), "[IMG_BREAK]"]
        return [*(row * rows)[:-1], "[IMG_END]"]

    def cut(self, image: Image.Image) -> list[Tile]:
        return [_tile(image.resize(self._size(*image.size), self.resample))]

    def _size(self, width: int, height: int) -> tuple[int, int]:
        shrink = max(1, max(width, height) / self.longest_edge)
        return _round_up(int(width / shrink), self.patch_edge), _round_up(int(height / shrink), self.patch_edge)


@dataclass(frozen=True)
class BoundedArea:
    """Qwen: the image whole, near its own shape, with its area between two bounds and a token for each square."""

    min_pixels: int
    max_pixels: int
    longest_edge: int | None  # overrules `min_pixels`
    token_edge: int
    resample: Image.Resampling
    placeholder: str = "<|image_pad|>"

    def layout(self, width: int, height: int) -> list[str | Slots]:
        return [Slots(0, math.prod(self._grid(width, height)))]

    def cut(self, image: Image.Image) -> list[Tile]:
        columns, rows = self._grid(*image.size)
        return [_tile(image.resize((columns * self.token_edge, rows * self.token_edge), self.resample))]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of tokens."""
        edge, sides = self.token_edge, (width, height)
        grid = [round(side / edge) for side in sides]
        if (area := math.prod(grid) * edge**2) > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            grid = [math.floor(side / shrink / edge) for side in sides]
        elif area < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            grid = [math.ceil(side * growth / edge) for side in sides]
        most = self.longest_edge // edge if self.longest_edge else max(grid)
        if max(sides) > _MAX_ASPECT * min(sides):
            # The short side cannot go below one token, so the long one must keep the area in bounds.
            most = min(most, self.max_pixels // edge**2 // max(1, min(grid)))
        if max(grid) > most:
            grid = [round(side * most / max(sides)) for side in sides]
        return max(1, grid[0]), max(1, grid[1])
