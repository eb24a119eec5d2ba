"""Typed messages between a parent process and a child, and the parent's handle on the child."""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import threading
from typing import Any, Literal

import msgspec

from vlm.engine.forks import close_in_forks
from vlm.errors import ConfigError, EngineError

_LENGTH = struct.Struct("<Q")
_LARGE_BYTES = 2**18  # more than a reader buffers
_encoder = msgspec.msgpack.Encoder()
# Importing and loading can hold a child's interpreter, and so its heartbeat, for long.
_STARTING_SECONDS = 300


class Heartbeat(msgspec.Struct, tag=True):
    pass


class Crash(msgspec.Struct, tag=True):
    """A child's last message."""

    message: str
    kind: Literal["config", "engine", "unexpected"]


class Channel:
    """Length-prefixed msgpack over a socket. Any threads may send while one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: msgspec.Struct) -> None:
        framed = bytearray(_LENGTH.size)
        _encoder.encode_into(message, framed, _LENGTH.size)
        _LENGTH.pack_into(framed, 0, len(framed) - _LENGTH.size)
        # A closed peer shows up in receive(), along with any Crash that says why.
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(framed)

    def receive(self) -> bytes | bytearray:
        """The next message, or EOFError, or the socket's TimeoutError."""
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._connection.close()

    def _read(self, size: int) -> bytes | bytearray:
        try:
            data = self._reader.read(size) if size < _LARGE_BYTES else self._read_large(size)
        except TimeoutError:
            raise
        except (OSError, ValueError):
            raise EOFError from None
        if len(data) < size:
            raise EOFError
        return data

    def _read_large(self, size: int) -> bytearray:
        """In one call where the socket blocks. After each call this thread takes the GIL from the step loop."""
        data = bytearray(size)
        with memoryview(data) as view:
            filled = self._reader.readinto1(view[:_LARGE_BYTES])  # empties the reader's buffer
            while filled < size:
                if not (count := self._connection.recv_into(view[filled:], 0, socket.MSG_WAITALL)):
                    raise EOFError
                filled += count
        return data


class Peer:
    """A process that runs `vlm.engine.executor.child.run` at the other end of a socket."""

    def __init__(self, name: str, connection: socket.socket, incoming: Any, timeout: float) -> None:
        close_in_forks(connection)
        self.name = name
        self._connection, self.timeout = connection, timeout
        self._decoder = msgspec.msgpack.Decoder(incoming | Heartbeat | Crash)
        self._channel = Channel(connection)
        self.send = self._channel.send
        connection.settimeout(max(timeout, _STARTING_SECONDS))

    def receive(self) -> Any:
        """The next message that is not a heartbeat. Raises if the process has crashed, ended or fallen silent."""
        try:
            while isinstance(message := self._decoder.decode(self._channel.receive()), Heartbeat):
                pass
        except EOFError:
            raise EngineError(f"{self.name} {self._how_it_ended()}") from None
        except TimeoutError:
            silence = self._connection.gettimeout() or self.timeout
            self.kill()
            raise EngineError(f"{self.name} stalled: it was silent for {silence:g} s (rank_timeout)") from None
        if isinstance(message, Crash):
            if message.kind == "config":
                raise ConfigError(message.message)
            raise EngineError(message.message if message.kind == "engine" else f"{self.name} failed: {message.message}")
        if self._connection.gettimeout() != self.timeout:  # the first message ends the allowance for starting
            with contextlib.suppress(OSError):  # closed meanwhile
                self._connection.settimeout(self.timeout)
        return message

    def kill(self) -> None:
        """End it without waiting, and wake whoever is blocked on it."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._channel.close()

    def _how_it_ended(self) -> str:
        return "was lost"


class Child(Peer):
    """A process on this machine that runs `module` under `child.py`.

    It starts with `python -m`, so the parent may be a notebook or a script with no `__main__` guard.
    """

    def __init__(
        self,
        name: str,
        module: str,
        incoming: Any,
        timeout: float,
        environment: dict[str, str] | None = None,
        descriptors: tuple[int, ...] = (),
    ) -> None:
        ours, theirs = socket.socketpair()
        imports = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm.engine.executor.child", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *descriptors],
                stdin=subprocess.DEVNULL,
                env={**(environment or {}), **os.environ, "PYTHONPATH": imports},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        super().__init__(name, ours, incoming, timeout)

    def kill(self) -> None:
        self._process.kill()
        super().kill()

    def close(self) -> None:
        super().close()
        self._wait()

    def _how_it_ended(self) -> str:
        code = self._wait()
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    def _wait(self) -> int:
        try:
            return self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()
