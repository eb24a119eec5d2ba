"""Compiles a grammar in a disposable process first: llguidance cannot be interrupted, and can overflow its stack."""

import atexit
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from cachetools import LRUCache

from vlm.errors import VLMError
from vlm.tokenizer.matcher_limits import matcher_limits

MAX_CPU_SECONDS = 2  # for one schema, regex or grammar
MAX_REQUEST_CPU_SECONDS = 30  # for all that a request's tools, or its structured output, need compiled

_TOO_LARGE = re.compile(r"\bfuel\b|initial lexer|grammar size|Current row has|lexer precomputation")
_MAIN = Path(__file__).with_name("check_main.py")
# One process for each thread that has asked at the same time, so that a slow grammar delays no other.
_idle: deque["_Checker"] = deque()
_errors: LRUCache[tuple[bytes, bool], str] = LRUCache(8192)
_errors_lock = threading.Lock()
_check_wanted: ContextVar[Callable[[], None]] = ContextVar("check_wanted", default=lambda: None)


@contextmanager
def stoppable(check_wanted: Callable[[], None]) -> Iterator[None]:
    """Within the block, every `Budget.check` calls `check_wanted`, which raises to stop the compiling."""
    token = _check_wanted.set(check_wanted)
    try:
        yield
    finally:
        _check_wanted.reset(token)


class Budget:
    """The CPU time that one request's schemas have taken, on this thread and in the checker."""

    def __init__(self) -> None:
        self._start = time.thread_time()
        self.checker_seconds = 0.0

    def check(self) -> None:
        _check_wanted.get()()
        if time.thread_time() - self._start + self.checker_seconds > MAX_REQUEST_CPU_SECONDS:
            raise ValueError(f"compiling the request's schemas takes more than {MAX_REQUEST_CPU_SECONDS} s in all")


def digest(text: str) -> bytes:
    """A cache's key for a text, which may be large."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def grammar_error(grammar: str, budget: Budget, *, text_only: bool = False, cpu_seconds: float | None = None) -> str:
    """Why a Lark grammar cannot be used, or "". If it names no tokens (`text_only`), its first mask is tried too.

    Raises a ValueError once the budget is spent.
    """
    budget.check()
    key = digest(grammar), text_only
    with _errors_lock:
        error = _errors.get(key)
    if error is None:
        error, seconds = _compile(grammar, text_only, cpu_seconds or MAX_CPU_SECONDS)
        budget.checker_seconds += seconds
        with _errors_lock:
            _errors[key] = error
    return error


def _compile(grammar: str, text_only: bool, cpu_seconds: float) -> tuple[str, float]:
    """The error, and the CPU time that finding it took."""
    checker = _idle_or_new_checker()
    try:
        answer = checker.ask(grammar, text_only, cpu_seconds)
    except BaseException:
        checker.close()
        raise
    if answer is not None:
        _idle.append(checker)
        return _summary(answer[0]), answer[1]
    status = checker.close()
    if status == -signal.SIGPROF:
        return f"it is too costly: compiling it takes more than {cpu_seconds} s", cpu_seconds
    if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return "it is too costly: compiling it runs out of stack or memory", cpu_seconds
    # Neither the grammar's fault nor the engine's. The next request starts another process.
    raise VLMError(f"the process that checks grammars ended with status {status}; send the request again")


class _Checker:
    """One process that runs check_main.py."""

    def __init__(self) -> None:
        # In its own session, it misses Ctrl-C. It ends when its input does, so it never outlives this process for long.
        self.process = subprocess.Popen(
            [sys.executable, "-P", _MAIN],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def ask(self, grammar: str, text_only: bool, cpu_seconds: float) -> tuple[str, float] | None:
        """The grammar's error or "", and the CPU time taken. None if the process ended instead."""
        requests, answers = self.process.stdin, self.process.stdout
        assert requests and answers
        with suppress(BrokenPipeError):
            requests.write(json.dumps([grammar, text_only, matcher_limits(grammar), cpu_seconds]).encode() + b"\n")
            requests.flush()
        if (line := answers.readline()).endswith(b"\n"):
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
    if _TOO_LARGE.search(message.partition("\n")[0]):
        return "it is too costly: its grammar is too large or too ambiguous"
    first, *rest = message.split("\n")
    causes = [line.removeprefix("error:") for line in rest if line.startswith("error:")]
    text = first.rpartition("JSON schema: ")[2] + "".join(causes[:1])
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)
