"""Reads a replica's `Stats` off its scheduler, for a client that watches."""

from collections import deque

from vlm.config import EngineConfig
from vlm.engine.messages import Stats
from vlm.engine.scheduler.scheduler import Scheduler


class Reporter:
    def __init__(self, config: EngineConfig, replica: int, scheduler: Scheduler, encode_seconds: deque[float]) -> None:
        self._replica, self._scheduler, self._encode_seconds = replica, scheduler, encode_seconds
        self._last: tuple[float, ...] | None = None
        self._cache_config = {
            "block_size": str(config.block_size),
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": str(config.enable_prefix_caching),
            "gpu_memory_utilization": str(config.gpu_memory_utilization),
            "num_gpu_blocks": str(scheduler.pool.size),
        }

    def news(self, unfinished: int) -> Stats | None:
        """None if nothing has changed, as in most decode steps."""
        scheduler, pool, encodings = self._scheduler, self._scheduler.pool, self._scheduler.encodings
        figures = (
            scheduler.running,
            unfinished - scheduler.running,
            1 - pool.free / pool.size,
            encodings.referenced_rows,
            scheduler.preemptions,
            scheduler.prefix_queries,
            scheduler.prefix_hits,
            encodings.uses,
            encodings.uses - encodings.misses,
        )
        if figures == self._last and not self._encode_seconds:
            return None
        cache_config = None if self._last else self._cache_config
        self._last = figures
        # Another thread may be appending.
        seconds = [self._encode_seconds.popleft() for _ in range(len(self._encode_seconds))]
        return Stats(self._replica, *figures, seconds, cache_config)
