"""The accepted answers in a table's cells, as spreadsheets and data frames save them."""

import ast
import json
import logging
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from vlm.batch.tables.table import as_text, valid_unicode
from vlm.evals.results import TableQuestion
from vlm.evals.table.metrics import decimal_marks

logger = logging.getLogger("vlm")
_QUOTED = re.compile(r"""(?s)"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|“[^“”]*”""")
# Only of quoted texts, since "[2014, 2016]" may well be one answer. NumPy writes no commas.
_LIST = re.compile(rf"(?s)\[\s*(?:(?:{_QUOTED.pattern.removeprefix('(?s)')})[\s,]*+)*+\]")
# How a cell is kept from becoming a formula or a number: '-5 or ="007".
_GUARDED = re.compile(r"""(?s)'([=+\-@].*[^'])|="([^"]*)\"""")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!)")
_SHORT_ALTERNATIVES = re.compile(r"[^|\n]{1,80}(?:\|[^|\n]{1,80})+")


def read_answers(cells: Iterable[Any], separator: str | None) -> tuple[str, ...]:
    """The answers in a row's answer cells, without repeats. A blank cell has none, and `[""]` accepts a blank reply."""
    answers = [valid_unicode(answer) for cell in cells for answer in _answers_in(cell, separator)]
    return tuple(dict.fromkeys([answer for answer in answers if answer.strip()] or answers))


def warn_of_doubtful_answers(questions: Sequence[TableQuestion], delimiter: str | None) -> None:
    """Name the first answer that may be several, and the first number that may have a decimal comma."""
    answers = [(question.id, answer) for question in questions for answer in question.answers]
    if found := next((each for each in answers if _SHORT_ALTERNATIVES.fullmatch(each[1])), None):
        logger.warning("%s: %r is taken for one answer. If it is several, give --answer-separator '|'", *found)
    marks = [decimal_marks(answer) for _, answer in answers]
    if delimiter == ";" or [","] in marks:
        doubtful = (
            each for each, fit in zip(answers, marks, strict=True) if len(fit) > 1 and re.search(r"\d[.,]\d", each[1])
        )
        if found := next(doubtful, None):
            logger.warning(
                "%s: relaxed_accuracy reads %r as in English, where 1,250 is 1250 and 1.250 is 1.25. "
                "If the table has decimal commas, write such numbers as 1250 or 1,2500",
                *found,
            )


def _answers_in(cell: Any, separator: str | None) -> list[str]:
    if isinstance(cell, list):
        return [text for item in cell if (text := _text(item)) is not None]
    if (text := _text(cell)) is None or _SPREADSHEET_ERROR.fullmatch(text := text.strip()):
        return []
    if _LIST.fullmatch(text):
        return [_unquote(quoted) for quoted in _QUOTED.findall(text)]
    if guarded := _GUARDED.fullmatch(text):
        text = guarded[1] or guarded[2]
    return [part.strip() for part in (text.split(separator) if separator else [text]) if part.strip()]


def _text(value: Any) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float):  # a data frame makes 3.0 of 3 when another cell is empty
        return f"{Decimal(repr(value)):f}".removesuffix(".0")
    return as_text(value, lambda content: content.decode(errors="replace"))


def _unquote(quoted: str) -> str:
    """As JSON or Python wrote it, or else as it was typed."""
    with suppress(ValueError):
        return json.loads(quoted)
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):  # of escapes such as \d
        return ast.literal_eval(quoted)
    return quoted[1:-1]
