"""transformers' video processors without torchvision or torchcodec, for `vlm verify` and the tests.

Sampling, sizes, patches and text stay transformers' own. Files go through its PyAV reader, and each call into
torchvision is replaced by the torch call that torchvision makes for bytes on a CPU.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import AutoTokenizer
from transformers.utils import is_torchvision_available
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import read_video_pyav

from vlm.errors import ConfigError

Size = tuple[int, int]  # height and width


class _OnTorchAlone(BaseVideoProcessor):
    def limited(self, source: Size, target: Size) -> Size:
        """The size to resize to, where transformers has chosen `target`."""
        return target

    def fetch_videos(self, video_url_or_urls: Any, sample_indices_fn: Any = None) -> Any:
        def indices(metadata: Any) -> np.ndarray:
            if not metadata.total_num_frames:
                raise ConfigError("transformers' reader needs a frame count in the video's header, as MP4 has")
            return np.unique(sample_indices_fn(metadata=metadata))  # the reader gives a frame only once

        return list(zip(*(read_video_pyav(path, indices) for path in video_url_or_urls), strict=True))

    def convert_to_rgb(self, video: Any) -> Any:  # type: ignore[override]
        return video

    def resize(self, image: Tensor, size: Any, resample: Any = None, *_: Any, **__: Any) -> Tensor:
        target = self.limited((image.shape[-2], image.shape[-1]), (size.height, size.width))
        mode = Image.Resampling(resample).name.lower()
        resized = functional.interpolate(image.flatten(0, -4), target, mode=mode, antialias=True)
        return resized.unflatten(0, image.shape[:-3])

    def normalize(self, image: Any, mean: Any, std: Any, *_: Any, **__: Any) -> Any:
        return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


def import_without_torchvision(name: str) -> ModuleType:
    """A module of transformers that imports torchvision for its annotations alone."""
    if is_torchvision_available():
        return import_module(name)
    parts = ["torchvision", "transforms", "v2", "functional"]
    stand_ins = {".".join(parts[: count + 1]): mock.Mock() for count in range(len(parts))}
    sys.modules.update(stand_ins)
    try:
        return import_module(name)
    finally:
        for stand_in in stand_ins:
            del sys.modules[stand_in]


def load_video_processor(kind: type, folder: str, limited: Callable[[Size, Size], Size] | None = None) -> Any:
    """The checkpoint's video processor, of transformers' class `kind`."""
    overrides = {"limited": staticmethod(limited)} if limited else {}
    processor_class: Any = type(kind.__name__, (kind, _OnTorchAlone), overrides)
    return processor_class.from_pretrained(folder)


def joined_processor(kind: type, folder: str, images: Any, videos: Any, **settings: Any) -> Any:
    """transformers' processor of class `kind`, less two checks.

    One needs torchvision, and the other refuses a text whose images have been expanded already.
    """
    checks = dict.fromkeys(("check_argument_for_proper_class", "validate_inputs"), lambda *_, **__: None)
    unchecked = type(kind.__name__, (kind,), checks)
    return unchecked(images, AutoTokenizer.from_pretrained(folder, trust_remote_code=False), videos, **settings)
