"""Files that a parser's process reads: PDFs, TIFFs and HEIC photos. Each page is an image."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from PIL import Image

from vlm.errors import RequestError
from vlm.media.content import Content, format_of, key_of, unpacked
from vlm.media.images import MAX_EDGE, check_size, decoding
from vlm.media.pages import PageSelection, selected
from vlm.media.parsers.process import MediaFile, run_parser
from vlm.sampling_params import MAX_PREDICTION

# A PDF's page counts as an image at 144 dots an inch. Sharper pages made granite-docling misplace the cells of tables.
_PIXELS_PER_POINT = 2
_LEAST_PIXELS, _MOST_PIXELS = 1224 * 1584, 2048 * 2048  # for pages smaller than US Letter, or far larger
MAX_TEXT_LENGTH = MAX_PREDICTION // 4  # characters, each of up to four bytes
_TEXT_SECONDS = 2.0
_PARSERS = {"PDF": "pdf", "TIFF": "raster", "HEIC": "raster"}

T = TypeVar("T")
# The size at which a model uses an image of some width and height.
Fit = Callable[[int, int], tuple[int, int]]


def is_document(content: Content) -> bool:
    return format_of(content) in _PARSERS


class Document:
    """Opening one reads its pages' sizes, but no more than `most` of them: `numbers` says how many there are."""

    def __init__(
        self,
        content: Content,
        param: str | None = None,
        selection: PageSelection | None = None,
        most: int = 0,
        stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        self._content, self._param = content, param
        with self._locating_errors():
            self._file = MediaFile(unpacked(content), kind := str(format_of(content)), stopped)
            self._parser, chosen = _PARSERS[kind], str(selection) if selection else None
            self.page_count, self._sizes = run_parser(f"{self._parser}.sizes", self._file, chosen, most)
        self.numbers = selected(chosen, self.page_count)
        self.is_paged = kind == "PDF" or self.page_count > 1

    @cached_property
    def key(self) -> bytes:
        with self._locating_errors():
            return key_of(self._content)

    def pages(self, fit: Fit = lambda width, height: (width, height)) -> list["Page"]:
        """The selected pages. A PDF's are drawn at the size that `fit` gives, and others keep their own."""
        pages = []
        for number, (width, height) in zip(self.numbers, self._sizes, strict=True):
            with self._locating_errors(number):
                if self._file.kind == "PDF":
                    width, height = fit(*_size_in_pixels(width, height))
                check_size(width, height)
            pages.append(Page(self, number, (width, height)))
        return pages

    def draw(self, number: int, size: tuple[int, int]) -> Image.Image:
        with self._locating_errors(number):
            return Image.frombytes("RGB", size, run_parser(f"{self._parser}.render", self._file, number, *size))

    def text_layer(self, most: int = MAX_TEXT_LENGTH) -> str:
        """Up to `most` characters of the selected pages. It is only a draft, so one that cannot be read is empty."""
        if self._file.kind == "PDF" and most > 0:
            with suppress(RequestError):
                return run_parser("pdf.text", self._file, self.numbers, most, seconds=_TEXT_SECONDS)
        return ""

    @contextmanager
    def _locating_errors(self, number: int | None = None) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if number and self.is_paged:
                error = RequestError(f"page {number} of {self.page_count}: {error}")
            raise (error.for_field(self._param) if self._param else error) from None


@dataclass(frozen=True)
class Page:
    """It stands in for a `LazyImage`."""

    document: Document
    number: int
    size: tuple[int, int]

    @property
    def key(self) -> bytes:
        return b"%s page %d" % (self.document.key, self.number)

    def process(self, function: Callable[[Image.Image], T]) -> T:
        with decoding(self.size):
            return function(self.decode())

    def decode(self) -> Image.Image:
        return self.document.draw(self.number, self.size)


def _size_in_pixels(width: float, height: float) -> tuple[int, int]:
    """Of a PDF's page, which is measured in points."""
    if not 0 < (area := width * height) < math.inf:
        raise RequestError("the page has no size")
    scale = math.sqrt(min(max(_LEAST_PIXELS / area, _PIXELS_PER_POINT**2), _MOST_PIXELS / area))
    # At least a pixel across, and no longer than an image may be.
    return min(MAX_EDGE, max(1, round(width * scale))), min(MAX_EDGE, max(1, round(height * scale)))


def page_count(source: bytes | Path) -> int | None:
    """The pages of a PDF, or of a TIFF that has several. None for any other file."""
    if format_of(source) not in ("PDF", "TIFF"):
        return None
    document = Document(source)
    return document.page_count if document.is_paged else None


def page_as_png(source: bytes | Path, number: int) -> tuple[bytes, str]:
    """One page and its text layer, for a server. A HEIC photo is a page too."""
    document, png = Document(source, selection=PageSelection.parse(number), most=1), io.BytesIO()
    document.pages()[0].process(lambda image: image.save(png, "PNG", compress_level=3))
    return png.getvalue(), document.text_layer()
