"""`vlm bench URL`"""

import argparse
import dataclasses
import json
import logging
import re
from typing import Any

from vlm.bench import WORKLOADS, BenchError, Load, Pictures, Server, report, run_round
from vlm.cli.parser import FlagParser
from vlm.cli.values import positive

logger = logging.getLogger("vlm")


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
        header = {"format_version": report.FORMAT_VERSION, "url": server.base_url, "model": server.model}
        print(json.dumps(header | settings | {"workloads": workloads}, indent=2))
    else:
        print(report.table(workloads))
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
    return {"concurrency": workload.concurrency} | report.summarise(rounds[1:])


def _image_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1024x512, with sides from 1 to 9999")
    return int(match[1]), int(match[2])
