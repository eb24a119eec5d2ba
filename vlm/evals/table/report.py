"""A table's scores: the report of one run, its score for each row, and the comparison of two runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import vlm
from vlm.batch.tables.output import write_csv
from vlm.errors import ConfigError
from vlm.evals.compare import changed_settings, count_same_replies, format_comparison, side_counts
from vlm.evals.report import count_gaps, first_error, format_report, speed_notes, usage
from vlm.evals.results import Record, Run, TableQuestion
from vlm.evals.statistics import difference_interval, mcnemar_p, mean_interval, permutation_p, wilson_interval
from vlm.evals.table.metrics import METRICS, SCORER_VERSION

FORMAT_VERSION = 1  # of the report and of the comparison

TableRun = Run[TableQuestion]
TableRecord = Record[TableQuestion]


def make_report(run: TableRun, metric: str | None = None) -> dict[str, Any]:
    """Score a run by every metric. The headline is `metric`, or else the run's own."""
    metric = _known(metric or run.settings["metric"])
    scored = [record for record in run.records if record.question.answers]
    scores = {name: _scores(name, scored) for name in METRICS}
    metrics = {name: _summary(name, scores[name]) for name in METRICS}
    scoring = {"metric": metric, "scorer_version": SCORER_VERSION, "scored_by_version": vlm.__version__}
    return {
        "format": "vlm-eval-table-report",
        "format_version": FORMAT_VERSION,
        "metric": metric,
        **metrics[metric],
        "total": len(run.records),
        "scored": len(scored),
        **count_gaps(run.records),
        "full_stops": sum(exact > anls for exact, anls in zip(scores["exact_match"], scores["anls"], strict=True)),
        "first_error": first_error(run.records),
        "metrics": metrics,
        **usage(run.records),
        "settings": run.settings | scoring,
    }


def report_text(report: dict[str, Any]) -> str:
    rows = [["", "score", "95% interval", "correct"]]
    for name in sorted(report["metrics"], key=lambda name: name != report["metric"]):
        summary = report["metrics"][name]
        if summary["score"] is not None:
            interval = " to ".join(_shown(name, bound) for bound in summary["confidence_interval"])
            correct = "-" if summary["correct"] is None else str(summary["correct"])
            rows.append([_title(name), _shown(name, summary["score"]), interval, correct])
    notes = [
        f"Scored {report['scored']} of {report['total']} questions. Failed, and given the worst score: "
        f"{report['failed']}. Cut off, and scored as they stand: {report['cut_off']}."
    ]
    if report["without_answer"]:
        notes.append(f"Left out because they have no answer in the table: {report['without_answer']}.")
    if report["full_stops"]:
        notes.append(f"Right but for a final full stop, which anls counts as an error: {report['full_stops']}.")
    return format_report(report, rows, notes + speed_notes(report))


def write_scores(run: TableRun, path: Path, delimiter: str) -> None:
    """A row for each question, for a spreadsheet."""

    def cells(record: TableRecord) -> list[Any]:
        question, answers = record.question, record.question.answers
        scores = [f"{metric.score(record.reply, answers):.4g}" if answers else "" for metric in METRICS.values()]
        if delimiter == ";":  # such a spreadsheet has decimal commas
            scores = [score.replace(".", ",") for score in scores]
        answer = json.dumps(answers, ensure_ascii=False) if len(answers) > 1 else "".join(answers)
        asked = [question.id, "\n".join(question.files), question.text, answer]
        return [*asked, record.reply, *scores, record.finish_reason, record.error]

    names = ["id", "file", "question", "answer", "reply", *METRICS, "finish_reason", "error"]
    write_csv(path, names, map(cells, run.records), delimiter)


