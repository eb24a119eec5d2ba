"""An engine that may be handed any number of requests, and decodes their images only as it has room."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from vlm.chat.builder import RenderedPrompt
from vlm.sdk.generation import Generation
from vlm.sdk.serving import ServingLLM

T = TypeVar("T")
MAX_PIXEL_BYTES = 2**29
_PREPARING_AT_ONCE = 16


class PacedLLM(ServingLLM):
    """Give each request a task of its own: its pixels count until that task ends."""

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **options)
        self._preparing = asyncio.Semaphore(_PREPARING_AT_ONCE)
        self._pixel_bytes = 0
        self._released = asyncio.Event()

    async def _work_on(self, draft: RenderedPrompt, work: Callable[[RenderedPrompt], T]) -> T:
        if not draft.images:
            return await super()._work_on(draft, work)
        async with self._preparing:
            while self._pixel_bytes >= MAX_PIXEL_BYTES:
                self._released.clear()
                await self._released.wait()
            prepared = await super()._work_on(draft, work)
            if isinstance(prepared, Generation) and (task := asyncio.current_task()):
                size = prepared.pixel_bytes
                self._pixel_bytes += size
                task.add_done_callback(lambda _: self._release(size))
            return prepared

    def _release(self, size: int) -> None:
        self._pixel_bytes -= size
        self._released.set()
