"""Prompt ids and pixels, as transformers makes them, or mistral-common for Mistral's own tokenizers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from vlm.config import VideoSampling
from vlm.models.registry import VISION_FAMILIES
from vlm.tokenizer.hf_files import from_pretrained
from vlm.verify.cases import Case


@dataclass(frozen=True)
class Inputs:
    token_ids: list[int]
    tiles: list[Tensor]  # normalised, [RGB of each frame, height, width]
    arguments: dict[str, Any]  # of the model's forward


class ReferencePrompts:
    """Needs no weights. `settings` is transformers' config, and `template` replaces the checkpoint's."""

    def __init__(self, folder: str, settings: Any, template: str | None = None) -> None:
        self._folder, self._settings = folder, settings
        self._family = VISION_FAMILIES.get(settings.model_type)
        self.tokenizer: Any = from_pretrained(folder, config=settings)
        self._is_own_template = template is None
        if template is None and self._family:
            stored = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")
            template = stored.get("default") if isinstance(stored, dict) else stored
        self._template = template

    def inputs(
        self, messages: Sequence[dict[str, Any]], max_edge: int | None = None, sampling: VideoSampling | None = None
    ) -> Inputs:
        """A message's content is a string, or a list of `text`, `image_pil` and `video` parts. A video is a path."""
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        images = [part["image_pil"] for part in parts if part["type"] == "image_pil"]
        videos = [str(part["video"]) for part in parts if part["type"] == "video"]
        family, template = self._family, self._template
        if family and videos and self._is_own_template:
            template = family.reference_video_template() or template
        text = self.tokenizer.apply_chat_template(
            [message | {"content": _for_templates(message["content"])} for message in messages],
            chat_template=template,
            tokenize=False,
            add_generation_prompt=True,
        )
        # Processors, unlike tokenizers, add a first token that the template left out.
        add_first = bool(self._family) and not text.startswith(self.tokenizer.bos_token or "")
        tiles: list[Tensor] = []
        arguments: dict[str, Any] = {}
        if family and images:
            text, tiles, arguments = family.reference_images(self._folder, self._settings, text, images, max_edge)
        if family and videos:
            text, frames, more = family.reference_videos(
                self._folder, text, videos, max_edge, sampling or VideoSampling()
            )
            assert not arguments.keys() & more.keys(), "transformers takes this model's images or videos, not both"
            tiles, arguments = tiles + frames, arguments | more
        return Inputs(self.tokenizer.encode(text, add_special_tokens=add_first), tiles, arguments)


def _for_templates(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    # The first Pixtral template reads `content` where the others read `text`.
    return [
        part | {"content": part["text"]} if part["type"] == "text" else {"type": part["type"].removesuffix("_pil")}
        for part in content
    ]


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
        parts: Any = case.parts  # no such model takes a video
        chunks: Any = [TextChunk(text=part) if isinstance(part, str) else ImageChunk(image=part) for part in parts]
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
