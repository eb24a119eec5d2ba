"""What turns a conversation into a prompt's text: a Jinja template, or Mistral's format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vlm.chat.messages import ImagePart, Message
from vlm.chat.tools.definitions import ToolOffer
from vlm.chat.tools.dialect import Dialect


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    offer: ToolOffer
    variables: Mapping[str, Any]  # the request's chat_template_kwargs
    add_generation_prompt: bool
    continue_final_message: bool


class Rendered(NamedTuple):
    text: str  # with client text escaped, and one placeholder for each image
    images: Sequence[ImagePart]  # in the order of their placeholders
    dialect: Dialect  # the one that the text shows


class Renderer(Protocol):
    def render(self, chat: Chat) -> Rendered:
        """Raises `RequestError` if the chat cannot be shown."""
