"""Chooses a replica for each request, from what each has yet to do and what it has probably cached."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from vlm.config import EngineConfig
from vlm.engine.messages import Request
from vlm.engine.salt import salted
from vlm.prompt import Prompt

MAX_REMEMBERED = 2**15  # blocks and tiles, for each replica
_TYPICAL_REPLY = 256  # tokens; a far higher max_tokens says little about a reply's length

Key = int | bytes  # of a block with all that comes before it, or of a tile


@dataclass(slots=True)
class _Replica:
    index: int
    capacity: int
    load: int = 0  # tokens and image patches
    last_chosen: int = -1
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
    replica: _Replica
    prefill: int
    reply: int  # for each choice
    choices: set[int]


class Router:
    """Work is counted in tokens and image patches. Caches are guessed at, so a wrong guess costs only time."""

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
        request, root = salted(request)
        prompt, params = request.prompt, request.params
        blocks = _block_keys(prompt, root, self._config.block_size) if self._config.enable_prefix_caching else []
        patches = {span.tile.key: span.tile.width * span.tile.height // self._patch_pixels for span in prompt.spans}
        usable = blocks if params.prompt_logprobs is None else []  # a prompt is scored only by running it
        savings = {replica.index: self._saving(replica, prompt, usable, patches) for replica in self._replicas}
        lightest = min(replica.load for replica in self._replicas)

        def rank(replica: _Replica) -> tuple[int, int]:
            # When all are busy, work that is done twice delays others too, so a saving counts up to double.
            saving = savings[replica.index]
            return replica.load - saving - min(saving, lightest // 2), replica.last_chosen

        chosen = min(self._replicas, key=rank)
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
        """One choice, or all of them. Finishing twice does no harm."""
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

    def _saving(self, replica: _Replica, prompt: Prompt, blocks: list[int], patches: dict[bytes, int]) -> int:
        known = replica.remembered
        tokens = self._config.block_size * sum(1 for _ in itertools.takewhile(known.__contains__, blocks))
        tiles = {span.tile.key for span in prompt.spans if span.slots[-1] < tokens or span.tile.key in known}
        return tokens + sum(patches[key] for key in tiles)


def _block_keys(prompt: Prompt, root: bytes, size: int) -> list[int]:
    """Placeholders look alike, so a block's key also covers the tiles that begin in it."""
    tiles: defaultdict[int, list[bytes]] = defaultdict(list)
    for span in prompt.spans:
        tiles[span.slots[0] // size].append(span.tile.key)
    keys, key = [], hash(root)
    for block in range(min(len(prompt.token_ids) // size, MAX_REMEMBERED)):
        key = hash((key, *prompt.token_ids[block * size : (block + 1) * size], *tiles.get(block, ())))
        keys.append(key)
    return keys
