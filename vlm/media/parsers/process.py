"""Runs a parser in a disposable process, so that its crash or hang costs one request."""

import atexit
import os
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from vlm.errors import RequestError, VLMError

MAX_SECONDS = 30.0  # for one call, such as drawing one page
MAX_MEMORY_BYTES = 4 << 30
IDLE_SECONDS = 60.0  # a process then exits, and its memory returns
_POLL_SECONDS = 0.05

# One process for each thread that has asked at the same time.
_idle: deque["_Parser"] = deque()


@dataclass(frozen=True)
class MediaFile:
    content: bytes | Path  # of a path, the parser reads only what it needs
    kind: str  # what errors call it, such as "PDF"
    stopped: Callable[[], bool] = lambda: False  # whether its request has been cancelled


def run_parser(function: str, file: MediaFile, *arguments: object, seconds: float | None = None) -> Any:
    """Call a function of this package, named as "pdf.render", with the open file and `arguments`.

    Arguments and result travel as msgpack. A `RequestError` of the function's is raised here, with no field.
    """
    seconds = seconds or MAX_SECONDS
    parser = _idle_or_new_parser()
    try:
        outcome, value = parser.call(function, file, arguments, seconds)
    except TimeoutError:
        parser.close()
        raise RequestError(f"reading the {file.kind} takes more than {seconds:g} s") from None
    except (EOFError, OSError):
        parser.close()
        raise RequestError(f"the {file.kind} is corrupt or too complex: its parser crashed") from None
    except BaseException:
        parser.close()
        raise
    if outcome == "done":
        _idle.append(parser)
        return value
    parser.close()  # a library that has failed may be in any state; PDFium would give the next file this one's error
    if outcome == "missing":
        raise VLMError(f"reading a {file.kind} needs a package that cannot be imported: {value}")
    if outcome == "memory":
        raise RequestError(f"reading the {file.kind} takes more than {MAX_MEMORY_BYTES >> 30} GiB of memory")
    raise RequestError(value or f"the {file.kind} is corrupt or cut off")


class _Parser:
    """One process that runs main.py."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        imports = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
        with theirs:
            # In its own session, it misses Ctrl-C. It ends when the socket closes.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm.media.parsers.main"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                # NumPy's threads would each reserve memory, and no parser multiplies matrices.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": imports},
            )
        self.connection = Connection(ours.detach())
        self.last_used = time.monotonic()

    def call(self, function: str, file: MediaFile, arguments: object, seconds: float) -> tuple[str, Any]:
        deadline = time.monotonic() + seconds
        is_path = isinstance(file.content, Path)
        self.connection.send_bytes(msgspec.msgpack.encode([function, is_path, arguments, seconds]))
        self.connection.send_bytes(
            os.fsencode(file.content.absolute()) if isinstance(file.content, Path) else file.content
        )
        while not self.connection.poll(_POLL_SECONDS):
            if file.stopped():
                raise CancelledError
            if time.monotonic() > deadline:
                raise TimeoutError
        self.last_used = time.monotonic()
        return msgspec.msgpack.decode(self.connection.recv_bytes())

    def close(self) -> None:
        self.process.kill()
        self.connection.close()
        self.process.wait()


def _idle_or_new_parser() -> _Parser:
    with suppress(IndexError):
        while True:
            parser = _idle.pop()
            if parser.process.poll() is None and time.monotonic() - parser.last_used < IDLE_SECONDS * 0.9:
                return parser
            parser.close()
    return _Parser()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)
