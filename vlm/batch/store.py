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
_HEADER_START = f'{{"format":"{FORMAT}",'.encode()


class Result(msgspec.Struct):
    id: str
    digest: str
    status: int
    body: dict[str, Any]


class WrittenOutput(msgspec.Struct):
    output_sha256: str


class Journal:
    """An append-only JSONL file of a job's settings and results. It is locked until closed, or its process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer = _open_locked(path)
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
        """The settings in the header, or None if the journal has no whole header yet."""
        self._reader.seek(0)
        line = self._reader.readline()
        if not line.endswith(b"\n") and _HEADER_START.startswith(line[: len(_HEADER_START)]):
            return None
        header = _json_or_none(line)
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
        """Discard every record, and write a new header."""
        self._truncate(0)
        self._append({"format": FORMAT, "format_version": FORMAT_VERSION, "settings": settings})
        self.sync()
        self.read_settings()

    def new_records(self) -> Iterator[tuple[int, Result | WrittenOutput]]:
        """The records added since the last call, each with its offset. An incomplete last line is truncated."""
        with self.path.open("rb") as lines:
            lines.seek(self._scanned)
            for line in lines:
                offset = self._scanned
                if not line.endswith(b"\n"):
                    self._truncate(offset)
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

    def _truncate(self, size: int) -> None:
        os.ftruncate(self._writer, size)
        self._reader.close()  # its buffer holds the old content
        self._reader = self.path.open("rb")

    def _append(self, record: Mapping[str, Any]) -> None:
        """Write one line, unbuffered, so that it survives a kill of this process."""
        data = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        end = os.lseek(self._writer, 0, os.SEEK_END)
        try:
            while data:
                data = data[os.write(self._writer, data) :]
        except OSError:
            os.ftruncate(self._writer, end)  # or the next record would be appended to half a line
            raise


def journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.journal")


def _open_locked(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise ConfigError(f"another job is writing {path}; wait for it, or name another output") from None
        if os.fstat(descriptor).st_nlink:  # else the lock's last holder removed the empty file meanwhile
            return descriptor
        os.close(descriptor)


def _json_or_none(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _record(line: bytes) -> Result | WrittenOutput | None:
    fields = _json_or_none(line)
    if not isinstance(fields, dict):
        return None
    try:
        return msgspec.convert(fields, WrittenOutput) if "output_sha256" in fields else msgspec.convert(fields, Result)
    except msgspec.ValidationError:
        return None


class IndexEntry(NamedTuple):
    offset: int
    ok: bool


class Index:
    """Finds a row's result in the journal, for one thread at a time. It is on disk, so memory stays flat."""

    def __init__(self, journal: Journal) -> None:
        self.outputs: set[str] = set()
        """The SHA-256 of each output that the job has written."""
        self.has_reasoning = False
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
        self.has_reasoning = False

    def update(self) -> None:
        """Add the journal's new records."""
        for offset, record in self._journal.new_records():
            if isinstance(record, Result):
                entry = (_key(record.id), record.digest, offset, record.status == 200)
                self._db.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", entry)
                self.has_reasoning = self.has_reasoning or bool(Outcome(record.status, record.body).reasoning)
            else:
                self.outputs.add(record.output_sha256)

    def match(self, rows: Iterable[Row]) -> Iterator[tuple[Row, IndexEntry | Literal["duplicate"] | None]]:
        """Each row with its entry: None if it has no result, "duplicate" if an earlier row has its id."""
        self._db.execute("DELETE FROM seen")
        for row in rows:
            key = _key(row.id)
            if not self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount:
                yield row, "duplicate"
                continue
            query = "SELECT offset, ok FROM results WHERE id = ? AND digest = ?"
            found = self._db.execute(query, (key, row.digest)).fetchone()
            yield row, found and IndexEntry(*found)

    def answered(self) -> int:
        """How many ids have an answer."""
        return self._db.execute("SELECT count(DISTINCT id) FROM results WHERE ok").fetchone()[0]

    def removed(self) -> int:
        """How many answered ids were missing from the rows of the last `match`."""
        query = "SELECT count(DISTINCT id) FROM results WHERE ok AND id NOT IN (SELECT id FROM seen)"
        return self._db.execute(query).fetchone()[0]


def _key(row_id: str) -> bytes:
    """A digest in place of the id, which may be long or not valid Unicode."""
    return bytes.fromhex(digest_of(row_id))


def checked_output(source: Source) -> Path:
    """The output's real path. Refuses one that is no regular file, or that would replace an input."""
    given = source.output
    if given.exists() and not given.is_file():
        raise ConfigError(f"the output {given} must be a regular file, not a folder, a pipe or a device")
    output = given.resolve()
    if not output.parent.is_dir():
        raise ConfigError(f"the folder of the output, {output.parent}, does not exist")
    for written in filter(Path.exists, (output, journal_path(output), _partial_path(output))):
        if any(path.exists() and path.samefile(written) for path in source.inputs):
            raise ConfigError(f"{written} is the input; name another output")
    return output


def sha256_of(path: Path) -> str | None:
    """The file's hash, or None if it is missing or empty, and so safe to replace."""
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def begins_with(path: Path, beginning: Path) -> bool:
    with path.open("rb") as whole, beginning.open("rb") as part:
        return all(whole.read(len(block)) == block for block in iter(lambda: part.read(2**20), b""))


@contextmanager
def partial_file(output: Path) -> Iterator[Path]:
    """A temporary path beside the output, to write and then `publish`."""
    partial = _partial_path(output)
    partial.unlink(missing_ok=True)
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def publish(partial: Path, output: Path) -> None:
    """Replace the output atomically and durably, unless it already has this content."""
    if output.exists():
        if partial.stat().st_size == output.stat().st_size and begins_with(partial, output):
            return
        shutil.copymode(output, partial)
    _sync(partial)
    partial.replace(output)
    _sync(output.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial_path(output: Path) -> Path:
    # Always the same name, so that the next run clears away what a killed one left.
    return output.with_name(f".{output.stem}.partial{output.suffix}")
