"""Where the ranks run: in the engine's own process, or in local processes."""

import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import torch

from vlm.config import EngineConfig
from vlm.engine.channel import Child
from vlm.engine.plan import Allocate, Answer, Load, Loaded, Sample, StepPlan, StepResult
from vlm.engine.worker import Worker
from vlm.errors import EngineError, VLMError
from vlm.models.spec import ModelSpec


class Executor(Protocol):
    depth: int  # how many plans are worth having in flight

    def load(self, config: EngineConfig, spec: ModelSpec) -> list[Loaded]: ...

    def allocate(self, command: Allocate) -> None: ...

    def execute(self, plan: StepPlan) -> None:
        """Start the model on a plan. One call to `sample` must follow."""

    def sample(self, command: Sample) -> Future[StepResult]: ...

    def close(self) -> None: ...


def start_executor(config: EngineConfig, on_failure: Callable[[VLMError], None]) -> Executor:
    """`on_failure` is called, from another thread, when a rank is lost."""
    if config.tensor_parallel_size == 1:
        return LocalExecutor()
    return ProcessExecutor(config.tensor_parallel_size, on_failure)


class LocalExecutor:
    depth = 1

    def __init__(self) -> None:
        self._obey: Callable[[Any], Any] = Worker().obey

    def load(self, config: EngineConfig, spec: ModelSpec) -> list[Loaded]:
        return [self._obey(Load(config, spec))]

    def allocate(self, command: Allocate) -> None:
        self._obey(command)

    def execute(self, plan: StepPlan) -> None:
        self._obey(plan)

    def sample(self, command: Sample) -> Future[StepResult]:
        future: Future[StepResult] = Future()
        future.set_result(self._obey(command))
        return future

    def close(self) -> None:
        self._obey = Worker().obey  # drops the weights
        torch.cuda.empty_cache()


class ProcessExecutor:
    depth = 2  # the next plan is ready by the time the ranks finish this one

    def __init__(self, ranks: int, on_failure: Callable[[VLMError], None]) -> None:
        self._on_failure = on_failure
        self._error: VLMError | None = None
        self._lock = threading.Lock()
        self._expected: list[deque[Future[Any]]] = [deque() for _ in range(ranks)]
        # Gloo would otherwise listen on the address that the host's name resolves to.
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}
        self._ranks = [Child(f"rank {rank}", "vlm.engine.rank_main", Answer, loopback) for rank in range(ranks)]
        for rank in range(ranks):
            threading.Thread(target=self._listen, args=(rank,), daemon=True).start()

    def load(self, config: EngineConfig, spec: ModelSpec) -> list[Loaded]:
        with tempfile.TemporaryDirectory(prefix="vlm-") as folder:
            futures = [self._expect(rank) for rank in range(len(self._ranks))]
            for rank, child in enumerate(self._ranks):
                child.send(Load(config, spec, rank, str(Path(folder, "rendezvous"))))
            return [future.result() for future in futures]

    def allocate(self, command: Allocate) -> None:
        futures = [self._expect(rank) for rank in range(len(self._ranks))]
        self._tell_all(command)
        for future in futures:
            future.result()

    def execute(self, plan: StepPlan) -> None:
        self._tell_all(plan)

    def sample(self, command: Sample) -> Future[StepResult]:
        future = self._expect(0)
        self._tell_all(command)
        return future

    def close(self) -> None:
        self._fail(EngineError("the engine is closed"))
        for child in self._ranks:
            child.close()

    def _tell_all(self, command: Allocate | StepPlan | Sample) -> None:
        for child in self._ranks:
            child.send(command)

    def _expect(self, rank: int) -> Future[Any]:
        with self._lock:
            if self._error:
                raise self._error
            self._expected[rank].append(Future())
            return self._expected[rank][-1]

    def _listen(self, rank: int) -> None:
        try:
            while True:
                answer = self._ranks[rank].receive()
                with self._lock:
                    if not self._error:
                        self._expected[rank].popleft().set_result(answer)
        except VLMError as error:
            if self._fail(error):
                self._on_failure(error)

    def _fail(self, error: VLMError) -> bool:
        """Whether this is the first failure, which is the cause of the others."""
        with self._lock:
            if self._error:
                return False
            self._error = error
            for futures in self._expected:
                while futures:
                    futures.popleft().set_exception(error)
            return True
