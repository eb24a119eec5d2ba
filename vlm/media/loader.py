"""A request's images and videos, loaded in three steps: fetch their URLs, read their headers, decode their pixels."""

import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError, counted
from vlm.media.cache import TileCache
from vlm.media.content import as_content, head_of
from vlm.media.documents import MAX_TEXT_LENGTH, Document, Page, is_document
from vlm.media.geometry import SETTINGS_PARAM, ImageGeometry, TokenLayout
from vlm.media.images import SMALL_PIXELS, LazyImage
from vlm.media.pages import PageSelection, selected
from vlm.media.sources import Fetched, UrlReader, needs_fetching
from vlm.media.steps import Job, Steps, Work
from vlm.media.video import MAX_SAMPLED_FRAMES, LazyVideo, Sample, is_video, too_many_frames
from vlm.media.video_geometry import VideoGeometry
from vlm.prompt import Tile

_Opened = tuple[LazyImage | Page, ImageGeometry] | tuple[LazyVideo, Sample]


class ImageInput(NamedTuple):
    source: object  # a URL, bytes, a path or a PIL image
    param: str  # the field that holds it, for errors
    geometry: ImageGeometry
    pages: PageSelection | None = None
    video: VideoGeometry | None = None  # set if it is a video


class ImageLoader:
    """Holds what all requests share: the tile cache, the limits on URLs and the default sizes. Thread-safe."""

    def __init__(self, config: EngineConfig, geometry: ImageGeometry | None) -> None:
        """`geometry` is the checkpoint's under `max_image_edge`. The engine reserves memory for its largest tile."""
        self.size_cache(config.image_cache_bytes())
        self._geometry = geometry
        try:
            self._geometry = self.geometry_for(config.mm_processor_kwargs, more_tiles=config.max_image_edge is None)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        self._urls = UrlReader(config)

    def size_cache(self, capacity_bytes: int) -> None:
        """Begin with an empty cache of this size."""
        self._cache = TileCache(capacity_bytes)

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
        videos = {each.source for each in inputs if each.video and needs_fetching(each.source)}
        with self._urls.fetching(urls, videos) as fetched:
            try:
                yield RequestImages(inputs, fetched, self._cache, [closed, cancelled or closed])
            finally:
                closed.set()


