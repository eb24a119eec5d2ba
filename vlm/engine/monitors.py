"""What watches the step loop: its figures for the metrics, and a watchdog for a step that never ends."""

import threading
from collections import deque
from collections.abc import Callable

from vlm.config import EngineConfig
from vlm.engine.messages import Stats
from vlm.engine.scheduler.scheduler import Scheduler
from vlm.engine.speculation.drafter import Drafter

_TICK_SECONDS = 0.5


class StatsTracker:
    """Reads the scheduler's figures after each step, for the server's metrics."""

    def __init__(
        self, config: EngineConfig, replica: int, scheduler: Scheduler, drafter: Drafter, encode_seconds: deque[float]
    ) -> None:
        self._drafter = drafter
        self._replica, self._scheduler, self._encode_seconds = replica, scheduler, encode_seconds
        self._last: tuple[object, ...] | None = None
        self._cache_config = {
            "block_size": str(config.block_size),
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": str(config.enable_prefix_caching),
            "gpu_memory_utilization": str(config.gpu_memory_utilization),
            "num_gpu_blocks": str(scheduler.pool.size),
        }

    def take_if_changed(self, unfinished: int) -> Stats | None:
        """The current stats, or None if they are the same as last time, as in most decode steps."""
        scheduler, encodings, drafter = self._scheduler, self._scheduler.encodings, self._drafter
        figures = (
            scheduler.num_running,
            unfinished - scheduler.num_running,
            scheduler.usage,
            encodings.referenced_rows,
            scheduler.preemptions,
            scheduler.prefix_queries,
            scheduler.prefix_hits,
            encodings.uses,
            encodings.uses - encodings.misses,
            drafter.drafts,
            drafter.draft_tokens,
            sum(drafter.accepted),
            tuple(drafter.accepted),
        )
        if figures == self._last and not self._encode_seconds:
            return None
        cache_config = None if self._last else self._cache_config
        self._last = figures
        # Another thread may be appending.
        seconds = [self._encode_seconds.popleft() for _ in range(len(self._encode_seconds))]
        return Stats(self._replica, *figures, seconds, cache_config)


class Watchdog:
    """Calls `on_expiry`, from its own thread, if a `with` block goes `timeout` seconds without progress.

    It counts its own ticks, so time that the process spends suspended does not count.
    """

    def __init__(self, timeout: float, made_progress: Callable[[], bool], on_expiry: Callable[[], None]) -> None:
        self._made_progress = made_progress
        self._elapsed: list[float] | None = None  # a new cell for each block, so that no tick counts against the next
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(timeout, on_expiry), name="vlm-watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._elapsed = [0.0]

    def __exit__(self, *_: object) -> None:
        self._elapsed = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self, timeout: float, on_expiry: Callable[[], None]) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            if elapsed := self._elapsed:
                elapsed[0] = 0 if self._made_progress() else elapsed[0] + _TICK_SECONDS
                # The extra ticks let a silent rank time out first, since that error names the rank.
                if elapsed[0] > timeout + 2 * _TICK_SECONDS:
                    on_expiry()
                    return
