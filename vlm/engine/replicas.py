"""Several engine processes that look like one engine, and go on serving while any of them lives."""

import itertools
import logging
import queue
import random
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from msgspec.structs import replace

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.client import EngineProcess
from vlm.engine.forks import FORKED, in_forks
from vlm.engine.messages import Abort, EnableStats, Failure, Limits, Message, Request, Updates, salted
from vlm.errors import EngineError
from vlm.prompt import Prompt

_log = logging.getLogger("vlm")


class Replicas:
    """An `EngineClient` that routes each request to one of its engines, and merges their updates."""

    def __init__(self, count: int) -> None:
        self._engines = [EngineProcess(replica) for replica in range(count)]
        self._inbox: queue.SimpleQueue[Updates | EngineError] = queue.SimpleQueue()
        self._router_lock = threading.Lock()
        self._error: EngineError | None = None
        self._closed = False
        in_forks(self, Replicas._disown)

    def start_ranks(self, config: EngineConfig) -> None:
        for engine in self._engines:
            engine.start_ranks(config)

    def load(self, config: EngineConfig, spec: ModelSpec) -> None:
        # Not at the top, where they would delay the start of the engine processes.
        from vlm.models import family_of
        from vlm.models.family import VisionFamily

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
        with self._router_lock:
            if isinstance(message, EnableStats):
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
            received = self._inbox.get()
            if isinstance(received, Updates):
                self._update_router(received)
                return received
            self._error = self._error or received
        raise self._error

    def close(self) -> None:
        self._closed = True
        self._error = self._error or EngineError("the engine is closed")
        self._inbox.put(self._error)
        for engine in self._engines:
            engine.close()

    def _disown(self) -> None:
        self._error, self._router_lock = EngineError(FORKED), threading.Lock()

    def _update_router(self, updates: Updates) -> None:
        with self._router_lock:
            for update in updates.tokens:
                self._router.prefilled(update.id)
                if update.finish_reason:
                    self._router.finish(update.id, update.choice)
            for failure in updates.failures:
                self._router.finish(failure.id)

    def _read(self, replica: int) -> None:
        """A thread that moves one replica's updates to the inbox, until the replica dies."""
        engine = self._engines[replica]
        try:
            while True:
                self._inbox.put(engine.poll())
        except Exception as error:  # whatever ends this thread, no request may be left waiting
            if not self._closed:
                self._remove_replica(replica, f"replica {replica} failed: {error}")
                engine.close()

    def _remove_replica(self, replica: int, cause: str) -> None:
        with self._router_lock:
            lost = self._router.remove(replica)
            left = len(self._router.loads)
            _log.error("%s; %d of %d replicas left", cause, left, len(self._engines))
            failures = [Failure(request_id, cause, replica_died=True) for request_id in lost]
            self._inbox.put(Updates(failures=failures, lost_replica=replica) if left else EngineError(cause))


MAX_REMEMBERED = 2**15  # blocks and tiles, for each replica
_TYPICAL_REPLY = 256  # tokens; a far higher max_tokens says little about a reply's length

Key = int | bytes  # of a block with all that comes before it, or of a tile


