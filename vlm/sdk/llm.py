"""Lists and iterables of requests, answered by an engine in this process, or by replicas in their own."""

import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from PIL import Image
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from vlm.chat.builder import RenderedPrompt
from vlm.config import EngineConfig
from vlm.errors import RequestError
from vlm.outputs import RequestOutput
from vlm.sampling_params import SamplingParams
from vlm.sdk.feeder import Job, Run
from vlm.sdk.frontend import Frontend
from vlm.sdk.shared_engine import Stepper

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Conversation = Sequence[Mapping[str, Any]]
RawPrompt = str | Mapping[str, Any]


class LLM:
    """A model in this process. Options are the engine flags of `vlm serve`, in snake case."""

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineConfig.from_options(model=model, **options), inline=True)
        self._request_ids = itertools.count()
        self._stepper = Stepper(self._frontend.engine)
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
            self._frontend.prompts.render_chat,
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
    ) -> Generator[RequestOutput | RequestError, None, None]:
        """Answer any number of conversations lazily, in order and in bounded memory.

        A bad one yields its `RequestError` in place of an output. Closing the iterator aborts the rest.
        """
        self._stepper.check_open()
        _check_conversations(conversations)
        each_params: Iterable[object]
        if isinstance(sampling_params, Iterable) and not isinstance(sampling_params, str | Mapping):
            each_params = sampling_params
            if isinstance(each_params, Sized) and isinstance(conversations, Sized):
                _check_counts(len(each_params), len(conversations))
        else:
            each_params = itertools.repeat(self._frontend.checked_params(sampling_params))
        draft = partial(
            self._frontend.prompts.render_chat,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return Run(self._frontend, self._stepper, self._lazy_jobs(conversations, draft, iter(each_params))).in_order()

    def generate(
        self,
        prompts: RawPrompt | Sequence[RawPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue one raw prompt or many, in order. No template is applied, and control tokens are obeyed."""
        many = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
        return self._answer(
            list(prompts) if many else [prompts], self._frontend.prompts.render_raw, sampling_params, use_tqdm
        )

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._frontend.tokenizer

    def close(self) -> None:
        self._stepper.closed = True
        self._close_frontend()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self, inputs: Sequence[object], draft: Callable[[object], RenderedPrompt], params: object, show_progress: bool
    ) -> list[RequestOutput]:
        self._stepper.check_open()
        each_params = params if isinstance(params, list | tuple) else [params] * len(inputs)
        _check_counts(len(each_params), len(inputs))
        # Drafts are small, so the whole list is checked this far before any of it runs.
        jobs = []
        for index, (item, item_params) in enumerate(zip(inputs, each_params, strict=True)):
            with _naming_request(index, len(inputs)):
                checked = self._frontend.checked_params(item_params)
                jobs.append(Job(draft(item), checked, str(next(self._request_ids))))
        outputs = {}
        results = Run(self._frontend, self._stepper, jobs).as_finished()
        # Lists from several threads take turns, so that each can be repeated.
        with self._stepper.lock, closing(results), _progress(len(jobs), show_progress) as tick:
            for index, result in results:
                if isinstance(result, RequestError):
                    with _naming_request(index, len(jobs)):
                        raise result
                outputs[index] = result
                tick()
        return [outputs[index] for index in range(len(jobs))]

    def _lazy_jobs(
        self, inputs: Iterable[object], draft: Callable[[object], RenderedPrompt], each_params: Iterator[object]
    ) -> Iterator[Job | RequestError]:
        for index, item in enumerate(inputs):
            try:
                params = next(each_params)
            except StopIteration:
                raise RequestError(f"sampling_params ran out after {index} conversations", "sampling_params") from None
            job: Job | RequestError
            try:
                checked, drafted = self._frontend.checked_params(params), draft(item)
                job = Job(drafted, checked, str(next(self._request_ids)), _source_bytes(drafted))
            except RequestError as error:
                job = error
            yield job


def _check_conversations(given: object) -> None:
    is_one = isinstance(given, list | tuple) and given and all(isinstance(item, Mapping) for item in given)
    if is_one or isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        found = "one conversation" if is_one else type(given).__name__
        raise RequestError(f"conversations must be an iterable of lists of messages, not {found}", "conversations")


def _check_counts(params: int, prompts: int) -> None:
    if params != prompts:
        raise RequestError(f"there are {params} sampling_params for {prompts} prompts", "sampling_params")


def _source_bytes(draft: RenderedPrompt) -> int:
    total = 0
    for image in draft.images:
        if isinstance(image.source, Image.Image):
            total += 4 * image.source.width * image.source.height
        elif isinstance(image.source, Sized):
            total += len(image.source)
    return total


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
