"""Finds a split's Parquet or JSON Lines files, in a folder or on the hub, and reads their questions."""

import ast
import json
import re
import string
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vlm.batch.rows import shortened
from vlm.errors import ConfigError
from vlm.evals.benchmarks import SUBJECTS, VARIANTS, subject_of
from vlm.user_files import read_text, user_path

IMAGE_MARKER = re.compile(r"<image (\d{1,4})>")
_IMAGE_COLUMN = re.compile(r"image(?:_(\d+))?")
_HUB_NAMES = {"mmmu": "MMMU/MMMU", "mmmu-pro": "MMMU/MMMU_Pro"}


class Question(msgspec.Struct, frozen=True):
    """What scoring needs of a question. It is stored with each reply."""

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
        """Read the dataset's columns. Raises ValueError if they are malformed."""
        if not isinstance(question_id := row.get("id"), str) or not question_id.strip():
            raise ValueError("it has no id, or its id is not a string")
        question_id = question_id.strip()
        options = _parse_list(row.get("options") or [])
        if options is None or len(options) > len(string.ascii_uppercase):
            raise ValueError(f"the options of {question_id} are not a list of at most 26")
        if not options and row.get("question_type") == "multiple-choice":
            raise ValueError(f"{question_id} is multiple choice, but has no options")
        if row.get("question_type") in ("open", "short-answer"):
            options = ()
        answer = "" if row.get("answer") is None else row["answer"]
        answers = tuple(text.strip() for text in _parse_list(answer) or [str(answer)] if text.strip() not in ("", "?"))
        return cls(question_id, subject_of(question_id), options, answers)


@dataclass(frozen=True)
class Item:
    """A question with its text and images."""

    question: Question
    text: str
    images: Mapping[int, bytes]
    """By the number in their markers."""
    screenshot: bool = False
    """The image shows the question and its options, so the prompt must not."""


@dataclass(frozen=True)
class Selection:
    """Which questions to ask."""

    benchmark: str
    split: str
    variant: str | None = None
    """A key of VARIANTS, for MMMU-Pro."""
    subjects: list[str] | None = None
    limit: int | None = None


@dataclass(frozen=True)
class DataFiles:
    origin: str
    """A path, or a hub name and commit."""
    files: list[Path]


class Dataset:
    """The selected questions. Every row's text is checked here, so that bad data is reported before a model loads."""

    def __init__(self, data_files: DataFiles, selection: Selection) -> None:
        self.origin = data_files.origin
        self.selection = selection
        self._screenshots = selection.variant == "vision"
        self._file_of: dict[str, Path] = {}
        questions = [question for file in data_files.files for question in self._index(file)]
        if selection.subjects:
            questions = [question for question in questions if question.subject in selection.subjects]
            if missing := set(selection.subjects) - {question.subject for question in questions}:
                raise ConfigError(f"{self.origin} has no {selection.split} questions in {', '.join(sorted(missing))}")
        if not questions:
            raise ConfigError(f"{self.origin} has no questions")
        self.questions = {question.id: question for question in _limit_evenly(questions, selection.limit)}
        self.files = list(dict.fromkeys(self._file_of[each] for each in self.questions))

    def items(self) -> Iterator[Item]:
        """Read the questions again with their images, holding only a few rows at a time."""
        for file in self.files:
            for row in self._rows(file, with_images=True):
                if question := self.questions.get(row["id"].strip()):
                    text = "" if self._screenshots else row["question"]
                    yield Item(question, text, _images(row, file, text + "".join(question.options)), self._screenshots)

    def _index(self, file: Path) -> Iterator[Question]:
        """Check a file's questions, and record which file holds each."""
        for number, row in enumerate(self._rows(file, with_images=False), 1):
            try:
                question = Question.from_row(row)
                if not self._screenshots and not isinstance(row.get("question"), str):
                    raise ValueError("it has no question")
                if question.id in self._file_of:
                    raise ValueError(f"{question.id} is also in {self._file_of[question.id]}")
                custom = file.suffix.lower() == ".jsonl"
                if custom and question.options and not set(question.answers) <= question.choices.keys():
                    raise ValueError(f"the answer to {question.id} must be one of {', '.join(question.choices)}")
                split = question.id.partition("_")[0]
                # Only in MMMU does an id start with its split.
                mixed_splits = custom or self.selection.benchmark == "mmmu-pro"
                if not mixed_splits and split in {"dev", "validation", "test"} - {self.selection.split}:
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
        return (row for _, row in read_json_objects(file))


