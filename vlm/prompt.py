"""A prompt as a caller gives it, and as the engine takes it: token ids, with images in place of some of them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import msgspec

from vlm.errors import ContextOverflowError

# A prompt's text may have the larger of these, in UTF-8. Tokenizing takes over 100 bytes of memory for each.
MAX_TEXT_BYTES = 2**22
MAX_TEXT_BYTES_PER_TOKEN = 8
# Clients know an overflow by its wording: LiteLLM by the opening, and LangChain by OpenAI's code for it.
_OVERFLOW_OPENING = "This model's maximum context length is"
_OVERFLOW_CODE = "(context_length_exceeded)"


class _PromptExtras(TypedDict):
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    multi_modal_uuids: NotRequired[Mapping[str, Any] | None]  # unused, as images are known by their content
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]
    media_io_kwargs: NotRequired[Mapping[str, Any] | None]


class TextPrompt(_PromptExtras):
    """vLLM's name for a raw prompt of text, which is a plain dict."""

    prompt: str


class TokensPrompt(_PromptExtras):
    """vLLM's name for a raw prompt of token ids, which is a plain dict."""

    prompt_token_ids: Sequence[int]


class ChatInput(msgspec.Struct, frozen=True):
    """A conversation and the options that shape its prompt, as `LLM.chat` documents them. Nothing is checked yet."""

    messages: object
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None


class RawInput(msgspec.Struct, frozen=True):
    """A prompt that gets no template, as `LLM.generate` documents it. Nothing is checked yet."""

    prompt: object
    add_special_tokens: bool = True  # applies to text, never to token ids


PromptInput = ChatInput | RawInput


class ContextLimit(msgspec.Struct, frozen=True):
    """The context length, and the part of it that a request reserves for its reply."""

    max_model_len: int
    reply_tokens: int = 1
    reply_param: str | None = None  # the field that asked for `reply_tokens`

    def check(
        self, prompt_tokens: int, param: str, at_least: bool = False, included: str = "images", advice: str = ""
    ) -> None:
        """Refuse a prompt that does not fit. `at_least` says that `prompt_tokens` is only a lower bound."""
        needed = prompt_tokens + self.reply_tokens
        if needed <= self.max_model_len:
            return
        cause = (
            f"{_OVERFLOW_OPENING} {self.max_model_len} tokens, but the request needs "
            f"{'at least ' * at_least}{needed}: {prompt_tokens} in the prompt, {included} included, "
            f"and {self.reply_tokens}"
        )
        if self.reply_param and prompt_tokens < self.max_model_len:  # a shorter reply would fit
            raise ContextOverflowError.about(self.reply_param, cause, wording="{cause} for {field} " + _OVERFLOW_CODE)
        raise ContextOverflowError(f"{cause} for {self.reply_param or 'the reply'}{advice} {_OVERFLOW_CODE}", param)

    @property
    def max_text_bytes(self) -> int:
        return max(MAX_TEXT_BYTES, MAX_TEXT_BYTES_PER_TOKEN * self.max_model_len)

    def check_text(self, size: int, param: str) -> None:
        """Refuse a text of `size` bytes that is too long even to be counted."""
        if size > self.max_text_bytes:
            raise ContextOverflowError(
                f"{_OVERFLOW_OPENING} {self.max_model_len} tokens, and a prompt may have {self.max_text_bytes} bytes "
                f"of text, but this one has at least {size} {_OVERFLOW_CODE}",
                param,
            )


class Tile(msgspec.Struct, frozen=True, array_like=True):
    """One unit of encoder work: a tile where the family cuts images up, else a whole resized image."""

    key: bytes  # equal keys mean equal encoder outputs
    width: int
    height: int
    pixels: bytes  # uint8 [frames, height, width, RGB]
    time: int | None = None  # where a video is one grid of positions: how far a tile after the first is from it

    @property
    def frames(self) -> int:
        """More than one where a family encodes neighbouring frames of a video together."""
        return len(self.pixels) // (3 * self.width * self.height)

    @classmethod
    def of(cls, width: int, height: int, pixels: bytes, time: int | None = None) -> "Tile":
        digest = hashlib.sha256(f"{width}x{height}{'' if time is None else f'@{time}'}:".encode())
        digest.update(pixels)
        return cls(digest.digest(), width, height, pixels, time)


class ImageSpan(msgspec.Struct, frozen=True, array_like=True):
    """A tile, and where it sits in a prompt."""

    tile: Tile
    slots: list[int]  # ascending prompt positions; slot i takes row i of the tile's encoding


class Prompt(msgspec.Struct, frozen=True, array_like=True):
    token_ids: list[int]
    spans: list[ImageSpan] = []  # in prompt order