def compare(a: TableRun, b: TableRun, metric: str | None = None) -> dict[str, Any]:
    """Pair two runs of one table. Both are scored by `metric`, or else by the one that they share."""
    pairs = _pair(a, b)
    if metric is None:
        metric = _known(a.settings["metric"])
        if metric != b.settings["metric"]:
            raise ConfigError(f"A is scored by {metric} and B by {b.settings['metric']}; choose one with --metric")
    records_a, records_b = zip(*pairs, strict=True)
    scores_a, scores_b = _scores(metric, records_a), _scores(metric, records_b)
    differences = [y - x for x, y in zip(scores_a, scores_b, strict=True)]
    sign, binary = -1 if METRICS[metric].lower_is_better else 1, METRICS[metric].binary
    # The largest changes first, as the text shows only a few.
    changes = sorted(zip(differences, records_a, strict=True), key=lambda change: -abs(change[0]))
    lost = [record.question.id for difference, record in changes if sign * difference < 0]
    gained = [record.question.id for difference, record in changes if sign * difference > 0]
    return {
        "format": "vlm-eval-table-comparison",
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "total": len(pairs),
        "a": _summary(metric, scores_a) | side_counts(a, records_a),
        "b": _summary(metric, scores_b) | side_counts(b, records_b),
        "same_reply": count_same_replies(pairs),
        "better_in_a": lost,
        "better_in_b": gained,
        "difference": fmean(differences),
        "confidence_interval": list(difference_interval(differences)),
        "test": "mcnemar" if binary else "permutation",
        "p_value": mcnemar_p(len(lost), len(gained)) if binary else permutation_p(differences),
        "changed_settings": changed_settings(a, b),
    }


def comparison_text(result: dict[str, Any]) -> str:
    metric, (low, high) = result["metric"], result["confidence_interval"]
    rows = [["run", _title(metric), "total", "failed", "cut off", "left out"]]
    for name in "ab":
        counts = [result["total"], *(result[name][key] for key in ("failed", "cut_off", "left_out"))]
        rows.append([name.upper(), _shown(metric, result[name]["score"]), *map(str, counts)])
    changed = {name: ["unset" if x is None else x for x in pair] for name, pair in result["changed_settings"].items()}
    lines = format_comparison(
        result | {"changed_settings": changed},
        rows,
        {f"Better in {name.upper()}": result[f"better_in_{name}"] for name in "ab"},
    )
    if METRICS[metric].binary:
        lines.append(f"B - A: {100 * result['difference']:+.1f} points (95%: {100 * low:+.1f} to {100 * high:+.1f})")
    else:
        lines.append(f"B - A: {result['difference']:+.3f} (95%: {low:+.3f} to {high:+.3f})")
    finding = "no evidence that the scores differ"
    if result["p_value"] < 0.05:
        finding = f"{'A' if (result['difference'] > 0) == METRICS[metric].lower_is_better else 'B'} is better"
        if low <= 0 <= high:
            finding += " here, though a rare large change that these rows miss could outweigh that"
    test = "Exact McNemar test" if METRICS[metric].binary else "Paired permutation test"
    return "\n".join([*lines, f"{test}: p = {result['p_value']:.3g}; {finding}"])


def _pair(a: TableRun, b: TableRun) -> list[tuple[TableRecord, TableRecord]]:
    """The questions with an answer in both runs. One run may have more, as after a `--limit` or added rows."""
    in_a, in_b = ({record.question.key: record for record in run.records} for run in (a, b))
    only_a = [record.question.id for key, record in in_a.items() if key not in in_b]
    only_b = [record.question.id for key, record in in_b.items() if key not in in_a]
    remedy = "If the table was edited, repeat the older run's command, which asks only what has changed"
    if only_a and only_b:
        raise ConfigError(
            f"the runs are of different tables: only A has the file and question of its {only_a[0]}, "
            f"and only B those of its {only_b[0]}. {remedy}"
        )
    pairs = [(x, in_b[key]) for key, x in in_a.items() if key in in_b]
    for x, y in pairs:
        if set(x.question.answers) != set(y.question.answers):
            raise ConfigError(f"the runs are of different tables: {x.question.id} has another answer. {remedy}")
    if not (pairs := [(x, y) for x, y in pairs if x.question.answers]):
        raise ConfigError("the two runs share no question that has an answer")
    return pairs


def _known(metric: str) -> str:
    if metric not in METRICS:
        raise ConfigError(f"the run is scored by {metric!r}, which this release lacks; choose another with --metric")
    return metric


def _scores(metric: str, records: Sequence[TableRecord]) -> list[float]:
    return [METRICS[metric].score(record.reply, record.question.answers) for record in records]


def _summary(metric: str, scores: Sequence[float]) -> dict[str, Any]:
    if not scores:
        return dict.fromkeys(("score", "confidence_interval", "correct"))
    correct = int(sum(scores)) if METRICS[metric].binary else None
    interval = mean_interval(scores) if correct is None else wilson_interval(correct, len(scores))
    return {"score": fmean(scores), "confidence_interval": list(interval), "correct": correct}


def _title(metric: str) -> str:
    return metric + " (lower is better)" * METRICS[metric].lower_is_better


def _shown(metric: str, score: float) -> str:
    return f"{score:.1%}" if METRICS[metric].binary else f"{score:.3f}"
