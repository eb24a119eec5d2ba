"""Several engine processes that look like one engine, and go on serving while any of them lives."""

import logging
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

from msgspec.structs import replace

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.client import EngineProcess
from vlm.engine.messages import Abort, Failure, Limits, Message, Updates, Watch
from vlm.engine.routing import Router
from vlm.errors import EngineError
from vlm.models import family_of
from vlm.models.family import VisionFamily

_log = logging.getLogger("vlm")


class Replicas:
    def __init__(self, count: int) -> None:
        self._engines = [EngineProcess(replica) for replica in range(count)]
        self._news: queue.SimpleQueue[Updates | EngineError] = queue.SimpleQueue()
        self._routing = threading.Lock()
        self._error: EngineError | None = None
        self._closed = False

    def load(self, config: EngineConfig, spec: ModelSpec) -> None:
        for engine in self._engines:
            engine.load(config, spec)
        family = family_of(spec)
        self._patch_pixels = family.tower.patch_edge**2 if isinstance(family, VisionFamily) else 1
        self._config = config
        self._seeds = random.Random(config.seed)

    def wait_ready(self) -> Limits:
        # All at once, so that one's failure is not hidden behind another's slow load.
        threads = ThreadPoolExecutor(len(self._engines), thread_name_prefix="vlm-loading")
        loading = [threads.submit(engine.wait_ready) for engine in self._engines]
        threads.shutdown(wait=False)
        for future in as_completed(loading):
            future.result()
        each = [future.result() for future in loading]
        self._router = Router(self._config, self._patch_pixels, [limits.kv_blocks for limits in each])
        for replica in range(len(self._engines)):
            threading.Thread(target=self._read, args=(replica,), name=f"vlm-replica-{replica}", daemon=True).start()
        return replace(
            min(each, key=lambda limits: limits.kv_blocks),
            max_model_len=min(limits.max_model_len for limits in each),
        )

    def send(self, message: Message) -> int:
        with self._routing:
            if isinstance(message, Watch):
                for index in self._router.loads:
                    self._engines[index].send(message)
            elif isinstance(message, Abort):
                if (replica := self._router.replica_of(message.id)) is not None:
                    self._engines[replica].send(message)
                    self._router.finish(message.id, message.choice)
            elif self._router.loads:  # otherwise poll reports the last replica's death
                if message.params.seed is None:
                    # As one engine would draw it. Left alone, every replica would draw the same seeds.
                    message = replace(message, params=replace(message.params, seed=self._seeds.getrandbits(64)))
                return self._engines[self._router.assign(message)].send(message)
        return 0

    def poll(self) -> Updates:
        if self._error is None:
            news = self._news.get()
            if isinstance(news, Updates):
                self._count(news)
                return news
            self._error = self._error or news
        raise self._error

    def close(self) -> None:
        self._closed = True
        self._error = self._error or EngineError("the engine is closed")
        self._news.put(self._error)
        for engine in self._engines:
            engine.close()

    def _count(self, updates: Updates) -> None:
        with self._routing:
            for update in updates.tokens:
                self._router.prefilled(update.id)
                if update.finish_reason:
                    self._router.finish(update.id, update.choice)
            for failure in updates.failures:
                self._router.finish(failure.id)

    def _read(self, replica: int) -> None:
        engine = self._engines[replica]
        try:
            while True:
                self._news.put(engine.poll())
        except Exception as error:  # whatever ends this thread, no request may be left waiting
            if not self._closed:
                self._take_out(replica, f"replica {replica} failed: {error}")
                engine.close()

    def _take_out(self, replica: int, cause: str) -> None:
        with self._routing:
            lost = self._router.remove(replica)
            left = len(self._router.loads)
            _log.error("%s; %d of %d replicas left", cause, left, len(self._engines))
            failures = [Failure(request_id, cause, replica_died=True) for request_id in lost]
            self._news.put(Updates(failures=failures, lost_replica=replica) if left else EngineError(cause))
