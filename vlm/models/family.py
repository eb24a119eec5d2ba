"""What the engine asks of a model family.

The HTTP process reads families too, and loads no torch. So a family imports layers and towers where it builds them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from vlm.architecture import DecoderConfig, TowerConfig
from vlm.checkpoint.spec import ModelSpec
from vlm.models.config import Config, Json, require
from vlm.prompt import Tile
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from PIL import Image
    from torch import Tensor

    from vlm.media.geometry import ImageGeometry
    from vlm.parallel.loader import Loader
    from vlm.text.layers import Layer
    from vlm.text.positions import Positions

# Tower and projector: for each tile, one row of the decoder's `feature_width` for each of its prompt positions.
Encoder = Callable[[Sequence[Tile]], Sequence["Tensor"]]


class PlacedTile(NamedTuple):
    """Where a tile starts in a prompt, and its size in pixels."""

    first_slot: int
    width: int
    height: int


class ReferenceImages(NamedTuple):
    """A prompt's images as transformers prepares them."""

    text: str  # with each placeholder expanded
    tiles: list[Tensor]  # normalised, [RGB, height, width]
    arguments: dict[str, Any]  # of the model's forward


class Family(ABC):
    """Made from settings alone, and reads no weights until asked. A config that it cannot serve is a ConfigError."""

    config_class: ClassVar[type[Config]]
    tokenizer_class: ClassVar[TokenizerClass]
    # What checkpoints call the decoder and its output head. The first name that a checkpoint has is used.
    body_names: ClassVar[Sequence[str]] = ("model",)
    head_names: ClassVar[Sequence[str]] = ("lm_head",)

    decoder: DecoderConfig

    @abstractmethod
    def build_layer(self, loader: Loader, index: int) -> Layer:
        """Load this rank's part of one layer. `loader` is at that layer's tensors."""

    def positions(self, tiles: Sequence[PlacedTile]) -> Positions | None:
        """The rotary positions of a sequence with these tiles, or None if each token's is its index."""
        return None

    @property
    def stores_head(self) -> bool:
        """Whether published weights have an output head. Only dummy weights, which have no file to ask, need this."""
        return not self.decoder.tied


class VisionFamily(Family):
    """An encoder of images in front of a text family, which `text_config` names."""

    # The image processor's settings where the checkpoint gives none.
    image_defaults: ClassVar[Json]

    tower: TowerConfig
    # Whether those defaults are what the published models use, so that a checkpoint can do without its own.
    has_published_defaults = False

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        self.text = text
        self.decoder = replace(text.decoder, tied=text.decoder.tied or spec.config["tie_word_embeddings"])
        self.image_config = self.image_defaults | spec.image_config
        require(self.image_config, do_resize=True, do_center_crop=False)

    def build_layer(self, loader: Loader, index: int) -> Layer:
        return self.text.build_layer(loader, index)

    @abstractmethod
    def geometry(self, max_edge: int | None) -> ImageGeometry:
        """How an image is resized and cut, and which tokens stand for it."""

    @abstractmethod
    def load_encoder(self, loader: Loader) -> Encoder:
        """Load this rank's part of the tower and the projector."""

    @staticmethod
    @abstractmethod
    def reference_images(
        folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None
    ) -> ReferenceImages:
        """For `vlm verify` and the tests. `config` is transformers' own, and nothing of the engine's may be used.

        transformers' full processors mostly need torchvision, so this takes the PIL one and expands placeholders.
        """

    def pixel_statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation, in byte levels."""
        images = self.image_config
        scale = images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 1
        mean, std = (images["image_mean"], images["image_std"]) if images.get("do_normalize", True) else (0, 1)

        def in_bytes(values: float | list[float]) -> list[float]:
            return [value / scale for value in (values if isinstance(values, list) else [values] * 3)]

        return in_bytes(mean), in_bytes(std)


def expand_placeholders(text: str, placeholder: str, runs: list[str]) -> str:
    """For `reference_images`. A template that writes too few or too many placeholders shows as a difference in ids."""
    first, *rest = text.split(placeholder, len(runs))
    return first + "".join(run + after for run, after in zip(runs, rest, strict=False))
