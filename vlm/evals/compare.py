"""Compares two runs question by question, with a paired test."""

from collections.abc import Sequence
from typing import Any

from vlm.errors import ConfigError
from vlm.evals.report import count_gaps, format_setting, format_table, metrics_of
from vlm.evals.results import Record, Run
from vlm.evals.scoring import judge
from vlm.evals.statistics import difference_interval, mcnemar_p

FORMAT_VERSION = 1


def compare(a: Run, b: Run, protocol: str | None = None) -> dict[str, Any]:
    """Pair the shared questions. Each run is scored by its own protocol's first metric, or both by `protocol`'s."""
    in_b = {record.question.id: record for record in b.records if record.question.answers}
    pairs = [(x, in_b[x.question.id]) for x in a.records if x.question.answers and x.question.id in in_b]
    if not pairs:
        raise ConfigError("the two runs share no question that has a known answer")
    for x, y in pairs:
        if (x.question.options, set(x.question.answers)) != (y.question.options, set(y.question.answers)):
            raise ConfigError(f"the runs are of different data: {x.question.id} has other options or another answer")

    metric_a, metric_b = metrics_of(a, protocol)[0], metrics_of(b, protocol)[0]
    verdicts = {x.question.id: (judge(x, metric_a), judge(y, metric_b)) for x, y in pairs}
    lost = [key for key, (x, y) in verdicts.items() if x.correct and not y.correct]
    gained = [key for key, (x, y) in verdicts.items() if y.correct and not x.correct]

    def side(index: int, run: Run, metric: str) -> dict[str, Any]:
        correct = sum(pair[index].correct for pair in verdicts.values())
        return {
            "correct": correct,
            "accuracy": correct / len(pairs),
            **side_counts(run, [pair[index] for pair in pairs]),
            "parser": metric,
        }

    return {
        "format": "vlm-eval-comparison",
        "format_version": FORMAT_VERSION,
        "total": len(pairs),
        "a": side(0, a, metric_a),
        "b": side(1, b, metric_b),
        "same_reply": count_same_replies(pairs),
        "only_a_correct": lost,
        "only_b_correct": gained,
        "difference": (len(gained) - len(lost)) / len(pairs),
        "confidence_interval": list(difference_interval([y.correct - x.correct for x, y in verdicts.values()])),
        "p_value": mcnemar_p(len(lost), len(gained)),
        "changed_settings": changed_settings(a, b),
    }


def side_counts(run: Run, paired: Sequence[Record]) -> dict[str, int]:
    gaps = count_gaps(paired)
    return {"failed": gaps["failed"], "cut_off": gaps["cut_off"], "left_out": len(run.records) - len(paired)}


def count_same_replies(pairs: Sequence[tuple[Record, Record]]) -> int:
    return sum(x.reply is not None and x.reply == y.reply for x, y in pairs)


def changed_settings(a: Run, b: Run) -> dict[str, list[Any]]:
    values = {name: [a.settings.get(name), b.settings.get(name)] for name in a.settings | b.settings}
    return {name: [x, y] for name, (x, y) in values.items() if x != y}


def comparison_text(result: dict[str, Any]) -> str:
    rows = [["run", "correct", "total", "accuracy", "failed", "cut off", "left out", "parser"]]
    for name in "ab":
        side = result[name]
        cells = [side["correct"], result["total"], f"{side['accuracy']:.1%}"]
        rows.append([name.upper(), *map(str, cells + [side[k] for k in ("failed", "cut_off", "left_out", "parser")])])
    low, high = result["confidence_interval"]
    finding = "the accuracies differ" if result["p_value"] < 0.05 else "no evidence that the accuracies differ"
    wins = {f"Right only in {name.upper()}": result[f"only_{name}_correct"] for name in "ab"}
    lines = format_comparison(result, rows, wins)
    lines.append(f"B - A: {100 * result['difference']:+.1f} points (95%: {100 * low:+.1f} to {100 * high:+.1f})")
    lines.append(f"Exact McNemar test: p = {result['p_value']:.3g}; {finding}")
    return "\n".join(lines)


def format_comparison(result: dict[str, Any], rows: Sequence[Sequence[str]], wins: dict[str, list[str]]) -> list[str]:
    """The table of the two runs, the settings that differ, and under each title the questions that one run won."""
    lines = [*format_table(rows), ""]
    lines += [
        f"{name}: {format_setting(a)} in A, {format_setting(b)} in B"
        for name, (a, b) in result["changed_settings"].items()
    ]
    lines.append(f"Identical replies: {result['same_reply']} of {result['total']}")
    for title, ids in wins.items():
        shown = f" ({', '.join(ids[:5])}{', ...' * (len(ids) > 5)})" if ids else ""
        lines.append(f"{title}: {len(ids)}{shown}")
    return lines
