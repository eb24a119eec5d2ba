"""Reads a table of questions: each row's request, and what scoring needs of it."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from vlm.batch.rows import Row, digest_of, shortened
from vlm.batch.tables.images import items_in
from vlm.batch.tables.inputs import DELIMITED, PARQUET, open_table
from vlm.batch.tables.request import Template, request_fields
from vlm.batch.tables.source import TableSource
from vlm.batch.tables.table import Record, Table, as_text, fold_name, quote_names, valid_unicode
from vlm.errors import ConfigError
from vlm.evals.dataset import read_json_objects
from vlm.evals.results import RESULTS_FILE, TableQuestion
from vlm.evals.table.answers import read_answers, warn_of_doubtful_answers
from vlm.evals.table.columns import USUAL_NAMES, TableOptions, find_columns

logger = logging.getLogger("vlm")
_JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*DELIMITED, *PARQUET, *_JSON)
_PROMPT = "{question}\nReply with only the answer: one number, word or short phrase."
_MAX_TOKENS = 128  # with that prompt


class QuestionTable:
    """A table's questions. Whatever is wrong with the table as a whole is a `ConfigError` here."""

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path, self.options = path.absolute(), options
        templates = (
            {} if options.system_prompt is None else {"system": Template(options.system_prompt, "system prompt")}
        )
        templates["user"] = Template(_PROMPT if options.prompt is None else options.prompt, "prompt")
        defaults = {"max_tokens": _MAX_TOKENS} if options.prompt is None else {}
        fields = request_fields(defaults | (options.sampling_params or {}), options.schema)
        prompt_names = [name for template in templates.values() for name in template.names]

        self._table = table = _open(self.path, options, prompt_names)
        if next(table.records(), None) is None:
            raise ConfigError(f"{self.path} has no rows")
        self.delimiter = table.delimiter
        self.columns = columns = find_columns(table, options, prompt_names)
        self.answer_columns = [table.columns[index] for index in columns.answers]
        file_columns = [table.columns[index] for index in columns.files]

        # The job sees only the cells that make the request, so an edit to any other costs no new reply.
        media = {*columns.files, columns.page} - {*columns.in_prompt.values()}
        sent = {name: index for index, name in enumerate(table.columns) if index in media} | columns.in_prompt
        view = Table(list(sent), lambda: self._records(list(sent.values())), table.folder)
        unwritten = Path(RESULTS_FILE)
        self._source = TableSource(view, [path], unwritten, templates, fields, file_columns, None, whole_files=True)
        self.settings = self._source.settings

        self.questions = list(self._read_questions())
        if not any(question.answers for question in self.questions):
            raise ConfigError(
                f"{self.path} has no answers in {quote_names(self.answer_columns)}; see --answer-column. "
                "For replies without scores, use vlm run-batch"
            )
        used = {*sent.values(), *columns.answers, columns.id}
        unused = [name for index, name in enumerate(table.columns) if index not in used]
        roles = {"sent": [table.columns[i] for i in sent.values()], "answers": self.answer_columns, "not used": unused}
        logger.info("columns %s", "; ".join(f"{role}: {quote_names(names)}" for role, names in roles.items() if names))
        warn_of_doubtful_answers(self.questions, table.delimiter)

    def rows(self) -> Iterator[Row]:
        """The job's rows, each with its question as the payload."""
        # Both are read anew, so a table that is saved meanwhile cannot pair a request with another row's answer.
        for row, question in zip(self._source.rows(), self._read_questions(), strict=False):
            yield replace(row, id=question.key, payload=question)

    def _records(self, indices: Sequence[int]) -> Iterator[Record]:
        for record in islice(self._table.records(), self.options.limit):
            blank = self.columns.question is not None and not _text(record.cells[self.columns.question])
            problem = record.problem or ("the row has no question" if blank else None)
            yield Record([record.cells[index] for index in indices], problem)

    def _read_questions(self) -> Iterator[TableQuestion]:
        columns = self.columns
        asked = sorted({*columns.in_prompt.values()}) if columns.question is None else [columns.question]
        copies: Counter[str] = Counter()
        for number, (cells, *_) in enumerate(islice(self._table.records(), self.options.limit), 1):
            items = [item for index in columns.files for item in items_in(cells[index])]
            files = [item if isinstance(item, bytes) else _text(item) for item in items]
            page = "" if columns.page is None else _text(cells[columns.page])
            text = "\n".join(_text(cells[index]) for index in asked)
            digest = digest_of(*files, page, text.split())
            copies[digest] += 1
            names = [f"<{len(file)} bytes>" if isinstance(file, bytes) else shortened(file, 300) for file in files]
            yield TableQuestion(
                id=("" if columns.id is None else shortened(_text(cells[columns.id]))) or f"row {number}",
                key=f"{digest}-{copies[digest]}",
                files=tuple(f"{name}, page {page}" if page else name for name in names),
                text=text,
                answers=read_answers([cells[index] for index in columns.answers], self.options.answer_separator),
            )


def _open(path: Path, options: TableOptions, prompt_names: Sequence[str]) -> Table:
    if (suffix := path.suffix.lower()) not in SUFFIXES or path.is_dir():
        raise ConfigError(f"{path} is not a table; name a .csv, .tsv, .parquet or .jsonl file")
    if suffix not in _JSON:
        named = [*prompt_names, *(options.answer_columns or ()), *(options.image_columns or ()), *USUAL_NAMES]
        return open_table(path, options.delimiter, options.encoding, set(map(fold_name, named)))
    if options.delimiter is not None or options.encoding is not None:
        raise ConfigError(f"--delimiter and --encoding are for a CSV table, and {path} is not one")
    rows = [row for _, row in read_json_objects(path)]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Table(columns, lambda: (Record([row.get(name) for name in columns]) for row in rows), path.parent)


def _text(cell: Any) -> str:
    return unicodedata.normalize("NFC", valid_unicode(as_text(cell))).strip()
