"""The file that `--image` names."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vlm.errors import ConfigError

if TYPE_CHECKING:
    from PIL import Image


class ImageFile(NamedTuple):
    data: bytes
    picture: "Image.Image"


def read_image(path: str) -> ImageFile:
    """Decoded here so that a bad file is reported by name, and before any waiting."""
    from vlm.vision.decode import Picture

    try:
        data = Path(path).expanduser().read_bytes()
        return ImageFile(data, Picture(data, path).decode())
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (ValueError, RuntimeError) as error:  # RuntimeError is for ~nobody/photo.jpg
        raise ConfigError(str(error)) from None
