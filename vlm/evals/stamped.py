"""Notes the time and the engine's options on each outcome, so that both survive a kill along with the reply."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import Any, Self

from vlm.batch.rows import CHAT, Backend, Body, Outcome

STAMP = "vlm_eval"


class StampedBackend:
    def __init__(self, backend: Backend, sitting: Mapping[str, Any], concurrency: int | None = None) -> None:
        """`sitting` holds the settings that may change when a run is resumed."""
        self._backend = backend
        self._sitting = dict(sitting)
        self._concurrency = concurrency
        self._loaded = ExitStack()
        self._counted_until = 0.0
        self.known_identity: Mapping[str, Any] = {}

    def identity(self) -> Mapping[str, Any]:
        self.known_identity = self._backend.identity()
        return self.known_identity

    def __enter__(self) -> Self:
        if isinstance(self._backend, AbstractContextManager):
            self._loaded.enter_context(self._backend)
        return self

    def __exit__(self, *_: object) -> None:
        self._loaded.close()

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        async with self._backend.session():
            self._counted_until = time.perf_counter()
            yield

    @property
    def concurrency(self) -> int:
        return self._concurrency or self._backend.concurrency

    async def answer(self, body: Body, endpoint: str = CHAT) -> Outcome:
        outcome = await self._backend.answer(body, endpoint)
        # The time since the last reply, not the latency: requests overlap, and the shares must add up to wall time.
        now = time.perf_counter()
        seconds, self._counted_until = now - self._counted_until, now
        stamp = {"seconds": round(seconds, 6), "sitting": self._sitting | {"concurrency": self.concurrency}}
        return Outcome(outcome.status, outcome.body | {STAMP: stamp})
