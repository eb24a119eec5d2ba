"""Reports and comparisons as text."""

import json
from collections.abc import Sequence
from typing import Any

from vlm.evals.benchmarks import discipline_of


def report_text(report: dict[str, Any]) -> str:
    rows = [["", "correct", "total", "accuracy", "95% interval", "unparsed"]]
    for discipline, score in report["by_discipline"].items():
        rows.append(_row(discipline, score))
        subjects = report["by_subject"].items()
        rows += [_row(f"  {name}", each) for name, each in subjects if discipline_of(name) == discipline]
    rows += [_row(f"All {name}", score) for name, score in report["by_type"].items()]
    rows += [_row(f"Overall ({name})", score) for name, score in report["metrics"].items()]
    settings = [f"{name}: {_value(value)}" for name, value in report["settings"].items()]
    return "\n".join([*settings, "", *_table(rows), "", *_notes(report)])


def comparison_text(result: dict[str, Any]) -> str:
    rows = [["run", "correct", "total", "accuracy", "failed", "cut off", "left out", "parser"]]
    for name in "ab":
        side = result[name]
        cells = [side["correct"], result["total"], f"{side['accuracy']:.1%}"]
        rows.append([name.upper(), *map(str, cells + [side[k] for k in ("failed", "cut_off", "left_out", "parser")])])
    low, high = result["confidence_interval"]
    finding = "the accuracies differ" if result["p_value"] < 0.05 else "no evidence that the accuracies differ"
    lines = [*_table(rows), ""]
    lines += [f"{name}: {_value(a)} in A, {_value(b)} in B" for name, (a, b) in result["changed_settings"].items()]
    lines.append(f"Identical replies: {result['same_reply']} of {result['total']}")
    for name in "ab":
        ids = result[f"only_{name}_correct"]
        shown = f" ({', '.join(ids[:5])}{', ...' * (len(ids) > 5)})" if ids else ""
        lines.append(f"Right only in {name.upper()}: {len(ids)}{shown}")
    lines.append(f"B - A: {100 * result['difference']:+.1f} points (95%: {100 * low:+.1f} to {100 * high:+.1f})")
    lines.append(f"Exact McNemar test: p = {result['p_value']:.3g}; {finding}")
    return "\n".join(lines)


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
    if report["questions_per_second"]:
        notes.append(f"{report['questions_per_second']:.3g} questions per second, over {report['seconds']:.1f} s.")
    if report["without_answer"]:
        notes.append(f"{report['without_answer']} questions have no published answer, and are not in the accuracy.")
    if report["split_total"] not in (None, report["total"]):
        notes.append(f"Not the benchmark's score: {report['total']} questions; the split has {report['split_total']}.")
    if report["first_error"]:
        notes.append(f"First failure: {report['first_error']}")
    return notes


def _row(name: str, score: dict[str, Any]) -> list[str]:
    if score["accuracy"] is None:
        return [name, "-", str(score["total"]), "-", "-", str(score["unparsed"])]
    low, high = score["confidence_interval"]
    shares = [f"{score['accuracy']:.1%}", f"{low:.1%} to {high:.1%}"]
    return [name, str(score["correct"]), str(score["total"]), *shares, str(score["unparsed"])]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *others = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]


def _value(value: Any) -> str:
    if value is None:
        return "not recorded"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
