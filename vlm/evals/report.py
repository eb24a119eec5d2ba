"""A run's scores and settings, as JSON."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from vlm.evals.benchmarks import discipline_of
from vlm.evals.locate import SPLIT_SIZES
from vlm.evals.protocols import find_protocol
from vlm.evals.records import Question, Record, Run
from vlm.evals.refusals import without_refusals
from vlm.evals.scoring import PARSER_VERSION, Verdict, judge
from vlm.evals.statistics import wilson_interval

FORMAT_VERSION = 1

Judged = Sequence[tuple[Record, Verdict]]


def metrics_of(run: Run, protocol: str | None = None) -> tuple[str, ...]:
    return find_protocol(run.settings["benchmark"], protocol or run.settings["protocol"]).metrics


def make_report(run: Run, protocol: str | None = None, seed: int = 0) -> dict[str, Any]:
    """`protocol` scores with another protocol's metrics than the run's own."""
    records = run.records
    by_metric = {name: [(record, judge(record, name)) for record in records] for name in metrics_of(run, protocol)}
    parser, judged = next(iter(by_metric.items()))
    timed = [record.seconds for record in records if record.seconds is not None and record.reply is not None]
    seconds = sum(record.seconds or 0 for record in records)
    scoring = {"rows": len(records), "parser": parser, "parser_version": PARSER_VERSION}
    return {
        "format": "vlm-eval-report",
        "format_version": FORMAT_VERSION,
        **_score(judged),
        "refused": sum(without_refusals(record.reply or "") is None for record in records),
        "failed": sum(record.reply is None for record in records),
        "cut_off": sum(record.finish_reason == "length" for record in records),
        "without_answer": sum(not record.question.answers for record in records),
        "split_total": SPLIT_SIZES[run.settings["benchmark"]].get(str(run.settings.get("split"))),
        "first_error": next((f"{each.question.id}: {each.error}" for each in records if each.reply is None), None),
        "metrics": {name: _score(each) for name, each in by_metric.items()},
        "with_random_guesses": _with_guesses(judged, seed),
        "by_type": _grouped(judged, lambda question: "multiple-choice" if question.options else "open"),
        "by_discipline": _grouped(judged, lambda question: discipline_of(question.subject)),
        "by_subject": _grouped(judged, lambda question: question.subject),
        "seconds": seconds or None,
        "questions_per_second": len(timed) / seconds if seconds else None,
        "prompt_tokens": sum(record.prompt_tokens or 0 for record in records) or None,
        "completion_tokens": sum(record.completion_tokens or 0 for record in records) or None,
        "settings": run.settings | scoring | {"scored_by_version": version("vlm-engine")},
    }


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


def _grouped(judged: Judged, key: Callable[[Question], str]) -> dict[str, Any]:
    groups = defaultdict(list)
    for record, verdict in judged:
        groups[key(record.question)].append((record, verdict))
    return {name: _score(groups[name]) for name in sorted(groups)}


def _with_guesses(judged: Judged, seed: int) -> dict[str, Any]:
    """The benchmark's scripts pick at random where they read no letter. Seeding by id makes order irrelevant."""
    guesses = 0
    guessed = []
    for record, verdict in judged:
        question = record.question
        if record.reply is not None and verdict.parsed is None and question.options:
            # Only `random()` is promised to give the same numbers in every Python.
            index = int(random.Random(f"{seed} {question.id}").random() * len(question.options))
            letter = list(question.choices)[index]
            verdict = Verdict(letter, letter in question.answers)
            guesses += 1
        guessed.append((record, verdict))
    score = _score(guessed)
    return {"seed": seed, "guesses": guesses, "correct": score["correct"], "accuracy": score["accuracy"]}
