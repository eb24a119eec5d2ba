"""A serving engine and SDK for vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlm.batch.api import run_batch
    from vlm.batch.summary import BatchSummary
    from vlm.errors import ConfigError, EngineError, RequestError, VLMError
    from vlm.outputs import CompletionOutput, Delta, Logprob, RequestMetrics, RequestOutput, ToolCall, ToolCallDelta
    from vlm.prompt import TextPrompt, TokensPrompt
    from vlm.sampling_params import SamplingParams, StructuredOutputsParams
    from vlm.sdk import LLM, AsyncLLM, Reply
    from vlm.sdk.engine_args import EngineArgs

    __version__: str

__all__ = [
    "LLM",
    "AsyncLLM",
    "BatchSummary",
    "CompletionOutput",
    "ConfigError",
    "Delta",
    "EngineArgs",
    "EngineError",
    "Logprob",
    "Reply",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "ToolCallDelta",
    "VLMError",
    "run_batch",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that a process which needs one submodule, as a worker does, pays for no other."""
    if name == "__version__":
        return _version()
    if name in ("BatchSummary", "run_batch"):
        return getattr(import_module("vlm.batch.api"), name)
    if name in __all__:
        for module in ("errors", "outputs", "prompt", "sampling_params", "sdk", "sdk.engine_args"):
            if exported := getattr(import_module(f"vlm.{module}"), name, None):
                return exported
    raise AttributeError(f"module 'vlm' has no attribute {name!r}")


def _version() -> str:
    import tomllib
    from importlib import metadata
    from pathlib import Path

    try:
        return metadata.version("vlm-engine")
    except metadata.PackageNotFoundError:  # a checkout that was never installed
        project = Path(__file__).parents[1] / "pyproject.toml"
        return tomllib.loads(project.read_text(encoding="utf-8"))["project"]["version"]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
