"""The errors that users see. Each message names its cause."""


class VLMError(Exception):
    """The base of every error that vlm raises on purpose."""


class ConfigError(VLMError, ValueError):
    """An option or a checkpoint cannot be used."""


class RequestError(VLMError, ValueError):
    """One request is at fault, and the engine is unharmed. `param` names the field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(VLMError, RuntimeError):
    """The engine has stopped, and can answer nothing more."""
