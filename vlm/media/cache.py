"""Resized images and videos, kept by their content and their geometry, so that a follow-up decodes nothing."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from vlm.media.documents import Page
from vlm.media.geometry import ImageGeometry, TokenLayout
from vlm.media.images import LazyImage
from vlm.media.video import LazyVideo, Sample
from vlm.media.video_geometry import VideoGeometry
from vlm.prompt import Tile

_ENTRY_OVERHEAD_BYTES = 1024  # so that a flood of tiny images is bounded too

_Source = LazyImage | Page | LazyVideo
_Geometry = ImageGeometry | VideoGeometry


class _Entry(NamedTuple):
    header: Any  # an image's size, or a video's `Sample`
    tiles: list[Tile]

    @property
    def cost(self) -> int:
        return _ENTRY_OVERHEAD_BYTES + sum(len(tile.pixels) for tile in self.tiles)


class TileCache:
    """A thread-safe LRU cache."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = self.capacity_bytes = capacity_bytes
        self._entries: OrderedDict[tuple[bytes, _Geometry], _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def layout(self, image: LazyImage | Page, geometry: ImageGeometry) -> TokenLayout:
        """The image's tokens. Of a cached image not even the header is read."""
        entry = self.peek(image, geometry)
        return geometry.layout(*(entry.header if entry else image.size))

    def peek(self, image: LazyImage | Page, geometry: ImageGeometry) -> _Entry | None:
        """The image's entry, if it can be found without decoding. A PIL image's key is a hash of all its pixels."""
        return None if isinstance(image, LazyImage) and image.pil else self._find(image, geometry)

    def tiles(self, image: LazyImage | Page, geometry: ImageGeometry) -> tuple[list[Tile], float | None]:
        """The image's tiles, and the seconds that decoding took: None if they were cached."""
        if isinstance(image, LazyImage) and image.pil and self.capacity_bytes:
            return image.process(partial(self._tiles_by_pixels, image, geometry))
        return self._tiles(image, geometry, lambda: _Entry(image.size, image.process(geometry.cut)))

    def sample(self, video: LazyVideo) -> Sample:
        """Of a cached video no packet is read."""
        entry = self._find(video, video.geometry)
        return entry.header if entry else video.sample()

    def video_tiles(self, video: LazyVideo, sample: Sample) -> tuple[list[Tile], float | None]:
        return self._tiles(video, video.geometry, lambda: _Entry(sample, video.tiles(sample)))

    def _tiles_by_pixels(
        self, image: LazyImage, geometry: ImageGeometry, decoded: Image.Image
    ) -> tuple[list[Tile], float | None]:
        """One decoding gives both the key and the tiles."""
        image.set_key(decoded)
        return self._tiles(image, geometry, lambda: _Entry(image.size, geometry.cut(decoded)))

    def _tiles(
        self, image: _Source, geometry: _Geometry, decode: Callable[[], _Entry]
    ) -> tuple[list[Tile], float | None]:
        if entry := self._find(image, geometry):
            return entry.tiles, None
        start = time.perf_counter()
        entry = decode()
        seconds = time.perf_counter() - start
        with self._lock:
            if entry.cost <= self.capacity_bytes and self._entries.setdefault((image.key, geometry), entry) is entry:
                self._free_bytes -= entry.cost
                while self._free_bytes < 0:
                    self._free_bytes += self._entries.popitem(last=False)[1].cost
        return entry.tiles, seconds

    def _find(self, image: _Source, geometry: _Geometry) -> _Entry | None:
        if not self.capacity_bytes:
            return None
        key = image.key, geometry  # hashed outside the lock
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)
