"""Opens saved replies: this project's runs, and the output of the benchmark's own scripts."""

import string
from collections import Counter
from pathlib import Path
from typing import Any

from vlm.errors import ConfigError
from vlm.evals import stored
from vlm.evals.files import read_objects
from vlm.evals.records import Question, Record, Run


def load_run(path: Path, benchmark: str) -> Run:
    files = _files(path)
    rows = [row for file in files for row in read_objects(file)]
    if rows and rows[0][1].get("format") == stored.FORMAT:
        run = stored.parse_run(files[0], rows[0][1], rows[1:])
        if (actual := run.settings["benchmark"]) != benchmark:
            raise ConfigError(f"{path} is a run of {actual}; use vlm eval {actual}")
    else:
        records = [_foreign_record(place, row, benchmark) for place, row in rows]
        splits = {record.question.id.partition("_")[0] for record in records}
        split = "test" if benchmark == "mmmu-pro" else splits.pop() if len(splits) == 1 else None
        unknown = dict.fromkeys(("model", "prompt", "max_tokens", "images"))
        run = Run({"benchmark": benchmark, "protocol": "official", "split": split} | unknown, records)
    if not run.records:
        raise ConfigError(f"{path} holds no replies")
    question_id, count = Counter(record.question.id for record in run.records).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{path} has {count} replies to {question_id}")
    return run


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / stored.RESULTS).exists():
        return [path / stored.RESULTS]
    if files := sorted(path.glob("*/output.json")) or list(path.glob("output.json")):
        return files
    if any(path.glob(f"*{stored.RESULTS}*")):
        raise ConfigError(f"the run in {path} is unfinished; repeat its command to finish it")
    inner = next((file.parent.parent for file in sorted(path.glob("*/*/output.json"))), None)
    hint = f"; did you mean {inner}?" if inner else ""
    raise ConfigError(f"{path} has neither {stored.RESULTS} nor SUBJECT/output.json files{hint}")


def _foreign_record(place: str, row: dict[str, Any], benchmark: str) -> Record:
    if missing := [key for key in ("id", "response", "answer") if key not in row]:
        raise ConfigError(f"{place}: not a saved reply, as it has no {' or '.join(map(repr, missing))}")
    # The two benchmarks' parsers differ, so the wrong name would quietly give another score.
    actual = "mmmu" if "question_type" in row else "mmmu-pro" if "options" in row else None
    if actual is None:
        raise ConfigError(f"{place}: it has neither 'question_type' nor 'options'")
    if actual != benchmark:
        raise ConfigError(f"{place}: this is a reply to {actual}; use vlm eval {actual}")
    if choices := row.get("index2ans"):
        if not isinstance(choices, dict) or sorted(choices) != list(string.ascii_uppercase[: len(choices)]):
            raise ConfigError(f"{place}: index2ans must map A, B and so on to the options")
        row = row | {"options": [choices[letter] for letter in sorted(choices)]}
    try:
        question = Question.from_row(row)
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None
    reply = row["response"]
    if reply is None or isinstance(reply, dict):  # MMMU-Pro's scripts save a failure as {"error": ...}
        return Record(question, None, error=str((reply or {}).get("error", "no reply")))
    if isinstance(reply, list):
        raise ConfigError(f"{place}: the response is a list, not text")
    return Record(question, str(reply))
