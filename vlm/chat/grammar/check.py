"""Compiles a grammar in a disposable process first: llguidance cannot be interrupted, and can overflow its stack."""

import atexit
import json
import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from vlm.errors import EngineError

MAX_CPU_SECONDS = 2

_MAIN = Path(__file__).with_name("check_main.py")
# One process for each thread that has asked at the same time, so that a slow grammar delays no other.
_idle: deque["_Checker"] = deque()


@lru_cache(maxsize=128)
def grammar_error(grammar: str, *, text_only: bool = False) -> str:
    """Why a Lark grammar cannot be used, or "". If it names no tokens (`text_only`), its first mask is tried too."""
    checker = _idle_or_new_checker()
    try:
        message = checker.ask(grammar, text_only)
    except BaseException:
        checker.close()
        raise
    if message is not None:
        _idle.append(checker)
        return _summary(message)
    status = checker.close()
    if status == -signal.SIGPROF:
        return f"it is too costly: compiling it takes more than {MAX_CPU_SECONDS} s"
    if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return "it is too costly: compiling it runs out of stack or memory"
    raise EngineError(f"the process that checks grammars ended with status {status}")


class _Checker:
    """One process that runs check_main.py."""

    def __init__(self) -> None:
        # In its own session, it misses Ctrl-C. It ends when its input does, so it never outlives this process for long.
        self.process = subprocess.Popen(
            [sys.executable, "-P", _MAIN, str(MAX_CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def ask(self, grammar: str, text_only: bool) -> str | None:
        """The grammar's error, or "". None if the process ended instead."""
        requests, answers = self.process.stdin, self.process.stdout
        assert requests and answers
        with suppress(BrokenPipeError):
            requests.write(json.dumps([grammar, text_only]).encode() + b"\n")
            requests.flush()
        if line := answers.readline():
            return json.loads(line)
        self.process.wait()
        return None

    def close(self) -> int:
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            pass
        return self.process.wait()


def _idle_or_new_checker() -> _Checker:
    with suppress(IndexError):
        while (checker := _idle.pop()).process.poll() is not None:
            checker.close()
        return checker
    return _Checker()


def _summary(message: str) -> str:
    """The cause, without the excerpts of a grammar that the client may never have seen."""
    if message.startswith("NoExtension"):
        return "no text can match it"
    if "coerce_one_of" in message:
        return "oneOf is supported only where its branches plainly cannot overlap; use anyOf"
    first, *rest = message.split("\n")
    causes = [line.removeprefix("error:") for line in rest if line.startswith("error:")]
    text = first.rpartition("JSON schema: ")[2] + "".join(causes[:1])
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)
