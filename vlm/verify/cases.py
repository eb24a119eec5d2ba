"""The prompts that both sides answer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

_TEXT = (
    "A ferry leaves the harbour at 9:40 and takes 85 minutes to reach the island, where it waits for a quarter of "
    "an hour before it sails back. When does it return? Explain each step, then say what could delay it."
)


@dataclass(frozen=True)
class Case:
    name: str
    parts: tuple[str | Image.Image, ...]  # of one user's turn

    @property
    def images(self) -> list[Image.Image]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def messages(self) -> list[dict[str, Any]]:
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
            for part in self.parts
        ]
        return [{"role": "user", "content": content if self.images else self.parts[0]}]


def make_cases(picture: Image.Image | None, max_images: int) -> list[Case]:
    """Text, one image, and two of different shapes, as far as `max_images` allows."""
    first = picture or _generated(601, 410)
    second = _generated(150, 333) if first.width >= first.height else _generated(333, 150)
    cases = [
        Case("text", (_TEXT,)),
        Case("one image", (first, "Describe this image in detail.")),
        Case("two images", (second, "Here is another.", first, "How do the two images differ?")),
    ]
    return cases[: max_images + 1]


def _generated(width: int, height: int) -> Image.Image:
    """Detail at every scale and no symmetry, so that a misplaced patch or channel shows."""
    random, pixels = np.random.default_rng(width), np.zeros((height, width, 3))
    for cell, share in ((128, 0.6), (24, 0.3), (3, 0.1)):
        cells = random.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        pixels += share * np.asarray(Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray(pixels.astype(np.uint8))
