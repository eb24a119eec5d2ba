"""What is known about a checkpoint before any weight is read. Plain data, so workers need no transformers."""

from typing import Any, Literal

import msgspec


class ModelSpec(msgspec.Struct, frozen=True):
    folder: str
    config: dict[str, Any]  # config.json, with transformers' defaults filled in
    image_config: dict[str, Any]  # the image processor's settings; empty for a text model
    dtype: Literal["float32", "bfloat16", "float16"]
    vocab_size: int
    stop_token_ids: list[int]
    sampling_defaults: dict[str, Any]  # keywords of SamplingParams
