"""The driver: it owns every sequence, keeps steps in flight, and turns their results into updates."""

import gc
import itertools
import queue
import random
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from vlm.checkpoint.headers import refuse_unread
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig, Speculation
from vlm.engine.capacity.report import summary
from vlm.engine.commands import Allocate, Sample
from vlm.engine.executor.child import crash, importing
from vlm.engine.executor.executor import Executor, StepFuture, start_executor
from vlm.engine.executor.ipc import Channel
from vlm.engine.grammars import GrammarCompiler
from vlm.engine.host import available_memory, image_allowance
from vlm.engine.matcher import Matcher
from vlm.engine.messages import (
    EnableStats,
    Failure,
    Limits,
    LoadModel,
    Message,
    Request,
    StartRanks,
    TokenLogprobs,
    Update,
    Updates,
    salted,
)
from vlm.engine.monitors import StatsTracker, Watchdog
from vlm.engine.repeats import LoopDetector, NgramBans
from vlm.engine.scheduler.budgets import choose_budgets, decode_rows
from vlm.engine.scheduler.scheduler import Scheduler
from vlm.engine.scheduler.sequence import Sequence
from vlm.engine.scheduler.step import Step
from vlm.engine.sent_tiles import SentTiles
from vlm.engine.speculation.drafter import Drafter
from vlm.engine.thinking import Thinker
from vlm.errors import EngineError
from vlm.models import family_of
from vlm.sampling_params import RepetitionDetectionParams

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Engine:
    """One replica. Give it messages with `handle`, and call `step` while it is `busy`."""

    def __init__(self, config: EngineConfig, spec: ModelSpec, executor: Executor, replica: int = 0) -> None:
        """Load the model on the executor's ranks, and size the caches. The engine closes the executor."""
        self._executor = executor
        try:
            ranks = executor.load(config, spec)
            family = family_of(spec)
            refuse_unread(family.unexpected(set.intersection(*(rank.unread for rank in ranks))))
            budgets, length = choose_budgets(config, family, ranks)
            executor.allocate(Allocate(budgets.pools, length))
        except BaseException:
            executor.close()
            raise
        self.limits = Limits(
            max_model_len=length,
            kv_blocks=budgets.blocks,
            weight_bytes=[rank.report.weight_bytes for rank in ranks],
            summary=summary(config, spec, ranks, budgets, length),
            tokens_in_flight=budgets.step_tokens * executor.max_in_flight,
            image_allowance=0 if ranks[0].device_type == "cpu" else image_allowance(available_memory()),
        )
        stall = EngineError(f"a step stalled: it made no progress for {config.rank_timeout:g} s (rank_timeout)")
        self._watchdog = Watchdog(config.rank_timeout, executor.made_progress, partial(executor.fail, stall))
        self.drafter = Drafter(Speculation.of(config.speculative_config), decode_rows(config))
        self.scheduler = Scheduler(budgets, self.drafter.propose if config.speculation else None)
        self._speculating, self._pipelined = config.speculation, budgets.stages > 1
        self._tile_pixels, self._bidirectional_tokens = budgets.tile_pixels, budgets.bidirectional_tokens
        self._new_stats_tracker = partial(
            StatsTracker, config, replica, self.scheduler, self.drafter, executor.encode_seconds
        )
        self._stats: StatsTracker | None = None  # until a client asks
        self._grammars = GrammarCompiler(spec)
        self._stop_token_ids = frozenset(spec.stop_token_ids)
        self._vocab_size = spec.vocab_size
        self._seeds = random.Random(config.seed)
        self._arrivals = itertools.count()
        self._unfinished: dict[str, list[Sequence]] = {}  # by request id
        self._num_unfinished = 0  # sequences
        # Requests that reach the scheduler once their grammar is compiled. Each list is the one in `_unfinished`.
        self._compiling: dict[str, tuple[list[Sequence], Future[LLMatcher]]] = {}
        self._in_flight: deque[tuple[Step, StepFuture, float]] = deque()  # with when each was begun
        self._last_retired = 0.0
        self._updates = Updates()

    @property
    def busy(self) -> bool:
        return bool(self._unfinished or self._in_flight)

    def handle(self, message: Message) -> None:
        if isinstance(message, Request):
            self._add_request(message)
        elif isinstance(message, EnableStats):
            self._stats = self._new_stats_tracker()
        else:
            self._abort(message.id, message.choice)

    def step(self) -> Updates:
        """Start the next step if there is work. Then wait for the oldest, unless another should be started first."""
        with self._watchdog:
            self._add_compiled_requests()
            began = time.perf_counter()
            step = self.scheduler.schedule()
            if step:
                step.plan.timed = self._stats is not None
                self._executor.execute(step.plan)
                future = self._executor.sample(self._masks_and_bans(step))
                self._in_flight.append((step, future, began))
            if step and step.plan.drafts and not self._pipelined:
                while self._in_flight:  # or the next step would have to leave the drafting sequences out
                    self._retire()
            elif self._in_flight and (not step or len(self._in_flight) == self._executor.max_in_flight):
                self._retire()
            elif self._compiling and not self._in_flight:  # wait a little, or the caller's loop would spin
                futures.wait([job for _, job in self._compiling.values()], 0.01, futures.FIRST_COMPLETED)
        updates, self._updates = self._updates, Updates()
        if self._stats:
            updates.stats = self._stats.take_if_changed(self._num_unfinished)
        return updates

    def close(self) -> None:
        self._watchdog.close()
        self._grammars.close()
        self._executor.close()

    def _add_request(self, request: Request) -> None:
        """Make a sequence for each choice."""
        if cause := self._oversized_image(request):
            self._updates.failures.append(Failure(request.id, cause, too_large=True))
            return
        request, root = salted(request)
        params, prompt = request.params, request.prompt.token_ids
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        max_length = min(self.limits.max_model_len, len(prompt) + (params.max_tokens or self.limits.max_model_len))
        first = Sequence(request, 0, seed, (request.priority, next(self._arrivals)), max_length, prompt, root)
        first.stop_token_ids = frozenset(params.stop_token_ids or ())
        sequences = [first, *(first.sibling(choice, next(self._arrivals)) for choice in range(1, params.n))]
        for choice, bans in enumerate(NgramBans.for_choices(params, len(prompt), self._vocab_size)):
            sequences[choice].ngram_bans = bans
        if self._speculating:
            self.drafter.prepare(sequences)
        self._unfinished[request.id] = sequences
        self._num_unfinished += params.n
        if request.grammar is None:
            for sequence in sequences:
                self._start(sequence, None)
        else:
            self._compiling[request.id] = sequences, self._grammars.compile(request.grammar)

    def _oversized_image(self, request: Request) -> str | None:
        """Why the request cannot run, if one of its tiles needs more memory than a rank has."""
        for span in request.prompt.spans:
            tile, tokens = span.tile, span.slots[-1] + 1 - span.slots[0]
            if 0 < self._bidirectional_tokens < tokens:
                return f"an image has {tokens} tokens, but this model takes at most {self._bidirectional_tokens} in one"
            if tile.width * tile.height > self._tile_pixels:
                return (
                    f"an image is {tile.width}x{tile.height} after resizing, but the engine has the memory to encode "
                    f"only {self._tile_pixels:,} pixels at once; send a smaller one, or set max_image_edge"
                )
        return None

    def _add_compiled_requests(self) -> None:
        """Pass the requests whose grammars have compiled to the scheduler."""
        for id_ in [id_ for id_, (_, compiled) in self._compiling.items() if compiled.done()]:
            sequences, compiled = self._compiling.pop(id_)
            if sequences and (error := compiled.exception()):
                self._fail_grammar(sequences[0], str(error))
                continue
            for sequence in sequences:  # those not aborted meanwhile
                self._start(sequence, partial(self._new_matcher, compiled.result()))

    def _new_matcher(self, compiled: "LLMatcher") -> Matcher:
        return Matcher(compiled.deep_copy(), self._grammars.tokenizer)

    def _start(self, sequence: Sequence, new_matcher: Callable[[], Matcher] | None) -> None:
        if thinking := sequence.request.thinking:
            sequence.thinker = Thinker(thinking, self._vocab_size, self._stop_token_ids, new_matcher)
        elif new_matcher:
            sequence.matcher = new_matcher()
        self.scheduler.add(sequence)

    def _masks_and_bans(self, step: Step) -> Sample:
        """The tokens that may come next, and those that would repeat an n-gram. The model runs meanwhile."""
        command = Sample()
        for index, sequence in enumerate(step.sampling):
            if sequence.thinker is None and sequence.matcher is None and sequence.ngram_bans is None:
                continue
            drafts = step.plan.drafts.get(index, [])
            steered = sequence.thinker is not None and sequence.thinker.may_steer(
                sequence.num_pending - 1 + len(drafts)
            )
            if not steered and sequence.matcher is None and sequence.ngram_bans is None:
                continue
            while sequence.num_pending > 1:  # all depend on the previous token
                self._retire()
            if sequence.finished:
                continue
            if guide := (steered and sequence.thinker) or sequence.matcher:
                masks = guide.masks(drafts)
                if error := guide.error:
                    self._fail_grammar(sequence, error)
                    continue
                command.masks[index], drafts = masks, drafts[: len(masks) - 1]
            if sequence.ngram_bans is not None:
                bans = sequence.ngram_bans.banned(sequence.tokens, drafts, command.masks.get(index, []))
                if any(bans):
                    command.bans[index] = bans
        return command

    def _retire(self) -> None:
        """Wait for the oldest step in flight, commit its tokens, and report them."""
        step, future, began = self._in_flight.popleft()
        result = future.result()
        self.scheduler.retire(step, result.token_ids)
        for scoring, logprobs in zip(step.plan.scorings, result.prompt_logprobs, strict=True):
            step.sequences[scoring.row].prompt_logprobs.extend(logprobs)
        updates, end_tokens = self._updates.tokens, self._stop_token_ids
        for index, (sequence, tokens) in enumerate(zip(step.sampling, result.token_ids, strict=True)):
            # The usual case, at half the cost: one token from the middle of a reply.
            if sequence.is_plain and len(tokens) == 1 and len(sequence.tokens) < sequence.max_length:
                token = tokens[0]
                if not (sequence.finished or token in end_tokens or token in sequence.stop_token_ids):
                    updates.append(Update(sequence.request.id, sequence.choice, token))
                    continue
            first, token_logprobs = len(sequence.tokens) - len(tokens), result.logprobs.get(index)
            for offset in range(len(tokens)):
                if not sequence.finished:  # by an abort, an earlier step, or an earlier token of this step
                    self._report_token(sequence, first + offset, token_logprobs[offset] if token_logprobs else None)
        if self._speculating:
            began, self._last_retired = max(began, self._last_retired), time.perf_counter()
            self.drafter.record(step, result.token_ids, self._last_retired - began)

    def _report_token(self, sequence: Sequence, position: int, logprobs: TokenLogprobs | None) -> None:
        """Add the update for a new token. Finish the sequence if the token ends it, or else advance its grammar."""
        params, token = sequence.request.params, sequence.tokens[position]
        guide = sequence.thinker or sequence.matcher
        update = Update(sequence.request.id, sequence.choice, token, logprobs)
        if sequence.prediction:
            update.predicted = sequence.prediction.observe(token)
        if position == sequence.prompt_length:
            assert sequence.first_admitted_at is not None
            sequence.is_plain = not (guide or sequence.prediction or params.repetition_detection or logprobs)
            update.cached_tokens = sequence.num_cached_tokens
            update.prefill_seconds = time.monotonic() - sequence.first_admitted_at
            if params.prompt_logprobs is not None and sequence.choice == 0:
                update.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
        # A grammar allows the end token only when it is complete, and allows nothing after it.
        if token in self._stop_token_ids and (sequence.request.grammar is not None or not params.ignore_eos):
            update.finish_reason = "stop"
        elif token in sequence.stop_token_ids:
            update.finish_reason, update.stop_token_id = "stop", token
        elif position + 1 == sequence.max_length:
            update.finish_reason = "length"
        elif params.repetition_detection and _ends_in_loop(sequence, position):
            update.finish_reason = "repetition"
        elif guide is not None and not guide.consume(token):
            self._fail_grammar(sequence, guide.error or "")
            return
        elif isinstance(guide, Thinker) and guide.done:
            sequence.thinker, sequence.matcher = None, guide.matcher
        self._updates.tokens.append(update)
        if update.finish_reason:
            self._finish(sequence)

    def _abort(self, request_id: str, choice: int | None = None) -> None:
        for sequence in list(self._unfinished.get(request_id, ())):
            if choice in (None, sequence.choice):
                self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        choices = self._unfinished[sequence.request.id]
        choices.remove(sequence)
        self._num_unfinished -= 1
        if not choices:
            del self._unfinished[sequence.request.id]

    def _fail_grammar(self, sequence: Sequence, cause: str) -> None:
        first_line = cause.partition("\n")[0]
        self._updates.failures.append(Failure(sequence.request.id, f"the grammar cannot be followed: {first_line}"))
        self._abort(sequence.request.id)


