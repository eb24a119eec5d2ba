"""Asks MMMU's questions as a batch job, and writes the run's folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vlm.batch.rows import ROWS_VERSION, Body, Outcome, Row, digest_of
from vlm.evals.dataset import Dataset, Item
from vlm.evals.job import REPORT_FILE, TimedBackend, ask, to_records, write_json
from vlm.evals.prompts import find_protocol, message_content
from vlm.evals.report import make_report, predictions
from vlm.evals.results import RESULTS_FILE, Run, load_run, write_run

_TEMPERATURE = 0
_PREDICTIONS = "predictions.json"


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
    backend: TimedBackend,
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


class _QuestionSource:
    """The batch job's source: a row for each question, and results.jsonl as the output."""

    skipped = 0

    def __init__(
        self, dataset: Dataset, options: EvalOptions, folder: Path, backend: TimedBackend, model_settings: Body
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
