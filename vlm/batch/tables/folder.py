"""A folder of images, as a table with one column."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vlm.batch.tables.scratch import scratch_database
from vlm.batch.tables.table import Record, Table
from vlm.errors import ConfigError

logger = logging.getLogger(__name__)

# Formats that cannot be decoded are here too: such a photo gets an error row, rather than going missing unnoticed.
_SUFFIXES = "jpe?g|jpe|jfif|a?png|webp|gif|avif|bmp|tiff?|p[pgbn]m|hei[cf]|jxl|jp2"
IMAGE_NAME = re.compile(rf"\.(?:{_SUFFIXES})\s*\Z", re.IGNORECASE)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\x00|MM\x00\*|....ftypavif", re.DOTALL)


def has_image_signature(content: bytes) -> bool:
    return _SIGNATURE.match(content) is not None


def open_folder(folder: Path) -> Table:
    if next(_walk(folder, Counter()), None) is None:
        raise ConfigError(f"there are no images in {folder} or its subfolders")
    reported = False

    def records() -> Iterator[Record]:
        nonlocal reported
        skipped: Counter[str] = Counter()
        with scratch_database("files (place BLOB, name BLOB, problem, PRIMARY KEY (place, name))") as database:
            found = ((_place(name), os.fsencode(name), problem) for name, problem in _walk(folder, skipped))
            database.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", found)
            if skipped and not reported:
                kinds = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common(5))
                logger.info("left out the files in %s that are not images: %s", folder, kinds)
            reported = True
            for name, problem in database.execute("SELECT name, problem FROM files ORDER BY place, name"):
                yield Record([os.fsdecode(name)], problem)

    return Table(["image"], records, folder)


def _place(name: str) -> bytes:
    """The order of a file manager: 2.jpg comes before 10.jpg."""
    return os.fsencode(re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.lower()).replace("/", "\0"))


def _walk(
    folder: Path, skipped: Counter[str], prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, str | None]]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                    continue
                if _is_folder(entry):
                    yield from _walk(Path(entry), skipped, f"{prefix}{entry.name}/", (*above, real))
                elif IMAGE_NAME.search(entry.name) or _is_unnamed_image(entry):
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


def _is_unnamed_image(entry: os.DirEntry[str]) -> bool:
    """Downloads often have no extension, or a number in its place."""
    try:
        if re.search(r"\.[A-Za-z]\w{0,7}\Z", entry.name) or not entry.is_file():
            return False
        with Path(entry).open("rb") as file:
            return has_image_signature(file.read(12))
    except OSError:
        return False
