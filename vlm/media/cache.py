"""Resized images, kept by the hash of their content and by their geometry, so that a follow-up decodes nothing."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from vlm.media.documents import Page
from vlm.media.geometry import ImageGeometry, TokenLayout
from vlm.media.images import LazyImage
from vlm.prompt import Tile

_ENTRY_OVERHEAD_BYTES = 1024  # so that a flood of tiny images is bounded too


class _Entry(NamedTuple):
    size: tuple[int, int]
    tiles: list[Tile]

    @property
    def cost(self) -> int:
        return _ENTRY_OVERHEAD_BYTES + sum(len(tile.pixels) for tile in self.tiles)


class TileCache:
    """A thread-safe LRU cache."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = self._capacity_bytes = capacity_bytes
        self._entries: OrderedDict[tuple[bytes, ImageGeometry], _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def layout(self, image: LazyImage | Page, geometry: ImageGeometry) -> TokenLayout:
        """The image's tokens. Of a cached image not even the header is read."""
        entry = self._find(image, geometry)
        return geometry.layout(*(entry.size if entry else image.size))

    def holds(self, image: LazyImage | Page, geometry: ImageGeometry) -> bool:
        return self._find(image, geometry) is not None

    def tiles(self, image: LazyImage | Page, geometry: ImageGeometry) -> tuple[list[Tile], float | None]:
        """The image's tiles, and the seconds that decoding took: None if they were cached."""
        if entry := self._find(image, geometry):
            return entry.tiles, None
        start = time.perf_counter()
        entry = _Entry(image.size, image.process(geometry.cut))
        seconds = time.perf_counter() - start
        with self._lock:
            if entry.cost <= self._capacity_bytes and self._entries.setdefault((image.key, geometry), entry) is entry:
                self._free_bytes -= entry.cost
                while self._free_bytes < 0:
                    self._free_bytes += self._entries.popitem(last=False)[1].cost
        return entry.tiles, seconds

    def _find(self, image: LazyImage | Page, geometry: ImageGeometry) -> _Entry | None:
        if not self._capacity_bytes:
            return None
        key = image.key, geometry  # hashed outside the lock
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)
