"""`AsyncLLM` with the extras that the server and batch jobs need. Like `frontend`, it must be light to import."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from vlm.errors import OverloadedError, RequestError
from vlm.prompt import ContextLimit, PromptInput, RawInput
from vlm.sampling_params import SamplingParams
from vlm.sdk.async_llm import AsyncLLM, ImageThrottle
from vlm.sdk.dispatcher import Observer
from vlm.sdk.frontend import RequestOptions
from vlm.sdk.reply import Reply

if TYPE_CHECKING:
    from vlm.media.loader import RequestImages
    from vlm.sdk.generation import Generation
    from vlm.tokenizer.base import Tokenizer

MAX_COUNTED_TOKENS = 2**20
MAX_URL_WAIT_SECONDS = 60  # twice what a fetch may take, so only a request that has waited for room gets this far


class CountedTokens(NamedTuple):
    token_ids: Sequence[int]
    image_tokens: Sequence[int]  # how many of them each image or video fills


class ServingLLM(AsyncLLM):
    def __init__(
        self,
        model: str | PathLike[str],
        *,
        while_loading: Callable[[], None] | None = None,
        image_throttle: ImageThrottle | None = None,
        **options: Any,
    ) -> None:
        """`while_loading` is called once, just before the wait for the engine to load."""
        self._while_loading = while_loading
        self._image_throttle = image_throttle or ImageThrottle()
        super().__init__(model, **options)

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._builder.tokenizer

    @property
    def vocab_size(self) -> int:
        return self._frontend.spec.vocab_size

    @property
    def max_running(self) -> int:
        """How many sequences the replicas can run at once."""
        config = self._frontend.config
        return config.max_num_seqs * config.data_parallel_size

    @property
    def image_allowance(self) -> int:
        return self._frontend.limits.image_allowance

    def is_markup(self, text: str) -> bool:
        """Whether `text` is a special token that a reply may hold, such as a layout tag, and not an end token."""
        token_id = self.tokenizer.added_tokens.get(text)
        return token_id in self.tokenizer.control_ids and token_id not in self._frontend.spec.stop_token_ids

    def check_logprobs(self, params: SamplingParams) -> None:
        self._processor.check_logprobs(params)

    def watch(self, observer: Observer) -> None:
        """Report every later request, and the engine's stats, to `observer`."""
        self._dispatcher.watch(observer)

    def submit(
        self,
        prompt: PromptInput,
        params: SamplingParams,
        *,
        priority: int,
        cache_salt: str | None,
        stream: bool,
        turns: asyncio.Semaphore,
        reserves_reply: bool = True,
    ) -> Reply:
        """`chat` or `generate`, with packed logprobs, which in a stream only the deltas have.

        `turns` is held while the prompt is prepared.
        """
        options = RequestOptions(
            uuid.uuid4().hex,
            priority,
            cache_salt,
            time.time(),
            reserves_reply,
            packs_logprobs=True,
            keeps_logprobs=not stream,
        )

        async def prepare() -> "Generation":
            async with turns:
                return await self._prepare(prompt, params, options)

        return Reply(options.request_id, prepare, self._dispatcher, bounds_backlog=stream)

    async def tokenize(self, prompt: PromptInput) -> CountedTokens:
        """The ids that a request for `prompt` would be given."""
        if isinstance(prompt, RawInput) and prompt.prompt == "":  # it cannot be answered, but it can be counted
            return CountedTokens(self.tokenizer.encode("", prompt.add_special_tokens), [])
        rendered = await self._on_text_thread(self._builder.render, prompt, _CountingLimit(self.max_model_len))
        if rendered.compile_tools:  # tools that a chat would be refused for are refused here too
            await self._on_grammar_thread(partial(self._processor.compile_tools, rendered))
        # Clients count in order to trim, so a prompt may exceed the context: by less if its pixels take memory.
        if not rendered.images:
            limit = _CountingLimit(max(2 * self.max_model_len, MAX_COUNTED_TOKENS))
            tokenized = await self._run_steps(self._builder.tokenize_in_steps(rendered, limit))
        else:
            limit = _CountingLimit(2 * self.max_model_len)
            with self._builder.load_images(rendered) as images:
                await self._wait_for_urls(images)
                steps = self._builder.tokenize_in_steps(rendered, limit, images)
                tokenized = await self._run_steps(steps, with_images=True)
        return CountedTokens(tokenized.prompt.token_ids, tokenized.image_tokens)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of `token_ids`, with control tokens spelled out."""
        _CountingLimit(MAX_COUNTED_TOKENS).check(len(token_ids), "tokens")
        return await self._on_text_thread(self._detokenize, token_ids)

    async def _wait_for_urls(self, images: "RequestImages") -> None:
        try:
            await asyncio.wait_for(super()._wait_for_urls(images), MAX_URL_WAIT_SECONDS)
        except TimeoutError:
            raise OverloadedError("too many fetched images are waiting to be decoded; try again shortly") from None

    def _detokenize(self, token_ids: Sequence[int]) -> str:
        self._builder.check_token_ids(token_ids, "tokens")
        token_bytes = self.tokenizer.token_bytes
        text = b"".join(map(token_bytes, token_ids)).decode(errors="replace")
        # SentencePiece puts a space before the first word.
        adds_space = token_bytes(self.tokenizer.encode("a")[0]).startswith(b" ")
        return text.removeprefix(" ") if adds_space else text


class _CountingLimit(ContextLimit, frozen=True):
    """The limit of the routes that only count tokens, and so reserve none for a reply."""

    def check(
        self, prompt_tokens: int, param: str, at_least: bool = False, included: str = "images", advice: str = ""
    ) -> None:
        if prompt_tokens > self.max_model_len:
            count = f"{'at least ' * at_least}{prompt_tokens}"
            count += " tokens" + f", {included} included" * (included != "images")
            raise RequestError.about(param, f"holds {count}, and this route takes {self.max_model_len}{advice}")

    def check_text(self, size: int, param: str) -> None:
        if size > (most := self.max_text_bytes):
            raise RequestError.about(param, f"holds at least {size} bytes of text, and this route takes {most}")
