"""Where the ranks run: one in the engine's own process, or any number in processes of their own."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from msgspec.structs import replace

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.commands import Allocate, EncodeTimes, Load, Loaded, Placement, Progress, Sample, StepPlan, StepResult
from vlm.engine.executor.launch import Launch, launch_locally, local_placement
from vlm.engine.executor.ray.handshake import RankEndpoint
from vlm.errors import EngineError, VLMError

OnFailure = Callable[[VLMError], None]


def start_executor(
    config: EngineConfig, replica: int, on_failure: OnFailure, endpoints: list[RankEndpoint] | None = None
) -> "Executor":
    """Start a replica's ranks, or reach those that another process has started on Ray, at `endpoints`.

    `on_failure` is called, from any thread, when a rank is lost or a step stalls.
    """
    if config.distributed_executor_backend == "ray":
        from vlm.engine.executor.ray.cluster import launch

        return ProcessExecutor(config, launch(config, replica, endpoints), on_failure)
    if config.ranks == 1:
        return LocalExecutor(local_placement(config, replica, 0), on_failure)
    return ProcessExecutor(config, launch_locally(config, replica), on_failure)


class StepFuture(Protocol):
    def result(self) -> StepResult:
        """Waits for the step. To be called once."""


class Executor(Protocol):
    """The driver's handle on all the ranks of one replica."""

    max_in_flight: int  # how many steps it takes to keep the ranks busy
    encode_seconds: deque[float]  # of timed plans' encoder passes, for the driver to take

    def load(self, config: EngineConfig, spec: ModelSpec) -> list[Loaded]: ...

    def allocate(self, command: Allocate) -> None: ...

    def execute(self, plan: StepPlan) -> None:
        """Start the model on a plan. One call to `sample` must follow."""

    def sample(self, command: Sample) -> StepFuture:
        """Have the ranks choose the tokens of the plan that was last started."""

    def made_progress(self) -> bool:
        """From one other thread: whether a CPU rank has worked on a step since the last call."""

    def fail(self, error: VLMError) -> None:
        """From any thread: end the ranks, and call `on_failure` with the error."""

    def close(self) -> None: ...


class LocalExecutor:
    """One rank, as a `Worker` in the driver's own process."""

    max_in_flight = 1

    def __init__(self, placement: Placement, on_failure: OnFailure) -> None:
        from vlm.engine.worker.meter import WorkMeter
        from vlm.engine.worker.worker import Worker  # imports torch, which a driver of other processes does without

        self.encode_seconds: deque[float] = deque()
        self._placement = placement
        self._on_failure = on_failure
        self._worker, self._meter = Worker(), WorkMeter()
        self._on_cpu = True

    def load(self, config: EngineConfig, spec: ModelSpec) -> list[Loaded]:
        loaded = self._worker.load(Load(config, spec, 0, self._placement))
        self._on_cpu = loaded.device_type == "cpu"
        if not self._on_cpu:
            self.max_in_flight = 2  # the next step is queued while the GPU runs this one
        return [loaded]

    def allocate(self, command: Allocate) -> None:
        self._worker.allocate(command)

    def execute(self, plan: StepPlan) -> None:
        with self._meter:
            if times := self._worker.execute(plan):
                self.encode_seconds += times.seconds

    def sample(self, command: Sample) -> StepFuture:
        with self._meter:
            pending = self._worker.sample(command)
        assert pending  # the only rank leads its group
        return pending

    def made_progress(self) -> bool:
        return self._on_cpu and self._meter.has_advanced()

    def fail(self, error: VLMError) -> None:
        self._on_failure(error)

    def close(self) -> None:
        self._worker.close()


class ProcessExecutor:
    """Ranks in processes of their own, local or on Ray. A thread for each rank receives its answers."""

    def __init__(self, config: EngineConfig, launch: Launch, on_failure: OnFailure) -> None:
        # A step for each stage. With one stage, a second is ready by the time the ranks finish the first.
        self.max_in_flight = max(2, config.pipeline_parallel_size)
        self.encode_seconds: deque[float] = deque()
        self._launch, self._ranks = launch, launch.peers
        self._stage_size = config.tensor_parallel_size
        self._on_failure = on_failure
        self._error: VLMError | None = None
        self._progressed = False
        self._lock = threading.Lock()
        self._expected: list[deque[Future[Any]]] = [deque() for _ in self._ranks]  # answers, oldest first
        for rank in range(len(self._ranks)):
            threading.Thread(target=self._listen, args=(rank,), daemon=True).start()

    def load(self, config: EngineConfig, spec: ModelSpec) -> list[Loaded]:
        return self._call_all(
            [Load(config, spec, rank, placement) for rank, placement in enumerate(self._launch.placements)]
        )

    def allocate(self, command: Allocate) -> None:
        self._call_all([command] * len(self._ranks))

    def execute(self, plan: StepPlan) -> None:
        without_pixels = replace(plan, evict=[], encode=[])  # only the first stage has the tower
        for rank, peer in enumerate(self._ranks):
            peer.send(plan if rank < self._stage_size else without_pixels)

    def sample(self, command: Sample) -> Future[StepResult]:
        leader = len(self._ranks) - self._stage_size  # of the last stage
        future = self._expect(leader)
        for peer in self._ranks[leader:]:
            peer.send(command)
        return future

    def made_progress(self) -> bool:
        progressed, self._progressed = self._progressed, False
        return progressed

    def fail(self, error: VLMError) -> None:
        with self._lock:
            first = self._kill_ranks(error)
        if first:
            self._on_failure(error)

    def close(self) -> None:
        with self._lock:
            self._kill_ranks(EngineError("the engine is closed"))
        for peer in self._ranks:
            peer.close()
        self._launch.release()

    def _call_all(self, commands: list[Any]) -> list[Any]:
        """Send each rank its command, and wait for all the answers."""
        futures = [self._expect(rank) for rank in range(len(self._ranks))]
        for peer, command in zip(self._ranks, commands, strict=True):
            peer.send(command)
        return [future.result() for future in futures]

    def _expect(self, rank: int) -> Future[Any]:
        """A future for the rank's next answer that no other future is waiting for."""
        with self._lock:
            if self._error:
                raise self._error
            self._expected[rank].append(Future())
            return self._expected[rank][-1]

    def _listen(self, rank: int) -> None:
        try:
            while True:
                answer = self._ranks[rank].receive()
                if isinstance(answer, EncodeTimes):
                    self.encode_seconds.extend(answer.seconds)
                elif isinstance(answer, Progress):
                    self._progressed = True
                else:
                    with self._lock:
                        if not self._error:
                            self._expected[rank].popleft().set_result(answer)
        except VLMError as error:
            self.fail(error)
        except Exception as error:  # whatever ends this thread, no step may be left waiting
            self.fail(EngineError(f"cannot follow {self._ranks[rank].name}: {type(error).__name__}: {error}"))

    def _kill_ranks(self, error: VLMError) -> bool:
        """Kill every rank, and fail the open futures. False if an earlier error, the real cause, has done so."""
        if self._error:
            return False
        self._error = error
        for peer in self._ranks:
            peer.kill()
        for futures in self._expected:
            while futures:
                futures.popleft().set_exception(error)
        return True
