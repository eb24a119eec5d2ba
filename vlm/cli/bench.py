"""`vlm bench URL`"""

import argparse
import dataclasses
import json
import logging
import re
from collections.abc import Sequence
from statistics import median
from typing import Any

from vlm.bench import WORKLOADS, BenchError, Load, Pictures, Round, Server, run_round
from vlm.cli.parser import FlagParser
from vlm.cli.values import positive

logger = logging.getLogger("vlm")

_FORMAT_VERSION = 1
# heading: (field of Round, scale)
_TIMED_COLUMNS = {
    "first token ms": ("time_to_first_token_s", 1000),
    "ms/token": ("time_per_token_s", 1000),
    "tokens/s": ("tokens_per_s", 1),
    "requests/s": ("requests_per_s", 1),
}


def add_flags(parser: FlagParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the server, with or without /v1")
    add("--model", metavar="NAME", help="the model to ask (default: the first that the server lists)")
    add("--api-key", metavar="KEY", help="a bearer token (default: $VLLM_API_KEY, then $OPENAI_API_KEY)")
    add(
        "--workload",
        action="extend",
        nargs="+",
        choices=WORKLOADS,
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)} (default: all)",
    )
    add("--repeat", type=positive, default=3, metavar="N", help="timed rounds, after one to warm up (default: 3)")
    add("--max-tokens", type=positive, default=64, metavar="N", help="tokens in each reply (default: 64)")
    add("--concurrency", type=positive, metavar="N", help="clients in concurrent workloads (default: 8 image, 16 text)")
    add("--image", metavar="FILE", help="a photo to base the pictures on (default: generated pictures)")
    add("--image-size", type=_image_size, default=(1024, 512), metavar="WxH", help="in pixels (default: 1024x512)")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> None:
    load = Load(args.max_tokens, Pictures(args.image_size, args.image))
    server = Server.connect(args.url, args.model, args.api_key)
    workloads = {name: _measure(server, name, load, args) for name in dict.fromkeys(args.workload or WORKLOADS)}
    if args.json:
        settings = {name: getattr(args, name) for name in ("repeat", "max_tokens", "image", "image_size")}
        header = {"format_version": _FORMAT_VERSION, "url": server.base_url, "model": server.model}
        print(json.dumps(header | settings | {"workloads": workloads}, indent=2))
    else:
        print(_table(workloads))
    if failed := [name for name, summary in workloads.items() if "error" in summary]:
        raise BenchError(f"{', '.join(failed)} failed; {failed[0]}: {workloads[failed[0]]['error']}")


def _measure(server: Server, name: str, load: Load, args: argparse.Namespace) -> dict[str, Any]:
    workload = WORKLOADS[name]
    if args.concurrency and workload.concurrency > 1:
        workload = dataclasses.replace(workload, concurrency=args.concurrency)
    rounds = []
    try:
        for number in range(args.repeat + 1):
            logger.info("%s: %s", name, f"round {number} of {args.repeat}" if number else "warming up")
            rounds.append(run_round(server, workload, load))
    except BenchError as error:
        return {"concurrency": workload.concurrency, "error": str(error)}
    return {"concurrency": workload.concurrency} | _summarise(rounds[1:])


def _image_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1024x512, with sides from 1 to 9999")
    return int(match[1]), int(match[2])


def _summarise(rounds: Sequence[Round]) -> dict[str, Any]:
    return {field.name: _spread([getattr(each, field.name) for each in rounds]) for field in dataclasses.fields(Round)}


def _table(workloads: dict[str, dict[str, Any]]) -> str:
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
