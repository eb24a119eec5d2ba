"""Which columns hold images, and what their cells point to."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from vlm.batch.tables.folder import IMAGE_NAME, has_image_signature
from vlm.batch.tables.table import Record, folded, listed
from vlm.errors import ConfigError, RequestError

Image = bytes | str | Path  # a string is a URL

_URL = re.compile(r"(?ai)(?:https?://|file:|data:)")
_IMAGE_COLUMN = re.compile(r"(?:image|img|photo|picture)s? ?(?:url|path|file|file ?name|bytes)?s? ?\d*")
_CHOOSE = "name the image columns with --image-column, or give --no-images"


def detect_image_columns(columns: Sequence[str], sample: Sequence[Record], in_prompt: Collection[int]) -> list[int]:
    embedded, linked, doubtful = [], [], []
    for index, name in enumerate(columns):
        items = [item for record in sample for item in _items(record.cells[index])]
        named = _IMAGE_COLUMN.fullmatch(folded(name))
        likely = [item for item in items if _looks_like_image(item) or (named and _is_url(item))]
        if any(isinstance(item, bytes) for item in likely):
            embedded.append(index)
        elif likely and (named or 2 * len(likely) >= len(items)):
            linked.append(index)
        elif index not in in_prompt and (named or likely or (items and all(map(_is_url, items)))):
            doubtful.append(index)
    # Beside the images themselves, a column of file names only says where they came from.
    found = embedded or linked
    if len(found) > 1:
        raise ConfigError(f"several columns look like images: {listed(columns[i] for i in found)}; {_CHOOSE}")
    if doubtful and sample and not found:
        raise ConfigError(f"cannot tell whether there are images in {listed(columns[i] for i in doubtful)}; {_CHOOSE}")
    return found


def is_image_name(text: str) -> bool:
    return IMAGE_NAME.search(re.split("[?#]", text)[0] if _is_url(text) else text) is not None


def holds_bytes(cell: Any) -> bool:
    return any(isinstance(item, bytes) for item in _items(cell))


def images_in(cell: Any, column: str, folder: Path) -> Iterator[Image]:
    for item in _items(cell):
        if not isinstance(item, bytes | str):
            raise RequestError(f"the column {column!r} holds {item!r:.80}, which is not a path, a URL or an image")
        yield item if isinstance(item, bytes) else item.strip() if _is_url(item) else _locate(item, folder)


def stamp(image: Image) -> tuple[int, int] | None:
    """What changes when an image file does, found without reading it."""
    if isinstance(image, str) and image[:5].lower() == "file:":
        image = Path(unquote(re.sub(r"^//[^/]*", "", image[5:]), errors="surrogateescape"))
    if not isinstance(image, Path):
        return None
    try:
        status = image.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _items(cell: Any) -> Iterator[Any]:
    if isinstance(cell, list):
        yield from (item for member in cell for item in _items(member))
    elif isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # Hugging Face's Image
        yield from _items(cell["bytes"] or cell["path"])
    elif cell is not None and not (isinstance(cell, str) and not cell.strip()):
        yield cell


def _is_url(item: Any) -> bool:
    return isinstance(item, str) and _URL.match(item.lstrip()) is not None


def _looks_like_image(item: Any) -> bool:
    if isinstance(item, bytes):
        return has_image_signature(item) or item.startswith(b"BM")
    return isinstance(item, str) and (item.startswith("data:image/") or is_image_name(item))


def _locate(text: str, folder: Path) -> Path:
    """The path as written, or else as Windows, macOS or a stray space would have meant it."""
    if stamp(path := folder / text):
        return path
    tidy = text.strip().replace("\\", "/")
    tidy = str(Path.home()) + tidy[1:] if tidy.startswith("~/") else tidy
    spellings = (folder / unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))
    return next(filter(stamp, spellings), path)
