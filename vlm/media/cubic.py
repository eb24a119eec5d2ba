"""OpenCV's cubic resizing, which Mistral's models were trained with and Pillow does not have."""

import numpy as np
from PIL import Image

_SHARPNESS = -0.75  # OpenCV's cubic; Pillow's has -0.5, and widens as it shrinks
_BAND_VALUES = 2**17  # resized at a time, so that the floats stay in the cache


def resize_cubic(image: Image.Image, width: int, height: int) -> bytes:
    """The RGB bytes of `image` resized by INTER_CUBIC on floats, then rounded."""
    (rows, row_weights), (columns, column_weights) = _taps(image.height, height), _taps(image.width, width)
    # Pixels keep Pillow's fourth byte, and channels join the columns, which gives NumPy long inner loops.
    column_weights, resized = column_weights.repeat(4, 1), np.empty((height, 4 * width), np.uint8)
    band_height = max(1, _BAND_VALUES // (4 * max(image.width, width)))
    for top in range(0, height, band_height):
        band = slice(top, top + band_height)
        first, last = rows[0, top], rows[-1, band][-1]
        # Only these rows are read: an array of the whole image takes two copies in fresh memory.
        source = np.frombuffer(image.crop((0, first, image.width, last + 1)).tobytes("raw", "RGBX"), np.uint8)
        taps = source.reshape(-1, 4 * image.width)[rows[:, band] - first].astype(np.float32)
        tall = np.einsum("trc,tr->rc", taps, row_weights[:, band])
        taps = tall.view("V16").take(columns, 1, mode="clip").view(np.float32)  # a whole pixel at a time
        levels = np.einsum("rtc,tc->rc", taps, column_weights)
        resized[band] = np.rint(levels, out=levels).clip(0, 255, out=levels)
    return Image.frombuffer("RGBX", (width, height), resized, "raw", "RGBX", 0, 1).tobytes("raw", "RGB")


def _taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """The four source positions of each target position and their weights, both [4, target]."""
    centres = (np.arange(target) + 0.5) * (source / target) - 0.5
    positions = np.floor(centres).astype(np.intp) + np.arange(-1, 3)[:, None]
    distance = np.abs(positions - centres)
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance**2 + 1
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    return positions.clip(0, source - 1), np.where(distance <= 1, near, far).astype(np.float32)
