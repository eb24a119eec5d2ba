"""The body of a chat completion request. The SDK checks messages, images and tools."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec

from vlm.errors import RequestError
from vlm.protocol.common import Unsupported
from vlm.protocol.sampling import SamplingRequest
from vlm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from vlm.sdk import AsyncLLM, Reply

UNSUPPORTED_IN_PROMPTS: Unsupported = {
    "add_special_tokens": (False,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "media_io_kwargs": ({},),
}


class ChatRequest(SamplingRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **SamplingRequest.unsupported,
        **UNSUPPORTED_IN_PROMPTS,
        "audio": (),
        "echo": (False,),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "web_search_options": (),
    }

    messages: list[Any]
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=-1)] = 0
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    mm_processor_kwargs: dict[str, Any] | None = None

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        overrides = {}
        if self.max_completion_tokens is not None:
            overrides["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            overrides["logprobs"] = self.top_logprobs
        return self._sampling_params(defaults, **overrides)

    def prompt_options(self) -> dict[str, Any]:
        """The keywords of `chat` that shape the prompt."""
        return {name: getattr(self, name) for name in PROMPT_OPTIONS}

    def send_to(self, llm: "AsyncLLM") -> "Reply":
        params = self.sampling_params(llm.sampling_defaults)
        return llm.chat(
            self.messages, params, priority=self.priority, cache_salt=self.cache_salt, **self.prompt_options()
        )

    def _renamed(self) -> dict[str, str]:
        limit = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return super()._renamed() | {"max_tokens": limit, "logprobs": "top_logprobs"}

    def _check(self) -> None:
        super()._check()
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if "chat_template" in (self.chat_template_kwargs or ()):
            raise RequestError("chat_template_kwargs cannot hold a chat_template", "chat_template_kwargs")


PROMPT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "mm_processor_kwargs",
)
