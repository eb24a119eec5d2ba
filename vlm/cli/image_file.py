"""The file that `--image` names."""

from typing import TYPE_CHECKING, NamedTuple

from vlm.errors import ConfigError
from vlm.user_files import user_path

if TYPE_CHECKING:
    from PIL import Image


class ImageFile(NamedTuple):
    data: bytes
    picture: "Image.Image"


def read_image(path: str) -> ImageFile:
    """Decoded here so that a bad file is reported by name, and before any waiting."""
    from vlm.media.images import Picture

    try:
        data = user_path(path).read_bytes()
        return ImageFile(data, Picture(data, path).decode())
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(str(error)) from None
