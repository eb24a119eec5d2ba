"""OpenCV's cubic resizing, which Mistral's models were trained with and Pillow does not have."""

import ctypes
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from vlm import media

_SHARPNESS = -0.75  # OpenCV's cubic; Pillow's has -0.5, and widens as it shrinks
_BAND_VALUES = 2**17  # resized at a time, so that they stay in the cache
_TAPS = np.dtype([("at", np.int32, 4), ("weight", np.float32, 4)])  # as in csrc/resize.cpp


def resize_cubic(image: Image.Image, width: int, height: int) -> bytes:
    """The RGB bytes of `image` resized by INTER_CUBIC on floats, then rounded."""
    rows, columns = _taps(image.height, height), _taps(image.width, width)
    resize_band = _resize_natively if _library() else _resize_in_numpy
    band_height, bands = max(1, _BAND_VALUES // (4 * max(image.width, width))), []
    for top in range(0, height, band_height):
        band = rows[top : top + band_height]
        first, last = int(band["at"][0, 0]), int(band["at"][-1, -1])
        # Only these rows are read: an array of the whole image takes two copies in fresh memory.
        source = image.crop((0, first, image.width, last + 1)).tobytes("raw", "RGBX")
        bands.append(resize_band(source, image.width, first, band, columns))
    return b"".join(bands)


def _taps(source: int, target: int) -> np.ndarray:
    """The four source positions of each target position, and their weights."""
    centres = (np.arange(target)[:, None] + 0.5) * (source / target) - 0.5
    positions = np.floor(centres).astype(np.intp) + np.arange(-1, 3)
    distance = np.abs(positions - centres)
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance**2 + 1
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    taps = np.empty(target, _TAPS)
    taps["at"], taps["weight"] = positions.clip(0, source - 1), np.where(distance <= 1, near, far)
    return taps


def _resize_natively(source: bytes, width: int, first: int, rows: np.ndarray, columns: np.ndarray) -> bytes:
    library, tall = _library(), np.empty(4 * width, np.float32)
    out = ctypes.create_string_buffer(3 * len(rows) * len(columns))
    assert library
    library.vlm_resize_cubic(
        source, width, first, rows.ctypes, len(rows), columns.ctypes, len(columns), tall.ctypes, out
    )
    return out.raw


def _resize_in_numpy(source: bytes, width: int, first: int, rows: np.ndarray, columns: np.ndarray) -> bytes:
    """For an install without a compiler."""
    taps = np.frombuffer(source, np.uint8).reshape(-1, 4 * width)[rows["at"].T - first].astype(np.float32)
    tall = np.einsum("trc,tr->rc", taps, rows["weight"].T)
    # Whole pixels are gathered, and channels join the columns, which gives NumPy long inner loops.
    taps = tall.view("V16").take(columns["at"].T, 1, mode="clip").view(np.float32)
    levels = np.einsum("rtc,tc->rc", taps, columns["weight"].T.repeat(4, 1))
    rounded = np.rint(levels, out=levels).clip(0, 255, out=levels).astype(np.uint8)
    return Image.frombuffer("RGBX", (len(columns), len(rows)), rounded, "raw", "RGBX", 0, 1).tobytes("raw", "RGB")


@cache
def _library() -> ctypes.CDLL | None:
    # An editable install spreads the package over two folders.
    for path in (Path(folder, "libvlm_resize.so") for folder in media.__path__):
        if path.is_file():
            library, pointer, size = ctypes.CDLL(str(path)), ctypes.c_void_p, ctypes.c_int64
            library.vlm_resize_cubic.argtypes = [pointer, size, size, pointer, size, pointer, size, pointer, pointer]
            return library
    return None
