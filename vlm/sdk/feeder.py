"""The one loop of `LLM`: it reads requests ahead, keeps the engine full, and bounds what is held meanwhile."""

import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from vlm.errors import RequestError, VLMError
from vlm.outputs import RequestOutput
from vlm.sdk.frontend import Frontend, RequestOptions
from vlm.sdk.shared_engine import FinishedQueue, SharedEngine
from vlm.sdk.threads import IMAGE_THREADS, check_wanted

if TYPE_CHECKING:
    from vlm.sdk.generation import Generation
    from vlm.sdk.processor import RenderedRequest

# No more requests are submitted while those in the engine hold this much of images, or a GPU host's allowance.
MAX_PIXEL_BYTES_IN_FLIGHT = 2**29
PREPARED_AHEAD = IMAGE_THREADS + min(IMAGE_THREADS, 4)
# How far an iterator reads past its oldest open row, in multiples of what the engine is given at once.
WINDOW_BATCHES = 8

Result = RequestOutput | RequestError


@dataclass(frozen=True)
class PendingRequest:
    """One request of a list or an iterable."""

    request: "RenderedRequest"
    options: RequestOptions
    source_bytes: int = 0  # of images that only this row keeps in memory


@dataclass(frozen=True)
class _RunningRow:
    index: int
    generation: "Generation"
    retry: PendingRequest | None  # kept only with replicas, to be sent again if its own dies

    @property
    def held_bytes(self) -> int:
        return self.generation.pixel_bytes + (self.retry.source_bytes if self.retry else 0)


