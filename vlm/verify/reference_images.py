"""Each family's images as transformers prepares them. Its full processors mostly need torchvision; these do not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor


@dataclass(frozen=True)
class Prepared:
    text: str  # with each placeholder expanded
    tiles: list[Tensor]  # normalised, [RGB, height, width]
    arguments: dict[str, Any]  # of the model's forward


def _idefics3(folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None) -> Prepared:
    processor = transformers.Idefics3Processor.from_pretrained(folder, trust_remote_code=False)
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    size = _capped(processor.image_processor, max_edge)
    batch = processor(text=text, images=images, size=size, add_special_tokens=False, return_tensors="pt")
    text = processor.tokenizer.decode(batch["input_ids"][0], clean_up_tokenization_spaces=False)
    arguments = {name: batch[name] for name in ("pixel_values", "pixel_attention_mask")}
    return Prepared(text, list(batch["pixel_values"][0]), arguments)


def _pixtral(folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None) -> Prepared:
    processor: Any = transformers.PixtralImageProcessorPil.from_pretrained(folder)
    edge = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
    batch = processor(images, size=_capped(processor, max_edge), patch_size=edge, return_tensors="pt")
    sizes = batch["image_sizes"].tolist()
    runs = ["[IMG_BREAK]".join(["[IMG]" * (width // edge)] * (height // edge)) + "[IMG_END]" for height, width in sizes]
    tiles = [padded[:, :height, :width] for padded, (height, width) in zip(batch["pixel_values"], sizes, strict=True)]
    return Prepared(_expanded(text, "[IMG]", runs), tiles, dict(batch))


def _qwen3_vl(folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None) -> Prepared:
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    merge, edge = processor.merge_size, processor.patch_size
    batches, runs, tiles = [], [], []
    for image in images:
        batch = processor(image, return_tensors="pt")
        if max_edge and batch["image_grid_thw"].max() * edge > max_edge:  # transformers can bound only the area
            most = max_edge // (edge * merge)
            width, height = (max(1, round(side * most / max(image.size))) * edge * merge for side in image.size)
            batch = processor(image.resize((width, height), processor.resample), do_resize=False, return_tensors="pt")
        batches.append(batch)
        patches, (_, rows, columns) = batch["pixel_values"], batch["image_grid_thw"][0].tolist()
        runs.append("<|image_pad|>" * (len(patches) // merge**2))
        frame = patches.view(rows // merge, columns // merge, merge, merge, 3, -1, edge, edge)[..., 0, :, :]
        tiles.append(frame.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * edge, columns * edge))
    arguments = {name: torch.cat([batch[name] for batch in batches]) for name in ("pixel_values", "image_grid_thw")}
    return Prepared(_expanded(text, "<|image_pad|>", runs), tiles, arguments)


def _capped(processor: Any, max_edge: int | None) -> dict[str, int]:
    edge = processor.size["longest_edge"]
    return {"longest_edge": min(edge, max_edge or edge)}


def _expanded(text: str, placeholder: str, runs: list[str]) -> str:
    """A template that writes too few or too many placeholders shows as a difference in ids."""
    first, *rest = text.split(placeholder, len(runs))
    return first + "".join(run + after for run, after in zip(runs, rest, strict=False))


PREPARERS: dict[str, Callable[[str, Any, str, list[Image.Image], int | None], Prepared]] = {
    "idefics3": _idefics3,
    "llava": _pixtral,
    "mistral3": _pixtral,
    "qwen3_vl": _qwen3_vl,
}
