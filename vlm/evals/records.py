"""What is kept of a run: enough to score it again with neither model nor dataset."""

import ast
import string
import warnings
from collections.abc import Mapping
from typing import Any

import msgspec

from vlm.evals.benchmarks import subject_of


class Question(msgspec.Struct, frozen=True):
    id: str
    subject: str
    options: tuple[str, ...]
    """Empty for an open question."""
    answers: tuple[str, ...]
    """Any of these is right. Empty where the split's answers are withheld."""

    @property
    def choices(self) -> dict[str, str]:
        return dict(zip(string.ascii_uppercase, self.options, strict=False))

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Question":
        """From the dataset's columns. Raises ValueError."""
        if not isinstance(question_id := row.get("id"), str) or not question_id.strip():
            raise ValueError("it has no id, or its id is not a string")
        question_id = question_id.strip()
        options = _list(row.get("options") or [])
        if options is None or len(options) > len(string.ascii_uppercase):
            raise ValueError(f"the options of {question_id} are not a list of at most 26")
        if not options and row.get("question_type") == "multiple-choice":
            raise ValueError(f"{question_id} is multiple choice, but has no options")
        if row.get("question_type") in ("open", "short-answer"):
            options = ()
        answer = "" if row.get("answer") is None else row["answer"]
        answers = tuple(text.strip() for text in _list(answer) or [str(answer)] if text.strip() not in ("", "?"))
        return cls(question_id, subject_of(question_id), options, answers)


class Record(msgspec.Struct, frozen=True):
    question: Question
    reply: str | None
    """None where the request failed."""
    error: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    seconds: float | None = None
    """This reply's share of the run's wall time."""


class Run(msgspec.Struct, frozen=True):
    settings: dict[str, Any]
    """How the replies were made. Always has `benchmark` and `protocol`."""
    records: list[Record]


def _list(value: Any) -> tuple[str, ...] | None:
    """The dataset spells its lists as Python literals."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            with warnings.catch_warnings(action="ignore"):  # LaTeX is full of unknown escapes
                value = ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError):
            return None
    if not isinstance(value, list):
        return None
    if len(value) == 1 and isinstance(value[0], list):  # one row of MMMU-Pro is nested
        value = value[0]
    return tuple(map(str, value))
