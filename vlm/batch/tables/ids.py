"""How a table's rows are known from run to run."""

import hashlib
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property

from vlm.batch.rows import digest_of
from vlm.batch.tables.table import Record, Table, as_json, as_text, fold_name, temporary_database, valid_unicode


class RowIds:
    """Ids that hold when other rows come, go or move.

    A row is known by its id column. If that is empty, or shared with a different row, it is known by its cells.
    """

    def __init__(self, table: Table, id_column: int | None) -> None:
        self._table = table
        self._id_column = id_column

    def __iter__(self) -> Iterator[tuple[str, str, Record]]:
        """Each row's id, the digest of its cells, and the row."""
        count = "INSERT INTO seen VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET copies = copies + 1 RETURNING copies"
        with temporary_database("seen (name TEXT PRIMARY KEY, copies)") as database:
            for record in self._table.records():
                digest, given = self._digest(record), self._given(record)
                name = f"id:{given}" if given and self._is_unambiguous(given) else f"row:{digest}"
                # Equal rows can stand in for each other, so it does not matter which of them gets which number.
                [(copy,)] = database.execute(count, (name,))
                yield name if copy == 1 else f"{copy}:{name}", digest, record

    def _digest(self, record: Record) -> str:
        """A digest of the cells. Neither the order of the columns nor a new, empty one changes it."""
        cells = zip(self._table.columns, record.cells, strict=True)
        return digest_of(sorted((name, as_json(cell, _sha256)) for name, cell in cells if cell not in ("", None)))

    def _given(self, record: Record) -> str:
        return "" if self._id_column is None else valid_unicode(as_text(record.cells[self._id_column], _sha256))

    def _is_unambiguous(self, given: str) -> bool:
        return not self._ids.execute("SELECT 1 FROM ids WHERE id = ? AND digest IS NULL", (given,)).fetchall()

    @cached_property
    def _ids(self) -> sqlite3.Connection:
        """A table of the given ids. The digest is NULL where different rows share one."""
        note = "INSERT INTO ids VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET digest = NULL WHERE digest != ?"
        with ExitStack() as stack:
            database = stack.enter_context(temporary_database("ids (id TEXT PRIMARY KEY, digest)"))
            for record in self._table.records():
                digest = self._digest(record)
                database.execute(note, (self._given(record), digest, digest))
            weakref.finalize(self, stack.pop_all().close)
        return database


def detect_id_column(columns: list[str]) -> int | None:
    found = [index for index, name in enumerate(columns) if fold_name(name) in ("id", "custom id")]
    return found[0] if len(found) == 1 else None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