class RequestImages:
    """Wait for `fetched`, then call `read_layouts`, and `decode` only if the prompt fits.

    Each image is a step, each page of a document is an image, and a video counts as one image.
    """

    def __init__(
        self,
        inputs: Sequence[ImageInput],
        fetched: Future[dict[str, Fetched]],
        cache: TileCache,
        stop_events: Sequence[threading.Event],
    ) -> None:
        self.fetched = fetched  # by URL
        self.decode_seconds: list[float] = []  # for each image that was not in the cache
        self.page_counts: dict[str, int] = {}  # the selected pages of each paged file, by its field
        self.frame_count = 0  # sampled from all the videos
        self._inputs = inputs
        self._cache = cache
        self._stop_events = stop_events
        self._opened: list[_Opened] = []
        self._documents: list[Document] = []

    @property
    def fetch_seconds(self) -> list[float]:
        return [each.seconds for each in self.fetched.result().values()]

    @property
    def videos(self) -> list[VideoGeometry | None]:
        """For each layout, its geometry if it is a video's."""
        return [each.geometry if isinstance(each, LazyVideo) else None for each, _ in self._opened]

    def read_layouts(self, max_images: int) -> Steps[list[TokenLayout]]:
        """The tokens that stand for each image, from its header alone."""
        fetched = self.fetched.result()
        layouts: list[TokenLayout] = []
        image_count = sum(not each.video for each in self._inputs)  # a document counts as one until it is opened
        for given in self._inputs:
            yield from self._next_step(Work.LIGHT)
            if needs_fetching(given.source):
                given = given._replace(source=fetched[given.source].content)
            if given.video:
                layouts.append((yield from self._open_video(given, given.video)))
                continue
            images = yield from self._open(given, max_images, image_count - 1)
            image_count += len(images) - 1
            for image in images:
                self._opened.append((image, given.geometry))
                layouts.append(self._cache.layout(image, given.geometry))
        return layouts

    def decode(self) -> Steps[list[list[Tile]]]:
        """The tiles of each image. Those that are not cached are decoded side by side, and equal ones once."""
        identities = [self._identity(index) for index in range(len(self._opened))]
        tiles: dict[Hashable, list[Tile]] = {}
        jobs: dict[Hashable, Job] = {}

        def load(identity: Hashable, opened: _Opened) -> None:
            self._check_wanted()
            match opened:
                case LazyVideo() as video, Sample() as sample:
                    tiles[identity], seconds = self._cache.video_tiles(video, sample)
                case image, geometry:
                    tiles[identity], seconds = self._cache.tiles(image, geometry)
            if seconds is not None:
                self.decode_seconds.append(seconds)

        for identity, opened in zip(identities, self._opened, strict=True):
            match opened:
                case LazyVideo(), _:
                    work = Work.PARSER
                case image, geometry:
                    if entry := self._cache.peek(image, geometry):
                        tiles[identity] = entry.tiles
                        continue
                    by_size = Work.HEAVY if math.prod(image.size) > SMALL_PIXELS else Work.LIGHT
                    work = Work.PARSER if isinstance(image, Page) else by_size
            jobs.setdefault(identity, Job(work, partial(load, identity, opened)))
        if jobs:
            yield list(jobs.values())
        return [tiles[identity] for identity in identities]

    def text_layer(self) -> Steps[str]:
        """The text that the PDFs carry for the pages that are shown."""
        text = ""
        for document in self._documents:
            yield from self._next_step(Work.PARSER)
            text = f"{text} {document.text_layer(MAX_TEXT_LENGTH - len(text))}".strip()
        return text

    def _identity(self, index: int) -> Hashable:
        """Equal for images of this request that are known to have the same tiles."""
        if not self._cache.capacity_bytes:  # nothing is hashed
            return index
        image, sizing = self._opened[index]
        content = id(image.pil) if isinstance(image, LazyImage) and image.pil else image.key
        return content, cast(Hashable, image.geometry if isinstance(image, LazyVideo) else sizing)

    def _open_video(self, given: ImageInput, geometry: VideoGeometry) -> Steps[TokenLayout]:
        yield from self._next_step(Work.PARSER)
        video = LazyVideo(given.source, given.param, geometry, self._is_stopped)
        sample = self._cache.sample(video)
        self._opened.append((video, sample))
        self.frame_count += len(sample.indices)
        if self.frame_count > MAX_SAMPLED_FRAMES:
            raise too_many_frames(self.frame_count).for_field(given.param)
        return sample.layout

    def _open(self, given: ImageInput, max_images: int, others: int) -> Steps[Sequence[LazyImage | Page]]:
        """`others` counts the request's other images, as far as they are known."""
        try:
            content = as_content(given.source)
            head = b"" if content is None else head_of(content)
            if is_video(head):
                raise RequestError("the file is not an image but a video; send it as video_url")
            if content is None or not is_document(head):
                selected(str(given.pages or 1), count=1)
                return [LazyImage(given.source, given.param)]
        except RequestError as error:
            raise error.for_field(given.param) from None
        yield from self._next_step(Work.PARSER)
        document = Document(content, given.param, given.pages, max_images - others, self._is_stopped)
        if (count := len(document.numbers)) + others > max_images:
            beside = f" and {others} more" if others else ""
            raise RequestError(
                f"too many images: {counted(count, 'page')}{beside}, and limit_mm_per_prompt allows {max_images}; "
                "choose some with pages"
            ).for_field(given.param)
        if document.is_paged:
            self._documents.append(document)
            self.page_counts[given.param] = count
        return document.pages(given.geometry.fit)

    def _next_step(self, work: Work) -> Steps[None]:
        yield work
        self._check_wanted()

    def _check_wanted(self) -> None:
        if self._is_stopped():
            raise CancelledError

    def _is_stopped(self) -> bool:
        return any(event.is_set() for event in self._stop_events)
