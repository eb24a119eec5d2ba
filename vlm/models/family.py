"""What the engine asks of a model family.

The HTTP process reads families too, and loads no torch. So a family imports layers and towers where it builds them.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec
from PIL import Image

from vlm.architecture import DecoderConfig, TowerConfig
from vlm.checkpoint.spec import ModelSpec
from vlm.config import VideoSampling
from vlm.errors import ConfigError
from vlm.media.geometry import Slots
from vlm.models.config import Config, Json, require
from vlm.prompt import Tile
from vlm.tokenizer.base import TokenizerClass
from vlm.vision.encoder import Encoder

if TYPE_CHECKING:
    from torch import Tensor

    from vlm.media.geometry import ImageGeometry
    from vlm.media.video_geometry import VideoGeometry
    from vlm.parallel.loader import Loader
    from vlm.text.positions import Positions
    from vlm.text.state import Layer


class PlacedTile(NamedTuple):
    """Where a tile starts in a prompt, its size in pixels, and its `Tile.time`."""

    first_slot: int
    width: int
    height: int
    time: int | None = None


class ReferenceImages(NamedTuple):
    """A prompt's images, or its videos, as transformers prepares them."""

    text: str  # with each placeholder expanded
    tiles: list[Tensor]  # normalised, [RGB of each frame, height, width]
    arguments: dict[str, Any]  # of the model's forward


class VideoConfig(msgspec.Struct, kw_only=True):
    """The settings that video processors share. A family subclasses it, and states its own defaults."""

    default_resample: ClassVar[Image.Resampling]
    default_statistics: ClassVar[tuple[float, float]] = 0.5, 0.5  # image_mean and image_std

    resample: Literal[1, 2, 3] | None = None  # Lanczos, bilinear or bicubic

    @property
    def filter(self) -> Image.Resampling:
        return Image.Resampling(self.resample or self.default_resample)


V = TypeVar("V", bound=VideoConfig)


class Family(ABC):
    """Made from settings alone, and reads no weights until asked. A config that it cannot serve is a ConfigError."""

    config_class: ClassVar[type[Config]]
    tokenizer_class: ClassVar[TokenizerClass]
    # What checkpoints call the decoder and its output head. The first name that a checkpoint has is used.
    body_names: ClassVar[Sequence[str]] = ("model",)
    head_names: ClassVar[Sequence[str]] = ("lm_head",)

    decoder: DecoderConfig
    # Regexes for the starts of the names of tensors that checkpoints hold for other purposes.
    unused_names: Sequence[str] = ()

    @abstractmethod
    def build_layer(self, loader: Loader, index: int) -> Layer:
        """Load this rank's part of one layer. `loader` is at that layer's tensors."""

    def load_layer_inputs(self, body: Loader) -> Callable[[Tensor, Tensor], Tensor] | None:
        """With a `layer_input_width`: what makes every layer's own input from token ids and their embeddings."""
        return None

    def positions(self, tiles: Sequence[PlacedTile]) -> Positions | None:
        """The rotary positions of a sequence with these tiles, or None if each token's is its index."""
        return None

    def unexpected(self, unread: set[str]) -> set[str]:
        """Those of these tensors that should have been read."""
        return {name for name in unread if not any(re.match(start, name) for start in self.unused_names)}

    @property
    def stores_head(self) -> bool:
        """Whether published weights have an output head. Only dummy weights, which have no file to ask, need this."""
        return not self.decoder.tied


class TextFamily(Family):
    """A decoder, which may stand alone or behind a tower."""

    @abstractmethod
    def __init__(self, settings: Json, max_model_len: int | None) -> None: ...


