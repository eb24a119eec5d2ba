"""What every kind of input looks like once it is open."""

import difflib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vlm.errors import ConfigError


class Record(NamedTuple):
    cells: Sequence[Any]  # one for each column
    problem: str | None = None  # why the row cannot be run
    arrow: Any = None  # a Parquet row as it was read, to be written back with its types


@dataclass(frozen=True)
class Table:
    columns: list[str]
    records: Callable[[], Iterator[Record]]
    folder: Path  # what image paths are relative to
    delimiter: str | None = None  # of a CSV file
    arrow_schema: Any = None  # of a Parquet file
    length: int | None = None  # if it is known without reading the rows


def find_column(name: str, columns: Sequence[str], asked_by: str, hint: str = "") -> int:
    """The exact name wins. Failing that, case and spacing do not matter."""
    if name in columns:
        return columns.index(name)
    alike = [index for index, column in enumerate(columns) if folded(column) == folded(name)]
    if len(alike) == 1:
        return alike[0]
    close = difflib.get_close_matches(name, columns, n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    raise ConfigError(f"{asked_by} names the column {name!r}{guess}, but the columns are {listed(columns)}{hint}")


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def distinct(names: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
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
