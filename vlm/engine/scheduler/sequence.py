"""The driver's record of one choice of one request: its tokens, and how far the model has got through them."""

import hashlib
import time
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from vlm.engine.messages import UNSALTED, Request, TokenLogprobs
from vlm.prompt import ImageSpan

if TYPE_CHECKING:
    from vlm.engine.matcher import Matcher
    from vlm.engine.repeats import LoopDetector, NgramBans
    from vlm.engine.speculation.lookup import ContextLookup, PredictionLookup
    from vlm.engine.thinking import Thinker


@dataclass(slots=True, eq=False)
class Sequence:
    """It is admitted, then scheduled and committed once for each step, then released. Preemption starts that again.

    Only these methods change the counters, and they keep

        num_computed <= num_scheduled - num_drafts < len(tokens) + num_pending

    so there is always a token left to schedule, though its id may still be on its way from a step in flight.
    """

    request: Request
    choice: int
    seed: int
    order: tuple[int, int]  # priority, then arrival
    max_length: int
    tokens: list[int]  # the prompt, then all that was sampled, which may run past the end of a finished reply
    root_hash: bytes = UNSALTED  # the parent of its first block's hash
    stop_token_ids: frozenset[int] = frozenset()  # the request's own
    scorer: "Sequence | None" = None  # the choice that computes the prompt logprobs for this one, and goes first
    matcher: "Matcher | None" = None  # its place in the request's grammar
    thinker: "Thinker | None" = None  # until its answer begins; it holds the matcher meanwhile
    ngram_bans: "NgramBans | None" = None
    loop_detector: "LoopDetector | None" = None  # from its first token
    context: "ContextLookup | None" = None  # these two guess its next tokens
    prediction: "PredictionLookup | None" = None
    finished: bool = False
    is_plain: bool = False  # from its first token, if it has no logprobs, guide, prediction or loop detector
    prompt_length: int = field(init=False)

    num_scheduled: int = 0  # tokens whose KV is in the cache, or will be after the steps in flight
    num_computed: int = 0  # tokens whose KV is in the cache
    num_pending: int = 0  # tokens that the steps in flight will sample
    num_drafts: int = 0  # scheduled tokens that are only guesses; nothing is scheduled after them until they commit
    steps_in_flight: int = 0

    batch_row: int = -1  # its row in the workers' tables, or -1 while it is not admitted
    blocks: list[int] = field(default_factory=list)
    num_sent_blocks: int = 0  # those that the workers' block tables list
    num_published_blocks: int = 0  # those that were offered to the prefix cache, or came from it
    num_known_blocks: int = 0  # cached when it was admitted; some are computed again if a hybrid cache missed
    block_hashes: list[bytes] = field(default_factory=list)
    held_tile: bytes | None = None  # one that it waits for, or whose slots are partly scheduled; it must stay cached

    # These are reported with the first token.
    first_admitted_at: float | None = None  # by time.monotonic
    num_cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.request.prompt.token_ids)

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def priority(self) -> int:
        return self.order[0]

    def sibling(self, choice: int, arrival: int) -> "Sequence":
        """Another choice of a new request. Until admitted they share one list of tokens, and one of block hashes."""
        scorer = self if self.needs_prompt_logprobs else None
        return replace(
            self, choice=choice, order=(self.priority, arrival), scorer=scorer, blocks=[], prompt_logprobs=[]
        )

    def admit(self, batch_row: int, blocks: list[int], cached_blocks: int, block_size: int, known: int = 0) -> None:
        """Take a batch row and KV blocks, of which the first `cached_blocks` are already computed."""
        cached_tokens = cached_blocks * block_size
        assert self.batch_row < 0 and cached_tokens < len(self.tokens) <= len(blocks) * block_size
        self.batch_row, self.blocks, self.num_published_blocks = batch_row, blocks, cached_blocks
        self.num_scheduled = self.num_computed = cached_tokens
        self.num_known_blocks = known
        if len(self.tokens) == self.prompt_length:  # also after a preemption in the middle of the prompt
            self.num_cached_tokens, self.prompt_logprobs = cached_tokens, []
        if self.first_admitted_at is None:
            self.first_admitted_at = time.monotonic()
            self.tokens, self.block_hashes = list(self.tokens), list(self.block_hashes)  # shared until now

    def schedule(self, count: int) -> bool:
        """Put the next `count` tokens in a step. True if they include the last one, so the step samples."""
        stop, length = self.num_scheduled + count, len(self.tokens) + self.num_pending
        assert self.batch_row >= 0 and count > 0 and stop <= length and not self.num_drafts
        self.num_scheduled = stop
        self.steps_in_flight += 1
        if stop < length:
            return False
        self.num_pending += 1
        return True

    @staticmethod
    def schedule_decodes(sequences: "list[Sequence]") -> None:
        """`schedule(1)` without a call for each, for a caller that has checked that only their last tokens are left."""
        for sequence in sequences:
            sequence.num_scheduled += 1
            sequence.steps_in_flight += 1
            sequence.num_pending += 1

    @staticmethod
    def commit_decodes(sequences: "list[Sequence]", sampled: list[list[int]]) -> None:
        """Likewise `commit(1, tokens)`, for a step that had only their last tokens."""
        for sequence, tokens in zip(sequences, sampled, strict=True):
            sequence.tokens.append(tokens[0])
            sequence.num_computed += 1
            sequence.steps_in_flight -= 1
            sequence.num_pending -= 1

    def schedule_drafts(self, count: int) -> None:
        """Add drafts to the step that has just been given the last token."""
        assert self.num_pending and self.num_scheduled == len(self.tokens) + self.num_pending - 1
        assert self.num_scheduled + count < self.max_length
        self.num_scheduled += count
        self.num_drafts = count

    def commit(self, count: int, tokens: list[int]) -> None:
        """Record the end of the oldest step in flight, which computed `count` tokens and gave `tokens`.

        Rejected drafts are rolled back here. Their KV is left to be overwritten, and never counts as computed.
        """
        computed = self.num_computed + count
        assert self.steps_in_flight and computed <= self.num_scheduled
        if tokens:
            if self.num_drafts and self.steps_in_flight == 1:
                rejected, self.num_drafts = self.num_drafts - (len(tokens) - 1), 0
                assert rejected >= 0
                self.num_scheduled = computed = computed - rejected
            # Only the newest token lacks KV.
            assert self.num_pending and computed == len(self.tokens) + len(tokens) - 1
            self.tokens += tokens
            self.num_pending -= 1
        else:
            assert computed < len(self.tokens)
        self.num_computed = computed
        self.steps_in_flight -= 1

    def release(self) -> None:
        """Give up the batch row, the blocks and the held tile. The tokens stay, to be computed again if need be."""
        assert self.batch_row >= 0 and self.steps_in_flight == self.num_pending == 0
        assert self.num_computed == self.num_scheduled
        self.batch_row, self.blocks, self.held_tile = -1, [], None
        self.num_scheduled = self.num_computed = self.num_sent_blocks = self.num_published_blocks = 0

    def take_unsent_blocks(self) -> tuple[int, list[int]]:
        """The blocks that the workers have yet to hear of, after the index of the first. They now count as sent."""
        first, self.num_sent_blocks = self.num_sent_blocks, len(self.blocks)
        return first, self.blocks[first:]

    def take_unpublished_blocks(self, block_size: int) -> Iterator[tuple[int, bytes]]:
        """The full, computed blocks that the prefix cache has yet to hear of, with their hashes."""
        self.hash_blocks(block_size)
        first, stop = self.num_published_blocks, self.num_computed // block_size
        self.num_published_blocks = stop
        return zip(self.blocks[first:stop], self.block_hashes[first:stop], strict=True)

    @property
    def needs_prompt_logprobs(self) -> bool:
        wanted = self.request.params.prompt_logprobs is not None and self.choice == 0
        return wanted and len(self.tokens) == self.prompt_length

    @property
    def waits_for_scorer(self) -> bool:
        return self.scorer is not None and self.scorer.needs_prompt_logprobs and not self.scorer.finished

    def spans_between(self, start: int, stop: int) -> Iterator[ImageSpan]:
        """The image spans that overlap the tokens [start, stop)."""
        spans = self.request.prompt.spans
        for index in range(bisect_left(spans, start, key=lambda span: span.slots[-1]), len(spans)):
            if spans[index].slots[0] >= stop:
                return
            yield spans[index]

    def span_around(self, position: int) -> ImageSpan | None:
        """The span that a cut before this token would split."""
        return next(self.spans_between(position, position), None)

    def hash_blocks(self, block_size: int) -> None:
        """Hash each full block with all that its KV depends on: its parent, its tokens and its images."""
        for start in range(len(self.block_hashes) * block_size, len(self.tokens) - block_size + 1, block_size):
            digest = hashlib.sha256(self.block_hashes[-1] if self.block_hashes else self.root_hash)
            digest.update(array("q", self.tokens[start : start + block_size]))
            if start < self.prompt_length and self.request.prompt.spans:
                for span in self.spans_between(start, start + block_size):
                    digest.update(span.tile.key + (span.slots[0] - start).to_bytes(8, signed=True))
            self.block_hashes.append(digest.digest())
