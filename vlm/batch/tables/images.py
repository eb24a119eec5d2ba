"""The images of a job: those in a folder, and those that a table's cells hold or point to."""

import base64
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from vlm.batch.rows import shortened, size_and_mtime
from vlm.batch.tables.table import Record, Table, temporary_database, valid_unicode
from vlm.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)
Image = bytes | str | Path  # a string is a URL
_URL = re.compile(r"(?ai)(?:https?://|file:|data:)")
# Formats that cannot be decoded are here too: such a photo gets an error row, rather than going missing unnoticed.
IMAGE_SUFFIXES = "jpe?g|jpe|jfif|a?png|webp|gif|avif|bmp|tiff?|p[pgbn]m|hei[cf]|jxl|jp2"
_IMAGE_NAME = re.compile(rf"\.(?:{IMAGE_SUFFIXES})\s*\Z", re.IGNORECASE)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\x00|MM\x00\*|....ftypavif", re.DOTALL)
_BASE64 = re.compile(r"\s*([A-Za-z0-9+/_-]{32})[A-Za-z0-9+/_=\s-]*")
_IMAGE_FIELD = re.compile(r"messages\[\d+\]\.content\[(\d+)\]\.image_url(?:\.url)?:? ")


def open_folder(folder: Path, own_files: Collection[Path]) -> Table:
    """The images in a folder and its subfolders, as a table with one column. The job's `own_files` may be there too."""
    if next(_walk(folder, Counter()), None) is None:
        raise ConfigError(f"there are no images in {folder} or its subfolders")
    own = {path.parent.resolve() / path.name for path in own_files}
    reported: Counter[str] = Counter()

    def records() -> Iterator[Record]:
        skipped: Counter[str] = Counter()
        with temporary_database("files (sort_key BLOB, name BLOB, problem, PRIMARY KEY (sort_key, name))") as database:
            found = ((_sort_key(name), os.fsencode(name), problem) for name, problem in _walk(folder, skipped, own))
            database.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", found)
            if skipped and not reported:
                reported.update(skipped)
                kinds = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common(5))
                logger.warning("left out %d files in %s that are not images: %s", skipped.total(), folder, kinds)
            for name, problem in database.execute("SELECT name, problem FROM files ORDER BY sort_key, name"):
                yield Record([os.fsdecode(name)], problem)

    return Table(["image"], records, folder, skipped=reported)


def _sort_key(name: str) -> bytes:
    """The order of a file manager: 2.jpg comes before 10.jpg."""
    return os.fsencode(re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.lower()).replace("/", "\0"))


def _walk(
    folder: Path, skipped: Counter[str], own: Collection[Path] = (), prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, str | None]]:
    """Each image's relative path, or a subfolder's with why it cannot be listed. Counts other files in `skipped`."""
    if (real := folder.resolve()) in above:  # a link back up
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                    continue
                if _is_folder(entry):
                    yield from _walk(Path(entry), skipped, own, f"{prefix}{entry.name}/", (*above, real))
                elif _IMAGE_NAME.search(entry.name) or _is_image_without_suffix(entry):
                    yield prefix + entry.name, None
                elif real / entry.name not in own:
                    suffix = Path(entry.name).suffix.lower()
                    skipped[suffix if suffix and (suffix in skipped or len(skipped) < 100) else "other"] += 1
    except OSError as error:
        if not prefix:
            raise
        yield prefix, f"cannot list the folder: {error.strerror}"


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _is_image_without_suffix(entry: os.DirEntry[str]) -> bool:
    """Check the first bytes of a file with no extension, or a number for one, as downloads often have."""
    try:
        if re.search(r"\.[A-Za-z]\w{0,7}\Z", entry.name) or not entry.is_file():
            return False
        with Path(entry).open("rb") as file:
            return _has_image_signature(file.read(12))
    except OSError:
        return False


def is_image_name(text: str) -> bool:
    return _IMAGE_NAME.search(re.split("[?#]", text)[0] if is_url(text) else text) is not None


def holds_bytes(cell: Any) -> bool:
    return any(isinstance(item, bytes) for item in items_in(cell))


def images_in(cell: Any, column: str, folder: Path) -> Iterator[Image]:
    for item in items_in(cell):
        if not isinstance(item, bytes | str):
            raise RequestError(f"the column {column!r} holds {item!r:.80}, which is not a path, a URL or an image")
        if isinstance(item, bytes):
            yield item
        elif is_url(item):
            yield item.strip()
        else:
            yield _from_base64(item, column) if is_base64_image(item) else locate(item, folder)


def name_image_in(message: str, images: Sequence[Image], folder: Path) -> str:
    """An error about a field of a row's request, with the image's name in the field's place."""
    if not (field := _IMAGE_FIELD.match(message)) or (index := int(field[1])) >= len(images):
        return message
    image = images[index]
    if isinstance(image, Path):
        name = str(image.relative_to(folder) if image.is_relative_to(folder) else image)
    elif isinstance(image, str) and image[:5].lower() != "data:":
        name = image
    else:
        name = f"image {index + 1} of the row"
    cause = re.sub(r"(?s)^cannot read the image .*: ", "cannot read the image: ", message[field.end() :])
    return valid_unicode(f"{shortened(name)}: {shortened(cause, 400)}")


def is_base64_image(item: Any) -> bool:
    """Whether a cell is an image in base64 with no `data:` before it."""
    start = _BASE64.fullmatch(item[:128]) if isinstance(item, str) else None
    return start is not None and looks_like_image(base64.urlsafe_b64decode(start[1])) and not is_image_name(item[-16:])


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


def looks_like_image(item: Any) -> bool:
    if isinstance(item, bytes):
        return _has_image_signature(item) or item.startswith(b"BM")
    return isinstance(item, str) and (item.startswith("data:image/") or is_image_name(item))


def locate(text: str, folder: Path) -> Path:
    """The path as written, or else as Windows, macOS or a stray space would have meant it."""
    if size_and_mtime(path := folder / text):
        return path
    tidy = text.strip().replace("\\", "/")
    tidy = str(Path.home()) + tidy[1:] if tidy.startswith("~/") else tidy
    spellings = (folder / unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))
    return next(filter(size_and_mtime, spellings), path)


def _has_image_signature(content: bytes) -> bool:
    return _SIGNATURE.match(content) is not None
