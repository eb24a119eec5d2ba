"""The finished file, which appears whole or not at all, and replaces only what the job itself wrote."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlm.batch.rows import Source
from vlm.batch.store import journal_path
from vlm.errors import ConfigError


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
