"""Streams from an engine in its own process."""

import asyncio
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, TypeVar

from vlm.chat.builder import RenderedPrompt
from vlm.config import EngineConfig
from vlm.errors import EngineError
from vlm.sampling_params import SamplingParams
from vlm.sdk.dispatcher import Dispatcher
from vlm.sdk.frontend import Frontend
from vlm.sdk.generation import Generation
from vlm.sdk.reply import Reply

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")


class AsyncLLM:
    """The constructor blocks until the model has loaded. Options are those of `LLM`."""

    _while_loading: Callable[[], None] | None = None

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(model=model, **options)
        self._frontend = Frontend(config, inline=False, while_loading=self._while_loading)
        self._dispatcher = Dispatcher(self._frontend.engine)
        # Apart from the image threads, so that text never queues behind a burst of photos.
        self._text_threads = ThreadPoolExecutor(4, thread_name_prefix="vlm-text")
        self._close_frontend = weakref.finalize(self, self._frontend.close)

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
        priority: int = 0,
        cache_salt: str | None = None,
        request_id: str | None = None,
    ) -> Reply:
        """Answer one conversation. Messages, tools and tool_choice are OpenAI's. A lower priority goes first."""
        draft = partial(
            self._frontend.prompts.render_chat,
            messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return self._reply(draft, sampling_params, request_id, priority, cache_salt)

    def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Reply:
        """Continue one raw prompt. No template is applied, and control tokens are obeyed."""
        return self._reply(
            partial(self._frontend.prompts.render_raw, prompt), sampling_params, request_id, priority, cache_salt
        )

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._frontend.tokenizer

    def close(self) -> None:
        """Stop the engine. Open replies raise `EngineError`."""
        self._dispatcher.error = self.error or EngineError("this AsyncLLM has been closed")
        self._close_frontend()
        self._text_threads.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _reply(
        self,
        make_draft: Callable[[], RenderedPrompt],
        params: object,
        request_id: str | None,
        priority: int,
        cache_salt: str | None,
    ) -> Reply:
        frontend, arrival_time = self._frontend, time.time()
        label = uuid.uuid4().hex if request_id is None else request_id

        def check() -> tuple[RenderedPrompt, SamplingParams]:
            return make_draft(), frontend.checked_params(params)

        async def prepare() -> Generation:
            self._dispatcher.check_alive()
            draft, checked = await asyncio.get_running_loop().run_in_executor(self._text_threads, check)
            return await self._work_on(
                draft, lambda fetched: frontend.prepare(fetched, checked, label, priority, arrival_time, cache_salt)
            )

        return Reply(label, prepare, self._dispatcher)

    async def _work_on(self, draft: RenderedPrompt, work: Callable[[RenderedPrompt], T]) -> T:
        """Fetch the draft's URLs without holding a thread, then run `work` on the threads that suit it."""
        self._dispatcher.check_alive()
        async with self._frontend.prompts.assembler.fetched_async(draft) as draft:
            self._dispatcher.check_alive()
            threads = self._frontend.image_threads if draft.images else self._text_threads
            return await asyncio.get_running_loop().run_in_executor(threads, work, draft)
