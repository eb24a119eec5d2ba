"""What `LLM` and `AsyncLLM` share: starting an engine, and checking everything that is sent to it."""

import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from vlm.chat.builder import ContextLimit, PromptBuilder, RenderedPrompt
from vlm.chat.checks import as_text
from vlm.chat.detokenizer import Detokenizer
from vlm.chat.grammar.structured import text_rule
from vlm.chat.loading import load_tokenizer
from vlm.config import EngineConfig
from vlm.engine.client import start_engine
from vlm.engine.messages import Request
from vlm.errors import RequestError
from vlm.models import describe, image_geometry
from vlm.sampling_params import SamplingParams
from vlm.sdk.generation import Generation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_STOP_STRINGS = 256  # each is looked for after every token
IMAGE_THREADS = max(2, min(8, (os.cpu_count() or 1) // 2))


class Frontend:
    def __init__(self, config: EngineConfig, *, inline: bool, while_loading: Callable[[], None] | None = None) -> None:
        """An engine with its own process imports torch while this one finds the model, and loads during the rest."""
        self.config = config
        with ExitStack() as resources:
            if config.distributed_executor_backend == "ray":
                from vlm.engine.executor.ray.cluster import joined

                # First, because engine processes find the cluster through the environment that they inherit.
                resources.enter_context(joined(config))
            self.engine = engine = start_engine(config, inline=inline)
            resources.callback(engine.close)
            self.spec = spec = describe(config)
            engine.load(config, spec)
            self.prompts = PromptBuilder(config, spec, image_geometry(spec, config.max_image_edge))
            if while_loading:
                while_loading()
            self.max_model_len = engine.wait_ready().max_model_len
            self._resources = resources.pop_all()
        self.image_threads = ThreadPoolExecutor(IMAGE_THREADS, thread_name_prefix="vlm-images")
        # The engine's ids are our own, so a caller may reuse a request id while its old tokens still arrive.
        self._ids = itertools.count()

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The caller's own copy, so that changing it cannot change prompts."""
        return load_tokenizer(self.spec)

    def checked_params(self, params: object) -> SamplingParams:
        if params is None:
            return SamplingParams(**self.spec.sampling_defaults)
        if not isinstance(params, SamplingParams):
            raise RequestError(
                f"sampling_params must be SamplingParams, not {type(params).__name__}", "sampling_params"
            )
        self.prompts.assembler.check_token_ids(list(params.stop_token_ids or ()), "stop_token_ids")
        self.prompts.assembler.check_token_ids(list(params.logit_bias or ()), "logit_bias")
        if len([as_text(stop, "stop") for stop in params.stop or ()]) > MAX_STOP_STRINGS:
            raise RequestError(f"stop may hold at most {MAX_STOP_STRINGS} strings", "stop")
        vocab_size = self.spec.vocab_size
        limit = vocab_size if self.config.max_logprobs == -1 else min(self.config.max_logprobs, vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            if (vocab_size if count == -1 else count) > limit:
                raise RequestError(f"{name} is {count}, but max_logprobs allows at most {limit}", name)
        return params

    def prepare(
        self,
        draft: RenderedPrompt,
        params: SamplingParams,
        request_id: str,
        priority: int = 0,
        arrival_time: float | None = None,
        cache_salt: str | None = None,
    ) -> Generation:
        """Tokenize, and decode images. This is the slow part, and may run in any thread."""
        arrival_time = arrival_time or time.time()
        if type(priority) is not int or not -(2**63) <= priority < 2**63:
            raise RequestError("priority must be an integer that fits in 64 bits", "priority")
        room = ContextLimit(self.max_model_len)
        if params.max_tokens:
            room = ContextLimit(self.max_model_len, params.max_tokens, "max_tokens")
        elif params.min_tokens:
            room = ContextLimit(self.max_model_len, params.min_tokens, "min_tokens")
        if cache_salt is not None and not as_text(cache_salt, "cache_salt"):
            raise RequestError("cache_salt must not be empty", "cache_salt")
        if draft.calls and params.ignore_eos:  # their grammar has nothing to allow after the end token
            raise RequestError("ignore_eos cannot be used with tools, unless tool_choice is 'none'", "ignore_eos")
        constraint = params.structured_outputs
        rule = text_rule(constraint) if constraint else None
        grammar = draft.calls.grammar(rule) if draft.calls else rule and f"start: {rule}"
        assembled = self.prompts.assembler.assemble(draft, room)
        plain = replace(params, structured_outputs=None) if constraint else params
        if cap := self.spec.max_new_tokens:
            plain = replace(
                plain, max_tokens=min(cap, params.max_tokens or cap), min_tokens=min(cap, params.min_tokens)
            )
        request = Request(str(next(self._ids)), assembled.prompt, plain, grammar, priority, cache_salt)
        vocabulary, new_parser = self.prompts.vocabulary, draft.calls.new_parser if draft.calls else None
        return Generation(
            request,
            [Detokenizer(index, vocabulary, params, new_parser() if new_parser else None) for index in range(params.n)],
            vocabulary,
            request_id=request_id,
            prompt_text=self.prompts.assembler.text_of(draft),
            arrival_time=arrival_time,
            assembled=assembled,
            constraint=constraint,
        )

    def close(self) -> None:
        self._resources.close()
        self.image_threads.shutdown(wait=False)
