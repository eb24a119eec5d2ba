"""Two runs, question by question."""

from typing import Any

from vlm.errors import ConfigError
from vlm.evals.records import Run
from vlm.evals.report import metrics_of
from vlm.evals.scoring import judge
from vlm.evals.statistics import difference_interval, mcnemar_p

FORMAT_VERSION = 1


def compare(a: Run, b: Run, protocol: str | None = None) -> dict[str, Any]:
    """Each run is scored by its own protocol's first metric, unless `protocol` names one for both."""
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
            "failed": sum(pair[index].reply is None for pair in pairs),
            "cut_off": sum(pair[index].finish_reason == "length" for pair in pairs),
            "left_out": len(run.records) - len(pairs),
            "parser": metric,
        }

    return {
        "format": "vlm-eval-comparison",
        "format_version": FORMAT_VERSION,
        "total": len(pairs),
        "a": side(0, a, metric_a),
        "b": side(1, b, metric_b),
        "same_reply": sum(x.reply is not None and x.reply == y.reply for x, y in pairs),
        "only_a_correct": lost,
        "only_b_correct": gained,
        "difference": (len(gained) - len(lost)) / len(pairs),
        "confidence_interval": list(difference_interval(len(lost), len(gained), len(pairs))),
        "p_value": mcnemar_p(len(lost), len(gained)),
        "changed_settings": {
            name: [a.settings.get(name), b.settings.get(name)]
            for name in a.settings | b.settings
            if a.settings.get(name) != b.settings.get(name)
        },
    }
