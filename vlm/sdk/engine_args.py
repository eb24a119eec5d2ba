"""vLLM's `EngineArgs`, for scripts that gather their options first and then call `LLM(**asdict(args))`."""

from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from vlm.config import EngineConfig


@dataclass(init=False, repr=False)  # a repr would show the hub's token
class EngineArgs:
    """Takes the options of `LLM`, and has a field for each."""

    __annotations__ = dict.fromkeys(EngineConfig.__struct_fields__, Any)

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        vars(self).update(asdict(EngineConfig.from_options(model=model, **options)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in EngineConfig.__struct_fields__:  # `asdict` drops it, so it must be one that changes nothing
            EngineConfig.from_options(model=self.model, **{name: value})
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
