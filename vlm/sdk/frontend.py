"""What `LLM` and `AsyncLLM` share: starting an engine, and the objects that prepare requests for it.

This module, and all that `vlm.sdk` imports with it, must stay light. An engine's process takes seconds to import
torch, so it is started first, and the caller's own heavy imports are made meanwhile.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from vlm.config import EngineConfig
from vlm.engine.client import start_engine
from vlm.errors import EngineError, RequestError
from vlm.sdk.threads import Threads

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class RequestOptions:
    """What a request has besides its prompt and its sampling parameters."""

    request_id: str
    priority: int = 0
    cache_salt: str | None = None
    arrival_time: float | None = None  # by default, when it is tokenized
    reserves_reply: bool = True  # whether a prompt that leaves less room than `max_tokens` is refused
    # For the server, which only writes logprobs out.
    packs_logprobs: bool = False  # as `PackedLogprobs`
    keeps_logprobs: bool = True  # in the output, and not only in the deltas


def refuse_lora(lora_request: object) -> None:
    if lora_request is not None:
        raise RequestError.about("lora_request", "is not supported: give one adapter as the model, or in lora_modules")


class Frontend:
    def __init__(self, config: EngineConfig, *, inline: bool, while_loading: Callable[[], None] | None = None) -> None:
        """Block until the model has loaded. `inline` asks for an engine in this process."""
        self.config = config
        self._process_id = os.getpid()
        with ExitStack() as resources:
            if config.distributed_executor_backend == "ray":
                from vlm.engine.executor.ray.cluster import ranks_on_ray

                # First, because engine processes find the cluster through the environment that they inherit.
                resources.enter_context(ranks_on_ray(config))
            self.engine = start_engine(config, inline=inline)
            resources.callback(self.engine.close)

            # While the engine imports torch: find the model.
            from vlm.models import image_geometry, resolve_model

            self.spec = spec = resolve_model(config)
            self.engine.load(config, spec)

            # While the engine loads the weights: load the tokenizer.
            from vlm.chat.builder import PromptBuilder
            from vlm.sdk.processor import InputProcessor

            self.builder = PromptBuilder(config, spec, image_geometry(spec, config.max_image_edge))
            if while_loading:
                while_loading()

            self.limits = self.engine.wait_ready()
            self.max_model_len = self.limits.max_model_len
            self.builder.size_image_cache(config.image_cache_bytes(self.limits.image_allowance))
            self.processor = InputProcessor(config, spec, self.builder, self.max_model_len)
            self._resources = resources.pop_all()
        self.threads = Threads()

    @cached_property
    def transformers_tokenizer(self) -> "PreTrainedTokenizerBase":
        """For `get_tokenizer`: the caller's own copy, so that changing it cannot change prompts."""
        from vlm.chat.loading import load_transformers_tokenizer

        return load_transformers_tokenizer(self.spec)

    def check_process(self) -> None:
        """A forked child has none of the engine's threads, and shares its sockets with the parent."""
        if os.getpid() != self._process_id:
            raise EngineError(
                f"this model belongs to process {self._process_id}, and cannot be used after a fork; "
                "load one in a process that was started with the 'spawn' method"
            )

    def close(self) -> None:
        if os.getpid() != self._process_id:
            # The engine is the parent's. Freeing it as the child exits would run its cleanup, so it is never freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        self._resources.close()
        self.threads.close()
