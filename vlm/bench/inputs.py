"""Pictures and text that no server has seen before, so that a cache only helps where a workload means it to."""

import base64
import io
import secrets
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vlm.media.attachments import read_picture


def unique_text(text: str) -> str:
    """Unique from its first word. Digits keep the number of tokens steady."""
    return f"{10**8 + secrets.randbelow(9 * 10**8)}. {text}"


class Pictures:
    """A source of JPEGs that differ in every region, since servers may cache each tile by itself."""

    def __init__(self, size: tuple[int, int] = (1024, 512), photo: str | Path | None = None) -> None:
        self.size = size
        self._random = np.random.default_rng()
        self._photo = None if photo is None else np.asarray(ImageOps.fit(read_picture(str(photo)), size), np.int16)

    def jpeg(self) -> bytes:
        scene = self._scene() if self._photo is None else self._photo
        # Blotches are too faint to see, and too wide for JPEG or a server's resizing to remove.
        pixels = scene + self._noise(cell=8, amplitude=6)
        encoded = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=90)
        return encoded.getvalue()

    def data_url(self) -> str:
        return "data:image/jpeg;base64," + base64.b64encode(self.jpeg()).decode()

    def _scene(self) -> np.ndarray:
        """Detail that fades with frequency, as in a photo, which gives a photo's file size and decoding time."""
        return 128 + self._noise(256, 80) + self._noise(48, 35) + self._noise(3, 12)

    def _noise(self, cell: int, amplitude: int) -> np.ndarray:
        width, height = self.size
        cells = self._random.integers(0, 2 * amplitude + 1, (height // cell + 2, width // cell + 2, 3), np.uint8)
        return np.asarray(Image.fromarray(cells).resize(self.size, Image.Resampling.BILINEAR), np.int16) - amplitude
