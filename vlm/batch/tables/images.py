"""The images of a job: those in a folder, and those that a table's cells hold or point to."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from vlm.batch.rows import size_and_mtime
from vlm.batch.tables.table import Record, Table, fold_name, quote_names, temporary_database
from vlm.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)
Image = bytes | str | Path  # a string is a URL
_URL = re.compile(r"(?ai)(?:https?://|file:|data:)")
_IMAGE_COLUMN = re.compile(r"(?:image|img|photo|picture)s? ?(?:url|path|file|file ?name|bytes)?s? ?\d*")
_CHOOSE = "name the image columns with --image-column, or give --no-images"
# Formats that cannot be decoded are here too: such a photo gets an error row, rather than going missing unnoticed.
_SUFFIXES = "jpe?g|jpe|jfif|a?png|webp|gif|avif|bmp|tiff?|p[pgbn]m|hei[cf]|jxl|jp2"
_IMAGE_NAME = re.compile(rf"\.(?:{_SUFFIXES})\s*\Z", re.IGNORECASE)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\x00|MM\x00\*|....ftypavif", re.DOTALL)


def open_folder(folder: Path) -> Table:
    """The images in a folder and its subfolders, as a table with one column."""
    if next(_walk(folder, Counter()), None) is None:
        raise ConfigError(f"there are no images in {folder} or its subfolders")
    reported = False

    def records() -> Iterator[Record]:
        nonlocal reported
        skipped: Counter[str] = Counter()
        with temporary_database("files (sort_key BLOB, name BLOB, problem, PRIMARY KEY (sort_key, name))") as database:
            found = ((_sort_key(name), os.fsencode(name), problem) for name, problem in _walk(folder, skipped))
            database.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", found)
            if skipped and not reported:
                kinds = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common(5))
                logger.info("left out the files in %s that are not images: %s", folder, kinds)
            reported = True
            for name, problem in database.execute("SELECT name, problem FROM files ORDER BY sort_key, name"):
                yield Record([os.fsdecode(name)], problem)

    return Table(["image"], records, folder)


def _sort_key(name: str) -> bytes:
    """The order of a file manager: 2.jpg comes before 10.jpg."""
    return os.fsencode(re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.lower()).replace("/", "\0"))


def _walk(
    folder: Path, skipped: Counter[str], prefix: str = "", above: tuple[Path, ...] = ()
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
                    yield from _walk(Path(entry), skipped, f"{prefix}{entry.name}/", (*above, real))
                elif _IMAGE_NAME.search(entry.name) or _is_image_without_suffix(entry):
                    yield prefix + entry.name, None
                else:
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


def detect_image_columns(columns: Sequence[str], sample: Sequence[Record], in_prompt: Collection[int]) -> list[int]:
    """The index of the column that holds images, if any. Refuses to guess between several, or when in doubt."""
    embedded, linked, doubtful = [], [], []
    for index, name in enumerate(columns):
        items = [item for record in sample for item in _items(record.cells[index])]
        named = _IMAGE_COLUMN.fullmatch(fold_name(name))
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
        raise ConfigError(f"several columns look like images: {quote_names(columns[i] for i in found)}; {_CHOOSE}")
    if doubtful and sample and not found:
        raise ConfigError(
            f"cannot tell whether there are images in {quote_names(columns[i] for i in doubtful)}; {_CHOOSE}"
        )
    return found


def is_image_name(text: str) -> bool:
    return _IMAGE_NAME.search(re.split("[?#]", text)[0] if _is_url(text) else text) is not None


def holds_bytes(cell: Any) -> bool:
    return any(isinstance(item, bytes) for item in _items(cell))


def images_in(cell: Any, column: str, folder: Path) -> Iterator[Image]:
    for item in _items(cell):
        if not isinstance(item, bytes | str):
            raise RequestError(f"the column {column!r} holds {item!r:.80}, which is not a path, a URL or an image")
        yield item if isinstance(item, bytes) else item.strip() if _is_url(item) else _locate(item, folder)


def _items(cell: Any) -> Iterator[Any]:
    """The values in a cell that are not blank, with lists flattened."""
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
        return _has_image_signature(item) or item.startswith(b"BM")
    return isinstance(item, str) and (item.startswith("data:image/") or is_image_name(item))


def _locate(text: str, folder: Path) -> Path:
    """The path as written, or else as Windows, macOS or a stray space would have meant it."""
    if size_and_mtime(path := folder / text):
        return path
    tidy = text.strip().replace("\\", "/")
    tidy = str(Path.home()) + tidy[1:] if tidy.startswith("~/") else tidy
    spellings = (folder / unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))
    return next(filter(size_and_mtime, spellings), path)


def _has_image_signature(content: bytes) -> bool:
    return _SIGNATURE.match(content) is not None