class Router:
    """Chooses the replica with the least work, less what its caches would save. Work is tokens and image patches.

    It only guesses what the caches hold, from the requests that it has routed. A wrong guess costs only time.
    """

    def __init__(self, config: EngineConfig, patch_pixels: int, kv_blocks: Sequence[int]) -> None:
        self._config = config
        self._patch_pixels = patch_pixels
        self._replicas = [_Replica(index, min(blocks, MAX_REMEMBERED)) for index, blocks in enumerate(kv_blocks)]
        self._jobs: dict[str, _Job] = {}
        self._turns = itertools.count()

    @property
    def loads(self) -> dict[int, int]:
        """The unfinished work of each replica that still serves."""
        return {replica.index: replica.load for replica in self._replicas}

    def assign(self, request: Request) -> int:
        """Choose a replica for the request, and add the request to its load."""
        request, root = salted(request)
        prompt, params = request.prompt, request.params
        blocks = _block_keys(prompt, root, self._config.block_size) if self._config.enable_prefix_caching else []
        patches = {span.tile.key: span.tile.width * span.tile.height // self._patch_pixels for span in prompt.spans}
        usable = blocks if params.prompt_logprobs is None else []  # a prompt is scored only by running it
        savings = {replica.index: self._saving(replica, prompt, usable, patches) for replica in self._replicas}
        lightest = min(replica.load for replica in self._replicas)

        def cost(replica: _Replica) -> tuple[int, int]:
            # When all are busy, work that is done twice delays others too, so a saving counts up to double.
            saving = savings[replica.index]
            return replica.load - saving - min(saving, lightest // 2), replica.last_chosen

        chosen = min(self._replicas, key=cost)
        prefill = len(prompt.token_ids) + sum(patches.values()) - savings[chosen.index]
        reply = min(params.max_tokens or _TYPICAL_REPLY, _TYPICAL_REPLY)
        self._jobs[request.id] = _Job(chosen, prefill, reply, set(range(params.n)))
        chosen.load += prefill + reply * params.n
        chosen.last_chosen = next(self._turns)
        chosen.remember([*blocks, *(() if self._config.mm_encoder_cache_gb == 0 else patches)])
        return chosen.index

    def replica_of(self, request_id: str) -> int | None:
        job = self._jobs.get(request_id)
        return job.replica.index if job else None

    def prefilled(self, request_id: str) -> None:
        if job := self._jobs.get(request_id):
            job.replica.load -= job.prefill
            job.prefill = 0

    def finish(self, request_id: str, choice: int | None = None) -> None:
        """Take one choice, or all of them, off the replica's load. Finishing twice does no harm."""
        if job := self._jobs.get(request_id):
            ended = set(job.choices) if choice is None else job.choices & {choice}
            job.choices -= ended
            job.replica.load -= job.reply * len(ended)
            if not job.choices:
                self.prefilled(request_id)
                del self._jobs[request_id]

    def remove(self, index: int) -> list[str]:
        """Take a replica out, and return the ids of its open requests."""
        self._replicas = [replica for replica in self._replicas if replica.index != index]
        lost = [request_id for request_id, job in self._jobs.items() if job.replica.index == index]
        for request_id in lost:
            del self._jobs[request_id]
        return lost

    def _saving(self, replica: "_Replica", prompt: Prompt, blocks: list[int], patches: dict[bytes, int]) -> int:
        """The tokens and patches of the prompt that the replica probably has cached."""
        known = replica.remembered
        tokens = self._config.block_size * sum(1 for _ in itertools.takewhile(known.__contains__, blocks))
        tiles = {span.tile.key for span in prompt.spans if span.slots[-1] < tokens or span.tile.key in known}
        return tokens + sum(patches[key] for key in tiles)


@dataclass(slots=True)
class _Replica:
    """The router's estimate of a replica's work and of what its caches hold."""

    index: int
    capacity: int  # of `remembered`
    load: int = 0  # tokens and image patches
    last_chosen: int = -1  # the turn; between equal loads, the one chosen longest ago wins
    remembered: OrderedDict[Key, None] = field(default_factory=OrderedDict)

    def remember(self, keys: Sequence[Key]) -> None:
        # Backwards, so that a prompt's end is forgotten before its beginning.
        for key in reversed(keys):
            self.remembered[key] = None
            self.remembered.move_to_end(key)
        while len(self.remembered) > self.capacity:
            self.remembered.popitem(last=False)


@dataclass(slots=True)
class _Job:
    """An open request's part of its replica's load."""

    replica: _Replica
    prefill: int  # 0 once the first token has come
    reply: int  # for each choice
    choices: set[int]  # those that are unfinished


def _block_keys(prompt: Prompt, root: bytes, size: int) -> list[int]:
    """A chained key for each full block. All image slots have one token id, so a key also covers its tiles."""
    tiles: defaultdict[int, list[bytes]] = defaultdict(list)
    for span in prompt.spans:
        tiles[span.slots[0] // size].append(span.tile.key)
    keys, key = [], hash(root)
    for block in range(min(len(prompt.token_ids) // size, MAX_REMEMBERED)):
        key = hash((key, *prompt.token_ids[block * size : (block + 1) * size], *tiles.get(block, ())))
        keys.append(key)
    return keys
