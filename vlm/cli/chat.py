"""`vlm chat MODEL [--image FILE]... [QUESTION]`"""

import argparse
import asyncio
import contextlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm.cli import values
from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.cli.terminal import printable
from vlm.errors import ConfigError, RequestError
from vlm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from vlm.sdk import AsyncLLM

_HELP = "/image FILE adds an image to your next question, /clear starts again, and /quit or Ctrl-D leaves."


def add_flags(parser: FlagParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument
    add("question", nargs="?", metavar="QUESTION", help="leave it out for an interactive chat")
    add("--image", action="append", default=[], metavar="FILE", help="an image to ask about; may be repeated")
    add("--system-prompt", metavar="TEXT", help="a system message to begin with")
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=values.size, metavar="N", help="most tokens in an answer (default: all that fit)")
    add("--temperature", type=float, default=0.0, metavar="X", help="0 is greedy (default: 0)")
    add("--top-p", type=float, metavar="X", help="sample from the likeliest tokens that hold this probability")
    add("--top-k", type=values.size, metavar="N", help="sample from this many of the likeliest tokens")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, discourages tokens that have appeared")


def run(args: argparse.Namespace) -> None:
    if "model" in args and args.question is None:
        args.model_argument, args.question = None, args.model_argument
    options = engine_options(args)
    sampling = _sampling_options(args)
    images = [values.read_image(path).data for path in args.image]

    from vlm.sdk import AsyncLLM

    with AsyncLLM(**options) as llm, asyncio.Runner() as runner:
        conversation = Conversation(llm, SamplingParams(**llm.sampling_defaults | sampling), args.system_prompt)
        if args.question is None:
            _interact(conversation, images, runner)
        else:
            runner.run(conversation.ask(args.question, images))


class Conversation:
    def __init__(self, llm: "AsyncLLM", sampling_params: SamplingParams, system_prompt: str | None) -> None:
        self._llm = llm
        self._sampling_params = sampling_params
        self._system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.turns: list[dict[str, Any]] = []

    async def ask(self, question: str, images: list[bytes]) -> None:
        """Stream the answer to stdout. The turn joins the history once any of its answer has been shown."""
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
        turn = {"role": "user", "content": parts}
        reply = self._llm.chat([*self._system_messages, *self.turns, turn], self._sampling_params)
        answer = ""
        try:
            async for delta in reply.deltas():
                text = delta.text if answer else delta.text.lstrip()
                answer += text
                print(printable(text), end="", flush=True)
        finally:
            reply.abort()
            if answer:
                print(flush=True)
                self.turns += [turn, {"role": "assistant", "content": answer}]
        if reply.output.outputs[0].finish_reason == "length":
            _notify("[the answer reached the token limit]")


def _interact(conversation: Conversation, images: list[bytes], runner: asyncio.Runner) -> None:
    """Answer typed questions until the user leaves. `images` go with the first question."""
    _notify(_HELP)
    for line in _typed_lines():
        command, _, argument = line.partition(" ")
        turns_before = len(conversation.turns)
        try:
            if command in ("/quit", "/exit"):
                return
            if command == "/clear":
                conversation.turns, images = [], []
            elif command == "/image" and argument:
                images.append(values.read_image(_unquoted(argument.strip())).data)
                _notify("[the image goes with your next question]")
            elif command.startswith("/") and command[1:].isalpha():
                _notify(_HELP)
            else:
                runner.run(conversation.ask(line, images))
        except KeyboardInterrupt:
            _notify("[stopped]")
        except ConfigError as error:
            _notify(f"error: {error}")
        except RequestError as error:
            _notify(f"error: {error}\n[that turn is left out{', with its images' if images else ''}]")
            images = []
        if len(conversation.turns) > turns_before:
            images = []


def _typed_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing and history)
    while True:
        if sys.stdin.isatty() and not at_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if at_terminal else "").strip()
        except EOFError:
            if at_terminal:
                print()
            return
        if line:
            yield line


def _sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    names = ("max_tokens", "temperature", "top_p", "top_k", "repetition_penalty")
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    try:
        SamplingParams(**options)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    return options


def _unquoted(path: str) -> str:
    """Undo the quotes or escapes that a terminal adds to the path of a file dropped on it."""
    with contextlib.suppress(ValueError, OSError):
        if not Path(path).exists() and len(words := shlex.split(path)) == 1:
            return words[0]
    return path


def _notify(message: str) -> None:
    print(printable(message), file=sys.stderr)
