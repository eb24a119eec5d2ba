"""Prompt ids and pixels for Mistral's own tokenizers, which transformers too leaves to mistral-common."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlm.verify.cases import Case
from vlm.verify.reference_inputs import Inputs


def mistral_inputs(file: Path, cases: list[Case], max_edge: int | None) -> list[Inputs]:
    """They have no arguments for the model: see `tower_arguments`."""
    from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
    from mistral_common.protocol.instruct.messages import UserMessage
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.image import DATASET_MEAN, DATASET_STD
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tokenizer: Any = MistralTokenizer.from_file(file)
    if max_edge and (encoder := tokenizer.instruct_tokenizer.image_encoder):
        encoder.image_config.max_image_size = min(max_edge, encoder.image_config.max_image_size)
    # Its cubic filter overshoots black and white, which bytes cannot.
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (DATASET_MEAN, DATASET_STD))
    black, white = -mean / std, (1 - mean) / std
    inputs = []
    for case in cases:
        chunks: Any = [TextChunk(text=part) if isinstance(part, str) else ImageChunk(image=part) for part in case.parts]
        encoded = tokenizer.encode_chat_completion(ChatCompletionRequest(messages=[UserMessage(content=chunks)]))
        tiles = [torch.tensor(image).float().clamp(black, white) for image in encoded.images]
        inputs.append(Inputs(encoded.tokens, tiles, {}))
    return inputs


def tower_arguments(tiles: list[Tensor]) -> dict[str, Tensor]:
    """For the engine's own pixels, once they have passed, so that their rounding is not counted again."""
    sizes = torch.tensor([tile.shape[1:] for tile in tiles])
    height, width = sizes.amax(0).tolist()
    padded = [pad(tile, (0, width - tile.shape[2], 0, height - tile.shape[1])) for tile in tiles]
    return {"pixel_values": torch.stack(padded), "image_sizes": sizes}
