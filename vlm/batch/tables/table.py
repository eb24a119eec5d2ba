"""The one form that every input takes once open, and helpers for its columns and cells."""

import base64
import datetime
import difflib
import json
import math
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vlm.batch.rows import shortened
from vlm.errors import ConfigError, VLMError


class Record(NamedTuple):
    """One row of the input."""

    cells: Sequence[Any]  # one for each column
    problem: str | None = None  # why the row cannot be run
    arrow: Any = None  # a Parquet row as it was read, to be written back with its types
    page: int | None = None  # of the row's document, in a row of the output
    omitted: tuple[int, ...] = ()  # the columns that the output leaves empty


@dataclass(frozen=True)
class Table:
    columns: list[str]
    records: Callable[[], Iterator[Record]]
    folder: Path  # what image paths are relative to
    delimiter: str | None = None  # of a CSV file
    arrow_schema: Any = None  # of a Parquet file
    length: int | None = None  # if it is known without reading the rows
    skipped: Counter[str] = field(default_factory=Counter)  # a folder's other files by suffix, once it is read
    kinds: Sequence[str] | None = None  # the columns' types, where there is no Arrow schema and not all are text
    lists_files: bool = False  # whether it stands for a folder or one file


def find_column(name: str, columns: Sequence[str], asked_by: str, hint: str = "") -> int:
    """The index of a column: by its exact name, or failing that, ignoring case and spacing."""
    if name in columns:
        return columns.index(name)
    alike = [index for index, column in enumerate(columns) if fold_name(column) == fold_name(name)]
    if len(alike) == 1:
        return alike[0]
    close = difflib.get_close_matches(name, columns, n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    raise ConfigError(f"{asked_by} names the column {name!r}{guess}, but the columns are {quote_names(columns)}{hint}")


def fold_name(name: str) -> str:
    """A column's name without differences of case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def quote_names(names: Iterable[str]) -> str:
    return ", ".join(repr(shortened(name)) for name in names)


def unique_names(names: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Number the repeats, and the names that are taken: name, name_2, name_3."""
    used = set(taken)
    reserved = used | set(names)
    result = []
    for name in names:
        unique, number = name, 1
        while unique in used or (unique != name and unique in reserved):
            number += 1
            unique = f"{name}_{number}"
        used.add(unique)
        result.append(unique)
    return result


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def as_json(cell: Any, binary: Callable[[bytes], str] = _base64) -> Any:
    """A cell as a JSON value. `binary` turns bytes into text."""
    if cell is None or isinstance(cell, str | int) or (isinstance(cell, float) and math.isfinite(cell)):
        return cell
    if isinstance(cell, bytes):
        return binary(cell)
    if isinstance(cell, dict):
        return {key: as_json(item, binary) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [as_json(item, binary) for item in cell]
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)


def as_text(cell: Any, binary: Callable[[bytes], str] = _base64) -> str:
    value = as_json(cell, binary)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def valid_unicode(text: str) -> str:
    """Escape the undecodable bytes in a file name or a cell."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def size_of(cell: Any) -> int:
    if isinstance(cell, str | bytes):
        return len(cell)
    if isinstance(cell, dict | list | tuple):
        return sum(map(size_of, cell.values() if isinstance(cell, dict) else cell))
    return 8


@contextmanager
def temporary_database(table: str) -> Iterator[sqlite3.Connection]:
    """A database with one table, for sorting and counting on disk so that memory stays flat."""
    # With no name, SQLite spills to a file that vanishes with the process, however that ends.
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute(f"CREATE TABLE {table} WITHOUT ROWID")
            yield database
    except sqlite3.OperationalError as error:
        raise VLMError(f"cannot use the temporary folder: {error}; set TMPDIR to one with room") from None
