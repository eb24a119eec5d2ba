"""A job's stored state: a JSONL file that only grows. docs/batch.md describes the format."""

import fcntl
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from vlm.batch.rows import Outcome, Row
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


def journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.journal")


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