class Feeder:
    """Feeds one call's rows to the engine, and yields their results.

    Which rows share a step depends on the inputs alone, never on timing, so a call on one replica can be repeated.
    So it steps whenever the engine has enough prompts waiting, not whenever the next row happens to be unprepared.
    """

    def __init__(self, frontend: Frontend, engine: SharedEngine, rows: Iterable[PendingRequest | RequestError]) -> None:
        self._frontend = frontend
        self._engine = engine
        self._rows = iter(rows)
        self._max_running = 2 * frontend.config.max_num_seqs * frontend.config.data_parallel_size
        self._max_held_bytes = max(MAX_PIXEL_BYTES_IN_FLIGHT, frontend.limits.image_allowance)
        self._rows_read = 0
        self._read_limit: int | None = None
        self._input_error: Exception | None = None
        # These threads only wait, for a URL and then for an image thread, so that a slow host holds none of those.
        self._waiters = ThreadPoolExecutor(PREPARED_AHEAD, thread_name_prefix="vlm-prepare")
        self._cancelled = threading.Event()
        self._preparing: deque[tuple[int, PendingRequest, Future[Generation]] | tuple[int, RequestError, None]] = (
            deque()
        )
        self._running: dict[str, _RunningRow] = {}  # by engine id
        self._unstarted: dict[str, Generation] = {}  # those of them that have no token yet, oldest first
        self._least_unstarted = 2
        self._held_bytes = 0
        self._finished: FinishedQueue = deque()

    def in_order(self) -> Generator[Result, None, None]:
        """The results in the order of their rows."""
        window = WINDOW_BATCHES * self._max_running
        self._read_limit = window
        early: dict[int, Result] = {}
        next_index = 0
        with closing(self.as_finished()) as results:
            for index, result in results:
                early[index] = result
                while next_index in early:
                    yield early.pop(next_index)
                    next_index += 1
                self._read_limit = next_index + window

    def as_finished(self) -> Generator[tuple[int, Result], None, None]:
        """Each result with the index of its row, as soon as it is known. Closing the generator aborts the rest."""
        try:
            while True:
                self._engine.check_open()
                if self._finished:
                    yield from self._collect_next()
                elif self._has_capacity() and self._read_ahead() and not self._has_backlog():
                    yield from self._submit_next()
                elif self._running:
                    self._step()
                elif self._input_error:
                    raise self._input_error
                else:
                    return
        finally:
            self._cancelled.set()
            self._engine.abort_soon(self._running)
            self._waiters.shutdown(wait=False, cancel_futures=True)

    def _has_capacity(self) -> bool:
        return len(self._running) < self._max_running and self._held_bytes < self._max_held_bytes

    def _has_backlog(self) -> bool:
        """Whether the waiting prompts fill the next steps. Replicas step by themselves, and take all that is ready."""
        if self._frontend.config.data_parallel_size > 1 or len(self._unstarted) < self._least_unstarted:
            return False
        tokens = [generation.prompt_tokens for generation in self._unstarted.values()]
        return sum(tokens[1:]) >= self._frontend.limits.tokens_in_flight  # the first may be nearly done

    def _step(self) -> None:
        self._engine.step_for(self._finished)
        if self._unstarted:
            waiting = {id_: generation for id_, generation in self._unstarted.items() if not generation.started}
            # Cached tokens cost nothing, so a step can start many more prompts than their lengths suggest.
            self._least_unstarted = max(self._least_unstarted, 4 * (len(self._unstarted) - len(waiting)))
            self._unstarted = waiting

    def _read_ahead(self) -> bool:
        """Start to prepare the next few rows while the engine runs. False if none is left to submit."""
        count = PREPARED_AHEAD - len(self._preparing)
        if self._read_limit is not None:
            count = min(count, self._read_limit - self._rows_read)
        try:
            for row in itertools.islice(self._rows, max(count, 0)):
                if isinstance(row, RequestError):
                    self._preparing.append((self._rows_read, row, None))
                else:
                    self._preparing.append((self._rows_read, row, self._waiters.submit(self._prepare, row)))
                self._rows_read += 1
        except Exception as error:  # raised once the rows before it have been answered
            self._input_error, self._rows = error, iter(())
        return bool(self._preparing)

    def _prepare(self, row: PendingRequest) -> "Generation":
        """Compile, fetch the images, and tokenize: the blocking form of `AsyncLLM._prepare`."""
        frontend, request = self._frontend, row.request
        check = partial(check_wanted, self._cancelled, self._engine.check_open)
        if request.needs_grammar:
            request = frontend.threads.grammars.submit(frontend.processor.with_grammar, request, check).result()
        with frontend.builder.load_images(request.prompt, self._cancelled) as images:
            images.fetched.result()
            steps = frontend.processor.new_generation(request, row.options, images)
            return frontend.threads.run_blocking(steps, check)

    def _submit_next(self) -> list[tuple[int, Result]]:
        """Submit the oldest prepared row. If it is refused, return its error."""
        index, row, future = self._preparing.popleft()
        if isinstance(row, RequestError):
            return [(index, _without_traceback(row))]
        assert future
        if error := future.exception():
            self._engine.check_open()
            if isinstance(error, RequestError):
                return [(index, _without_traceback(error))]
            raise error
        running = _RunningRow(index, future.result(), row if self._frontend.config.data_parallel_size > 1 else None)
        self._running[running.generation.engine_id] = running
        self._unstarted[running.generation.engine_id] = running.generation
        self._held_bytes += running.held_bytes
        self._engine.submit(running.generation, self._finished)
        return []

    def _collect_next(self) -> list[tuple[int, Result]]:
        """Return the result of the oldest finished row, unless its replica died and it is sent again."""
        engine_id, failure = self._finished.popleft()
        if isinstance(failure, VLMError):
            raise failure
        row = self._running.pop(engine_id)
        self._unstarted.pop(engine_id, None)
        self._held_bytes -= row.held_bytes
        if failure is None:
            return [(row.index, row.generation.snapshot())]
        if failure.replica_died and row.retry:
            self._preparing.appendleft((row.index, row.retry, self._waiters.submit(self._prepare, row.retry)))
            return []
        error = row.generation.error_for(failure)
        if not isinstance(error, RequestError):
            raise error
        return [(row.index, error)]


def _without_traceback(error: RequestError) -> RequestError:
    """The frames of a traceback would keep the row's images in memory."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
