"""The Python interface: `LLM` for lists of requests, and `AsyncLLM` for streams."""

from vlm.sdk.async_llm import AsyncLLM
from vlm.sdk.llm import LLM
from vlm.sdk.reply import Reply

__all__ = ["LLM", "AsyncLLM", "Reply"]
