"""How a family resizes and cuts an image, and which tokens stand for it in a prompt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from PIL import Image

from vlm.errors import RequestError
from vlm.prompt import Tile

SETTINGS_PARAM = "mm_processor_kwargs"

_MAX_TILED_EDGE = 4096  # Idefics3's processor never goes above this, whatever its settings
_MAX_ASPECT = 200  # Qwen's processor refuses thinner images
_LOW_DETAIL_EDGE = 512  # as in OpenAI's API


@dataclass(frozen=True)
class Slots:
    """A run of prompt positions that take the next `count` encoder rows of one of the image's tiles."""

    tile: int
    count: int
    token: str | None = None  # what fills them, if not the placeholder


# What stands for an image in a prompt: control text, and runs of slots.
TokenLayout = list[str | Slots]


class ImageGeometry(Protocol):
    """A family's rule for images. It is part of a cache key, so equal geometries must cut every image alike."""

    @property
    def placeholder(self) -> str:
        """The control token that a template writes for an image. It also fills each slot."""

    def layout(self, width: int, height: int) -> TokenLayout:
        """What replaces the placeholder. It needs no pixels, so an overlong prompt is refused before any decoding."""

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """The size at which to draw a page that counts as an image of this size: no more than `cut` would keep."""

    def cut(self, image: Image.Image) -> list[Tile]:
        """The tiles of an RGB image."""

    def with_settings(self, settings: object, more_tiles: bool = False) -> Self:
        """This geometry under `mm_processor_kwargs`. Tiles may not grow, nor multiply unless `more_tiles`."""

    def low_detail(self) -> Self:
        """This geometry for an image with `detail: low`."""


