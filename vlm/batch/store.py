"""A job's files: the journal of results, a temporary index of it, and the output. See docs/batch.md for the format."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec

from vlm.batch.rows import Outcome, Row, Source, digest_of
from vlm.errors import ConfigError

FORMAT = "vlm-batch-journal"
FORMAT_VERSION = 1
_OPENING = f'{{"format":"{FORMAT}",'.encode()


class Result(msgspec.Struct):
    id: str
    digest: str
    status: int
    body: dict[str, Any]


class Written(msgspec.Struct):
    output_sha256: str


class Journal:
    """Holds a lock until it is closed, or its process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer = _locked(path)
        self._reader = path.open("rb")
        self._scanned = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not os.fstat(self._writer).st_size:
            self.path.unlink(missing_ok=True)
        self._reader.close()
        os.close(self._writer)

    def read_settings(self) -> dict[str, Any] | None:
        """Those of the job that began this journal, or None if none has."""
        self._reader.seek(0)
        line = self._reader.readline()
        if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
            return None
        header = _decoded(line)
        if isinstance(header, dict) and header.get("format") == FORMAT:
            if isinstance(version := header.get("format_version"), int) and version > FORMAT_VERSION:
                raise ConfigError(
                    f"{self.path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                    "upgrade vlm"
                )
            if version == FORMAT_VERSION and isinstance(header.get("settings"), dict):
                self._scanned = len(line)
                return header["settings"]
        raise ConfigError(f"{self.path} is not the journal of a vlm job; move it away, or name another output")

    def restart(self, settings: Mapping[str, Any]) -> None:
        self._cut(0)
        self._append({"format": FORMAT, "format_version": FORMAT_VERSION, "settings": settings})
        self.sync()
        self.read_settings()

    def new_records(self) -> Iterator[tuple[int, Result | Written]]:
        """Those not yet seen, each with its offset. A torn last line is cut off."""
        with self.path.open("rb") as lines:
            lines.seek(self._scanned)
            for line in lines:
                offset = self._scanned
                if not line.endswith(b"\n"):
                    self._cut(offset)
                    return
                self._scanned += len(line)
                if record := _record(line):
                    yield offset, record
                else:
                    logging.getLogger("vlm").warning("Skipping a damaged line at byte %d of %s", offset, self.path)

    def outcome_at(self, offset: int) -> Outcome:
        self._reader.seek(offset)
        result = json.loads(self._reader.readline())
        return Outcome(result["status"], result["body"])

    def add_result(self, row: Row, outcome: Outcome) -> None:
        self._append({"id": row.id, "digest": row.digest, "status": outcome.status, "body": outcome.body})

    def add_output(self, sha256: str) -> None:
        self._append({"output_sha256": sha256})
        self.sync()

    def sync(self) -> None:
        os.fsync(self._writer)

    def _cut(self, size: int) -> None:
        os.ftruncate(self._writer, size)
        self._reader.close()  # its buffer holds the old content
        self._reader = self.path.open("rb")

    def _append(self, record: Mapping[str, Any]) -> None:
        """Unbuffered, so that the line survives the death of this process."""
        data = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        end = os.lseek(self._writer, 0, os.SEEK_END)
        try:
            while data:
                data = data[os.write(self._writer, data) :]
        except OSError:
            os.ftruncate(self._writer, end)  # or the next line would join this one's remains
            raise


def journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.journal")


def _locked(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise ConfigError(f"another job is writing {path}; wait for it, or name another output") from None
        if os.fstat(descriptor).st_nlink:  # the last holder removes a journal that it left empty
            return descriptor
        os.close(descriptor)


def _decoded(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _record(line: bytes) -> Result | Written | None:
    fields = _decoded(line)
    if not isinstance(fields, dict):
        return None
    try:
        return msgspec.convert(fields, Written) if "output_sha256" in fields else msgspec.convert(fields, Result)
    except msgspec.ValidationError:
        return None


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


def checked_output(source: Source) -> Path:
    given = source.output
    if given.exists() and not given.is_file():
        raise ConfigError(f"the output {given} must be a regular file, not a folder, a pipe or a device")
    output = given.resolve()
    if not output.parent.is_dir():
        raise ConfigError(f"the folder of the output, {output.parent}, does not exist")
    for written in filter(Path.exists, (output, journal_path(output), _draft_path(output))):
        if any(path.exists() and path.samefile(written) for path in source.inputs):
            raise ConfigError(f"{written} is the input; name another output")
    return output


def sha256_of(path: Path) -> str | None:
    """None where there is nothing to lose: no file, or an empty one."""
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def begins_with(path: Path, beginning: Path) -> bool:
    with path.open("rb") as whole, beginning.open("rb") as part:
        return all(whole.read(len(block)) == block for block in iter(lambda: part.read(2**20), b""))


@contextmanager
def draft_of(output: Path) -> Iterator[Path]:
    draft = _draft_path(output)
    draft.unlink(missing_ok=True)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, output: Path) -> None:
    if output.exists():
        if draft.stat().st_size == output.stat().st_size and begins_with(draft, output):
            return
        shutil.copymode(output, draft)
    _sync(draft)
    draft.replace(output)
    _sync(output.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _draft_path(output: Path) -> Path:
    """Always the same name, so that the next run clears away what a killed one left."""
    return output.with_name(f".{output.stem}.partial{output.suffix}")
