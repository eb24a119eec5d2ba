"""Mistral 3: Pixtral with a token for each square of patches, which a learned layer merges."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive
from vlm.models.config import Json, MultimodalConfig
from vlm.models.family import Family
from vlm.models.pixtral import Pixtral, PixtralVisionConfig
from vlm.prompt import Tile
from vlm.vision.encoder import Encoder, ProjectedTower

if TYPE_CHECKING:
    from vlm.parallel.loader import Loader

# A config that leaves a part out means Mistral Small 3.1's.
_SMALL_TEXT = {
    "model_type": "mistral",
    "vocab_size": 131072,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}
_SMALL_VISION = {"model_type": "pixtral", "patch_size": 14, "image_size": 1540}


class Mistral3Config(MultimodalConfig, kw_only=True):
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = False
    vision_feature_layer: int | list[int] = -1
    spatial_merge_size: Positive = 2
    tie_word_embeddings: bool = True
    image_token_index: Any = 10  # changes no answer: the tokenizer gives the image token

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        return cls.with_parts(super().modernize(settings), _SMALL_TEXT, PixtralVisionConfig, _SMALL_VISION)


class Mistral3(Pixtral):
    config_class: ClassVar[type[MultimodalConfig]] = Mistral3Config
    has_published_defaults = False

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text, merge=spec.config["spatial_merge_size"])

    @property
    def stores_head(self) -> bool:
        # The outer config defaults to tied, though Mistral Small stores a head.
        return self.text.stores_head

    def load_encoder(self, loader: Loader) -> Encoder:
        from vlm.vision.pixtral import PatchMerger

        tower, projector = self._load_tower(loader), self._load_projector(loader)
        merger = PatchMerger(loader.at(*self.projector_names), self.tower, self._merge, self.decoder.norm_eps)
        return ProjectedTower(tower, lambda x, tiles: projector(merger(x, tiles)), self.feature_rows)

    def feature_rows(self, tile: Tile) -> int:
        return (tile.height // self._token_edge) * (tile.width // self._token_edge)
