"""Images as users bring them, turned into upright 8-bit RGB as a viewer would show it."""

import hashlib
import io
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from PIL import ExifTags, Image, UnidentifiedImageError

from vlm.errors import RequestError
from vlm.media.content import as_content, data_url_bytes, key_of
from vlm.media.memory import PixelBudget, return_freed_memory
from vlm.media.sources import read_path

MAX_PIXELS = 80_000_000
MAX_EDGE = 65_535  # resizing takes memory for each row and column, however thin the image
SMALL_PIXELS = 2**22  # such an image never waits for a larger one
_HUGE_PIXELS = 2**24  # below this, memory is better kept for the next photo
_BAND_PIXELS = 2**20

T = TypeVar("T")

# Pillow knows many more, some of which run other programs (EPS) or have had little scrutiny. TIFF is a `Document`.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "PPM")
_SIGNATURES_WITHOUT_DECODER = {
    b"ftypavi": "AVIF",
    b"JXL ": "JPEG XL",
    b"ftypjp2": "JPEG 2000",
    b"%!PS": "EPS",
    b"<svg": "SVG",
}
_TURN_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A caller may put one lazily opened image in many requests, or open many from one file, and Pillow takes no lock.
# Each image and each file takes one of these by its address, so that different ones seldom wait for each other.
_LOCKS = 251
_image_locks = [threading.Lock() for _ in range(_LOCKS)]
_file_locks = [threading.Lock() for _ in range(_LOCKS)]
_other_files_lock = threading.Lock()  # for those that may read through a shared one, as a tar archive's members do


class LazyImage:
    """An image from a data URL, bytes, a `Path`, NumPy or Pillow. Each step reads no more of it than it must."""

    def __init__(self, source: object, param: str) -> None:
        self._param = param
        # Not `cached_property`, which in Python 3.11 has one lock for all images.
        self._key: bytes | None = None
        self._size: tuple[int, int] | None = None
        self._is_pil = isinstance(source, Image.Image)
        with self._as_request_errors():
            self._source = _checked_source(source)
        self.pil = self._source if isinstance(self._source, Image.Image) else None  # also for an array

    @property
    def key(self) -> bytes:
        """Equal keys mean equal pixels."""
        if self._key is None:
            with self._as_request_errors():
                source = self._source
                self._key = key_of(source) if isinstance(source, str | bytes) else self.process(_key_of_pixels)
        return self._key

    def set_key(self, decoded: Image.Image) -> None:
        """Spare `key` from decoding a PIL image again."""
        self._key = _key_of_pixels(decoded)

    @property
    def size(self) -> tuple[int, int]:
        """The upright width and height, from the header."""
        if self._size is None:
            with self._as_request_errors():
                image, orientation = self._open()
            self._size = (image.height, image.width) if orientation >= 5 else image.size
        return self._size

    def process(self, function: Callable[[Image.Image], T]) -> T:
        """Apply `function` to the decoded image, once the pixel budget allows. Its result should be small."""
        with decoding(self.size):
            return function(self.decode())

    def decode(self) -> Image.Image:
        """The upright RGB image, outside the pixel budget."""
        with self._as_request_errors():
            image, orientation = self._open()
            if self._is_pil:
                with _lock_of_image(image), _lock_of_file(image):
                    image.load()
            image.load()
            image = _to_rgb(image)
            if orientation in _TURN_UPRIGHT:
                image = image.transpose(_TURN_UPRIGHT[orientation])
            if image.size != self.size:
                raise RequestError("the image is not of the size that its header declares")
        return image

    def _open(self) -> tuple[Image.Image, int]:
        """The image with only its header read, and its EXIF orientation."""
        if isinstance(self._source, str):
            self._source = data_url_bytes(self._source)
        image = _read_header(self._source) if isinstance(self._source, bytes) else self._source
        check_size(*image.size)
        with _lock_of_image(image) if self._is_pil else nullcontext():
            return image, _orientation(image)

    @contextmanager
    def _as_request_errors(self) -> Iterator[None]:
        """Report any failure as an error about this image's field."""
        try:
            yield
        except RequestError as error:
            raise error if error.param else error.for_field(self._param) from None
        except Image.DecompressionBombError:
            raise RequestError(f"the image has more than {MAX_PIXELS} pixels").for_field(self._param) from None
        except Exception:  # Pillow's decoders raise many types on damaged files
            closed = ", or its file was closed before it was loaded" * self._is_pil
            raise RequestError(f"the image is corrupt or truncated{closed}").for_field(self._param) from None


