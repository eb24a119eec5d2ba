"""The `vlm` command. Each subcommand is a module with `add_flags(parser)` and `run(args)`."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

import vlm
from vlm.cli.parser import FlagParser
from vlm.cli.terminal import printable
from vlm.errors import ConfigError, VLMError

COMMANDS = {
    "serve": "serve a model over OpenAI's and Anthropic's HTTP APIs",
    "chat": "ask a model about images, PDFs or videos, once or interactively",
    "run-batch": "answer every row of a file, folder or table, resuming where an earlier run stopped",
    "eval": "score a model on MMMU, or on your own table of questions and answers",
    "plan": "show what each rank would hold, and whether the model fits, without loading it",
    "verify": "check that this engine and transformers give the same answer for a model",
    "bench": "measure the latency and throughput of any OpenAI-compatible server",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    name = _command_name(argv[:1])
    _log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot
    try:
        command = importlib.import_module(f"vlm.cli.{name.replace('-', '_')}")
        parser = FlagParser(prog=f"vlm {name}", description=COMMANDS[name])
        command.add_flags(parser)
        command.run(parser.parse(argv[1:]))
        sys.stdout.flush()
    except VLMError as error:
        print(f"vlm {name}: error:", *printable(str(error)).split(), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _command_name(argv: Sequence[str]) -> str:
    """Exits with the help, the version or an error unless `argv` names a command."""
    if argv and argv[0] in COMMANDS:  # reading the version takes 40 ms
        return argv[0]
    parser = argparse.ArgumentParser(
        prog="vlm", description="A serving engine for vision-language models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=vlm.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser.parse_args(argv or ["--help"]).command


def _log_to_stderr() -> None:
    logger = logging.getLogger("vlm")
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
