"""The supported families, by the `model_type` of their config."""

from vlm.checkpoint.spec import ModelSpec
from vlm.media.geometry import ImageGeometry
from vlm.models.family import Family, VisionFamily
from vlm.models.idefics3 import Idefics3
from vlm.models.llama import Llama
from vlm.models.mistral3 import Mistral3
from vlm.models.pixtral import Pixtral
from vlm.models.qwen3_vl import Qwen3VL

FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "llava": Pixtral,
    "mistral3": Mistral3,
    "qwen3_vl": Qwen3VL,
    "llama": Llama,
    "mistral": Llama,
    "ministral3": Llama,
    "mixtral": Llama,
    "phi3": Llama,
}


def family_of(spec: ModelSpec) -> Family:
    return FAMILIES[spec.config["model_type"]](spec)


def image_geometry(spec: ModelSpec, max_edge: int | None) -> ImageGeometry | None:
    family = family_of(spec)
    return family.geometry(max_edge) if isinstance(family, VisionFamily) else None
