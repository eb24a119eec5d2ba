"""The body of a chat completion request. The SDK checks messages, images, tools and sampling ranges."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from vlm.errors import RequestError
from vlm.protocol.errors import ModelNotFoundError
from vlm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from vlm.sdk import AsyncLLM, Reply

# Fields of OpenAI and vLLM that would change the answer, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "cache_salt": (),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "structured_outputs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChatRequest(msgspec.Struct, frozen=True, kw_only=True):
    messages: list[Any]
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=-1)] = 0
    return_token_ids: bool = False
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    logit_bias: dict[int, float] | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    priority: int = 0
    sampling: dict[str, Any]
    """The fields that go to SamplingParams as they are."""

    @classmethod
    def parse(cls, body: Any, model_names: Sequence[str]) -> "ChatRequest":
        """`body` is decoded JSON. A null field counts as left out, and unknown fields are ignored."""
        if not isinstance(body, dict):
            raise RequestError("the request body must be a JSON object")
        fields = {name: value for name, value in body.items() if value is not None}
        _refuse_unsupported(fields)
        sampling = {name: fields[name] for name in _SAMPLING_FIELDS if name in fields}
        try:
            request = msgspec.convert(fields | {"sampling": sampling}, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise _naming_the_field(str(error)) from None
        request._check(model_names)
        return request

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        options = {**defaults, **self.sampling, "logit_bias": self.logit_bias}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        return SamplingParams(**options)

    def send_to(self, llm: "AsyncLLM") -> "Reply":
        return llm.chat(
            self.messages,
            self.sampling_params(llm.sampling_defaults),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            priority=self.priority,
        )

    def _check(self, model_names: Sequence[str]) -> None:
        if self.model and self.model not in model_names:
            served = ", ".join(model_names)
            raise ModelNotFoundError(f"The model `{self.model}` does not exist. This server has: {served}", "model")
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream to be true", "stream_options")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.stream and "prompt_logprobs" in self.sampling:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        if "chat_template" in (self.chat_template_kwargs or ()):
            raise RequestError("chat_template_kwargs cannot hold a chat_template", "chat_template_kwargs")


_SAMPLING_FIELDS = [name for name in SamplingParams.__struct_fields__ if name not in ChatRequest.__struct_fields__]


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise RequestError(f"{name} is not supported by this server", name)


def _naming_the_field(complaint: str) -> RequestError:
    """Reword msgspec's "Expected `bool`, got `str` - at `$.stream`"."""
    if match := re.fullmatch(r"(.*) - at .*`\$\.([\w.]+).*`", complaint):
        return RequestError(f"bad value for {match[2]}: {match[1]}", match[2])
    missing = complaint.split("`")[1]
    return RequestError(f"{missing} is required", missing)
