"""Pixtral's geometry as mistral-common has it, which differs from transformers' in rounding and in its filter."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from vlm.media.geometry import PatchRows
from vlm.prompt import Tile

_SHARPNESS = -0.75  # OpenCV's cubic; Pillow's has -0.5, and widens as it shrinks
_BAND = 32  # rows resized at a time, so that the floats stay in the cache


@dataclass(frozen=True)
class MistralPatchRows(PatchRows):
    def cut(self, image: Image.Image) -> list[Tile]:
        size = self._size(*image.size)
        return [Tile.of(*size, image.tobytes() if size == image.size else _cubic(np.asarray(image), *size).tobytes())]

    def _size(self, width: int, height: int) -> tuple[int, int]:
        shrink = max(1, max(width, height) / self.longest_edge)
        columns, rows = (-(-max(1, round(side / shrink)) // self.patch_edge) for side in (width, height))
        return columns * self.patch_edge, rows * self.patch_edge


def _cubic(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """OpenCV's INTER_CUBIC on floats, rounded to bytes."""
    (rows, row_weights), (columns, column_weights) = _taps(pixels.shape[0], height), _taps(pixels.shape[1], width)
    # Channels join the columns, which gives NumPy long inner loops.
    flat = pixels.reshape(len(pixels), -1)
    columns, column_weights = (3 * columns[..., None] + np.arange(3)).reshape(4, -1), column_weights.repeat(3, 1)
    resized = np.empty((height, 3 * width), np.uint8)
    for top in range(0, height, _BAND):
        band = slice(top, top + _BAND)
        tall = (flat[rows[:, band]] * row_weights[:, band, None]).sum(0)
        resized[band] = (tall.take(columns, 1) * column_weights).sum(1).round().clip(0, 255)
    return resized


def _taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """The four source positions of each target position and their weights, both [4, target]."""
    centres = (np.arange(target) + 0.5) * (source / target) - 0.5
    positions = np.floor(centres).astype(np.intp) + np.arange(-1, 3)[:, None]
    distance = np.abs(positions - centres)
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance**2 + 1
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    return positions.clip(0, source - 1), np.where(distance <= 1, near, far).astype(np.float32)
