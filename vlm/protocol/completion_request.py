"""The body of a text completion request."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec

from vlm.errors import RequestError
from vlm.protocol.common import Unsupported
from vlm.protocol.sampling import SamplingRequest
from vlm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from vlm.sdk import Reply
    from vlm.sdk.serving import ServingLLM

MAX_CHOICES_IN_ALL = 1024  # prompts times n


class CompletionRequest(SamplingRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **SamplingRequest.unsupported,
        "multi_modal_data": ({},),
        "prompt_embeds": (),
        "suffix": ("",),
    }

    prompt: str | list[int | str | list[int]]
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] = 16
    echo: bool = False
    logprobs: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        # The engine scores a prompt on the way to its first token, which the reply then leaves out.
        overrides = {"max_tokens": self.max_tokens or 1, "logprobs": self.logprobs}
        if self.echo and self.logprobs is not None and "prompt_logprobs" not in self.sampling:
            overrides["prompt_logprobs"] = self.logprobs
        return self._sampling_params(defaults, **overrides)

    def send_to(self, llm: "ServingLLM") -> list["Reply"]:
        params = self.sampling_params(llm.sampling_defaults)
        if (choices := len(self.prompts) * params.n) > MAX_CHOICES_IN_ALL:
            raise RequestError(f"prompt and n ask for {choices} choices; the limit is {MAX_CHOICES_IN_ALL}", "prompt")
        return [
            llm.complete(
                prompt,
                params,
                add_special_tokens=self.add_special_tokens,
                priority=self.priority,
                cache_salt=self.cache_salt,
            )
            for prompt in self.prompts
        ]

    def _renamed(self) -> dict[str, str]:
        return super()._renamed() | {"prompt_token_ids": "prompt"}

    def _check(self) -> None:
        super()._check()
        if not self.prompt:
            raise RequestError("the prompt is empty", "prompt")
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            raise RequestError("prompt must be a string, a list of token ids, or a list of one of those", "prompt")
        if not self.max_tokens and not self.echo:
            raise RequestError("max_tokens must be at least 1, unless echo is true", "max_tokens")
