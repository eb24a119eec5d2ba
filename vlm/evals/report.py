"""A run's scores and settings, as JSON and as text."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import vlm
from vlm.evals.benchmarks import SPLIT_SIZES, discipline_of
from vlm.evals.dataset import Question
from vlm.evals.prompts import find_protocol
from vlm.evals.results import Record, Run
from vlm.evals.scoring import PARSER_VERSION, Verdict, judge, without_refusals
from vlm.evals.statistics import wilson_interval

FORMAT_VERSION = 1

Judged = Sequence[tuple[Record, Verdict]]


def make_report(run: Run, protocol: str | None = None, seed: int = 0) -> dict[str, Any]:
    """Score a run, with the metrics of `protocol` if that is given, or else of its own."""
    records = run.records
    by_metric = {name: [(record, judge(record, name)) for record in records] for name in metrics_of(run, protocol)}
    parser, judged = next(iter(by_metric.items()))
    scoring = {"rows": len(records), "parser": parser, "parser_version": PARSER_VERSION}
    return {
        "format": "vlm-eval-report",
        "format_version": FORMAT_VERSION,
        **_score(judged),
        "refused": sum(without_refusals(record.reply or "") is None for record in records),
        **count_gaps(records),
        "split_total": SPLIT_SIZES[run.settings["benchmark"]].get(str(run.settings.get("split"))),
        "first_error": first_error(records),
        "metrics": {name: _score(each) for name, each in by_metric.items()},
        "with_random_guesses": _score_with_guesses(judged, seed),
        "by_type": _score_by(judged, lambda question: "multiple-choice" if question.options else "open"),
        "by_discipline": _score_by(judged, lambda question: discipline_of(question.subject)),
        "by_subject": _score_by(judged, lambda question: question.subject),
        **usage(records),
        "settings": run.settings | scoring | {"scored_by_version": vlm.__version__},
    }


def count_gaps(records: Sequence[Record]) -> dict[str, int]:
    """How many questions lack a reply, the end of one, or an answer to score it by."""
    return {
        "failed": sum(record.reply is None for record in records),
        "cut_off": sum(record.finish_reason in ("length", "repetition") for record in records),
        "without_answer": sum(not record.question.answers for record in records),
    }


def first_error(records: Sequence[Record]) -> str | None:
    return next((f"{each.question.id}: {each.error}" for each in records if each.reply is None), None)


def usage(records: Sequence[Record]) -> dict[str, Any]:
    timed = [record.seconds for record in records if record.seconds is not None and record.reply is not None]
    seconds = sum(record.seconds or 0 for record in records)
    return {
        "seconds": seconds or None,
        "questions_per_second": len(timed) / seconds if seconds else None,
        "prompt_tokens": sum(record.prompt_tokens or 0 for record in records) or None,
        "completion_tokens": sum(record.completion_tokens or 0 for record in records) or None,
    }


def metrics_of(run: Run, protocol: str | None = None) -> tuple[str, ...]:
    return find_protocol(run.settings["benchmark"], protocol or run.settings["protocol"]).metrics


def predictions(run: Run) -> dict[str, str]:
    """What the benchmark's main_eval_only.py takes: a letter, or an open answer as text, for each id."""
    metric = metrics_of(run)[0]
    parsed = ((record, judge(record, metric).parsed) for record in run.records)
    return {each.question.id: (each.reply if isinstance(value, list) else value) or "" for each, value in parsed}


def _score(judged: Judged) -> dict[str, Any]:
    scored = sum(bool(record.question.answers) for record, _ in judged)
    correct = sum(verdict.correct for _, verdict in judged)
    return {
        "total": len(judged),
        "correct": correct if scored else None,
        "unparsed": sum(record.reply is not None and verdict.parsed is None for record, verdict in judged),
        "accuracy": correct / scored if scored else None,
        "confidence_interval": list(wilson_interval(correct, scored)) if scored else None,
    }


def _score_by(judged: Judged, key: Callable[[Question], str]) -> dict[str, Any]:
    groups = defaultdict(list)
    for record, verdict in judged:
        groups[key(record.question)].append((record, verdict))
    return {name: _score(groups[name]) for name in sorted(groups)}


def _score_with_guesses(judged: Judged, seed: int) -> dict[str, Any]:
    """The score if each unparsed choice is guessed, as the benchmark's scripts do."""
    guesses = 0
    guessed = []
    for record, verdict in judged:
        question = record.question
        if record.reply is not None and verdict.parsed is None and question.options:
            # Seeded by id, so that order is irrelevant. Only `random()` gives the same numbers in every Python.
            index = int(random.Random(f"{seed} {question.id}").random() * len(question.options))
            letter = list(question.choices)[index]
            verdict = Verdict(letter, letter in question.answers)
            guesses += 1
        guessed.append((record, verdict))
    score = _score(guessed)
    return {"seed": seed, "guesses": guesses, "correct": score["correct"], "accuracy": score["accuracy"]}


def report_text(report: dict[str, Any]) -> str:
    rows = [["", "correct", "total", "accuracy", "95% interval", "unparsed"]]
    for discipline, score in report["by_discipline"].items():
        rows.append(_row(discipline, score))
        subjects = report["by_subject"].items()
        rows += [_row(f"  {name}", each) for name, each in subjects if discipline_of(name) == discipline]
    rows += [_row(f"All {name}", score) for name, score in report["by_type"].items()]
    rows += [_row(f"Overall ({name})", score) for name, score in report["metrics"].items()]
    return format_report(report, rows, _notes(report))


def format_report(report: dict[str, Any], rows: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """The settings, the table of scores, the notes, and then the first failure."""
    lines = [f"{name}: {format_setting(value)}" for name, value in report["settings"].items()]
    lines += ["", *format_table(rows), "", *notes]
    if report["first_error"]:
        lines.append(f"First failure: {report['first_error']}")
    return "\n".join(lines)


def speed_notes(report: dict[str, Any]) -> list[str]:
    rate = report["questions_per_second"]
    return [f"{rate:.3g} questions per second, over {report['seconds']:.1f} s."] if rate else []


def _notes(report: dict[str, Any]) -> list[str]:
    notes = [
        f"Scored wrong: {report['unparsed']} unparsed ({report['refused']} of them refusals) "
        f"and {report['failed']} failed. Cut off at the token limit: {report['cut_off']}."
    ]
    if (guessed := report["with_random_guesses"])["accuracy"] is not None:
        notes.append(
            f"With {guessed['guesses']} random guesses for unparsed choices (seed {guessed['seed']}): "
            f"{guessed['correct']} correct, {guessed['accuracy']:.1%}."
        )
    notes += speed_notes(report)
    if report["without_answer"]:
        notes.append(f"{report['without_answer']} questions have no published answer, and are not in the accuracy.")
    if report["split_total"] not in (None, report["total"]):
        notes.append(f"Not the benchmark's score: {report['total']} questions; the split has {report['split_total']}.")
    return notes


def _row(name: str, score: dict[str, Any]) -> list[str]:
    if score["accuracy"] is None:
        return [name, "-", str(score["total"]), "-", "-", str(score["unparsed"])]
    low, high = score["confidence_interval"]
    shares = [f"{score['accuracy']:.1%}", f"{low:.1%} to {high:.1%}"]
    return [name, str(score["correct"]), str(score["total"]), *shares, str(score["unparsed"])]


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *others = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]


def format_setting(value: Any) -> str:
    if value is None:
        return "not recorded"
    return value if isinstance(value, str) and "\n" not in value else json.dumps(value, ensure_ascii=False)