class VisionFamily(Family):
    """An encoder of images in front of a text family, which `text_config` names."""

    # The image processor's settings where the checkpoint gives none.
    image_defaults: ClassVar[Json]
    # If so, the family gives `video_geometry` and `reference_videos`.
    takes_video: ClassVar[bool] = False

    tower: TowerConfig
    # Whether those defaults are what the published models use, so that a checkpoint can do without its own.
    has_published_defaults = False

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        self.text = text
        self.decoder = replace(text.decoder, tied=text.decoder.tied or spec.config["tie_word_embeddings"])
        self.image_config = self.image_defaults | spec.image_config
        require(self.image_config, do_resize=True, do_center_crop=False)
        self._video_config = spec.video_config

    def build_layer(self, loader: Loader, index: int) -> Layer:
        return self.text.build_layer(loader, index)

    def load_layer_inputs(self, body: Loader) -> Callable[[Tensor, Tensor], Tensor] | None:
        return self.text.load_layer_inputs(body)

    @abstractmethod
    def geometry(self, max_edge: int | None) -> ImageGeometry:
        """How an image is resized and cut, and which tokens stand for it."""

    def video_geometry(self, max_edge: int | None) -> VideoGeometry:
        """The same for a video. Settings that cannot be served are a ConfigError, which refuses only videos."""
        raise NotImplementedError

    def read_video_config(self, config_class: type[V], **required: Any) -> V:
        mean, std = config_class.default_statistics
        settings = {"image_mean": mean, "image_std": std} | self._video_config
        require(settings, do_resize=True, do_center_crop=False, **required)
        if _pixel_statistics(settings) != self.pixel_statistics():
            raise ConfigError("its video processor normalises pixels differently from its image processor")
        try:
            return msgspec.convert(settings, config_class)
        except msgspec.ValidationError as error:
            raise ConfigError(f"its video processor has a bad or unsupported setting: {error}") from None

    @abstractmethod
    def load_encoder(self, loader: Loader) -> Encoder:
        """Load this rank's part of the tower and the projector."""

    def feature_rows(self, tile: Tile) -> int:
        """How many rows the encoder gives a tile. By default they are in proportion to its patches."""
        patches, rows = self._patches_and_rows
        return self.tower.patches(tile) * rows // patches

    @cached_property
    def _patches_and_rows(self) -> tuple[int, int]:
        """Of some small tile."""
        geometry = self.geometry(None).low_detail()
        runs = [piece for piece in geometry.layout(64, 64) if isinstance(piece, Slots) and piece.tile == 0]
        return self.tower.patches(geometry.cut(Image.new("RGB", (64, 64)))[0]), sum(run.count for run in runs)

    @staticmethod
    @abstractmethod
    def reference_images(
        folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None
    ) -> ReferenceImages:
        """For `vlm verify` and the tests. `config` is transformers' own, and nothing of the engine's may be used.

        transformers' full processors mostly need torchvision, so this takes the PIL one and expands placeholders.
        """

    @classmethod
    def reference_videos(
        cls, folder: str, text: str, paths: list[str], max_edge: int | None, sampling: VideoSampling
    ) -> ReferenceImages:
        """The same for videos, from transformers' own processor around `reference_video.load_video_processor`."""
        raise NotImplementedError

    @staticmethod
    def reference_masking(model: Any, token_ids: Tensor) -> dict[str, Any]:
        """The arguments that tell transformers' `model` which of these tokens see each other, if any do."""
        return {}

    @staticmethod
    def reference_video_template() -> str | None:
        """The template that transformers uses in place of the checkpoint's for a chat with a video, if it has one."""
        return None

    def pixel_statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation, in byte levels."""
        return _pixel_statistics(self.image_config)


def _pixel_statistics(settings: Json) -> tuple[list[float], list[float]]:
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)

    def in_bytes(values: float | list[float]) -> list[float]:
        return [value / scale for value in (values if isinstance(values, list) else [values] * 3)]

    return in_bytes(mean), in_bytes(std)


def expand_placeholders(text: str, placeholder: str, runs: list[str]) -> str:
    """For `reference_images`. A template that writes too few or too many placeholders shows as a difference in ids."""
    first, *rest = text.split(placeholder, len(runs))
    return first + "".join(run + after for run, after in zip(runs, rest, strict=False))
