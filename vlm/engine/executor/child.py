"""The main program of an engine's or a rank's process. It sends heartbeats, and exits when its parent does."""

import gc
import importlib
import os
import queue
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import msgspec

from vlm.engine.executor.ipc import Channel, Crash, Heartbeat
from vlm.errors import ConfigError, VLMError

_HEARTBEAT_MS = 500
_UNREACHABLE_MS = 8000


def run(module: str, connection: socket.socket) -> NoReturn:
    """Import `module` and run its `serve(inbox, channel)`. Messages are decoded as its type `Incoming`."""
    connection.settimeout(None)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # a machine that vanishes closes nothing
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_MS)
    channel = Channel(connection)
    # Before the import, which takes seconds.
    threading.Thread(target=_send_heartbeats, args=(connection, channel), daemon=True).start()
    try:
        with importing():
            program = importlib.import_module(module)
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_fill_inbox, args=(channel, program.Incoming, inbox), daemon=True).start()
        program.serve(inbox, channel)
    except BaseException as error:  # a panic in a Rust extension is not an Exception
        crash(channel, error)
    os._exit(0)


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector away from what is imported in the block.

    Collections take a tenth of torch's import. Later, each full one would walk all of torch, and stall the streams.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def crash(channel: Channel, error: BaseException) -> NoReturn:
    """Report the error and exit, from any thread."""
    try:
        cause = str(error).encode(errors="backslashreplace").decode()  # a path may not be valid UTF-8
        if isinstance(error, VLMError):
            channel.send(Crash(cause, "config" if isinstance(error, ConfigError) else "engine"))
        else:
            time.sleep(0.3)  # if a lost rank broke a collective, its loss is the cause and should be reported first
            with suppress(OSError):  # nobody reads the log any more
                traceback.print_exception(error)
            channel.send(Crash(f"{type(error).__name__}: {cause}", "unexpected"))
    finally:
        os._exit(1)


def _send_heartbeats(connection: socket.socket, channel: Channel) -> None:
    try:
        hang_up = select.poll()
        hang_up.register(connection, getattr(select, "POLLRDHUP", select.POLLHUP))
        while not hang_up.poll(_HEARTBEAT_MS):
            channel.send(Heartbeat())
    except Exception as error:
        crash(channel, error)
    os._exit(0)  # at once, even if the main thread is stuck in a collective


def _fill_inbox(channel: Channel, incoming: Any, inbox: queue.SimpleQueue[Any]) -> None:
    try:
        decoder = msgspec.msgpack.Decoder(incoming)
        while True:
            inbox.put(decoder.decode(channel.receive()))
    except (EOFError, TimeoutError):
        os._exit(0)
    except Exception as error:
        crash(channel, error)


if __name__ == "__main__":
    run(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
