"""Reads questions from Parquet or JSON Lines, holding only a few rows' images at a time."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm.errors import ConfigError
from vlm.evals.files import read_objects
from vlm.evals.locate import Located, Selection
from vlm.evals.prompts import MARKER, Item
from vlm.evals.records import Question

_IMAGE_COLUMN = re.compile(r"image(?:_(\d+))?")


class Dataset:
    """Checks every row's text when built, so that bad data is reported before a model loads."""

    def __init__(self, located: Located, selection: Selection) -> None:
        self.origin = located.origin
        self.selection = selection
        self._screenshots = selection.variant == "vision"
        self._file_of: dict[str, Path] = {}
        questions = [question for file in located.files for question in self._index(file)]
        if selection.subjects:
            questions = [question for question in questions if question.subject in selection.subjects]
            if missing := set(selection.subjects) - {question.subject for question in questions}:
                raise ConfigError(f"{self.origin} has no {selection.split} questions in {', '.join(sorted(missing))}")
        if not questions:
            raise ConfigError(f"{self.origin} has no questions")
        self.questions = {question.id: question for question in _spread(questions, selection.limit)}
        self.files = list(dict.fromkeys(self._file_of[each] for each in self.questions))

    def items(self) -> Iterator[Item]:
        for file in self.files:
            for row in self._rows(file, with_images=True):
                if question := self.questions.get(row["id"].strip()):
                    text = "" if self._screenshots else row["question"]
                    yield Item(question, text, _images(row, file, text + "".join(question.options)), self._screenshots)

    def _index(self, file: Path) -> Iterator[Question]:
        for number, row in enumerate(self._rows(file, with_images=False), 1):
            try:
                question = Question.from_row(row)
                if not self._screenshots and not isinstance(row.get("question"), str):
                    raise ValueError("it has no question")
                if question.id in self._file_of:
                    raise ValueError(f"{question.id} is also in {self._file_of[question.id]}")
                own = file.suffix.lower() == ".jsonl"
                if own and question.options and not set(question.answers) <= question.choices.keys():
                    raise ValueError(f"the answer to {question.id} must be one of {', '.join(question.choices)}")
                split = question.id.partition("_")[0]
                mixed = own or self.selection.benchmark == "mmmu-pro"
                if not mixed and split in {"dev", "validation", "test"} - {self.selection.split}:
                    raise ValueError(f"{question.id} is not of the {self.selection.split} split; see --split")
            except ValueError as error:
                raise ConfigError(f"{file}, row {number}: {error}") from None
            self._file_of[question.id] = file
            yield question

    def _rows(self, file: Path, with_images: bool) -> Iterator[dict[str, Any]]:
        if file.suffix.lower() != ".jsonl":
            return _parquet_rows(file, self.selection, with_images)
        if self._screenshots:
            raise ConfigError(f"--variant vision needs MMMU-Pro's Parquet files, not {file}")
        return (row for _, row in read_objects(file))


def _parquet_rows(file: Path, selection: Selection, with_images: bool) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("MMMU is stored as Parquet, which needs: pip install pyarrow") from None
    try:
        # Without a buffer, pyarrow reads a row group's whole column of images at once.
        with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            needed = ["id", "options", *(["image"] if selection.variant == "vision" else ["question", "image_1"])]
            needed.append("subject" if selection.variant else "question_type")  # tells the benchmarks apart
            if missing := [name for name in needed if name not in names]:
                wanted = " --variant ".join(filter(None, (selection.benchmark, selection.variant)))
                raise ConfigError(f"{file} is not data for {wanted}: it has no column {' or '.join(missing)}")
            columns = [name for name in names if with_images or not _IMAGE_COLUMN.fullmatch(name)]
            for batch in table.iter_batches(4 if with_images else 1024, columns=columns, use_threads=False):
                yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        hint = "; if it is a Git LFS pointer, run git lfs pull" if file.exists() and file.stat().st_size < 200 else ""
        raise ConfigError(f"cannot read {file} as Parquet: {error}{hint}") from None


def _images(row: dict[str, Any], file: Path, text: str) -> dict[int, bytes]:
    # An image that only the explanation shows may give the answer away.
    withheld = set(MARKER.findall(str(row.get("explanation")))) - set(MARKER.findall(text))
    images = {}
    for name, cell in row.items():
        if cell and (column := _IMAGE_COLUMN.fullmatch(name)) and column[1] not in withheld:
            source = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
            if source:
                images[int(column[1] or 1)] = source if isinstance(source, bytes) else _read(file, str(source))
    return images


def _read(table: Path, name: str) -> bytes:
    # A downloaded table must not be able to send any file on this machine to a server.
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ConfigError(f"{table} names the image {name}, which is outside its folder")
    try:
        return (table.parent / name).read_bytes()
    except (OSError, ValueError) as error:
        raise ConfigError(f"{table} names the image {name}, which cannot be read: {error}") from None


def _spread(questions: list[Question], limit: int | None) -> list[Question]:
    """Takes from each subject in turn: the first rows alone would all be Accounting."""
    seen: Counter[str] = Counter()
    turns = {}
    for question in questions:
        turns[question.id] = (seen[question.subject], question.subject)
        seen[question.subject] += 1
    chosen = set(sorted(turns, key=turns.__getitem__)[:limit])
    return [question for question in questions if question.id in chosen]
