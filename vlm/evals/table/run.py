"""Asks a table's questions as a batch job, and gives a saved run the answers of a corrected table."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from vlm.batch.rows import ROWS_VERSION, Outcome, Row
from vlm.errors import ConfigError
from vlm.evals.benchmarks import TABLE
from vlm.evals.job import REPORT_FILE, TimedBackend, ask, replacing, to_records, write_json
from vlm.evals.results import RESULTS_FILE, Run, load_run, write_run
from vlm.evals.table.columns import TableOptions
from vlm.evals.table.questions import QuestionTable
from vlm.evals.table.report import TableRun, make_report, write_scores

logger = logging.getLogger("vlm")
_SCORES_FILE = "scores.csv"
READING_OPTIONS = ("question_column", "answer_columns", "answer_separator", "id_column", "delimiter", "encoding")
"""Saved with a run, to read its table again."""


def evaluate(
    table: QuestionTable,
    metric: str | None,
    backend: TimedBackend,
    folder: Path,
    model_settings: dict[str, Any],
    *,
    seed: int,
    retry_failed: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Ask the questions that have no reply in `folder`, and return the report, which lists `model_settings` too."""
    metric = metric or ("edit_distance" if table.columns.question is None else "anls")
    if (scores := folder / _SCORES_FILE).exists() and scores.samefile(table.path):
        raise ConfigError(f"the run would replace its table, {scores}; copy it, or name another --output")
    source = _Source(table, folder, backend, {"benchmark": TABLE, "metric": metric} | model_settings | {"seed": seed})
    ask(source, backend, (REPORT_FILE, _SCORES_FILE), seed=seed, retry_failed=retry_failed, overwrite=overwrite)
    saved = load_run(source.output, TABLE)
    report = make_report(saved)
    write_json(folder / REPORT_FILE, report)
    with replacing(scores) as temporary:
        write_scores(saved, temporary, ";" if table.delimiter == ";" else ",")
    logger.info("each reply and its scores are in %s", scores)
    return report


def with_answers_from(run: TableRun, path: Path, reading_options: dict[str, Any]) -> TableRun:
    """The run's replies with the answers that a table has now. It is read as the run's was, but for these options."""
    saved = run.settings.get("read_with", {})
    options = {name: saved[name] for name in READING_OPTIONS if name in saved} | reading_options
    options |= {name: run.settings.get(name) for name in ("prompt", "system_prompt", "image_columns")}
    table = QuestionTable(path, TableOptions(**options))
    questions = {question.key: question for question in table.questions}
    if missing := [record.question.id for record in run.records if record.question.key not in questions]:
        raise ConfigError(
            f"{path} no longer has the file and question of the run's {missing[0]}. "
            "Repeat the run's command, which asks only what has changed"
        )
    if unasked := len(questions) - len(run.records):
        logger.warning("%d rows of %s are not in the run, and are left out", unasked, path)
    records = [msgspec.structs.replace(record, question=questions[record.question.key]) for record in run.records]
    return Run(run.settings | _table_settings(table), records)


class _Source:
    """The batch job's source: the table's rows, and results.jsonl as the output."""

    skipped = 0

    def __init__(self, table: QuestionTable, folder: Path, backend: TimedBackend, reported: dict[str, Any]) -> None:
        self._table, self._backend = table, backend
        self._reported = reported  # a change to these changes no reply, or the job checks them itself
        self.output, self.inputs, self.rows = folder / RESULTS_FILE, [table.path], table.rows
        self.settings = {name: value for name, value in table.settings.items() if value is not None}

    def count(self) -> int:
        return len(self._table.questions)

    def write(self, results: Iterator[tuple[Row, Outcome]], path: Path) -> None:
        records, sessions = to_records(results)
        settings = self._reported | {"model_identity": dict(self._backend.known_identity)} | self.settings
        settings |= _table_settings(self._table) | {"limit": self._table.options.limit or "none"}
        del settings[ROWS_VERSION]
        write_run(Run(settings | {"answered_with": sessions}, records), path)


def _table_settings(table: QuestionTable) -> dict[str, Any]:
    given = {name: value for name in READING_OPTIONS if (value := getattr(table.options, name)) is not None}
    return {"data": str(table.path), "answer_columns": table.answer_columns} | ({"read_with": given} if given else {})
