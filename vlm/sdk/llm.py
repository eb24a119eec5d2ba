"""Lists of requests, answered by an engine in this process, or by replicas in their own."""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from vlm.chat.draft import Draft
from vlm.config import EngineConfig
from vlm.errors import EngineError, RequestError
from vlm.outputs import RequestOutput
from vlm.sampling_params import SamplingParams
from vlm.sdk.frontend import IMAGE_THREADS, Frontend
from vlm.sdk.generation import Generation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Conversation = Sequence[Mapping[str, Any]]
RawPrompt = str | Mapping[str, Any]

# No more requests are submitted while those in the engine hold this much of resized images.
MAX_PIXEL_BYTES_IN_FLIGHT = 2**29
_PREPARED_AHEAD = 2 * IMAGE_THREADS


class LLM:
    """A model in this process. Options are the fields of `EngineConfig`."""

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineConfig.from_options(model=model, **options), inline=True)
        self._request_ids = itertools.count()
        self._engine_lock = threading.Lock()
        self._closed = False
        self._close_frontend = weakref.finalize(self, self._frontend.close)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, in order. Messages, tools and tool_choice are OpenAI's."""
        many = isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)
        draft = partial(
            self._frontend.prompts.draft_chat,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return self._answer(messages if many else [messages], draft, sampling_params, use_tqdm)

    def generate(
        self,
        prompts: RawPrompt | Sequence[RawPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue one raw prompt or many, in order. No template is applied, and control tokens are obeyed."""
        many = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
        return self._answer(
            list(prompts) if many else [prompts], self._frontend.prompts.draft_raw, sampling_params, use_tqdm
        )

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._frontend.tokenizer

    def close(self) -> None:
        self._closed = True
        self._close_frontend()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self, inputs: Sequence[object], draft: Callable[[object], Draft], params: object, show_progress: bool
    ) -> list[RequestOutput]:
        if self._closed:
            raise EngineError("this LLM has been closed")
        each_params = params if isinstance(params, list | tuple) else [params] * len(inputs)
        if len(each_params) != len(inputs):
            raise RequestError(
                f"there are {len(each_params)} sampling_params for {len(inputs)} prompts", "sampling_params"
            )
        # Drafts are small, so the whole list is checked this far before any of it runs.
        jobs: list[Callable[[], Generation]] = []
        for index, (item, item_params) in enumerate(zip(inputs, each_params, strict=True)):
            with _naming_request(index, len(inputs)):
                checked = self._frontend.checked_params(item_params)
                jobs.append(partial(self._prepare, draft(item), checked, str(next(self._request_ids))))
        with self._engine_lock, closing(self._prepared(jobs)) as waiting, _progress(len(jobs), show_progress) as tick:
            return [generation.snapshot() for generation in self._run(waiting, tick)]

    def _prepare(self, draft: Draft, params: SamplingParams, request_id: str) -> Generation:
        frontend = self._frontend
        with frontend.prompts.assembler.fetched(draft) as draft:
            return frontend.image_threads.submit(frontend.prepare, draft, params, request_id).result()

    def _prepared(self, jobs: Sequence[Callable[[], Generation]]) -> Generator[Generation, None, None]:
        """In order, with the next few being prepared while the engine runs."""
        # These only wait, so that a slow host holds no image thread.
        waiters = ThreadPoolExecutor(_PREPARED_AHEAD, thread_name_prefix="vlm-prepare")
        futures = map(waiters.submit, jobs)
        ahead: deque[Future[Generation]] = deque()
        try:
            for index in range(len(jobs)):
                ahead.extend(itertools.islice(futures, _PREPARED_AHEAD - len(ahead)))
                with _naming_request(index, len(jobs)):
                    generation = ahead.popleft().result()
                yield generation
        finally:
            waiters.shutdown(wait=False, cancel_futures=True)

    def _run(self, waiting: Iterator[Generation], tick: Callable[[], None]) -> list[Generation]:
        """What shares a step depends on the inputs alone, never on timing, so one replica's run can be repeated."""
        engine, max_running = self._frontend.engine, 2 * self._frontend.config.max_num_seqs
        started: list[Generation] = []
        running: dict[str, Generation] = {}
        pixel_bytes = 0
        try:
            while True:
                while len(running) < max_running and pixel_bytes < MAX_PIXEL_BYTES_IN_FLIGHT:
                    if (generation := next(waiting, None)) is None:
                        break
                    started.append(generation)
                    running[generation.engine_id] = generation
                    pixel_bytes += generation.pixel_bytes
                    generation.submit(engine.send)
                if not running:
                    return started
                updates = engine.poll()
                for failure in updates.failures:
                    if failure.id in running:
                        raise running[failure.id].error_for(failure)
                for update in updates.tokens:
                    if (generation := running.get(update.id)) and generation.advance(update) and generation.finished:
                        pixel_bytes -= running.pop(update.id).pixel_bytes
                        tick()
        finally:
            with suppress(EngineError):
                for generation in running.values():
                    generation.abort()


@contextmanager
def _naming_request(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"request {index}: {error}", error.param) if count > 1 else error from None


@contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    if not shown or not (console.is_terminal or console.is_jupyter):
        yield lambda: None
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task("Generating", total=total))
