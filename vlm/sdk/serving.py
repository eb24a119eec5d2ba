"""What only the server needs of the SDK."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

from vlm.chat.builder import ContextLimit, RenderedPrompt
from vlm.errors import RequestError
from vlm.sampling_params import SamplingParams
from vlm.sdk.async_llm import AsyncLLM
from vlm.sdk.dispatcher import Observer
from vlm.sdk.reply import Reply
from vlm.tokenizer.base import Tokenizer

MAX_COUNTED_TOKENS = 2**20


class Tokenized(NamedTuple):
    token_ids: Sequence[int]
    image_tokens: Sequence[int]


class ServingLLM(AsyncLLM):
    def __init__(
        self, model: str | PathLike[str], *, while_loading: Callable[[], None] | None = None, **options: Any
    ) -> None:
        """`while_loading` is called once, just before the wait for the engine to load."""
        self._while_loading = while_loading
        super().__init__(model, **options)

    def watch(self, observer: Observer) -> None:
        """Report every later request, and the engine's stats, to `observer`."""
        self._dispatcher.watch(observer)

    @property
    def vocabulary(self) -> Tokenizer:
        return self._frontend.prompts.vocabulary

    @property
    def max_running(self) -> int:
        """How many sequences the replicas can run at once."""
        config = self._frontend.config
        return config.max_num_seqs * config.data_parallel_size

    def complete(
        self,
        prompt: str | list[int],
        params: SamplingParams,
        *,
        add_special_tokens: bool,
        priority: int,
        cache_salt: str | None,
    ) -> Reply:
        """`generate`, for a prompt that may have to go without the tokenizer's first token."""
        return self._reply(partial(self._render_raw, prompt, add_special_tokens), params, None, priority, cache_salt)

    async def tokenize_chat(self, messages: object, **options: Any) -> Tokenized:
        return await self._tokenize(partial(self._frontend.prompts.render_chat, messages, **options))

    async def tokenize_text(self, text: str, add_special_tokens: bool) -> Tokenized:
        if not text:  # no prompt to answer, but one to count
            return Tokenized(self.vocabulary.encode(text, add_special_tokens), [])
        return await self._tokenize(partial(self._render_raw, text, add_special_tokens))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """Control tokens are spelled out."""
        _CountingLimit(MAX_COUNTED_TOKENS).check(len(token_ids), "tokens")
        self._dispatcher.check_alive()
        return await asyncio.get_running_loop().run_in_executor(self._text_threads, self._detokenize, token_ids)

    def _detokenize(self, token_ids: Sequence[int]) -> str:
        self._frontend.prompts.assembler.check_token_ids(token_ids, "tokens")
        spell = self.vocabulary.token_bytes
        text = b"".join(map(spell, token_ids)).decode(errors="replace")
        # SentencePiece puts a space before the first word.
        adds_space = spell(self.vocabulary.encode("a")[0]).startswith(b" ")
        return text.removeprefix(" ") if adds_space else text

    def _render_raw(self, prompt: str | list[int], add_special_tokens: bool) -> RenderedPrompt:
        if isinstance(prompt, str):
            return replace(self._frontend.prompts.render_raw(prompt), add_special_tokens=add_special_tokens)
        return self._frontend.prompts.render_raw({"prompt_token_ids": prompt})

    async def _tokenize(self, make_draft: Callable[[], RenderedPrompt]) -> Tokenized:
        self._dispatcher.check_alive()
        draft = await asyncio.get_running_loop().run_in_executor(self._text_threads, make_draft)
        # Clients count in order to trim, so a prompt may exceed the context; by less where its pixels take memory.
        room = _CountingLimit(max(2 * self.max_model_len, 0 if draft.images else MAX_COUNTED_TOKENS))
        assembled = await self._work_on(draft, partial(self._frontend.prompts.assembler.assemble, room=room))
        return Tokenized(assembled.prompt.token_ids, assembled.image_tokens)


@dataclass(frozen=True)
class _CountingLimit(ContextLimit):
    def check(self, prompt_tokens: int, param: str, at_least: bool = False) -> None:
        if prompt_tokens > self.max_model_len:
            count = f"{'at least ' * at_least}{prompt_tokens}"
            raise RequestError(f"{param} holds {count} tokens, and this route takes {self.max_model_len}", param)
