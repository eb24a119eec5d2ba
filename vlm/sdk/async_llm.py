"""Streams from an engine in its own process."""

import asyncio
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, TypeVar

from vlm.config import EngineConfig
from vlm.errors import EngineError
from vlm.media.steps import Steps
from vlm.prompt import ChatInput, PromptInput, RawInput
from vlm.sampling_params import SamplingParams
from vlm.sdk.dispatcher import Dispatcher
from vlm.sdk.frontend import Frontend, RequestOptions, refuse_lora
from vlm.sdk.reply import Reply
from vlm.sdk.threads import check_wanted, run_on

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from vlm.media.loader import RequestImages
    from vlm.sdk.generation import Generation

T = TypeVar("T")


class ImageThrottle:
    """Decides when a request may load its images. This one never makes it wait."""

    def admit(self) -> AbstractAsyncContextManager[None]:
        """Entered, in the request's task, for as long as its images are fetched and decoded."""
        return nullcontext()

    def hold(self, pixel_bytes: int) -> None:
        """Called inside `admit`, with the size of the tiles that the request now holds."""


class AsyncLLM:
    """The constructor blocks until the model has loaded. Options are those of `LLM`."""

    # Hooks, which only `ServingLLM` sets.
    _while_loading: Callable[[], None] | None = None
    _image_throttle = ImageThrottle()

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(model=model, **options)
        self._frontend = frontend = Frontend(config, inline=False, while_loading=self._while_loading)
        self._builder, self._processor = frontend.builder, frontend.processor
        self._dispatcher = Dispatcher(frontend.engine, frontend.check_process)
        self._close_frontend = weakref.finalize(self, frontend.close)

    @property
    def max_model_len(self) -> int:
        return self._frontend.max_model_len

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The checkpoint's keywords for `SamplingParams`, which a request without its own gets."""
        return dict(self._frontend.spec.sampling_defaults)

    @property
    def error(self) -> EngineError | None:
        """Why the engine has stopped, or None while any replica runs."""
        return self._dispatcher.error

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        enable_thinking: bool | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        request_id: str | None = None,
    ) -> Reply:
        """Answer one conversation. Messages, tools and tool_choice are OpenAI's. A lower priority goes first."""
        chat = ChatInput(
            messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            mm_processor_kwargs=mm_processor_kwargs,
            media_io_kwargs=media_io_kwargs,
            reasoning_effort=reasoning_effort,
            enable_thinking=enable_thinking,
        )
        return self._new_reply(chat, sampling_params, request_id, priority, cache_salt)

    def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        lora_request: None = None,
    ) -> Reply:
        """Continue one raw prompt. No template is applied, and control tokens are obeyed."""
        refuse_lora(lora_request)
        return self._new_reply(RawInput(prompt), sampling_params, request_id, priority, cache_salt)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._frontend.transformers_tokenizer

    def close(self) -> None:
        """Stop the engine. Open replies raise `EngineError`."""
        self._dispatcher.error = self.error or EngineError("this AsyncLLM has been closed")
        self._close_frontend()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _new_reply(
        self, prompt: PromptInput, params: object, request_id: str | None, priority: int, cache_salt: str | None
    ) -> Reply:
        request_id = uuid.uuid4().hex if request_id is None else request_id
        options = RequestOptions(request_id, priority, cache_salt, arrival_time=time.time())
        return Reply(request_id, partial(self._prepare, prompt, params, options), self._dispatcher)

    async def _prepare(self, prompt: PromptInput, params: object, options: RequestOptions) -> "Generation":
        """Render, compile, load the images, and tokenize. Once cancelled, it begins no further schema or image."""
        request = await self._on_text_thread(self._processor.render, prompt, params)
        if request.needs_grammar:
            request = await self._on_grammar_thread(partial(self._processor.with_grammar, request))
        if not request.prompt.images:
            return await self._run_steps(self._processor.new_generation(request, options))
        async with self._image_throttle.admit():
            with self._builder.load_images(request.prompt) as images:
                await self._wait_for_urls(images)
                steps = self._processor.new_generation(request, options, images)
                generation = await self._run_steps(steps, with_images=True)
            self._image_throttle.hold(generation.pixel_bytes)
        return generation

    async def _wait_for_urls(self, images: "RequestImages") -> None:
        await asyncio.wrap_future(images.fetched)  # holds no thread

    async def _on_text_thread(self, function: Callable[..., T], *args: object) -> T:
        self._dispatcher.check_alive()
        return await run_on(self._frontend.threads.text, function, *args)

    async def _on_grammar_thread(self, function: Callable[[Callable[[], None]], T]) -> T:
        """`function` is given a check that raises once this call is cancelled or the engine has stopped."""
        self._dispatcher.check_alive()
        cancelled = threading.Event()
        check = partial(check_wanted, cancelled, self._dispatcher.check_alive)
        try:
            return await run_on(self._frontend.threads.grammars, function, check)
        finally:
            cancelled.set()

    async def _run_steps(self, steps: Steps[T], with_images: bool = False) -> T:
        return await self._frontend.threads.run(steps, with_images, self._dispatcher.check_alive)
