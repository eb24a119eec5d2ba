"""`vlm serve MODEL`"""

import argparse
import os
import signal
import sys
from contextlib import suppress

from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.errors import ConfigError


def add_flags(parser: FlagParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; 0.0.0.0 is all of them (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 takes any free port (default: 8000)")
    add("--served-model-name", nargs="+", metavar="NAME", help="what requests call the model (default: MODEL)")
    add(
        "--shutdown-timeout",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long open requests may take to finish after SIGTERM (default: 30)",
    )
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    options = engine_options(args)
    if os.environ.get("VLLM_API_KEY"):
        raise ConfigError("VLLM_API_KEY is set, but this server checks no keys; unset it and put a proxy in front")
    # While the model loads there is nothing to drain. Leave through the `with` blocks, which end the engine.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    # Each import waits until the checks before it have passed: torch alone takes seconds.
    from vlm.server.lifecycle import listen, serve

    with listen(args.host, args.port) as listener:
        from vlm.sdk import AsyncLLM
        from vlm.server.app import create_app

        with AsyncLLM(**options) as llm:
            app = create_app(llm, args.served_model_name or [options["model"]], options["model"])
            serve(app, listener, llm, args.shutdown_timeout)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, 0 or more")


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
