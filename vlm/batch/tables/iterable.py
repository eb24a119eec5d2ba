"""Rows from Python, as a table. A job reads its rows several times, so they are first copied to a temporary file."""

import io
import math
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from vlm.batch.rows import NO_ROWS
from vlm.batch.tables.table import Record, Table, as_json
from vlm.errors import ConfigError, RequestError, VLMError
from vlm.media.images import LazyImage

_KINDS = {bool: "boolean", int: "integer", float: "number", bytes: "binary"}
_PANDAS_BLANKS = ("NAType", "NaTType")  # beside NaN


def open_iterable(rows: Iterable[Any]) -> Table:
    """The columns are the keys of all the dicts, in the order in which they first appear."""
    # It has no name, so nobody else can write what is unpickled, and it vanishes with the process.
    spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    kinds: dict[str, set[str]] = {}
    length = 0

    def records() -> Iterator[Record]:
        offset = 0
        for _ in range(length):
            spool.seek(offset)  # another pass may have moved it
            cells, problem = pickle.load(spool)
            offset = spool.tell()
            yield Record([cells.get(name) for name in kinds], problem)

    weakref.finalize(records, spool.close)
    for length, row in enumerate(rows, start=1):
        if not (isinstance(row, Mapping) and all(isinstance(name, str) for name in row)):
            raise ConfigError(f"row {length} must be a dict from column names to cells, not {row!r:.80}")
        cells, problem = _plain_row(row)
        for name, cell in cells.items():
            kinds.setdefault(name, set()).update(() if cell is None else [_kind(cell)])
        try:
            pickle.dump((cells, problem), spool)
        except OSError as error:
            raise VLMError(f"cannot use the temporary folder: {error}; set TMPDIR to one with room") from None
    if not kinds:
        raise ConfigError(NO_ROWS)
    return Table(list(kinds), records, Path.cwd(), length=length, kinds=list(map(_column_kind, kinds.values())))


def _plain_row(row: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    cells, problem = dict.fromkeys(row), None
    for name, cell in row.items():
        try:
            cells[name] = _plain(cell)
        except RequestError as error:
            problem = f"the column {name!r}: {error.cause}"
    return cells, problem


def _plain(cell: Any) -> Any:
    """A cell as JSON values and bytes, which read the same in every run."""
    if isinstance(cell, Image.Image) or (hasattr(cell, "__array_interface__") and cell.ndim > 1):
        LazyImage(cell, "cell").decode().save(png := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
        return png.getvalue()
    if hasattr(cell, "__array_interface__"):
        return _plain(cell.tolist())
    if isinstance(cell, bytes | bytearray | memoryview):
        return bytes(cell)
    if isinstance(cell, io.BytesIO):
        return cell.getvalue()
    if isinstance(cell, io.IOBase):
        raise RequestError("it holds an open file; give the file's path or its bytes")
    if isinstance(cell, os.PathLike):
        return os.fsdecode(cell)
    if isinstance(cell, Mapping):
        return {str(key): _plain(item) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if (isinstance(cell, float) and math.isnan(cell)) or type(cell).__name__ in _PANDAS_BLANKS:
        return None
    return cell if isinstance(cell, float) else as_json(cell)


def _kind(cell: Any) -> str:
    """The type of the Parquet column that holds the cell exactly, even beside floats."""
    return "string" if type(cell) is int and abs(cell) > 2**53 else _KINDS.get(type(cell), "string")


def _column_kind(kinds: set[str]) -> str:
    return "number" if kinds == {"integer", "number"} else min(kinds) if len(kinds) == 1 else "string"
