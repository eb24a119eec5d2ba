"""Runs an evaluation as a batch job, and writes its folder."""

import json
import logging
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from vlm.batch.job import run_job
from vlm.batch.rows import CHAT, ROWS_VERSION, Backend, Body, Outcome, Row, Source, VersionedBackend, digest_of
from vlm.errors import ConfigError, VLMError
from vlm.evals.dataset import Dataset, Item
from vlm.evals.prompts import find_protocol, message_content
from vlm.evals.report import make_report, predictions
from vlm.evals.results import RESULTS_FILE, Q, Record, Run, load_run, write_run

_TEMPERATURE = 0
REPORT_FILE, _PREDICTIONS = "report.json", "predictions.json"
# Keys in the journal, so they cannot change.
_METADATA_KEY, _SESSION_KEY = "vlm_eval", "sitting"

logger = logging.getLogger("vlm")


@dataclass(frozen=True)
class EvalOptions:
    """The protocol, and what the user replaces of it."""

    protocol: str = "official"
    template: str | None = None
    max_tokens: int | None = None
    repeated_images: str = "every"


def evaluate(
    dataset: Dataset,
    options: EvalOptions,
    backend: "TimedBackend",
    folder: Path,
    model_settings: dict[str, Any],
    *,
    seed: int,
    retry_failed: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Ask the questions that have no reply in `folder`, and return the report, which lists `model_settings` too."""
    source = _QuestionSource(dataset, options, folder, backend, model_settings | {"seed": seed})
    ask(source, backend, (REPORT_FILE, _PREDICTIONS), seed=seed, retry_failed=retry_failed, overwrite=overwrite)
    saved = load_run(source.output, dataset.selection.benchmark)
    report = make_report(saved, seed=seed)
    write_json(folder / REPORT_FILE, report)
    write_json(folder / _PREDICTIONS, predictions(saved))
    return report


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


class _QuestionSource:
    """The batch job's source: a row for each question, and results.jsonl as the output."""

    skipped = 0

    def __init__(
        self, dataset: Dataset, options: EvalOptions, folder: Path, backend: "TimedBackend", model_settings: Body
    ) -> None:
        self._dataset, self._options, self._backend = dataset, options, backend
        self._model_settings = model_settings  # only reported: the job checks the model and seed itself when it resumes
        protocol = find_protocol(dataset.selection.benchmark, options.protocol)
        self._choice_template = options.template or protocol.choice_template
        self._open_template = options.template or protocol.open_template
        self._max_tokens = options.max_tokens or protocol.max_tokens
        self.output = folder / RESULTS_FILE
        self.inputs = dataset.files

    @property
    def settings(self) -> dict[str, Any]:
        selection = self._dataset.selection
        return {
            "benchmark": selection.benchmark,
            **({"variant": selection.variant} if selection.variant else {}),
            "protocol": self._options.protocol,
            "split": selection.split,
            "prompt": {"multiple-choice": self._choice_template, "open": self._open_template},
            "max_tokens": self._max_tokens,
            "temperature": _TEMPERATURE,
            "repeated_images": self._options.repeated_images,
            ROWS_VERSION: 2,
        }

    def use_version_1_rows(self, settings: Body, stored: Body) -> Body:
        """The questions are the same. The version only tells the job which release began the run."""
        return settings

    def count(self) -> int:
        return len(self._dataset.questions)

    def rows(self) -> Iterator[Row]:
        for item in self._dataset.items():
            # Without the answer, so that a corrected answer key costs no new replies.
            digest = digest_of(item.text, item.question.options, list(item.images), *item.images.values())
            size = sum(map(len, item.images.values()))
            yield Row(item.question.id, digest, partial(self._body, item), item.question, size=size)

    def write(self, results: Iterator[tuple[Row, Outcome]], path: Path) -> None:
        records, sessions = to_records(results)
        selection = self._dataset.selection
        settings = self._model_settings | {"model_identity": dict(self._backend.known_identity)} | self.settings
        settings |= {"data": self._dataset.origin, "subjects": selection.subjects or "all"}
        settings |= {"limit": selection.limit or "none", "answered_with": sessions}
        del settings[ROWS_VERSION]
        write_run(Run(settings, records), path)

    def _body(self, item: Item) -> Body:
        template = self._choice_template if item.question.options else self._open_template
        content = message_content(item, template, repeat_images=self._options.repeated_images == "every")
        messages = [{"role": "user", "content": content}]
        return {"messages": messages, "temperature": _TEMPERATURE, "max_tokens": self._max_tokens}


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
