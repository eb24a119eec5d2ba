"""Real photos from scikit-image, and seeded noise."""

import numpy as np
from PIL import Image


def photo(name):
    """One of astronaut, camera, chelsea, coffee, coins, page, rocket and others in `skimage.data`."""
    from skimage import data  # the GPU tests run without it

    return Image.fromarray(getattr(data, name)()).convert("RGB")


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def user(*parts):
    """A user's turn from strings and images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image_pil", "image_pil": part}
        for part in parts
    ]
    return {"role": "user", "content": content}
