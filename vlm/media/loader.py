"""The images of one request, loaded in three steps: fetch their URLs, read their headers, decode their pixels."""

import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from typing import NamedTuple

from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.media.cache import TileCache
from vlm.media.geometry import SETTINGS_PARAM, ImageGeometry, TokenLayout
from vlm.media.images import SMALL_PIXELS, LazyImage
from vlm.media.sources import Fetched, UrlReader, needs_fetching
from vlm.media.steps import Steps
from vlm.prompt import Tile


class ImageInput(NamedTuple):
    source: object  # a URL, bytes, a path or a PIL image
    param: str  # the field that holds it, for errors
    geometry: ImageGeometry


class ImageLoader:
    """Holds what all requests share: the tile cache, the limits on URLs and the default sizes. Thread-safe."""

    def __init__(self, config: EngineConfig, geometry: ImageGeometry | None) -> None:
        """`geometry` is the checkpoint's under `max_image_edge`. The engine reserves memory for its largest tile."""
        self._cache = TileCache(int(config.mm_processor_cache_gb * 2**30))
        self._geometry = geometry
        try:
            self._geometry = self.geometry_for(config.mm_processor_kwargs, more_tiles=config.max_image_edge is None)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        self._urls = UrlReader(config)

    def geometry_for(self, settings: object, more_tiles: bool = False) -> ImageGeometry | None:
        """The geometry under a request's `mm_processor_kwargs`. None for a text model."""
        if settings is None or settings == {}:
            return self._geometry
        if self._geometry is None:
            raise RequestError.about(SETTINGS_PARAM, "is given, but this model takes no images")
        return self._geometry.with_settings(settings, more_tiles)

    @contextmanager
    def load(self, inputs: Sequence[ImageInput], cancelled: threading.Event | None = None) -> Iterator["RequestImages"]:
        """Start to fetch the URLs among `inputs`, without blocking.

        Leaving the block drops open connections, and stops any thread that is still decoding these images before its
        next one. Setting `cancelled` stops such a thread too.
        """
        urls: dict[str, str] = {}
        for image in inputs:
            if needs_fetching(image.source):
                urls.setdefault(image.source, image.param)
        closed = threading.Event()
        with self._urls.fetching(urls) as fetched:
            try:
                yield RequestImages(inputs, fetched, self._cache, [closed, cancelled or closed])
            finally:
                closed.set()


class RequestImages:
    """Wait for `fetched`, then call `read_layouts`, and `decode` only if the prompt fits. Each image is a step."""

    def __init__(
        self,
        inputs: Sequence[ImageInput],
        fetched: Future[dict[str, Fetched]],
        cache: TileCache,
        stop_events: Sequence[threading.Event],
    ) -> None:
        self.fetched = fetched  # by URL
        self.decode_seconds: list[float] = []  # for each image that was not in the cache
        self._inputs = inputs
        self._cache = cache
        self._stop_events = stop_events
        self._opened: list[tuple[LazyImage, ImageGeometry]] = []

    @property
    def fetch_seconds(self) -> list[float]:
        return [each.seconds for each in self.fetched.result().values()]

    def read_layouts(self) -> Steps[list[TokenLayout]]:
        """The tokens that stand for each image, from its header alone."""
        fetched, layouts = self.fetched.result(), []
        for source, param, geometry in self._inputs:
            yield from self._next_step(heavy=False)
            image = LazyImage(fetched[source].content if needs_fetching(source) else source, param)
            self._opened.append((image, geometry))
            layouts.append(self._cache.layout(image, geometry))
        return layouts

    def decode(self) -> Steps[list[list[Tile]]]:
        """The tiles of each image."""
        decoded = []
        for image, geometry in self._opened:
            if not self._cache.holds(image, geometry):
                yield from self._next_step(heavy=math.prod(image.size) > SMALL_PIXELS)
            tiles, seconds = self._cache.tiles(image, geometry)
            decoded.append(tiles)
            if seconds is not None:
                self.decode_seconds.append(seconds)
        return decoded

    def _next_step(self, heavy: bool) -> Steps[None]:
        yield heavy
        if any(event.is_set() for event in self._stop_events):
            raise CancelledError
