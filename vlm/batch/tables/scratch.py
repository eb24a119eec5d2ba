"""Sorting and counting on disk, so that memory does not grow with the rows."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from vlm.errors import VLMError


@contextmanager
def scratch_database(table: str) -> Iterator[sqlite3.Connection]:
    # With no name, SQLite spills to a file that vanishes with the process, however that ends.
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute(f"CREATE TABLE {table} WITHOUT ROWID")
            yield database
    except sqlite3.OperationalError as error:
        raise VLMError(f"cannot use the temporary folder: {error}; set TMPDIR to one with room") from None
