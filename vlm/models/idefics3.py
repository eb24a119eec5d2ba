"""SmolVLM and Idefics3: a SigLIP tower over square tiles, whose patches are merged in squares and projected."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from PIL import Image

from vlm.architecture import TowerConfig, activation_named
from vlm.checkpoint.spec import ModelSpec
from vlm.config import Positive
from vlm.media.geometry import SquareTiles
from vlm.models.config import Config, Json, MultimodalConfig, require
from vlm.models.family import Family, ReferenceImages, VisionFamily
from vlm.tokenizer.base import TokenizerClass
from vlm.vision.encoder import Encoder

if TYPE_CHECKING:
    from vlm.parallel.loader import Loader


class SiglipConfig(Config, kw_only=True):
    hidden_size: Positive = 1152
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 16
    num_channels: int = 3
    image_size: Positive = 224
    patch_size: Positive = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    # These change no answer.
    attention_dropout: Any = 0.0
    initializer_range: Any = 0.02

    def tower(self, pixel_mean: list[float], pixel_std: list[float]) -> TowerConfig:
        return TowerConfig(
            width=self.hidden_size,
            mlp_width=self.intermediate_size,
            layers=self.num_hidden_layers,
            head_count=self.num_attention_heads,
            patch_edge=self.patch_size,
            activation=activation_named(self.hidden_act),
            norm_eps=self.layer_norm_eps,
            pixel_mean=pixel_mean,
            pixel_std=pixel_std,
        )


class Idefics3Config(MultimodalConfig, kw_only=True):
    tower_type: ClassVar[str] = "idefics3_vision"

    scale_factor: Positive = 2
    # These change no answer: the tokenizer gives the image token.
    image_token_id: Any = 128257
    use_cache: Any = True

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        settings.pop("pad_token_id", None)  # the decoder's own counts
        text = {"model_type": "llama", "rms_norm_eps": 1e-5}
        return cls.with_parts(super().modernize(settings), text, SiglipConfig, {"model_type": cls.tower_type})


class Idefics3(VisionFamily):
    config_class: ClassVar[type[Config]] = Idefics3Config
    tokenizer_class = TokenizerClass()
    body_names = ("model.text_model",)
    image_defaults: ClassVar[Json] = {
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
        "resample": Image.Resampling.LANCZOS,
        "image_mean": 0.5,
        "image_std": 0.5,
    }

    def __init__(self, spec: ModelSpec, text: Family) -> None:
        super().__init__(spec, text)
        vision = SiglipConfig.read(spec.config["vision_config"])
        require(spec.config["vision_config"], num_channels=3)
        tile_size = {"longest_edge": vision.image_size}
        require(self.image_config if spec.image_config else {}, max_image_size=tile_size)
        self.has_published_defaults = tile_size == self.image_defaults["max_image_size"]
        self._tile_edge, self._merge = vision.image_size, spec.config["scale_factor"]
        self._side = vision.image_size // vision.patch_size
        self.tower = vision.tower(*self.pixel_statistics())

    def geometry(self, max_edge: int | None) -> SquareTiles:
        edge = self.image_config["size"]["longest_edge"]
        return SquareTiles(
            longest_edge=min(edge, max_edge or edge),
            tile_edge=self._tile_edge,
            tokens_per_tile=(self._side // self._merge) ** 2,
            split=self.image_config["do_image_splitting"],
            resample=Image.Resampling(self.image_config["resample"]),
        )

    def load_encoder(self, loader: Loader) -> Encoder:
        from vlm.vision.siglip import PixelShuffleEncoder, SiglipTower

        tower = SiglipTower(loader.at("model.vision_model"), self.tower, self._side)
        projector = loader.at("model.connector.modality_projection.proj")
        return PixelShuffleEncoder(tower, projector, self._merge, self.decoder.width)

    @staticmethod
    def reference_processor(folder: str) -> Any:
        import transformers

        processor = transformers.Idefics3Processor.from_pretrained(folder, trust_remote_code=False)
        processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        return processor

    @classmethod
    def reference_images(
        cls, folder: str, config: Any, text: str, images: list[Image.Image], max_edge: int | None
    ) -> ReferenceImages:
        processor = cls.reference_processor(folder)
        edge = processor.image_processor.size["longest_edge"]
        size = {"longest_edge": min(edge, max_edge or edge)}
        batch = processor(text=text, images=images, size=size, add_special_tokens=False, return_tensors="pt")
        text = processor.tokenizer.decode(batch["input_ids"][0], clean_up_tokenization_spaces=False)
        arguments = {name: batch[name] for name in ("pixel_values", "pixel_attention_mask")}
        return ReferenceImages(text, list(batch["pixel_values"][0]), arguments)
