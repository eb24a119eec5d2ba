"""Saved replies: our results.jsonl, and the output of the benchmarks' own scripts.

results.jsonl is a header, then one record for each question: enough to score the run again with neither model nor
dataset. Every later release must read every version.
"""

import json
import string
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from vlm.errors import ConfigError
from vlm.evals.benchmarks import TABLE
from vlm.evals.dataset import Question, read_json_objects

FORMAT = "vlm-eval-results"
TABLE_FORMAT = "vlm-eval-table-results"
FORMAT_VERSION = 1  # of both
RESULTS_FILE = "results.jsonl"


class TableQuestion(msgspec.Struct, frozen=True):
    """What scoring and comparing need of a row of a user's table."""

    id: str
    """For people: the id column, or the row's number."""
    key: str
    """Pairs the row across runs: a digest of its files and question, whatever its place and its answers."""
    files: tuple[str, ...]
    text: str
    answers: tuple[str, ...]
    """Any of these is right. Empty for a row with no answer."""


Q = TypeVar("Q", Question, TableQuestion)


class Record(msgspec.Struct, Generic[Q], frozen=True):
    question: Q
    reply: str | None
    """None where the request failed."""
    error: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    seconds: float | None = None
    """This reply's share of the run's wall time."""


class Run(msgspec.Struct, Generic[Q], frozen=True):
    settings: dict[str, Any]
    """How the replies were made. Always has `benchmark`, and `protocol` or for a table `metric`."""
    records: list[Record[Q]]


def write_run(run: Run, path: Path) -> None:
    name = TABLE_FORMAT if run.settings["benchmark"] == TABLE else FORMAT
    header = {"format": name, "format_version": FORMAT_VERSION, "total": len(run.records), "settings": run.settings}
    with path.open("w", encoding="utf-8") as file:
        for line in (header, *run.records):
            file.write(json.dumps(msgspec.to_builtins(line)) + "\n")


def load_run(path: Path, benchmark: str) -> Run:
    """Read a file or folder in any of these formats."""
    files = _result_files(path)
    rows = [row for file in files for row in read_json_objects(file)]
    if rows and rows[0][1].get("format") in (FORMAT, TABLE_FORMAT):
        run = _parse_run(files[0], rows[0][1], rows[1:])
        if (actual := run.settings["benchmark"]) != benchmark:
            raise ConfigError(f"{path} is a run of {actual}; use vlm eval {actual}")
    elif benchmark == TABLE:
        raise ConfigError(f"{path} is not a run of vlm eval table; name a run's folder, or its {RESULTS_FILE}")
    else:
        records = [_official_record(location, row, benchmark) for location, row in rows]
        splits = {record.question.id.partition("_")[0] for record in records}
        split = "test" if benchmark == "mmmu-pro" else splits.pop() if len(splits) == 1 else None
        unknown = dict.fromkeys(("model", "prompt", "max_tokens", "images"))
        run = Run({"benchmark": benchmark, "protocol": "official", "split": split} | unknown, records)
    if not run.records:
        raise ConfigError(f"{path} holds no replies")
    names = (record.question.key if benchmark == TABLE else record.question.id for record in run.records)
    question_id, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{path} has {count} replies to {question_id}")
    return run


def _result_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / RESULTS_FILE).exists():
        return [path / RESULTS_FILE]
    if files := sorted(path.glob("*/output.json")) or list(path.glob("output.json")):
        return files
    if any(path.glob(f"*{RESULTS_FILE}*")):
        raise ConfigError(f"the run in {path} is unfinished; repeat its command to finish it")
    inner = next((file.parent.parent for file in sorted(path.glob("*/*/output.json"))), None)
    hint = f"; did you mean {inner}?" if inner else ""
    raise ConfigError(f"{path} has neither {RESULTS_FILE} nor SUBJECT/output.json files{hint}")


def _parse_run(path: Path, header: dict[str, Any], lines: Iterable[tuple[str, dict[str, Any]]]) -> Run:
    version, settings = header.get("format_version"), header.get("settings")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade vlm"
        )
    kind: type[Record]
    scored_by, kind = (
        ("metric", Record[TableQuestion]) if header["format"] == TABLE_FORMAT else ("protocol", Record[Question])
    )
    named = isinstance(settings, dict) and all(isinstance(settings.get(key), str) for key in ("benchmark", scored_by))
    if version != FORMAT_VERSION or not named:
        raise ConfigError(f"{path} has a damaged header")
    records = []
    for location, line in lines:
        try:
            records.append(msgspec.convert(line, kind))
        except msgspec.ValidationError as error:
            raise ConfigError(f"{location}: {error}") from None
    if len(records) != header.get("total"):
        raise ConfigError(f"{path} has {len(records)} replies, but was written with {header.get('total')}")
    return Run(header["settings"], records)


def _official_record(location: str, row: dict[str, Any], benchmark: str) -> Record:
    """Convert a reply that the benchmark's own scripts saved."""
    if missing := [key for key in ("id", "response", "answer") if key not in row]:
        raise ConfigError(f"{location}: not a saved reply, as it has no {' or '.join(map(repr, missing))}")
    # The two benchmarks' parsers differ, so the wrong name would quietly give another score.
    actual = "mmmu" if "question_type" in row else "mmmu-pro" if "options" in row else None
    if actual is None:
        raise ConfigError(f"{location}: it has neither 'question_type' nor 'options'")
    if actual != benchmark:
        raise ConfigError(f"{location}: this is a reply to {actual}; use vlm eval {actual}")
    if choices := row.get("index2ans"):
        if not isinstance(choices, dict) or sorted(choices) != list(string.ascii_uppercase[: len(choices)]):
            raise ConfigError(f"{location}: index2ans must map A, B and so on to the options")
        row = row | {"options": [choices[letter] for letter in sorted(choices)]}
    try:
        question = Question.from_row(row)
    except ValueError as error:
        raise ConfigError(f"{location}: {error}") from None
    reply = row["response"]
    if reply is None or isinstance(reply, dict):  # MMMU-Pro's scripts save a failure as {"error": ...}
        return Record(question, None, error=str((reply or {}).get("error", "no reply")))
    if isinstance(reply, list):
        raise ConfigError(f"{location}: the response is a list, not text")
    return Record(question, str(reply))
