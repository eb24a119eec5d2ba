"""OpenCV's cubic resizing, which Mistral's models were trained with and Pillow does not have."""

import numpy as np
from PIL import Image

_SHARPNESS = -0.75  # OpenCV's cubic; Pillow's has -0.5, and widens as it shrinks
_BAND = 32  # rows resized at a time, so that the floats stay in the cache


def resize_cubic(image: Image.Image, width: int, height: int) -> bytes:
    """The RGB bytes of `image` resized by INTER_CUBIC on floats, then rounded."""
    pixels = np.asarray(image)
    (rows, row_weights), (columns, column_weights) = _taps(pixels.shape[0], height), _taps(pixels.shape[1], width)
    # Channels join the columns, which gives NumPy long inner loops.
    flat = pixels.reshape(len(pixels), -1)
    columns, column_weights = (3 * columns[..., None] + np.arange(3)).reshape(4, -1), column_weights.repeat(3, 1)
    resized = np.empty((height, 3 * width), np.uint8)
    for top in range(0, height, _BAND):
        band = slice(top, top + _BAND)
        tall = (flat[rows[:, band]] * row_weights[:, band, None]).sum(0)
        resized[band] = (tall.take(columns, 1) * column_weights).sum(1).round().clip(0, 255)
    return resized.tobytes()


def _taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """The four source positions of each target position and their weights, both [4, target]."""
    centres = (np.arange(target) + 0.5) * (source / target) - 0.5
    positions = np.floor(centres).astype(np.intp) + np.arange(-1, 3)[:, None]
    distance = np.abs(positions - centres)
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance**2 + 1
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    return positions.clip(0, source - 1), np.where(distance <= 1, near, far).astype(np.float32)
