"""The images, PDFs and videos that a table's cells hold or point to."""

import base64
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlm.batch.rows import Body, shortened, size_and_mtime
from vlm.batch.tables.kinds import Kind, kind_by_content, kind_by_name, kind_of_file
from vlm.batch.tables.table import valid_unicode
from vlm.errors import RequestError
from vlm.media.content import data_url_bytes

Image = bytes | str | Path  # a string is a URL; the file may be a PDF or a video too
_URL = re.compile(r"(?ai)(?:https?://|file:|data:)")
_DATA_URL = re.compile(r"(?ai)\s*data:(image|video|application/pdf)?[^,]{0,200},")
_MEDIA_TYPES: dict[str, Kind] = {"image": "image", "video": "video", "application/pdf": "pdf"}
_BASE64 = re.compile(r"\s*([A-Za-z0-9+/_-]{32})[A-Za-z0-9+/_=\s-]*")
_PART_FIELD = re.compile(r"messages\[\d+\]\.content\[(\d+)\]\.(?:image|video)_url(?:\.url)?:? ")


def kind_of(image: Image) -> Kind | None:
    return kind_of_file(image) if isinstance(image, Path) else kind_of_cell(image)


def kind_of_cell(item: Any) -> Kind | None:
    """What a cell holds or names, by the cell alone."""
    if isinstance(item, bytes):
        return kind_by_content(item) or ("image" if item.startswith(b"BM") else None)
    if not isinstance(item, str):
        return None
    if data := _DATA_URL.match(item):
        return _kind_in_base64(item[data.end() : data.end() + 128]) or _MEDIA_TYPES.get(data[1])
    return _kind_in_base64(item) or kind_by_name(re.split("[?#]", item)[0] if is_url(item) else item)


def part_for(image: Image, pages: int | str | None) -> Body:
    """The part of a message that carries the file."""
    if kind_of(image) == "video":
        return {"type": "video_url", "video_url": {"url": image}}
    return {"type": "image_url", "image_url": {"url": image} | ({} if pages is None else {"pages": pages})}


def is_embedded(cell: Any) -> bool:
    """Whether a cell holds a document itself, and not its name."""
    return any(
        kind_of_cell(item) in ("pdf", "tiff") and (isinstance(item, bytes) or _DATA_URL.match(item) or is_base64(item))
        for item in items_in(cell)
    )


def holds_bytes(cell: Any) -> bool:
    return any(isinstance(item, bytes) for item in items_in(cell))


def images_in(cell: Any, column: str, folder: Path) -> Iterator[Image]:
    for item in items_in(cell):
        if not isinstance(item, bytes | str):
            raise RequestError(f"the column {column!r} holds {item!r:.80}, which is not a path, a URL or an image")
        if isinstance(item, bytes):
            yield item
        elif _DATA_URL.match(item) and kind_of_cell(item) in ("pdf", "tiff"):
            yield data_url_bytes(item)  # so that its pages can be counted
        elif is_url(item):
            yield item.strip()
        else:
            yield _from_base64(item, column) if is_base64(item) else locate(item, folder)


def name_image_in(message: str, images: Sequence[Image], folder: Path) -> str:
    """An error about a field of a row's request, with the image's name in the field's place."""
    if not (field := _PART_FIELD.match(message)) or (index := int(field[1])) >= len(images):
        return message
    cause = re.sub(r"(?s)^cannot read .*: ", "cannot read the file: ", message[field.end() :])
    return valid_unicode(f"{name_of(images, index, folder)}: {shortened(cause, 400)}")


def name_of(images: Sequence[Image], index: int, folder: Path) -> str:
    image = images[index]
    if isinstance(image, Path):
        return shortened(str(image.relative_to(folder) if image.is_relative_to(folder) else image))
    if isinstance(image, str) and image[:5].lower() != "data:":
        return shortened(image)
    return f"{'file' if kind_of(image) in ('pdf', 'video') else 'image'} {index + 1} of the row"


def is_base64(item: Any) -> bool:
    """Whether a cell is a file in base64 with no `data:` before it."""
    return isinstance(item, str) and _kind_in_base64(item) is not None


def _kind_in_base64(text: str) -> Kind | None:
    start = _BASE64.fullmatch(text[:128])
    return None if not start or kind_by_name(text[-16:]) else kind_of_cell(base64.urlsafe_b64decode(start[1]))


def _from_base64(text: str, column: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars=b"-_")
    except ValueError:
        raise RequestError(f"the column {column!r} holds an image in base64 that is damaged or cut short") from None


def items_in(cell: Any) -> Iterator[Any]:
    """The values in a cell that are not blank, with lists flattened."""
    if isinstance(cell, list):
        yield from (item for member in cell for item in items_in(member))
    elif isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # Hugging Face's Image
        yield from items_in(cell["bytes"] or cell["path"])
    elif cell is not None and not (isinstance(cell, str) and not cell.strip()):
        yield cell


def is_url(item: Any) -> bool:
    return isinstance(item, str) and _URL.match(item.lstrip()) is not None


def locate(text: str, folder: Path) -> Path:
    """The path as written, or else as Windows, macOS or a stray space would have meant it."""
    if size_and_mtime(path := folder / text):
        return path
    tidy = text.strip().replace("\\", "/")
    tidy = str(Path.home()) + tidy[1:] if tidy.startswith("~/") else tidy
    spellings = (folder / unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))
    return next(filter(size_and_mtime, spellings), path)
