"""The output table as CSV or JSONL."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from vlm.batch.tables.cells import as_json, as_text

# Some spreadsheets trim a cell before they look at it, and some take full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+(?:[eE][+-]?[0-9]+)?")
_LONGEST_BINARY = 64  # a hash or a UUID is written out, and an image is not
# JSON allows these in a string, but many readers end a line at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


def write_csv(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]], delimiter: str) -> None:
    # Without the byte order mark, Excel takes UTF-8 for the system's code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows([_inert(as_text(cell, _brief)) for cell in row] for row in chain([names], rows))


def write_jsonl(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for row in rows:
            line = json.dumps(dict(zip(names, as_json(row), strict=True)), ensure_ascii=False)
            file.write(_LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n")


def _inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and (len(text) > 64 or not _NUMBER.fullmatch(text)) else text


def _brief(content: bytes) -> str:
    return as_text(content) if len(content) <= _LONGEST_BINARY else f"<{len(content)} bytes>"
