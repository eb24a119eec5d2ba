"""The one loop of `LLM`: it reads requests ahead, keeps the engine full, and bounds what is held meanwhile."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from vlm.chat.builder import RenderedPrompt
from vlm.errors import RequestError, VLMError
from vlm.outputs import RequestOutput
from vlm.sampling_params import SamplingParams
from vlm.sdk.frontend import IMAGE_THREADS, Frontend
from vlm.sdk.generation import Generation
from vlm.sdk.shared_engine import Inbox, Stepper

# No more requests are submitted while those in the engine hold this much of images.
MAX_PIXEL_BYTES_IN_FLIGHT = 2**29
PREPARED_AHEAD = 2 * IMAGE_THREADS
# How far an iterator reads past its oldest open row, in multiples of what the engine is given at once.
WINDOW_BATCHES = 8

Result = RequestOutput | RequestError


@dataclass(frozen=True)
class Job:
    draft: RenderedPrompt
    params: SamplingParams
    request_id: str
    source_bytes: int = 0  # of images that only this job keeps in memory


@dataclass(frozen=True)
class _Flight:
    index: int
    generation: Generation
    spare: Job | None  # to send again, if its replica is lost

    @property
    def held_bytes(self) -> int:
        return self.generation.pixel_bytes + (self.spare.source_bytes if self.spare else 0)


class Run:
    """What shares a step depends on the inputs alone, never on timing, so one replica's run can be repeated."""

    def __init__(self, frontend: Frontend, stepper: Stepper, jobs: Iterable[Job | RequestError]) -> None:
        self._frontend, self._stepper = frontend, stepper
        self._jobs = iter(jobs)
        self._max_running = 2 * frontend.config.max_num_seqs * frontend.config.data_parallel_size
        self._read = 0
        self._read_limit: int | None = None
        self._input_error: Exception | None = None
        # These only wait, so that a slow host holds no image thread.
        self._waiters = ThreadPoolExecutor(PREPARED_AHEAD, thread_name_prefix="vlm-prepare")
        self._ahead: deque[tuple[int, Job, Future[Generation]] | tuple[int, RequestError, None]] = deque()
        self._flights: dict[str, _Flight] = {}
        self._held_bytes = 0
        self._inbox: Inbox = deque()

    def in_order(self) -> Generator[Result, None, None]:
        window = WINDOW_BATCHES * self._max_running
        self._read_limit = window
        early: dict[int, Result] = {}
        due = 0
        with closing(self.as_finished()) as results:
            for index, result in results:
                early[index] = result
                while due in early:
                    yield early.pop(due)
                    due += 1
                self._read_limit = due + window

    def as_finished(self) -> Generator[tuple[int, Result], None, None]:
        try:
            while True:
                self._stepper.check_open()
                if self._inbox:
                    yield from self._land()
                elif self._has_room() and self._read_ahead():
                    yield from self._launch()
                elif self._flights:
                    self._stepper.wait(self._inbox)
                elif self._input_error:
                    raise self._input_error
                else:
                    return
        finally:
            self._stepper.abandon(self._flights)
            self._waiters.shutdown(wait=False, cancel_futures=True)

    def _has_room(self) -> bool:
        return len(self._flights) < self._max_running and self._held_bytes < MAX_PIXEL_BYTES_IN_FLIGHT

    def _read_ahead(self) -> bool:
        """Have the next few prepared while the engine runs. False if there are none."""
        count = PREPARED_AHEAD - len(self._ahead)
        if self._read_limit is not None:
            count = min(count, self._read_limit - self._read)
        try:
            for job in itertools.islice(self._jobs, max(count, 0)):
                if isinstance(job, RequestError):
                    self._ahead.append((self._read, job, None))
                else:
                    self._ahead.append((self._read, job, self._waiters.submit(self._prepare, job)))
                self._read += 1
        except Exception as error:  # raised once the rows before it have been answered
            self._input_error, self._jobs = error, iter(())
        return bool(self._ahead)

    def _prepare(self, job: Job) -> Generation:
        frontend = self._frontend
        with frontend.prompts.assembler.fetched(job.draft) as draft:
            return frontend.image_threads.submit(frontend.prepare, draft, job.params, job.request_id).result()

    def _launch(self) -> list[tuple[int, Result]]:
        """Submit the next request, or return why it is refused."""
        index, job, future = self._ahead.popleft()
        if isinstance(job, RequestError):
            return [(index, _bare(job))]
        assert future
        if error := future.exception():
            self._stepper.check_open()
            if isinstance(error, RequestError):
                return [(index, _bare(error))]
            raise error
        flight = _Flight(index, future.result(), job if self._frontend.config.data_parallel_size > 1 else None)
        self._flights[flight.generation.engine_id] = flight
        self._held_bytes += flight.held_bytes
        self._stepper.submit(flight.generation, self._inbox)
        return []

    def _land(self) -> list[tuple[int, Result]]:
        """The result of a request that has ended, unless it has to be sent again."""
        engine_id, failure = self._inbox.popleft()
        if isinstance(failure, VLMError):
            raise failure
        flight = self._flights.pop(engine_id)
        self._held_bytes -= flight.held_bytes
        if failure is None:
            return [(flight.index, flight.generation.snapshot())]
        if failure.replica_died and flight.spare:
            self._ahead.appendleft((flight.index, flight.spare, self._waiters.submit(self._prepare, flight.spare)))
            return []
        error = flight.generation.error_for(failure)
        if not isinstance(error, RequestError):
            raise error
        return [(flight.index, error)]


def _bare(error: RequestError) -> RequestError:
    """Without the frames of its traceback, which hold the row's images."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
