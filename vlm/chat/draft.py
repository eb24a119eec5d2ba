"""A request that has been checked and rendered, but not yet tokenized, and the room that it has."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vlm.chat.messages import ImagePart
from vlm.chat.tools.grammar import Enforcement
from vlm.errors import RequestError


@dataclass(frozen=True)
class Draft:
    content: str | list[int]  # with one placeholder for each image; a chat's client text is escaped
    param: str
    images: Sequence[ImagePart] = field(default_factory=list)
    add_special_tokens: bool = False
    calls: Enforcement | None = None  # if the reply may hold tool calls
    image_settings: object = None  # the request's mm_processor_kwargs, not yet checked
    fetch_seconds: Sequence[float] = ()  # for each URL that has been replaced by its content


@dataclass(frozen=True)
class Room:
    """The context, and the part of it that a request has asked to keep for its reply."""

    max_model_len: int
    reply_tokens: int = 1
    reply_param: str | None = None

    def check(self, prompt_tokens: int, param: str, at_least: bool = False) -> None:
        if (need := prompt_tokens + self.reply_tokens) > self.max_model_len:
            raise RequestError(
                f"this model's maximum context length is {self.max_model_len} tokens, but the request needs "
                f"{'at least ' * at_least}{need}: {prompt_tokens} in the prompt, images included, "
                f"and {self.reply_tokens} for {self.reply_param or 'the reply'}",
                self.reply_param if prompt_tokens < self.max_model_len else param,
            )
