"""How the SDK reaches an engine: in the same process, or in one of its own.

Keep the imports light. The server starts its engine through this module, and only then imports everything else.
"""

import logging
import os
import queue
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.executor.ipc import Child
from vlm.engine.forks import FORKED, in_forks
from vlm.engine.messages import Limits, LoadModel, Message, Request, StartRanks, Updates
from vlm.errors import EngineError, VLMError

_log = logging.getLogger("vlm")


def start_engine(config: EngineConfig, *, inline: bool) -> "EngineClient":
    """Start the engine's processes, if it has any, and return at once. `load` and `wait_ready` come next.

    `inline` asks for an engine in this process, which replicas cannot be. With Ray, join the cluster first.
    """
    from vlm.engine.replicas import Replicas  # which imports this module

    if inline and config.data_parallel_size == 1:
        return InlineEngine()
    engine = Replicas(config.data_parallel_size) if config.data_parallel_size > 1 else EngineProcess()
    # The layout has yet to be checked against the model, and a mistyped size must not start hundreds of processes.
    if config.ranks <= (os.cpu_count() or 1):
        engine.start_ranks(config)
    return engine


class EngineClient(Protocol):
    """An engine, wherever it runs: `load`, `wait_ready`, then `send` and `poll` until `close`."""

    def load(self, config: EngineConfig, spec: ModelSpec) -> None:
        """Begin to load the model."""

    def wait_ready(self) -> Limits:
        """Wait for the model to load. Call it once, before anything is sent."""

    def send(self, message: Message) -> int:
        """Never blocks, and returns a request's replica. The engine trusts a request to be inside its limits."""

    def poll(self) -> Updates:
        """The next updates, which may be none. An EngineError once the engine is dead or closed."""

    def close(self) -> None: ...


class InlineEngine:
    """An engine in this process. Each `poll` runs a step on the caller's thread."""

    def __init__(self) -> None:
        self._error: EngineError | None = EngineError("no model is loaded")
        in_forks(self, InlineEngine._disown)

    def load(self, config: EngineConfig, spec: ModelSpec) -> None:
        from vlm.engine.core import Engine
        from vlm.engine.executor.executor import start_executor

        # A lost rank needs no callback here: the next step raises its error.
        self.engine = Engine(config, spec, start_executor(config, replica=0, on_failure=lambda error: None))
        self._error = None

    def wait_ready(self) -> Limits:
        _log.info("%s", self.engine.limits.summary)
        return self.engine.limits

    def send(self, message: Message) -> int:
        if self._error is None:
            with _interrupt_deferred():
                self.engine.handle(message)
        return 0

    def poll(self) -> Updates:
        if self._error:
            raise self._error
        with _interrupt_deferred():
            try:
                return self.engine.step()
            except BaseException as error:
                self._stop(f"the engine stopped in the middle of a step: {str(error) or type(error).__name__}")
                if isinstance(error, Exception) and not isinstance(error, VLMError):
                    raise EngineError(f"{type(error).__name__}: {error}") from error
                raise

    def close(self) -> None:
        self._stop("the engine is closed")

    def _stop(self, cause: str) -> None:
        if self._error is None:
            self._error = EngineError(cause)
            self.engine.close()

    def _disown(self) -> None:
        self._error = EngineError(FORKED)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Delay Ctrl-C until the engine's state is consistent, so a notebook keeps its model. A second one acts at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []

    def hold(*_: object) -> None:
        held.append(signal.signal(signal.SIGINT, handler))

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(signal.SIGINT, None)


class EngineProcess:
    """An engine in a child process, where the caller's work cannot take the GIL from the step loop."""

    def __init__(self, replica: int = 0) -> None:
        self._replica = replica
        # The child runs `vlm.engine.core.serve`.
        self._child = Child("the engine process", "vlm.engine.core", Limits | Updates, timeout=0)
        self._error: VLMError | None = None
        self._ranks_started = self._in_fork = False
        self._outbox: queue.SimpleQueue[StartRanks | LoadModel | Message | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()
        in_forks(self, EngineProcess._disown)

    def start_ranks(self, config: EngineConfig) -> None:
        """Let the ranks import torch before the model is known. Otherwise `load` starts them."""
        if not self._ranks_started:
            self._ranks_started = True
            endpoints = None
            if config.distributed_executor_backend == "ray":
                from vlm.engine.executor.ray.cluster import started_ranks

                endpoints = started_ranks(config, self._replica)
            self._outbox.put(StartRanks(config, self._replica, endpoints))

    def load(self, config: EngineConfig, spec: ModelSpec) -> None:
        self.start_ranks(config)
        self._label = f"Replica {self._replica}: " if config.data_parallel_size > 1 else ""
        self._config, self._child.timeout = config, config.rank_timeout
        self._outbox.put(LoadModel(spec))

    def wait_ready(self) -> Limits:
        from vlm.engine.sent_tiles import SentTiles

        limits: Limits = self._receive()
        self._tiles = SentTiles.of_replica(self._config, limits)
        _log.info("%s%s", self._label, limits.summary)
        return limits

    def send(self, message: Message) -> int:
        self._outbox.put(message)
        return self._replica

    def poll(self) -> Updates:
        return self._receive()

    def close(self) -> None:
        if not self._in_fork:
            self._error = self._error or EngineError("the engine is closed")
            self._outbox.put(None)
            self._child.close()

    def _disown(self) -> None:
        self._error, self._in_fork = EngineError(FORKED), True

    def _receive(self) -> Any:
        if self._error is None:
            try:
                return self._child.receive()
            except VLMError as error:
                self._error = self._error or error
        raise self._error

    def _write(self) -> None:
        """Send from a thread, because a full socket would block the caller."""
        try:
            while (message := self._outbox.get()) is not None:
                self._child.send(self._tiles.strip(message) if isinstance(message, Request) else message)
                del message  # with its pixels
        except Exception as error:  # whatever ends this thread, no request may be left waiting
            self._error = self._error or EngineError(f"cannot write to the engine: {type(error).__name__}: {error}")
            self._child.kill()
