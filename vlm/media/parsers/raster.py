"""TIFF and HEIC, read by libtiff and libheif through Pillow. Pages are numbered from 1."""

from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

import pi_heif
from PIL import ExifTags, Image, ImageOps, ImageSequence

from vlm.errors import RequestError
from vlm.media.images import LazyImage, check_size
from vlm.media.pages import MAX_PAGES, selected

_THUMBNAIL_OR_MASK = 0b101  # of NewSubfileType
_WHITE_IS_ZERO = 0
_MOST_STRETCH = 4  # a fax's pixels are up to twice as high as wide; far more is a mistake in the tags

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.MAX_IMAGE_PIXELS = None  # `check_size` has the limit, and words it


def sizes(file: BinaryIO, selection: str | None, most: int) -> tuple[int, list[tuple[int, int]]]:
    """The page count, and unless over `most` are selected, their sizes as shown."""
    every = [_shown_size(page) for page in islice(_pages(file), MAX_PAGES + 1)]
    numbers = selected(selection, len(every))
    return len(every), [every[number - 1] for number in numbers] if len(numbers) <= most else []


def render(file: BinaryIO, number: int, width: int, height: int) -> bytes:
    """Upright RGB pixels."""
    page = next(islice(_pages(file), number - 1, None))
    check_size(*page.size)
    try:
        page.load()
    except (OSError, ValueError, EOFError):
        raise RequestError("the image is corrupt or cut off") from None
    shown = LazyImage(page, "image").decode()
    if page.mode.startswith("I;16") and page.getexif().get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        shown = ImageOps.invert(shown)  # Pillow does so only up to 8 bits
    return shown.resize((width, height), Image.Resampling.BICUBIC).tobytes()


def _pages(file: BinaryIO) -> Iterator[Image.Image]:
    image = Image.open(file, formats=("TIFF", "HEIF"))
    if image.format != "TIFF":  # a HEIC's other images are a burst or a depth map
        yield image
        return
    found = False
    for page in ImageSequence.Iterator(image):
        if not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            found = True
            yield page
    if not found:  # then they are all that there is
        yield from ImageSequence.Iterator(image)


def _shown_size(page: Image.Image) -> tuple[int, int]:
    """With square pixels. Both readers turn an image upright themselves."""
    width, height = page.size
    tags = page.getexif() if page.format == "TIFF" else {}
    across, down = (float(tags.get(tag) or 0) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution))
    if tags.get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8):
        across, down = down, across
    if not 0 < max(across, down) <= _MOST_STRETCH * min(across, down):
        return width, height
    return round(width * max(1, down / across)), round(height * max(1, across / down))
