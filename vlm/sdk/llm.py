"""Lists and iterables of requests, answered by an engine in this process, or by replicas in their own."""

import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from vlm.config import EngineConfig
from vlm.errors import RequestError
from vlm.outputs import RequestOutput
from vlm.prompt import ChatInput, PromptInput, RawInput
from vlm.sampling_params import EditableSamplingParams, SamplingParams
from vlm.sdk.feeder import Feeder, PendingRequest
from vlm.sdk.frontend import Frontend, RequestOptions, refuse_lora
from vlm.sdk.shared_engine import SharedEngine

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from vlm.sdk.processor import RenderedRequest

Conversation = Sequence[Mapping[str, Any]]
RawPrompt = str | Mapping[str, Any]


class LLM:
    """A model in this process. Options are the engine flags of `vlm serve`, in snake case."""

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineConfig.from_options(model=model, **options), inline=True)
        self._processor = self._frontend.processor
        self._request_ids = itertools.count()
        self._engine = SharedEngine(self._frontend.engine, self._frontend.check_process)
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
        media_io_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        enable_thinking: bool | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, in order. Messages, tools and tool_choice are OpenAI's."""
        refuse_lora(lora_request)
        options = ChatInput(
            messages=None,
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
        many = isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)
        chats = [replace(options, messages=each) for each in (messages if many else [messages])]
        return self._answer_all(chats, sampling_params, use_tqdm)

    def chat_iter(
        self,
        conversations: Iterable[Conversation],
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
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
    ) -> Generator[RequestOutput | RequestError, None, None]:
        """Answer any number of conversations lazily, in order and in bounded memory.

        A bad one yields its `RequestError` in place of an output. Closing the iterator aborts the rest.
        """
        self._engine.check_open()
        _check_conversations(conversations)
        each_params: Iterable[object]
        if isinstance(sampling_params, Iterable) and not isinstance(sampling_params, str | Mapping):
            each_params = sampling_params
            if isinstance(each_params, Sized) and isinstance(conversations, Sized):
                _check_counts(len(each_params), len(conversations))
        else:
            each_params = itertools.repeat(self._processor.check_params(sampling_params))
        options = ChatInput(
            messages=None,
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
        return Feeder(
            self._frontend, self._engine, self._lazy_rows(conversations, options, iter(each_params))
        ).in_order()

    def generate(
        self,
        prompts: RawPrompt | Sequence[RawPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Continue one raw prompt or many, in order. No template is applied, and control tokens are obeyed."""
        refuse_lora(lora_request)
        many = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
        inputs = [RawInput(each) for each in (prompts if many else [prompts])]
        return self._answer_all(inputs, sampling_params, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request without its own gets. Unlike other `SamplingParams`, this copy has fields that can be set."""
        return EditableSamplingParams(**self._frontend.spec.sampling_defaults)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._frontend.transformers_tokenizer

    def close(self) -> None:
        self._engine.closed = True
        self._close_frontend()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer_all(self, prompts: Sequence[PromptInput], params: object, show_progress: bool) -> list[RequestOutput]:
        self._engine.check_open()
        each_params = params if isinstance(params, list | tuple) else [params] * len(prompts)
        _check_counts(len(each_params), len(prompts))
        # Rendered prompts are small, so the whole list is checked this far before any of it runs.
        rows = []
        for index, (prompt, prompt_params) in enumerate(zip(prompts, each_params, strict=True)):
            try:
                rows.append(PendingRequest(self._render(prompt, prompt_params), self._next_options()))
            except RequestError as error:
                raise _located(error, index, len(prompts)) from None
        outputs = {}
        results = Feeder(self._frontend, self._engine, rows).as_finished()
        # Lists from several threads take turns, so that each can be repeated.
        with self._engine.lock, closing(results), _progress_bar(len(rows), show_progress) as advance:
            for index, result in results:
                if isinstance(result, RequestError):
                    raise _located(result, index, len(rows)) from None
                outputs[index] = result
                advance()
        return [outputs[index] for index in range(len(rows))]

    def _lazy_rows(
        self, conversations: Iterable[object], options: ChatInput, each_params: Iterator[object]
    ) -> Iterator[PendingRequest | RequestError]:
        for index, messages in enumerate(conversations):
            try:
                params = next(each_params)
            except StopIteration:
                raise RequestError.about("sampling_params", f"ran out after {index} conversations") from None
            row: PendingRequest | RequestError
            try:
                request = self._render(replace(options, messages=messages), params)
                row = PendingRequest(request, self._next_options(), request.prompt.source_bytes)
            except RequestError as error:
                row = error
            yield row

    def _render(self, prompt: PromptInput, params: object) -> "RenderedRequest":
        """Tools are compiled here, so that a bad one is refused before any request of a list runs."""
        request = self._processor.render(prompt, params)
        self._processor.compile_tools(request.prompt, self._engine.check_open)
        return request

    def _next_options(self) -> RequestOptions:
        return RequestOptions(str(next(self._request_ids)))


def _check_conversations(given: object) -> None:
    is_one = isinstance(given, list | tuple) and given and all(isinstance(item, Mapping) for item in given)
    if is_one or isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        found = "one conversation" if is_one else type(given).__name__
        raise RequestError.about("conversations", f"must be an iterable of lists of messages, not {found}")


def _check_counts(params: int, prompts: int) -> None:
    if params != prompts:
        raise RequestError(f"there are {params} sampling_params for {prompts} prompts", "sampling_params")


def _located(error: RequestError, index: int, count: int) -> RequestError:
    return error.in_item(f"request {index}") if count > 1 else error


@contextmanager
def _progress_bar(total: int, wanted: bool) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it. The bar is shown only in a terminal or a notebook."""
    if wanted:
        from rich.console import Console  # slow to import, and often not needed

        console = Console(stderr=True)
    if not wanted or not (console.is_terminal or console.is_jupyter):
        yield lambda: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task("Generating", total=total))
