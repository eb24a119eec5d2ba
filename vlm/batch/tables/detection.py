"""Finds a table's image column, and stops a job whose rows point to something that the model would not see."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from vlm.batch.rows import shortened
from vlm.batch.tables.images import is_base64, is_url, items_in, kind_of_cell, locate
from vlm.batch.tables.kinds import IMAGE_SUFFIXES
from vlm.batch.tables.table import Record, Table, fold_name, quote_names
from vlm.errors import ConfigError

logger = logging.getLogger(__name__)
_IMAGE_COLUMN = re.compile(r"(?:image|img|photo|picture)s? ?(?:url|path|file|file ?name|bytes)?s? ?\d*")
_FILE_COLUMN = re.compile(r"(?:.* )?(?:file|path|file ?name|file ?path|attachment|document|scan)s? ?\d*")
_OTHER_SUFFIXES = (
    "pdf|docx?|xlsx?|pptx?|od[tsp]|rtf|txt|md|html?|epub|eml|zip|svg|psd|eps|dcm|nii|npy|raw|dng|cr[23]|nef|arw"
    "|mp[34]|mov|avi|mkv|webm|wav|flac|m4a|ogg"
)
_FILE = re.compile(
    rf"[^\n]*\.(?:{_OTHER_SUFFIXES})\s*\Z"
    r"|\s*(?:s3|gs|az|hf|hdfs|s?ftp)://"
    rf"|\s*[\[{{(].*\.(?:{IMAGE_SUFFIXES}|{_OTHER_SUFFIXES})['\"]"  # a list or a struct of names, as text
    r"|JVBERi0",  # a PDF in base64
    re.IGNORECASE,
)
_LONGEST_PATH = 4096
_LONGEST_HASH = 64  # bytes beyond this are taken for a file's content
_CHOOSE = "name the image columns with --image-column, or give --no-images"


def detect_image_columns(table: Table, sample: Sequence[Record], in_prompt: Collection[int]) -> list[int]:
    """The index of the column that holds images, if any. Refuses to guess between several, or when in doubt."""
    columns = table.columns
    cells = [[item for record in sample for item in items_in(record.cells[index])] for index in range(len(columns))]
    embedded, encoded, linked, doubtful = [], [], [], []
    for index, (name, items) in enumerate(zip(columns, cells, strict=True)):
        named = _IMAGE_COLUMN.fullmatch(fold_name(name))
        likely = [item for item in items if (_is_image(item) and not is_base64(item)) or (named and is_url(item))]
        if any(isinstance(item, bytes) for item in likely):
            embedded.append(index)
        elif likely and (named or 2 * len(likely) >= len(items)):
            linked.append(index)
        elif any(_is_image(item) and is_base64(item) for item in items):
            encoded.append(index)
        elif index not in in_prompt and (named or likely or (items and all(map(is_url, items)))):
            doubtful.append(index)
    # Beside the images themselves, a column of file names only says where they came from.
    if encoded and not any(is_url(item) or _is_file(item, table.folder) for index in linked for item in cells[index]):
        linked = encoded
    found = embedded or linked or _document_columns(cells, in_prompt)
    if len(found) > 1:
        raise ConfigError(f"several columns look like images: {quote_names(columns[i] for i in found)}; {_CHOOSE}")
    if not found:
        doubtful += _late_images(table, sample, cells, in_prompt)
    if doubtful and sample and not found:
        raise ConfigError(
            f"cannot tell whether there are images in {quote_names(columns[i] for i in doubtful)}; {_CHOOSE}"
        )
    for index, (name, items) in enumerate(zip(columns, cells, strict=True)):
        if index not in found and (example := _file_among(items, name, table.folder)):
            unseen = f"the column {shortened(name)!r} holds files that the model would not see, such as {example}"
            if not found and index not in in_prompt:
                raise ConfigError(f"{unseen}. Only images, PDFs and videos can be sent: {_CHOOSE}")
            if not embedded:
                logger.warning("%s; --image-column sends images, PDFs and videos", unseen)
    return found


def _is_image(item: Any) -> bool:
    return kind_of_cell(item) in ("image", "tiff")


def _document_columns(cells: list[list[Any]], in_prompt: Collection[int]) -> list[int]:
    """The columns of PDFs and videos, with any images among them. Files that the table holds go before names."""
    found = [i for i, items in enumerate(cells) if items and i not in in_prompt and all(map(kind_of_cell, items))]
    return [i for i in found if any(isinstance(item, bytes) or is_base64(item) for item in cells[i])] or found


def _late_images(table: Table, sample: Sequence[Record], cells: list[list[Any]], skip: Collection[int]) -> list[int]:
    """The columns that are blank in the sample, and begin later with an image. Adds what they begin with to `cells`."""
    blank = {index for index, items in enumerate(cells) if not items and index not in skip}
    late = sorted(blank)
    for record in islice(table.records(), len(sample), None) if blank else ():
        for index in blank:
            cells[index] += items_in(record.cells[index])
        if not (blank := {index for index in blank if not cells[index]}):
            break
    return [i for i in late if any(_is_image(item) or is_url(item) for item in cells[i])]


def _file_among(items: Sequence[Any], column: str, folder: Path) -> str | None:
    """An example, if a column's cells are files or name them. One cell of free text that ends like a name does not."""
    named = _FILE_COLUMN.fullmatch(fold_name(column))
    files = []
    for item in items:
        if isinstance(item, bytes):
            if len(item) > _LONGEST_HASH:
                return f"{len(item):,} bytes that are no image"
        elif isinstance(item, str | dict):
            text = str(item)[:_LONGEST_PATH]
            like_a_path = named and re.fullmatch(r"[^\n]*\w\.[A-Za-z]\w{0,4}|\S*[/\\]\S+", text.strip())
            if like_a_path or _FILE.match(text) or _is_file(item, folder):
                files.append(text)
    if not files or not (named or 2 * len(files) >= len(items)):
        return None
    # Among files that could be sent, the one that cannot is the cause.
    return repr(shortened(next((file for file in files if not kind_of_cell(file)), files[0])))


def _is_file(item: Any, folder: Path) -> bool:
    # Path.is_file raises for a long name.
    return isinstance(item, str) and len(item) < _LONGEST_PATH and os.path.isfile(locate(item, folder))  # noqa: PTH113
