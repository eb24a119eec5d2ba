"""The threads that prepare requests. Each kind of work has its own, so that the light never waits for the heavy."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

from vlm.media.steps import Steps, Work

IMAGE_THREADS = max(2, min(8, (os.cpu_count() or 1) // 2))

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
        self.parsers = ThreadPoolExecutor(2 * IMAGE_THREADS, thread_name_prefix="vlm-parsers")

    async def run(self, steps: Steps[T], with_images: bool, check_alive: Callable[[], None]) -> T:
        """Each step joins the back of its queue, so requests take turns. None starts after a cancellation."""

        def advance() -> tuple[Work | None, Any]:
            check_alive()  # so that closing empties the queues at once
            try:
                return next(steps), None
            except StopIteration as end:
                return None, end.value

        light, heavy = (self.images, self.large_images) if with_images else (self.text, self.long_text)
        pools = {Work.LIGHT: light, Work.HEAVY: heavy, Work.PARSER: self.parsers}
        work: Work | None = Work.LIGHT
        while work:
            check_alive()
            work, result = await run_on(pools[work], advance)
        return result

    def close(self) -> None:
        for pool in (self.text, self.long_text, self.grammars, self.images, self.large_images, self.parsers):
            pool.shutdown(wait=False)
