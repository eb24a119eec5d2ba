"""`vlm chat MODEL [--image FILE]... [--video FILE]... [QUESTION]`"""

import argparse
import asyncio
import contextlib
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm.cli import values
from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.cli.sampling_flags import add_sampling_flags, sampling_options
from vlm.cli.terminal import printable
from vlm.errors import ConfigError, RequestError, counted
from vlm.media.attachments import Attachment, read_image, read_video
from vlm.media.pages import PageSelection
from vlm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from vlm.sdk import AsyncLLM

_HELP = (
    "/image FILE and /video FILE add a file to your next question, and /pages 1-3,7 chooses pages of the last PDF.\n"
    "/clear starts again, and /quit or Ctrl-D leaves."
)
_READERS = {"/image": read_image, "/video": read_video}
_CUT_SHORT = {"length": "[the answer reached the token limit]", "repetition": "[the answer was stopped in a loop]"}


def add_flags(parser: FlagParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument
    add("question", nargs="?", metavar="QUESTION", help="leave it out for an interactive chat")
    add("--image", action="append", default=[], metavar="FILE", help="an image or PDF to ask about; may be repeated")
    add("--pages", metavar="RANGES", help="the pages of each PDF or TIFF, such as 1-3,7 (default: all)")
    add("--video", action="append", default=[], metavar="FILE", help="a video to ask about; may be repeated")
    add("--system-prompt", metavar="TEXT", help="a system message to begin with")
    add_sampling_flags(sampling := parser.add_argument_group("sampling"))
    add = sampling.add_argument
    add("--top-p", type=float, metavar="X", help="sample from the likeliest tokens that hold this probability")
    add("--top-k", type=values.size, metavar="N", help="sample from this many of the likeliest tokens")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, discourages tokens that have appeared")


def run(args: argparse.Namespace) -> None:
    if "model" in args and args.question is None:
        args.model_argument, args.question = None, args.model_argument
    options = engine_options(args)
    sampling = _sampling_options(args)
    attached = Attached([*map(read_image, args.image), *map(read_video, args.video)])
    if args.pages is not None:
        attached.choose_pages(args.pages, "--pages")

    from vlm.sdk import AsyncLLM

    with AsyncLLM(**options) as llm, asyncio.Runner() as runner:
        conversation = Conversation(llm, SamplingParams(**llm.sampling_defaults | sampling), args.system_prompt)
        if args.question is None:
            _interact(conversation, attached, runner)
        else:
            runner.run(conversation.ask(args.question, attached))


@dataclass
class Attached:
    """The files for the next question."""

    files: list[Attachment] = field(default_factory=list)
    pages: dict[int, PageSelection] = field(default_factory=dict)  # by the file's index

    def choose_pages(self, text: str, param: str, newest_only: bool = False) -> None:
        """Select pages in each paged file, or in the one that was added last."""
        try:
            selection = PageSelection.parse(text, param)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        counts = {index: file.page_count for index, file in enumerate(self.files) if file.page_count}
        if not counts:
            raise ConfigError(f"{param} needs a PDF or a TIFF of several pages, and none has been given")
        for index, count in [counts.popitem()] if newest_only else counts.items():
            if not selection.within(count):
                raise ConfigError(f"{param} is {selection}, but {self.files[index].name} has {counted(count, 'page')}")
            self.pages[index] = selection

    def parts(self) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = [{"type": file.kind, file.kind: file.source} for file in self.files]
        for index, selection in self.pages.items():
            parts[index]["pages"] = str(selection)
        return parts


class Conversation:
    def __init__(self, llm: "AsyncLLM", sampling_params: SamplingParams, system_prompt: str | None) -> None:
        self._llm = llm
        self._sampling_params = sampling_params
        self._system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._file_names: dict[str | None, str] = {}  # by the field that an error would name
        self.turns: list[dict[str, Any]] = []

    async def ask(self, question: str, attached: Attached) -> None:
        """Stream the answer to stdout, after any reasoning to stderr. A turn with some answer joins the history."""
        turn = {"role": "user", "content": [*attached.parts(), {"type": "text", "text": question}]}
        messages = [*self._system_messages, *self.turns, turn]
        for index, file in enumerate(attached.files):
            self._file_names[f"messages[{len(messages) - 1}].content[{index}].{file.kind}"] = file.name
        reply = self._llm.chat(messages, self._sampling_params)
        answer = reasoning = ""
        try:
            async for delta in reply.deltas():
                if delta.reasoning:
                    _notify(delta.reasoning if reasoning else f"[thinking]\n{delta.reasoning}", end="")
                    reasoning += delta.reasoning
                text = delta.text if answer else delta.text.lstrip()
                if reasoning and text and not answer:
                    _notify("\n[answer]")
                answer += text
                print(printable(text), end="", flush=True)
        except RequestError as error:
            raise error.for_field(name) if (name := self._file_names.get(error.param)) else error from None
        finally:
            reply.abort()
            if answer:
                print(flush=True)
                # Special tokens that were kept return as plain text, so they cannot end a turn or stand for an image.
                self.turns += [turn, {"role": "assistant", "content": answer, "reasoning": reasoning}]
            elif reasoning:
                _notify("\n[no answer]")
        if notice := _CUT_SHORT.get(reply.output.outputs[0].finish_reason or ""):
            _notify(notice)


def _interact(conversation: Conversation, attached: Attached, runner: asyncio.Runner) -> None:
    """Answer typed questions until the user leaves. `attached` goes with the first question."""
    _notify(_HELP)
    for line in _typed_lines():
        command, _, argument = line.partition(" ")
        turns_before = len(conversation.turns)
        try:
            if command in ("/quit", "/exit"):
                return
            if command == "/clear":
                conversation.turns, attached = [], Attached()
            elif command in _READERS and argument:
                attached.files.append(file := _READERS[command](_unquoted(argument.strip())))
                what = f"file, of {counted(file.page_count, 'page')}," if file.page_count else file.kind
                _notify(f"[the {what} goes with your next question]")
            elif command == "/pages" and argument:
                attached.choose_pages(argument, command, newest_only=True)
            elif command.startswith("/") and command[1:].isalpha():
                _notify(_HELP)
            else:
                runner.run(conversation.ask(line, attached))
        except KeyboardInterrupt:
            _notify("[stopped]")
        except ConfigError as error:
            _notify(f"error: {error}")
        except RequestError as error:
            _notify(f"error: {error}\n[that turn is left out{', with its files' if attached.files else ''}]")
            attached = Attached()
        if len(conversation.turns) > turns_before:
            attached = Attached()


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
    options = {"temperature": 0.0} | sampling_options(args, "top_p", "top_k", "repetition_penalty")
    for name, usual in {"n": 1, "logprobs": None, "prompt_logprobs": None}.items():
        if options.get(name, usual) != usual:
            raise ConfigError(f"--sampling-params: {name} cannot be used, as only the text of one answer is shown")
    return options


def _unquoted(path: str) -> str:
    """Undo the quotes or escapes that a terminal adds to the path of a file dropped on it."""
    with contextlib.suppress(ValueError, OSError):
        if not Path(path).exists() and len(words := shlex.split(path)) == 1:
            return words[0]
    return path


def _notify(message: str, end: str = "\n") -> None:
    print(printable(message), end=end, file=sys.stderr, flush=True)
