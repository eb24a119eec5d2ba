"""What is known about a checkpoint before any weight is read. Plain data, which is sent to every rank."""

from typing import Any, Literal

import msgspec

from vlm.parallel.schemes import Block, Quantization

CheckpointFormat = Literal["hf", "mistral"]


class AdapterSpec(msgspec.Struct, frozen=True):
    """A PEFT adapter, which is merged into the weights in `ModelSpec.folder` as they load."""

    name: str  # on the hub, or a path
    folder: str
    base: str  # the name or path of the model under it
    processor_folder: str  # the adapter's or the base's, whichever gave the image processor's settings


class ModelSpec(msgspec.Struct, frozen=True):
    folder: str
    config: dict[str, Any]  # config.json, with the family's defaults filled in
    image_config: dict[str, Any]  # the image processor's settings; empty for a text model
    dtype: Literal["float32", "bfloat16", "float16"]
    vocab_size: int
    stop_token_ids: list[int]
    sampling_defaults: dict[str, Any]  # keywords of SamplingParams
    tokenizer_folder: str = ""  # `folder` by default
    max_new_tokens: int | None = None  # cuts every reply
    max_model_len: int | None = None  # if a number was asked for
    rounding: Literal["int8", "fp8", "int4"] | None = None  # what weights are rounded to as they load
    quantization: Quantization = Quantization()  # the checkpoint's own
    weights_format: CheckpointFormat = "hf"
    mistral_tokenizer: str | None = None  # its file in the folder, if Mistral's own tokenizer is to be used
    video_config: dict[str, Any] = {}  # the video processor's settings
    suppressed_token_ids: list[int] = []  # those that are never sampled
    adapter: AdapterSpec | None = None

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "tokenizer_folder", self.tokenizer_folder or self.folder)

    @property
    def scale_blocks(self) -> list[Block]:
        """The rows and columns that may share a stored FP8 scale."""
        return [scheme.block for scheme in self.quantization.of_format("fp8") if scheme.block]