# One image of the largest size, with room for photos beside it.
_budget = PixelBudget(MAX_PIXELS * 3 // 2, exempt=SMALL_PIXELS)


@contextmanager
def decoding(size: tuple[int, int]) -> Iterator[None]:
    """Wait until the pixel budget has room for an image, and return its memory afterwards."""
    with _budget.holding(pixels := math.prod(size)):
        try:
            yield
        finally:
            if pixels > _HUGE_PIXELS:
                return_freed_memory()


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise RequestError(f"the image is {width}x{height}; it must have 1 to {MAX_PIXELS} pixels")
    if max(width, height) > MAX_EDGE:
        raise RequestError(f"the image is {width}x{height}; no side may exceed {MAX_EDGE} pixels")


def held_bytes(source: object) -> int:
    """About how much memory an image takes as its caller gave it."""
    if isinstance(source, Image.Image):
        return 4 * source.width * source.height
    if isinstance(source, list | tuple):  # a video's frames
        return sum(map(held_bytes, source))
    return getattr(source, "nbytes", len(source) if isinstance(source, Sized) else 0)


def _lock_of_image(image: Image.Image) -> AbstractContextManager[object]:
    return _image_locks[id(image) % _LOCKS]


def _lock_of_file(image: Image.Image) -> AbstractContextManager[object]:
    if (file := getattr(image, "fp", None)) is None:  # it has been loaded, or never had one
        return nullcontext()
    is_plain = isinstance(getattr(file, "raw", file), io.FileIO | io.BytesIO)
    return _file_locks[id(file) % _LOCKS] if is_plain else _other_files_lock


def _key_of_pixels(image: Image.Image) -> bytes:
    digest = hashlib.sha256()
    for _, band in _bands(image):
        digest.update(band.tobytes())
    return b"%dx%d" % image.size + digest.digest()


def _bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """The image in strips, each after its top row. Pillow holds the GIL while it copies pixels."""
    rows = _BAND_PIXELS // image.width
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _checked_source(source: object) -> str | bytes | Image.Image:
    if isinstance(source, Image.Image):
        if source.format == "TIFF" and getattr(source, "is_animated", False) and source.tell() == 0:
            warnings.warn("a PIL image is one page of its TIFF; for all pages, give the path or bytes", stacklevel=1)
        return source
    if (content := as_content(source)) is not None:
        return read_path(content) if isinstance(content, Path) else content
    if hasattr(source, "__array_interface__"):
        return _from_array(source)
    raise RequestError(f"an image is a URL, bytes, a Path, a PIL image or a NumPy array, not {type(source).__name__}")


def _from_array(array: Any) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    # Other types do not say which value is white.
    if array.dtype != "uint8" or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)):
        raise RequestError(
            "an array must be uint8, with a height, a width and 1, 3 or 4 channels, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _read_header(data: bytes) -> Image.Image:
    if not data:
        raise RequestError("the file is empty")
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        known = [name for signature, name in _SIGNATURES_WITHOUT_DECODER.items() if signature in data[:256]]
        cause = f"{known[0]} images cannot be decoded" if known else "the data is not an image or a PDF, or is corrupt"
        raise RequestError(f"{cause}; send JPEG, PNG, WebP, GIF, AVIF, HEIC, BMP, TIFF or PDF") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # The base method, because PNG's own decodes the pixels to look for metadata behind them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return orientation if orientation in _TURN_UPRIGHT else 1
    except Exception:  # damaged metadata must not fail sound pixels
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        return _on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_white(image: Image.Image) -> Image.Image:
    """Band by band: the whole image at once would be copied three more times, with the GIL held."""
    flat = Image.new("RGB", image.size, None)
    for top, band in _bands(image):
        band = (band.convert("LA") if band.mode == "La" else band).convert("RGBA")
        flat.paste(Image.alpha_composite(Image.new("RGBA", band.size, "white"), band).convert("RGB"), (0, top))
    return flat


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow would clip."""
    import numpy as np  # such images are rare, and the server is lighter without it

    levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    # 32-bit modes declare no range, so take the narrowest usual one that holds every pixel.
    usual = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    brightest = float(levels.max())
    white = next((level for level in usual if brightest <= level), brightest)
    if isinstance(transparent := image.info.get("transparency"), int):
        levels[levels == transparent] = white
    return Image.fromarray((levels.clip(0) * (255 / white)).round().astype(np.uint8))
