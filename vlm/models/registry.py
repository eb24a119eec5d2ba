"""The supported families, by the `model_type` of their config."""

from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.media.geometry import ImageGeometry
from vlm.media.video_geometry import VideoGeometry
from vlm.models.config import Json
from vlm.models.family import Family, TextFamily, VisionFamily
from vlm.models.gemma import Gemma3Text, Gemma4Text, Gemma4UnifiedText
from vlm.models.gemma3 import Gemma3
from vlm.models.gemma4 import Gemma4, Gemma4Unified
from vlm.models.idefics3 import Idefics3
from vlm.models.lighton_ocr import LightOnOcr
from vlm.models.llama import Llama
from vlm.models.mistral import Ministral3, Mistral, Mixtral
from vlm.models.mistral3 import Mistral3
from vlm.models.phi3 import Phi3
from vlm.models.pixtral import Pixtral
from vlm.models.qwen import Qwen2, Qwen3, Qwen3Moe
from vlm.models.qwen2_vl import Qwen2VL, Qwen2VLText, Qwen25VL
from vlm.models.qwen3_5 import Qwen35, Qwen35Moe, Qwen35MoeText, Qwen35Text
from vlm.models.qwen3_vl import Qwen3VL, Qwen3VLMoe, Qwen3VLMoeText, Qwen3VLText
from vlm.models.smolvlm import SmolVLM
from vlm.tokenizer.base import TokenizerClass

VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "lighton_ocr": LightOnOcr,
    "llava": Pixtral,
    "mistral3": Mistral3,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "smolvlm": SmolVLM,
}
TEXT_FAMILIES: dict[str, type[TextFamily]] = {
    "gemma3_text": Gemma3Text,
    "gemma4_text": Gemma4Text,
    "gemma4_unified_text": Gemma4UnifiedText,
    "llama": Llama,
    "mistral": Mistral,
    "ministral3": Ministral3,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen35Text,
    "qwen3_5_moe_text": Qwen35MoeText,
}
# Any text family may stand behind a tower. These cannot stand alone.
_DECODERS_ONLY: dict[str, type[TextFamily]] = {
    "qwen2_vl_text": Qwen2VLText,
    "qwen2_5_vl_text": Qwen2VLText,
    "qwen3_vl_text": Qwen3VLText,
    "qwen3_vl_moe_text": Qwen3VLMoeText,
}
# These were published under another family's model_type. The names are in lower case.
_BY_ARCHITECTURE = {"lightonocrforconditionalgeneration": "lighton_ocr"}


def model_type_of(stored: Json) -> str:
    """The type of the model that a config.json describes."""
    listed = stored.get("architectures")
    architecture = str(listed[0]).lower() if isinstance(listed, list) and listed else ""
    return _BY_ARCHITECTURE.get(architecture) or str(stored.get("model_type"))


def filled_config(stored: Json) -> Json:
    """A config.json with its family's defaults filled in. A bad field is a `msgspec.ValidationError`."""
    stored = stored | {"model_type": (kind := model_type_of(stored))}
    if kind in TEXT_FAMILIES:
        return TEXT_FAMILIES[kind].config_class.fill(stored)
    if kind not in VISION_FAMILIES:
        served = ", ".join([*VISION_FAMILIES, *TEXT_FAMILIES])
        raise ConfigError(f"the model type {kind!r} is not supported; these are: {served}")
    settings = VISION_FAMILIES[kind].config_class.fill(stored)
    text = settings["text_config"]
    return settings | {"text_config": _decoder_family(text).config_class.fill(text)}


def family_of(spec: ModelSpec) -> Family:
    if (kind := spec.config["model_type"]) in TEXT_FAMILIES:
        return TEXT_FAMILIES[kind](spec.config, spec.max_model_len)
    text = spec.config["text_config"]
    return VISION_FAMILIES[kind](spec, _decoder_family(text)(text, spec.max_model_len))


def image_geometry(spec: ModelSpec, max_edge: int | None) -> ImageGeometry | None:
    family = family_of(spec)
    return family.geometry(max_edge) if isinstance(family, VisionFamily) else None


def video_geometry(spec: ModelSpec, max_edge: int | None) -> VideoGeometry | None:
    family = family_of(spec)
    return family.video_geometry(max_edge) if isinstance(family, VisionFamily) and family.takes_video else None


def tokenizer_class_of(spec: ModelSpec) -> TokenizerClass | None:
    kind = spec.config["model_type"]
    family = VISION_FAMILIES.get(kind) or TEXT_FAMILIES.get(kind)
    return family.tokenizer_class if family else None


def _decoder_family(text_config: Json) -> type[TextFamily]:
    decoders = TEXT_FAMILIES | _DECODERS_ONLY
    if (kind := str(text_config["model_type"])) not in decoders:
        raise ConfigError(f"the decoder {kind!r} is not supported; these are: {', '.join(decoders)}")
    return decoders[kind]
