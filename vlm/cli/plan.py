"""`vlm plan MODEL`"""

import argparse
import json
import re
from decimal import Decimal

import msgspec

from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.cli.terminal import printable
from vlm.config import EngineConfig
from vlm.errors import VLMError

_FORMAT_VERSION = 1
_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?(?:[eE]\+?\d{1,2})?) *(?:(?P<prefix>[kmgt])(?P<rest>i?b?)|b)?", re.I)


def add_flags(parser: FlagParser) -> None:
    parser.add_argument(
        "--device-memory",
        type=_memory,
        metavar="SIZE",
        help="each rank's device, as 80GiB or 24GB; a GPU unless --device cpu (default: this machine's)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    config = EngineConfig.from_options(**engine_options(args))

    from vlm.engine.capacity.planner import forecast  # torch takes seconds, so the flags are checked first

    result = forecast(config, args.device_memory)
    if args.json:
        print(json.dumps({"format_version": _FORMAT_VERSION} | msgspec.to_builtins(result), indent=2))
    else:
        print(printable(result.text()))
    if result.problem:
        raise VLMError(result.problem)


def _memory(text: str) -> int:
    """GB is a power of 1000 and GiB of 1024. A bare letter reads as in the other flags: g like GB, G like GiB."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 80GiB, 24GB or 24e9")
    size = Decimal(match["number"])
    if prefix := match["prefix"]:
        binary = "i" in match["rest"].lower() if match["rest"] else prefix.isupper()
        size *= (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    if not 2**20 <= size <= 2**50:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 1MiB to 1024TiB; give a unit, as in 80GiB")
    return int(size)
