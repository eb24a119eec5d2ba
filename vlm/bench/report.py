"""Rounds reduced to medians and spread, as JSON or a table."""

from collections.abc import Sequence
from dataclasses import fields
from statistics import median
from typing import Any

from vlm.bench.rounds import Round

FORMAT_VERSION = 1

# heading: (field of Round, scale)
_TIMED_COLUMNS = {
    "first token ms": ("time_to_first_token_s", 1000),
    "ms/token": ("time_per_token_s", 1000),
    "tokens/s": ("tokens_per_s", 1),
    "requests/s": ("requests_per_s", 1),
}


def summarise(rounds: Sequence[Round]) -> dict[str, Any]:
    return {field.name: _spread([getattr(each, field.name) for each in rounds]) for field in fields(Round)}


def table(workloads: dict[str, dict[str, Any]]) -> str:
    """A Markdown table of each workload's summary. A timed cell is the median, and half the range as a share of it."""
    rows = [["workload", "clients", *_TIMED_COLUMNS, "prompt", "cached"]]
    for name, summary in workloads.items():
        if "error" in summary:
            cells = ["failed", *["-"] * (len(_TIMED_COLUMNS) + 1)]
        else:
            cells = [_timed_cell(summary[field], scale) for field, scale in _TIMED_COLUMNS.values()]
            cells += [_count_cell(summary[field]) for field in ("prompt_tokens", "cached_tokens")]
        rows.append([name, str(summary["concurrency"]), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _spread(values: list[Any]) -> dict[str, Any] | None:
    if None in values:
        return None
    return {"median": median(values), "min": min(values), "max": max(values), "rounds": values}


def _timed_cell(spread: dict[str, Any] | None, scale: int) -> str:
    if spread is None:
        return "-"
    value = spread["median"] * scale
    text = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    if len(spread["rounds"]) == 1:
        return text
    return f"{text} ±{(spread['max'] - spread['min']) / 2 / spread['median']:.0%}"


def _count_cell(spread: dict[str, Any] | None) -> str:
    return "-" if spread is None else f"{spread['median']:.0f}"
