"""PyTorch's resizing of bytes, which transformers uses for a video's frames.

It is Pillow's method with weights of 16 bits, so Pillow's own results differ from it by a level here and there.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from PIL.Image import Resampling

_BAND = 32  # output lines that come from one matrix product


def _cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))


# Each filter's radius, and its weight at a distance below that.
_FILTERS: dict[int, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    Resampling.BILINEAR: (1, lambda x: 1 - x),
    Resampling.BICUBIC: (2, _cubic),
    Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def resize_frame(frame: np.ndarray, sizes: Sequence[Sequence[int]], resample: int) -> bytes:
    """The bytes of `frame`, which is uint8 [height, width, RGB], after a resize to each (width, height) in turn."""
    planes = frame.transpose(2, 0, 1)
    for width, height in sizes:
        planes = _resize_rows(planes.swapaxes(1, 2), width, resample)
        planes = _resize_rows(planes.swapaxes(1, 2), height, resample)
    return planes.transpose(1, 2, 0).tobytes()


def _resize_rows(planes: np.ndarray, rows: int, resample: int) -> np.ndarray:
    if rows == planes.shape[1]:
        return planes
    resized = np.empty((3, rows, planes.shape[2]), np.uint8)
    for top, (first, weights) in zip(range(0, rows, _BAND), _bands(planes.shape[1], rows, resample), strict=True):
        sums = weights @ planes[:, first : first + weights.shape[1]].astype(weights.dtype)
        sums += 0.5
        resized[:, top : top + _BAND] = sums.clip(0, 255, out=sums)
    return resized


@lru_cache(maxsize=4)
def _bands(source: int, target: int, resample: int) -> list[tuple[int, np.ndarray]]:
    """For each band of output rows: the first source row that it reads, and its matrix of weights."""
    radius, weight_at = _FILTERS[resample]
    stretch = max(1, source / target)
    bands = []
    for top in range(0, target, _BAND):
        centres = (np.arange(top, min(target, top + _BAND)) + 0.5) * (source / target)
        first = max(0, int(centres[0] - radius * stretch + 0.5))
        stop = min(source, int(centres[-1] + radius * stretch + 0.5))
        distances = np.abs(np.arange(first, stop) - centres[:, None] + 0.5) * (1 / stretch)
        weights = np.where(distances < radius, weight_at(distances), 0)
        bands.append((first, weights / weights.sum(1, keepdims=True)))
    largest = max(weights.max() for _, weights in bands)
    unit = 2 ** next((bits for bits in range(22) if largest * 2 ** (bits + 1) + 0.5 >= 2**15), 22)
    # Weights are multiples of 1 / unit, so a sum is exact in any order if the type has the bits for 511 * unit.
    exact = np.float32 if unit <= 2**15 else np.float64
    return [(first, (np.trunc(w * unit + np.copysign(0.5, w)) / unit).astype(exact)) for first, w in bands]
