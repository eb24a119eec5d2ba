"""Finds a row's result in the journal. It lives in a temporary file, so memory does not grow with the job."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from vlm.batch.rows import Row, digest_of
from vlm.batch.store import Journal, Result


class Found(NamedTuple):
    offset: int
    ok: bool


class Index:
    """For one thread at a time."""

    def __init__(self, journal: Journal) -> None:
        self.outputs: set[str] = set()
        """The SHA-256 of each output that the job has written."""
        self._journal = journal
        # An empty name asks for a file that SQLite unlinks at once.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE results (id, digest, offset, ok, PRIMARY KEY (id, digest)) WITHOUT ROWID;
            CREATE TABLE seen (id PRIMARY KEY) WITHOUT ROWID;
            """
        )

    def close(self) -> None:
        self._db.close()

    def clear(self) -> None:
        self._db.execute("DELETE FROM results")

    def catch_up(self) -> None:
        for offset, record in self._journal.new_records():
            if isinstance(record, Result):
                entry = (_key(record.id), record.digest, offset, record.status == 200)
                self._db.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", entry)
            else:
                self.outputs.add(record.output_sha256)

    def match(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Found | Literal["duplicate"] | None]]:
        self._db.execute("DELETE FROM seen")
        for row in rows:
            key = _key(row.id)
            if not self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount:
                yield row, "duplicate"
                continue
            query = "SELECT offset, ok FROM results WHERE id = ? AND digest = ?"
            found = self._db.execute(query, (key, row.digest)).fetchone()
            yield row, found and Found(*found)

    def answered(self) -> int:
        """How many ids have an answer."""
        return self._db.execute("SELECT count(DISTINCT id) FROM results WHERE ok").fetchone()[0]

    def removed(self) -> int:
        """How many of those the last `match` did not meet."""
        query = "SELECT count(DISTINCT id) FROM results WHERE ok AND id NOT IN (SELECT id FROM seen)"
        return self._db.execute(query).fetchone()[0]


def _key(row_id: str) -> bytes:
    """An id may be long, or not valid Unicode."""
    return bytes.fromhex(digest_of(row_id))
