"""The threads that prepare requests. Each kind of work has its own, so that the light never waits for the heavy."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from vlm.engine.host import usable_cores
from vlm.media.steps import Job, Steps, Work

# Some cores are left for the step loop and for HTTP. Past 16 threads, the parts that hold the GIL are the limit.
IMAGE_THREADS = max(2, min(16, usable_cores() * 3 // 4))
_PARSER_THREADS = min(16, 2 * IMAGE_THREADS)

T = TypeVar("T")


async def run_on(pool: ThreadPoolExecutor, function: Callable[..., T], *args: object) -> T:
    """In the caller's context, so that what `function` logs has the request's id."""
    return await asyncio.get_running_loop().run_in_executor(pool, contextvars.copy_context().run, function, *args)


def check_wanted(cancelled: threading.Event, check_alive: Callable[[], None]) -> None:
    """Raises once nobody waits for a request's work."""
    check_alive()
    if cancelled.is_set():
        raise CancelledError


class Threads:
    """A pool starts no thread until it is used."""

    def __init__(self) -> None:
        self.text = ThreadPoolExecutor(4, thread_name_prefix="vlm-text")
        self.long_text = ThreadPoolExecutor(2, thread_name_prefix="vlm-long-text")
        self.grammars = ThreadPoolExecutor(4, thread_name_prefix="vlm-grammars")
        self.images = ThreadPoolExecutor(IMAGE_THREADS, thread_name_prefix="vlm-images")
        self.large_images = ThreadPoolExecutor(IMAGE_THREADS, thread_name_prefix="vlm-large-images")
        self.parsers = ThreadPoolExecutor(_PARSER_THREADS, thread_name_prefix="vlm-parsers")

    async def run(self, steps: Steps[T], with_images: bool, check_alive: Callable[[], None]) -> T:
        """Each step joins the back of its queue, so requests take turns. None starts after a cancellation."""
        result: list[T] = []
        with closing(self._submit_steps(steps, with_images, check_alive, result.append)) as futures:
            while not result:  # a future in a variable would form a cycle with its error, and keep the images
                await asyncio.wrap_future(next(futures))
        return result[0]

    def run_blocking(self, steps: Steps[T], check_alive: Callable[[], None]) -> T:
        """As `run` with images, for a thread that may wait."""
        result: list[T] = []
        with closing(self._submit_steps(steps, True, check_alive, result.append)) as futures:
            while not result:
                next(futures).result()
        return result[0]

    def _submit_steps(
        self, steps: Steps[T], with_images: bool, check_alive: Callable[[], None], on_end: Callable[[T], None]
    ) -> Generator[Future[Any], None, None]:
        """Yields what the caller must wait for. Closing it drops the jobs that have not begun."""
        light, heavy = (self.images, self.large_images) if with_images else (self.text, self.long_text)
        pools = {Work.LIGHT: light, Work.HEAVY: heavy, Work.PARSER: self.parsers}

        def submit(work: Work, function: Callable[[], Any]) -> Future[Any]:
            def checked() -> Any:
                check_alive()  # so that closing empties the queues at once
                return function()

            check_alive()
            return pools[work].submit(contextvars.copy_context().run, checked)

        def advance() -> Work | Sequence[Job] | None:
            try:
                return next(steps)
            except StopIteration as end:
                on_end(end.value)
                return None

        coming: Work | Sequence[Job] | None = Work.LIGHT
        while coming is not None:
            if not isinstance(coming, Work):
                yield from _side_by_side(coming, submit)
                coming = Work.LIGHT
            yield (step := submit(coming, advance))
            coming = step.result()

    def close(self) -> None:
        for pool in (self.text, self.long_text, self.grammars, self.images, self.large_images, self.parsers):
            pool.shutdown(wait=False)


def _side_by_side(jobs: Sequence[Job], submit: Callable[..., Future[None]]) -> Generator[Future[None], None, None]:
    """Yields the jobs' futures in order. No more are open than there are threads, so other requests get their turns."""
    open_jobs: deque[Future[None]] = deque()
    try:
        for job in jobs:
            # A file that hangs its parser on every page must leave some for the other requests.
            while len(open_jobs) >= (_PARSER_THREADS // 2 if job.work is Work.PARSER else IMAGE_THREADS):
                yield open_jobs.popleft()
            open_jobs.append(submit(*job))
        while open_jobs:
            yield open_jobs.popleft()
    finally:
        for future in open_jobs:
            future.cancel()
