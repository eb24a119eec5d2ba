"""transformers' processors for Gemma 4, without torchvision, for `vlm verify` and the tests."""

import builtins
import sys
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vlm.config import VideoSampling
from vlm.models.family import ReferenceImages, expand_placeholders
from vlm.models.reference_video import load_video_processor


class ReferenceProcessor:
    """`merges` is for the unified models, whose processor joins each token's patches into one."""

    def __init__(self, folder: str, max_edge: int | None, merges: bool) -> None:
        self._folder, self._max_edge, self._merges = folder, max_edge, merges
        # What transformers' processor takes from the tokenizer, to write an image's or a video's tokens.
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        names = {name: getattr(tokenizer, name) for name in ("boi_token", "eoi_token", "image_token")}
        self._tokens: Any = SimpleNamespace(**names, video_token="<|video|>")

    def images(self, text: str, images: list[Image.Image]) -> ReferenceImages:
        module = _module("gemma4.image_processing_pil_gemma4", self._max_edge)
        processor = module.Gemma4ImageProcessorPil.from_pretrained(self._folder)
        batch = processor(images, return_tensors="pt")
        pixels, positions = batch["pixel_values"], batch["image_position_ids"]
        if self._merges:
            merge = _module("gemma4_unified.video_processing_gemma4_unified", self._max_edge).patches_merge
            merged = [
                merge(rows[places[:, 0] >= 0], places[places[:, 0] >= 0], int(count))
                for rows, places, count in zip(pixels, positions, batch["num_soft_tokens_per_image"], strict=True)
            ]
            pixels, positions = (
                torch.nn.utils.rnn.pad_sequence(list(parts), batch_first=True, padding_value=padding)
                for parts, padding in zip(zip(*merged, strict=True), (0, -1), strict=True)
            )
        write = transformers.Gemma4Processor.replace_image_token
        runs = [write(self._tokens, batch, index) for index in range(len(images))]
        text = expand_placeholders(text, self._tokens.image_token, runs)
        return ReferenceImages(
            text, _tiles(pixels, positions), {"pixel_values": pixels, "image_position_ids": positions}
        )

    def videos(self, text: str, paths: list[str], sampling: VideoSampling) -> ReferenceImages:
        name = "gemma4_unified" if self._merges else "gemma4"
        module = _module(f"{name}.video_processing_{name}", self._max_edge)
        processor = load_video_processor(getattr(module, module.__all__[0]), self._folder)
        usual = processor.sample_frames

        def sample_frames(metadata: Any, **_: Any) -> Any:
            """transformers refuses a video of fewer frames than it wants, and a rate beside a count."""
            count = min(sampling.num_frames or processor.num_frames, metadata.total_num_frames)
            at_rate = int(metadata.total_num_frames / metadata.fps * sampling.fps) if sampling.fps else count
            return usual(metadata, num_frames=max(1, min(count, at_rate)))

        processor.sample_frames = sample_frames
        batch = processor(paths, return_metadata=True, do_sample_frames=True, return_tensors="pt")
        write = transformers.Gemma4Processor.replace_video_token
        runs = [write(self._tokens, batch, index) for index in range(len(paths))]
        arguments = {name: batch[name] for name in processor.model_input_names}
        tiles = _tiles(batch["pixel_values_videos"], batch["video_position_ids"])
        return ReferenceImages(expand_placeholders(text, self._tokens.video_token, runs), tiles, arguments)


@cache
def _module(name: str, max_edge: int | None) -> Any:
    """A private copy of one of transformers' modules, which resizes with torch, to at most `max_edge`."""
    stand_in = SimpleNamespace(resize=_resize, InterpolationMode=int)

    def importer(name: str, *arguments: Any, **options: Any) -> ModuleType | SimpleNamespace:
        if name.startswith("torchvision"):
            return SimpleNamespace(functional=stand_in)
        return builtins.__import__(name, *arguments, **options)

    original = find_spec(f"transformers.models.{name}")
    spec = original and spec_from_file_location(f"{original.name}_for_vlm_{max_edge}", original.origin)
    assert spec and spec.loader
    module: Any = module_from_spec(spec)
    vars(module).update(tvF=stand_in, __builtins__=vars(builtins) | {"__import__": importer})
    sys.modules[spec.name] = module  # where its decorators look for it
    spec.loader.exec_module(module)
    unlimited = module.get_aspect_ratio_preserving_size

    def limited(**sizes: int) -> tuple[int, ...]:
        sides, step = unlimited(**sizes), sizes["patch_size"] * sizes["pooling_kernel_size"]
        most = min(max(sides), max(step, (max_edge or max(sides)) // step * step))
        return tuple(max(step, side * most // max(sides) // step * step) for side in sides)

    module.get_aspect_ratio_preserving_size = limited
    return module


def _resize(video: Tensor, size: list[int], interpolation: int, antialias: bool) -> Tensor:
    """The call that torchvision makes for bytes on a CPU."""
    return functional.interpolate(video, size, mode=Image.Resampling(interpolation).name.lower(), antialias=antialias)


def _tiles(pixels: Tensor, positions: Tensor) -> list[Tensor]:
    """Padded rows of patches as [RGB, height, width], with each patch where its position says."""
    tiles, edge = [], round((pixels.shape[2] / 3) ** 0.5)
    for patches, places in zip(pixels, positions, strict=True):
        xs, ys = places[real := places[:, 0] >= 0].T
        grid = patches.new_zeros(int(ys.max()) + 1, int(xs.max()) + 1, edge, edge, 3)
        grid[ys, xs] = patches[real].view(-1, edge, edge, 3)
        tiles.append(grid.permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2))
    return tiles