def _ends_in_loop(sequence: Sequence, position: int) -> bool:
    """Whether `repetition_detection` ends the reply at a new token. To be called for each token in turn."""
    params = sequence.request.params
    assert isinstance(params.repetition_detection, RepetitionDetectionParams)
    if not params.repetition_detection.max_pattern_size:
        return False
    sequence.loop_detector = sequence.loop_detector or LoopDetector(params.repetition_detection)
    looping = sequence.loop_detector.observe(sequence.tokens[position])
    return looping and position + 1 - sequence.prompt_length >= params.min_tokens


Incoming = StartRanks | LoadModel | Message


def serve(inbox: queue.SimpleQueue[Any], channel: Channel) -> None:
    """The main loop of an engine process. `executor/child.py` calls it, and fills the inbox with `Incoming`."""
    start: StartRanks = inbox.get()
    with importing():  # torch, if the one rank is in this process
        executor = start_executor(start.config, start.replica, partial(crash, channel), start.endpoints)
    load: LoadModel = inbox.get()
    engine = Engine(start.config, load.spec, executor, start.replica)
    gc.freeze()  # the model too lasts as long as the process
    channel.send(engine.limits)
    tiles = SentTiles.of_replica(start.config, engine.limits)

    def handle_next() -> None:
        message = inbox.get()
        engine.handle(tiles.restore(message) if isinstance(message, Request) else message)

    while True:
        if not engine.busy:
            handle_next()
        while not inbox.empty():
            handle_next()
        # Even with no work, as an abort may have changed the stats.
        updates = engine.step()
        if updates.tokens or updates.failures or updates.stats:
            channel.send(updates)
