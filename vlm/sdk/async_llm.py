"""Streams from an engine in its own process."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from vlm.errors import EngineError
from vlm.sampling_params import SamplingParams
from vlm.sdk.reply import Reply


class AsyncLLM:
    """The constructor blocks until the model has loaded. Options are the fields of `EngineConfig`."""

    max_model_len: int
    sampling_defaults: dict[str, Any]  # keywords of SamplingParams, from the checkpoint
    error: EngineError | None

    def __init__(self, model: str, **options: Any) -> None:
        raise NotImplementedError

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,  # None: unless continue_final_message
        continue_final_message: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        request_id: str | None = None,
    ) -> Reply:
        """Messages, tools and tool_choice are OpenAI's, as plain dicts; all are validated here.

        In-process image parts: {"type": "image", "image": PIL image | bytes | pathlib.Path}.
        """
        raise NotImplementedError

    def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> Reply:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