def find_files(
    selection: Selection, data: str | None, cache_dir: str | None = None, token: str | bool | None = None
) -> DataFiles:
    """Find the selection's files. `data` is a file, a folder or a hub dataset; by default, the benchmark's own."""
    name = data or _HUB_NAMES[selection.benchmark]
    path = user_path(name)
    if data and path.is_file():
        if selection.variant and path.parent.name in set(VARIANTS.values()) - {VARIANTS[selection.variant]}:
            raise ConfigError(f"{path} is not of the variant {selection.variant}; see --variant")
        return DataFiles(str(path.resolve()), [path])
    if data and path.is_dir():
        origin = str(path.resolve())
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and path.suffix.lower() not in (".parquet", ".jsonl"):
        path = _download(name, selection, cache_dir, token)
        origin = f"{name}@{path.name}"
    else:
        raise ConfigError(f"--data {name} is not a folder, a file or the name of a hub dataset")

    files = [
        file
        for file in sorted(path.resolve().glob("*")) + _nested_paths(path.resolve())
        if _is_selected(file, selection)
    ]
    if not files and (path / "questions.jsonl").is_file():
        files = [path / "questions.jsonl"]
    if not files:
        wanted = f" for {VARIANTS[selection.variant]}" if selection.variant else ""
        wanted += f" for {', '.join(selection.subjects)}" if selection.subjects else ""
        raise ConfigError(f"{origin} has no {selection.split}-*.parquet files{wanted}")
    return DataFiles(origin, files)


def _nested_paths(folder: Path) -> list[Path]:
    """The paths in subfolders, other than hidden ones, which hold download caches."""
    # Not `rglob`, which does not enter linked folders.
    found = (file for depth in range(2, 5) for file in folder.glob("/".join(["*"] * depth)))
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def _is_selected(file: Path, selection: Selection) -> bool:
    if not re.fullmatch(rf"{selection.split}([-_].*)?\.parquet", file.name, re.IGNORECASE):
        return False
    folder = file.parent.name
    if folder in VARIANTS.values():
        return folder == VARIANTS.get(selection.variant or "")
    return not selection.subjects or folder not in SUBJECTS or folder in selection.subjects


def _download(name: str, selection: Selection, cache_dir: str | None, token: str | bool | None) -> Path:
    import huggingface_hub

    # lmms-lab/MMMU keeps all subjects together, in data/.
    folders = [VARIANTS[selection.variant]] if selection.variant else [*(selection.subjects or SUBJECTS), "data"]
    patterns = [f"{folder}/{selection.split}-*.parquet" for folder in folders]
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, repo_type="dataset", allow_patterns=patterns, cache_dir=cache_dir, token=token
            )
        )
    except Exception as error:  # the hub's, its HTTP client's and the disk's share no base class
        raise ConfigError(
            f"{name} is not a folder, and the hub did not give it; --data takes a folder of its Parquet files. "
            + (str(error) or type(error).__name__)
        ) from None


def read_json_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (location, object) for a JSON list or JSON Lines. The location is for error messages."""
    text, decoder, space = read_text(path), json.JSONDecoder(), re.compile(r"\S")
    position = number = 0
    while start := space.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            raise ConfigError(f"{path} has a value that is too long or too deeply nested") from None
        for item in value if isinstance(value, list) else [value]:
            number += 1
            if not isinstance(item, dict):
                raise ConfigError(f"{path}, record {number}: not a JSON object")
            yield f"{path}, record {number}", item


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
    withheld = set(IMAGE_MARKER.findall(str(row.get("explanation")))) - set(IMAGE_MARKER.findall(text))
    images = {}
    for name, cell in row.items():
        if cell and (column := _IMAGE_COLUMN.fullmatch(name)) and column[1] not in withheld:
            source = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
            if source:
                images[int(column[1] or 1)] = source if isinstance(source, bytes) else _read_image(file, str(source))
    return images


def _read_image(table: Path, name: str) -> bytes:
    # A downloaded table must not be able to send any file on this machine to a server.
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ConfigError(f"{table} names the image {shortened(name)}, which is outside its folder")
    try:
        return (table.parent / name).read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{table} names the image {shortened(name)}, which cannot be read: {cause}") from None


def _limit_evenly(questions: list[Question], limit: int | None) -> list[Question]:
    """Take `limit` in all, from each subject in turn. The first rows alone would all be Accounting."""
    seen: Counter[str] = Counter()
    turns = {}
    for question in questions:
        turns[question.id] = (seen[question.subject], question.subject)
        seen[question.subject] += 1
    chosen = set(sorted(turns, key=turns.__getitem__)[:limit])
    return [question for question in questions if question.id in chosen]


def _parse_list(value: Any) -> tuple[str, ...] | None:
    """A list, or the Python literal of one as the dataset stores it. None for anything else."""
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
