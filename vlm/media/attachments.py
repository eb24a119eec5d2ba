"""The files that a command's `--image` and `--video` name. A bad one is reported by name, before a model loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from PIL import Image

from vlm.errors import ConfigError, RequestError, counted
from vlm.media.documents import Document, is_document, page_count
from vlm.media.images import LazyImage
from vlm.media.video import check_video
from vlm.user_files import user_path


class Attachment(NamedTuple):
    name: str
    kind: Literal["image", "video"]
    source: bytes | Path  # a document or a video may be large, and stays on disk
    page_count: int | None = None  # of a PDF, or a TIFF of several pages


def read_image(name: str) -> Attachment:
    """A picture is decoded, and a paged file's pages are counted."""
    with _naming_errors(name):
        source = _source(name)
        if count := page_count(source):
            return Attachment(name, "image", source, count)
        _decode(source, name)
        return Attachment(name, "image", source.read_bytes() if isinstance(source, Path) else source)


def read_video(name: str) -> Attachment:
    with _naming_errors(name):
        check_video(source := _source(name))
        return Attachment(name, "video", source)


def read_picture(name: str) -> Image.Image:
    """The pixels of an image, or of a document's only page."""
    with _naming_errors(name):
        return _decode(_source(name), name)


def _source(name: str) -> bytes | Path:
    """The path of a file that can be read, or the content of a pipe, which can be read only once."""
    with (path := user_path(name)).open("rb") as file:
        return path.absolute() if path.is_file() else file.read()


def _decode(source: bytes | Path, name: str) -> Image.Image:
    if not is_document(source):
        return LazyImage(source, name).decode()
    if (document := Document(source, name, most=1)).page_count > 1:
        raise RequestError(f"the file has {counted(document.page_count, 'page')}, and this command takes one picture")
    return document.pages()[0].decode()


@contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{name}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{name}: {getattr(error, 'cause', error)}") from None
