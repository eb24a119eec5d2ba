"""What every evaluation shares as a batch job: asking, timing the replies, and writing its folder's files."""

import json
import logging
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Self

from vlm.batch.job import run_job
from vlm.batch.rows import CHAT, Backend, Body, Outcome, Row, Source, VersionedBackend
from vlm.errors import ConfigError, VLMError
from vlm.evals.results import Q, Record

REPORT_FILE = "report.json"
# Keys in the journal, so they cannot change.
_METADATA_KEY, _SESSION_KEY = "vlm_eval", "sitting"

logger = logging.getLogger("vlm")


def ask(
    source: Source, backend: Backend, derived: Sequence[str], *, seed: int, retry_failed: bool, overwrite: bool
) -> None:
    """Run the job. `derived` names the files beside its output that the caller makes from it."""
    folder = source.output.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot use the output folder {folder}: {error.strerror}") from None
    logger.info("%d questions; the replies go to %s", source.count(), folder)
    summary = run_job(
        source,
        backend,
        seed=seed,
        retry_failed=retry_failed,
        overwrite=overwrite,
        derived=[folder / name for name in derived] if overwrite else (),
    )
    if reused := summary.total - summary.answered:
        logger.warning(
            "%d of %d replies are from an earlier run in %s. To measure another layout or server, name a new --output",
            *(reused, summary.total, folder),
        )
    if summary.removed:
        logger.info("%d earlier replies are outside this selection; they return when it is widened", summary.removed)


class TimedBackend:
    """Adds the time taken and the session's settings to each outcome, so that the journal keeps them too."""

    def __init__(self, backend: Backend, session_settings: Mapping[str, Any], concurrency: int | None = None) -> None:
        """`session_settings` are those that may change when a run is resumed, such as the layout."""
        self._backend = backend
        self._session_settings = dict(session_settings)
        self._concurrency = concurrency
        self._loaded = ExitStack()
        self._counted_until = 0.0
        self.known_identity: Mapping[str, Any] = {}

    def identity(self) -> Mapping[str, Any]:
        self.known_identity = self._backend.identity()
        return self.known_identity

    def use_version_1_replies(self) -> None:
        if isinstance(self._backend, VersionedBackend):
            self._backend.use_version_1_replies()

    def __enter__(self) -> Self:
        if isinstance(self._backend, AbstractContextManager):
            self._loaded.enter_context(self._backend)
        return self

    def __exit__(self, *_: object) -> None:
        self._loaded.close()

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        async with self._backend.session():
            self._counted_until = time.perf_counter()
            yield

    @property
    def concurrency(self) -> int:
        return self._concurrency or self._backend.concurrency

    async def answer(self, body: Body, endpoint: str = CHAT) -> Outcome:
        outcome = await self._backend.answer(body, endpoint)
        # The time since the last reply, not the latency: requests overlap, and the shares must add up to wall time.
        now = time.perf_counter()
        seconds, self._counted_until = now - self._counted_until, now
        metadata = {
            "seconds": round(seconds, 6),
            _SESSION_KEY: self._session_settings | {"concurrency": self.concurrency},
        }
        return Outcome(outcome.status, outcome.body | {_METADATA_KEY: metadata})


def to_records(results: Iterator[tuple[Row, Outcome]]) -> tuple[list[Record], list[Body]]:
    """A record for each row, whose payload is its question, and the settings of the sessions that answered them."""
    records, sessions = [], []
    for row, outcome in results:
        metadata = outcome.body.get(_METADATA_KEY, {})
        records.append(_record(row.payload, outcome, metadata.get("seconds")))
        if metadata and metadata[_SESSION_KEY] not in sessions:
            sessions.append(metadata[_SESSION_KEY])
    return records, sessions


def _record(question: Q, outcome: Outcome, seconds: float | None) -> Record[Q]:
    if not outcome.ok or (reply := outcome.text) is None:
        return Record(question, None, error=outcome.error or "the server's reply has no message", seconds=seconds)
    usage = outcome.body.get("usage") or {}
    tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
    return Record(question, reply, None, outcome.body["choices"][0].get("finish_reason"), *tokens, seconds=seconds)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write, which then replaces `path` atomically."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise VLMError(f"cannot write {path}: {error.strerror}") from None
