"""The driver's record of one choice of one request."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vlm.engine.messages import UNSALTED, Request, TokenLogprobs
from vlm.prompt import ImageSpan

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    choice: int
    seed: int
    order: tuple[int, int]  # priority, then arrival
    max_length: int
    tokens: list[int]
    root_hash: bytes = UNSALTED
    matcher: "LLMatcher | None" = None
    finished: bool = False

    scheduled: int = 0  # tokens whose KV some plan computes
    computed: int = 0  # those of them whose plan has retired
    plans: int = 0  # in flight
    awaited: int = 0  # tokens that plans in flight will sample

    batch_row: int = -1
    blocks: list[int] = field(default_factory=list)
    announced: int = 0  # blocks that the workers know of
    published: int = 0  # blocks that the prefix cache knows of
    hashes: list[bytes] = field(default_factory=list)
    held_tile: bytes | None = None  # the encoding that the scheduled tokens end inside

    first_seated: float | None = None  # by time.monotonic
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt.token_ids)

    @property
    def scores_prompt(self) -> bool:
        return self.request.params.prompt_logprobs is not None and len(self.tokens) == self.prompt_length

    def spans_between(self, start: int, stop: int) -> Iterator[ImageSpan]:
        spans = self.request.prompt.spans
        for index in range(bisect_left(spans, start, key=lambda span: span.slots[-1]), len(spans)):
            if spans[index].slots[0] >= stop:
                return
            yield spans[index]

    def hash_blocks(self, block_size: int) -> None:
        """Hash each full block with all that its KV depends on: its parent, its tokens and its images."""
        for start in range(len(self.hashes) * block_size, len(self.tokens) - block_size + 1, block_size):
            digest = hashlib.sha256(self.hashes[-1] if self.hashes else self.root_hash)
            digest.update(array("q", self.tokens[start : start + block_size]))
            for span in self.spans_between(start, start + block_size):
                digest.update(span.tile.key + (span.slots[0] - start).to_bytes(8, signed=True))
            self.hashes.append(digest.digest())
