"""Finds which of a table's columns hold the ids, files, questions and answers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from vlm.batch.tables.detection import detect_image_columns
from vlm.batch.tables.request import Schema
from vlm.batch.tables.table import Record, Table, find_column, fold_name, quote_names
from vlm.errors import ConfigError

_ID_NAMES = ("id", "custom id", "question id", "questionid")
_QUESTION_NAMES = ("question", "questions", "query", "prompt")
_ANSWER_NAMES = ("answer", "accepted answer", "correct answer", "expected answer", "expected", "ground truth")
# These may as well be an input or a category, so they count only in a table with none of the above.
_LOOSE_ANSWER_NAMES = ("label", "reference", "target", "transcription", "text")
USUAL_NAMES = (*_ID_NAMES, *_QUESTION_NAMES, *_ANSWER_NAMES, "image", "file")
_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class TableOptions:
    """The flags of `vlm eval table` that say how to read the table and what to ask."""

    prompt: str | Path | None = None
    system_prompt: str | Path | None = None
    schema: Schema | None = None
    sampling_params: dict[str, Any] | None = None
    image_columns: Sequence[str] | None = None
    question_column: str | None = None
    answer_columns: Sequence[str] | None = None
    answer_separator: str | None = None
    id_column: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Columns:
    """Indices of a table's columns."""

    id: int | None
    question: int | None
    in_prompt: dict[str, int]
    """For each `{name}` in the prompts."""
    files: list[int]
    page: int | None
    answers: list[int]


def find_columns(table: Table, options: TableOptions, prompt_names: Sequence[str]) -> Columns:
    names = table.columns
    answers = _find_answers(names, options.answer_columns)
    question = _find_one(names, options.question_column, _QUESTION_NAMES, "--question-column")
    if question is None and options.prompt is None:
        raise ConfigError(
            f"no column is named question; choose among {quote_names(names)} with --question-column, "
            "or ask the same of every row, as with --prompt 'Transcribe this page.'"
        )

    def bind(name: str) -> int:
        if name == "question" and question is not None:  # whatever the column is called
            return question
        return find_column(name, names, "the prompt", "; write {{ and }} for literal braces")

    in_prompt = {name: bind(name) for name in prompt_names}
    if question is not None and question not in in_prompt.values():
        if options.question_column or not in_prompt:
            raise ConfigError(f"the model would not see the column {names[question]!r}; put {{question}} in the prompt")
        question = None  # the prompt asks with other columns
    if options.image_columns is None:
        files = _detect_files(table, answers, list(in_prompt.values()))
    else:
        files = [find_column(name, names, "--image-column") for name in options.image_columns]
    if leaked := [names[index] for index in (*in_prompt.values(), *files) if index in answers]:
        raise ConfigError(f"the model would see {leaked[0]!r}, which holds the answers; see --answer-column")
    if not files and not in_prompt:
        raise ConfigError(
            "every row would ask the same: no column holds files, and the prompt names none as {name}; "
            f"the columns are {quote_names(names)}; see --image-column"
        )
    page = _find_one(names, None, ("page",), "") if files else None
    row_id = _find_one(names, options.id_column, _ID_NAMES, "--id-column")
    return Columns(row_id, question, in_prompt, files, None if page in answers else page, answers)


def _find_one(names: Sequence[str], given: str | None, usual: Sequence[str], flag: str) -> int | None:
    """The column that the flag names, or else the first of the usual names that the table has."""
    if given is not None:
        return find_column(given, names, flag)
    return next((index for wanted in usual for index, name in enumerate(names) if fold_name(name) == wanted), None)


def _find_answers(names: Sequence[str], given: Sequence[str] | None) -> list[int]:
    """The columns that were named, or those that share a usual name, such as answer, answer_2 and answer_3."""
    if given:
        return [find_column(name, names, "--answer-column") for name in given]
    stems = [re.sub(r"s?(?: ?\d+)?\Z", "", fold_name(name)) for name in names]
    for usual in (_ANSWER_NAMES, _LOOSE_ANSWER_NAMES):
        found = [index for index, stem in enumerate(stems) if stem in usual]
        if len({stems[index] for index in found}) > 1:
            candidates = quote_names(names[index] for index in found)
            raise ConfigError(f"any of {candidates} may hold the answers; choose with --answer-column")
        if found:
            return found
    raise ConfigError(f"no column is named answer; choose among {quote_names(names)} with --answer-column")


def _detect_files(table: Table, answers: Sequence[int], in_prompt: Sequence[int]) -> list[int]:
    def without_answers() -> Iterator[Record]:  # which may look like the names of files
        for record in table.records():
            yield Record([None if index in answers else cell for index, cell in enumerate(record.cells)])

    sample = list(islice(without_answers(), _SAMPLE_ROWS))
    return detect_image_columns(replace(table, records=without_answers), sample, in_prompt)
