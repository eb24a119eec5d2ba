"""A folder of images, PDFs or videos, as a table with one column."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from vlm.batch.tables.kinds import kind_by_name, kind_of_file
from vlm.batch.tables.table import Record, Table, temporary_database
from vlm.errors import ConfigError

logger = logging.getLogger(__name__)
FILE_TYPES = ("image", "pdf", "video")
_COLUMN = "image"
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


class _Entry(NamedTuple):
    name: str  # the path within the folder
    type: str | None  # one of FILE_TYPES
    problem: str | None = None  # why a subfolder cannot be listed


def open_file(path: Path) -> Table:
    """One file, as if it were alone in its folder."""
    return Table([_COLUMN], lambda: iter([Record([path.name])]), path.parent, lists_files=True)


def open_folder(folder: Path, own_files: Collection[Path], file_types: Collection[str] | None) -> Table:
    """The files in a folder and its subfolders. The job's `own_files` may be there too."""
    own = {path.parent.resolve() / path.name for path in own_files}
    types = _choose_types(folder, file_types)
    reported: Counter[str] = Counter()

    def records() -> Iterator[Record]:
        skipped: Counter[str] = Counter()
        offered = set(types)
        with temporary_database("files (sort_key BLOB, name BLOB, problem, PRIMARY KEY (sort_key, name))") as database:
            for name, file_type, problem in _walk(folder, own):
                if problem or file_type in types:
                    entry = (_sort_key(name), os.fsencode(name), problem)
                    database.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", entry)
                    continue
                suffix = Path(name).suffix.lower()
                skipped[suffix if suffix and (suffix in skipped or len(skipped) < 100) else "other"] += 1
                if file_type:
                    offered.add(file_type)
            if skipped and not reported:
                reported.update(skipped)
                _warn_of_skipped(folder, skipped, types, offered)
            for name, problem in database.execute("SELECT name, problem FROM files ORDER BY sort_key, name"):
                yield Record([os.fsdecode(name)], problem)

    return Table([_COLUMN], records, folder, skipped=reported, lists_files=True)


def _choose_types(folder: Path, given: Collection[str] | None) -> set[str]:
    """By default a folder with images has rows for those alone, as it had before PDFs and videos could be read."""
    if given is not None and not (given and all(name in FILE_TYPES for name in given)):
        raise ConfigError(f"--file-types takes one or more of {', '.join(FILE_TYPES)}, not {given!r}")
    found = set()
    for _, file_type, problem in _walk(folder):
        if problem or file_type in (given or FILE_TYPES):
            if given or file_type == "image":
                return set(given or ["image"])
            found.add(file_type or "image")
    if not found:
        raise ConfigError(f"there are no {_in_words(given or FILE_TYPES)} in {folder} or its subfolders")
    return found


def _warn_of_skipped(folder: Path, skipped: Counter[str], types: set[str], offered: set[str]) -> None:
    flag = "" if offered == types else f"without --file-types {' '.join(sorted(offered))}, "
    suffixes = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common(5))
    logger.warning(
        "%sleft out %d files in %s that are not %s: %s", flag, skipped.total(), folder, _in_words(types), suffixes
    )


def _in_words(types: Collection[str]) -> str:
    return " or ".join("PDFs" if name == "pdf" else f"{name}s" for name in sorted(types))


def _sort_key(name: str) -> bytes:
    """The order of a file manager: 2.jpg comes before 10.jpg."""
    return os.fsencode(re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.lower()).replace("/", "\0"))


def _walk(folder: Path, own: Collection[Path] = (), prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[_Entry]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                    continue
                if _is_folder(entry):
                    yield from _walk(Path(entry), own, f"{prefix}{entry.name}/", (*above, real))
                elif (file_type := _type_of(entry)) or real / entry.name not in own:
                    yield _Entry(prefix + entry.name, file_type)
    except OSError as error:
        if not prefix:
            raise
        yield _Entry(prefix, None, f"cannot list the folder: {error.strerror}")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _type_of(entry: os.DirEntry[str]) -> str | None:
    """Only a file with no extension, or a number for one as downloads often have, is known by its first bytes."""
    kind = kind_by_name(entry.name) if re.search(r"\.[A-Za-z]\w{0,7}\Z", entry.name) else kind_of_file(Path(entry))
    return "image" if kind == "tiff" else kind