@dataclass(frozen=True)
class SquareTiles:
    """Idefics3: a grid of square tiles, then the whole image squeezed into one more."""

    longest_edge: int
    tile_edge: int
    tokens_per_tile: int
    split: bool
    resample: Image.Resampling
    placeholder: str = "<image>"
    edge_limit: int | None = field(
        default=None, compare=False
    )  # the most that settings may ask for; None: `longest_edge`

    def with_settings(self, settings: object, more_tiles: bool = False) -> Self:
        flat = flat_settings(settings, "size.longest_edge", "max_image_size.longest_edge", "do_image_splitting")
        if flat.get("max_image_size.longest_edge", self.tile_edge) != self.tile_edge:
            raise settings_error(
                "max_image_size.longest_edge", f"must be {self.tile_edge}, the size of this model's tiles"
            )
        if not isinstance(split := flat.get("do_image_splitting", self.split), bool):
            raise settings_error("do_image_splitting", "must be true or false")
        limit = self.edge_limit or self.longest_edge
        edge = int_setting(flat, "size.longest_edge", self.longest_edge, max(limit, _MAX_TILED_EDGE * more_tiles))
        return replace(self, longest_edge=edge, split=split, edge_limit=max(limit, edge))

    def low_detail(self) -> Self:
        return replace(self, split=False)

    def layout(self, width: int, height: int) -> TokenLayout:
        border = "<fake_token_around_image>"
        columns, rows = (side // self.tile_edge for side in self._sizes(width, height)[-1])
        grid = rows * columns if rows * columns > 1 else 0
        pieces: TokenLayout = []
        for tile in range(grid):
            row, column = divmod(tile, columns)
            row_break = "\n" if row and not column else ""
            pieces += [f"{row_break}{border}<row_{row + 1}_col_{column + 1}>", Slots(tile, self.tokens_per_tile)]
        return [*pieces, ("\n\n" if grid else "") + border + "<global-img>", Slots(grid, self.tokens_per_tile), border]

    def fit(self, width: int, height: int) -> tuple[int, int]:
        # The model was trained on smaller pages that `cut` enlarged, and reads those best.
        return self._sizes(width, height)[0] if max(width, height) > self.longest_edge else (width, height)

    def cut(self, image: Image.Image) -> list[Tile]:
        for size in self._sizes(*image.size):
            image = image.resize(size, self.resample)
        edge = self.tile_edge
        if image.size == (edge, edge):
            return [tile_of(image)]
        corners = [(x, y) for y in range(0, image.height, edge) for x in range(0, image.width, edge)]
        crops = [image.crop((x, y, x + edge, y + edge)) for x, y in corners]
        return [tile_of(part) for part in [*crops, image.resize((edge, edge), self.resample)]]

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


@dataclass(frozen=True)
class PatchRows:
    """Pixtral: the image whole, at its own shape, with a token after each row of patches."""

    longest_edge: int
    patch_edge: int
    resample: Image.Resampling
    placeholder: str = "[IMG]"
    edge_limit: int | None = field(
        default=None, compare=False
    )  # the most that settings may ask for; None: `longest_edge`

    def with_settings(self, settings: object, more_tiles: bool = False) -> Self:
        limit = self.edge_limit or self.longest_edge
        edge = int_setting(flat_settings(settings, "size.longest_edge"), "size.longest_edge", self.longest_edge, limit)
        return replace(self, longest_edge=edge, edge_limit=limit)

    def low_detail(self) -> Self:
        return replace(self, longest_edge=max(1, min(_LOW_DETAIL_EDGE, self.longest_edge // 2)))

    def layout(self, width: int, height: int) -> TokenLayout:
        columns, rows = (side // self.patch_edge for side in self.fit(width, height))
        row: TokenLayout = [Slots(0, columns), "[IMG_BREAK]"]
        return [*(row * rows)[:-1], "[IMG_END]"]

    def cut(self, image: Image.Image) -> list[Tile]:
        return [tile_of(image.resize(self.fit(*image.size), self.resample))]

    def fit(self, width: int, height: int) -> tuple[int, int]:
        shrink = max(1, max(width, height) / self.longest_edge)
        return _round_up(int(width / shrink), self.patch_edge), _round_up(int(height / shrink), self.patch_edge)


@dataclass(frozen=True)
class MistralPatchRows(PatchRows):
    """Pixtral as mistral-common prepares it, which rounds sizes differently and resizes with OpenCV."""

    def cut(self, image: Image.Image) -> list[Tile]:
        from vlm.media.cubic import resize_cubic  # imports NumPy, which the server needs for no other family

        size = self.fit(*image.size)
        return [Tile.of(*size, image.tobytes() if size == image.size else resize_cubic(image, *size))]

    def fit(self, width: int, height: int) -> tuple[int, int]:
        shrink = max(1, max(width, height) / self.longest_edge)
        columns, rows = (-(-max(1, round(side / shrink)) // self.patch_edge) for side in (width, height))
        return columns * self.patch_edge, rows * self.patch_edge


@dataclass(frozen=True, kw_only=True)
class MergedPatches(PatchRows):
    """LightOnOCR: sized as for Pixtral, with a token for each whole square of patches and none between the rows."""

    token_edge: int

    def layout(self, width: int, height: int) -> TokenLayout:
        return [Slots(0, math.prod(side // self.token_edge for side in self.fit(width, height)))]

    def fit(self, width: int, height: int) -> tuple[int, int]:
        width, height = super().fit(width, height)
        return max(width, self.token_edge), max(height, self.token_edge)


@dataclass(frozen=True)
class BoundedArea:
    """Qwen: the image whole, near its own shape, with its area between two bounds and a token for each square."""

    min_pixels: int
    max_pixels: int
    longest_edge: int | None  # overrules `min_pixels`
    token_edge: int
    resample: Image.Resampling
    placeholder: str = "<|image_pad|>"
    area_limit: int | None = None  # the most that settings may ask for; None: `max_pixels`

    def with_settings(self, settings: object, more_tiles: bool = False) -> Self:
        flat = flat_settings(settings, "min_pixels", "max_pixels", "size.shortest_edge", "size.longest_edge")
        limit = self.area_limit or self.max_pixels
        # The keys of `size` are areas too, and give way to the other two.
        most = int_setting(flat, "max_pixels", int_setting(flat, "size.longest_edge", self.max_pixels, limit), limit)
        least = int_setting(flat, "min_pixels", int_setting(flat, "size.shortest_edge", self.min_pixels, most), most)
        return replace(self, min_pixels=least, max_pixels=most, area_limit=limit)

    def low_detail(self) -> Self:
        usual = min(self.max_pixels, self.longest_edge**2) if self.longest_edge else self.max_pixels
        most = max(1, min(_LOW_DETAIL_EDGE**2, usual // 4))
        return replace(self, min_pixels=min(self.min_pixels, most // 4), max_pixels=most)

    def layout(self, width: int, height: int) -> TokenLayout:
        return [Slots(0, math.prod(self._grid(width, height)))]

    def cut(self, image: Image.Image) -> list[Tile]:
        return [tile_of(image.resize(self.fit(*image.size), self.resample))]

    def fit(self, width: int, height: int) -> tuple[int, int]:
        columns, rows = self._grid(width, height)
        return columns * self.token_edge, rows * self.token_edge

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
            if self.area_limit and math.prod(grid) * edge**2 > self.area_limit:  # rounding up can double the area
                grid = [math.floor(side * growth / edge) for side in sides]
        most = self.longest_edge // edge if self.longest_edge else max(grid)
        if max(sides) > _MAX_ASPECT * min(sides):
            # The short side cannot go below one token, so the long one must keep the area in bounds.
            most = min(most, self.max_pixels // edge**2 // max(1, min(grid)))
        if max(grid) > most:
            grid = [round(side * most / max(sides)) for side in sides]
        return max(1, grid[0]), max(1, grid[1])


def tile_of(image: Image.Image) -> Tile:
    return Tile.of(image.width, image.height, image.tobytes())


def _round_up(length: int, step: int) -> int:
    return max(1, math.ceil(length / step)) * step


def _with_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    aspect = width / height
    return (edge, int(edge / aspect)) if width >= height else (int(edge * aspect), edge)


def flat_settings(settings: object, *known: str) -> dict[str, Any]:
    """The settings under dotted names such as `size.longest_edge`, all of them `known`. Nulls are left out."""
    if not isinstance(settings, Mapping):
        raise RequestError.about(SETTINGS_PARAM, "must be an object")
    flat = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping) and any(name.startswith(f"{key}.") for name in known)
        for name, item in ((f"{key}.{inner}", item) for inner, item in value.items()) if nested else [(key, value)]:
            if item is None:
                continue
            if name not in known:
                raise settings_error(
                    ascii(str(name)[:64])[1:-1], f"is not supported; this model takes {', '.join(known)}"
                )
            flat[name] = item
    return flat


def int_setting(flat: Mapping[str, Any], name: str, default: int, most: int) -> int:
    if name not in flat:
        return default
    if type(value := flat[name]) not in (int, float) or not 0 < value <= most or value % 1:
        raise settings_error(name, f"must be an integer from 1 to {most}, the limit of this model as it is served")
    return int(value)


def settings_error(name: str, cause: str) -> RequestError:
    return RequestError.about(SETTINGS_PARAM, cause, key=name)
