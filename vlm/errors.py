"""The errors that users see. Each message names its cause."""

from typing import Self

_EXCERPT_LENGTH = 80


class VLMError(Exception):
    """The base of every error that vlm raises on purpose."""


class ConfigError(VLMError, ValueError):
    """An option or a checkpoint cannot be used."""


class RequestError(VLMError, ValueError):
    """One request is at fault, and the engine is unharmed. `param` names the field.

    `cause` is the message without the field's name, so that each API can word the error with its own name for it.
    """

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.cause = message
        self.wording: str | None = None  # a template for the message, if that names the field

    @classmethod
    def about(cls, param: str, cause: str, *, key: str | None = None, wording: str = "{field} {cause}") -> Self:
        """An error whose message names its field, or `key` inside it. `wording` must hold no client text."""
        error = cls(wording.format(field=param if key is None else f"{param}.{key}", cause=cause), param)
        error.cause, error.wording = cause, wording
        return error

    def for_field(self, param: str) -> Self:
        """The same fault, reported under the field `param`."""
        return self.about(param, self.cause, wording=self.wording or "{field}: {cause}")

    def in_item(self, item: str) -> Self:
        """The same fault, located in one item of a list, such as "request 2"."""
        error = type(self)(f"{item}: {self}", self.param)
        if self.wording:
            error.cause, error.wording = self.cause, f"{item}: {self.wording}"
        return error


class ContextOverflowError(RequestError):
    """The prompt does not fit the context. Each API has words by which its clients know this."""


class EngineError(VLMError, RuntimeError):
    """The engine has stopped, and can answer nothing more."""


class OverloadedError(VLMError):
    """There is no room for a sound request just now. It may be sent again."""


def excerpt(value: object) -> str:
    """A client's value for a message, short however large the value is."""
    if isinstance(value, str):
        return repr(value[:_EXCERPT_LENGTH]) + "..." * (len(value) > _EXCERPT_LENGTH)
    if isinstance(value, int) and value.bit_length() > 256:  # Python refuses to spell the largest
        return "a huge number"
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:_EXCERPT_LENGTH]


def counted(count: int, noun: str) -> str:
    """For a message: "1 page", or "1,200 pages"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
