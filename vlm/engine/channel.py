"""Typed messages between a process and a child that it starts. The child does not outlive its parent."""

import contextlib
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from vlm.errors import ConfigError, EngineError, VLMError

_LENGTH = struct.Struct("<Q")


class Crash(msgspec.Struct, tag=True):
    """A child's last message."""

    message: str
    is_config_error: bool


class Channel:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: msgspec.Struct) -> None:
        body = msgspec.msgpack.encode(message)
        # A closed peer shows up in receive(), along with any last word that says why.
        with contextlib.suppress(OSError):
            self._connection.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> Any:
        """The next message, or EOFError."""
        return self._decoder.decode(self._read(*_LENGTH.unpack(self._read(_LENGTH.size))))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._connection.close()

    def _read(self, size: int) -> bytes:
        with contextlib.suppress(OSError, ValueError):
            if len(data := self._reader.read(size)) == size:
                return data
        raise EOFError


class Child:
    """Runs `python -m module`, so the parent may be a notebook or a script with no `__main__` guard."""

    def __init__(self, name: str, module: str, incoming: Any, environment: dict[str, str] | None = None) -> None:
        self._name = name
        ours, theirs = socket.socketpair()
        imports = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**(environment or {}), **os.environ, "PYTHONPATH": imports},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._channel = Channel(ours, incoming | Crash)
        self.send = self._channel.send

    def receive(self) -> Any:
        """The next message. If the child has ended, the error that says why."""
        try:
            message = self._channel.receive()
        except EOFError:
            code = self._wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise EngineError(f"{self._name} {how}") from None
        if isinstance(message, Crash):
            raise ConfigError(message.message) if message.is_config_error else EngineError(message.message)
        return message

    def close(self) -> None:
        self._channel.close()
        self._wait()

    def _wait(self) -> int:
        try:
            return self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


def run_child(incoming: Any, serve: Callable[[queue.SimpleQueue[Any], Channel], None]) -> None:
    """The main function of a child. `serve` gets its inbox, and the channel to answer on."""
    channel = Channel(socket.socket(fileno=int(sys.argv[1])), incoming)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(channel.receive())
        except EOFError:
            os._exit(0)  # at once, even if the main thread is stuck in a collective
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        serve(inbox, channel)
    except VLMError as error:
        channel.send(Crash(str(error), isinstance(error, ConfigError)))
    except Exception as error:
        traceback.print_exc()
        channel.send(Crash(f"{type(error).__name__}: {error}", is_config_error=False))
    os._exit(1)
