"""transformers' forward pass, on the CPU."""

from typing import Any

import torch
import transformers
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.engine.worker.device import available_memory
from vlm.errors import ConfigError
from vlm.verify.answers import Answer
from vlm.verify.reference_images import PREPARERS
from vlm.verify.reference_weights import dequantized, parameter_count, round_weights

_MEMORY_SHARE = 0.7  # for weights; the rest is for loading and activations


def reference_dtype(spec: ModelSpec) -> str:
    count, available = parameter_count(spec), available_memory()
    if 4 * count <= _MEMORY_SHARE * available:
        return "float32"
    if 2 * count > available:
        raise ConfigError(
            f"transformers needs {2 * count / 2**30:.1f} GiB of main memory for this model's weights, "
            f"and {available / 2**30:.1f} GiB are available"
        )
    return "float16" if spec.dtype == "float16" else "bfloat16"


def pin_longrope(settings: Any, max_model_len: int | None) -> str | None:
    """Make transformers keep the factors that the engine chooses once, and say which, if the model has any."""
    text = settings.get_text_config()
    rope = text.rope_parameters
    if rope.get("rope_type") != "longrope":
        return None
    kept = (
        "long"
        if (max_model_len or text.max_position_embeddings) > rope["original_max_position_embeddings"]
        else "short"
    )
    rope["short_factor"] = rope["long_factor"] = rope[f"{kept}_factor"]
    return kept


class ReferenceModel:
    def __init__(self, spec: ModelSpec, settings: Any, dtype: str, rounding: str | None) -> None:
        has_images = settings.model_type in PREPARERS
        classes = (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            if has_images
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        source: dict[str, Any] = {"pretrained_model_name_or_path": spec.folder, "use_safetensors": True}
        for part in (settings, settings.get_text_config()):
            if vars(part).pop("quantization_config", None) and "state_dict" not in source:
                source = {"pretrained_model_name_or_path": None, "state_dict": dequantized(spec, getattr(torch, dtype))}
        model_class: Any = classes[type(settings)]
        self._model, loading = model_class.from_pretrained(
            **source, config=settings, dtype=getattr(torch, dtype), output_loading_info=True
        )
        if missing := loading["missing_keys"]:
            raise ConfigError(f"transformers finds no {min(missing)} in {spec.folder}, and would make it up")
        if rounding:
            round_weights(self._model, rounding)
        self._features: Tensor | None = None
        if has_images:
            self._record_features(self._model.model)

    @torch.inference_mode()
    def run(self, answer: Answer, image_arguments: dict[str, Any]) -> tuple[Tensor | None, Tensor]:
        """The images' embeddings, and logprobs at the answer's positions, given the engine's own reply."""
        ids, self._features = torch.tensor([answer.token_ids]), None
        if hasattr(self._model.model, "rope_deltas"):  # Qwen's positions, which outlive a prompt
            self._model.model.rope_deltas = None
            image_arguments = image_arguments | {"mm_token_type_ids": (ids == self._model.config.image_token_id).int()}
        positions = torch.tensor([*answer.logprobs])
        logits = self._model(input_ids=ids, **image_arguments, use_cache=False, logits_to_keep=positions).logits
        return self._features, logits[0].float().log_softmax(1)

    def _record_features(self, body: Any) -> None:
        """Keep what the forward pass itself uses, so that the tower runs once."""
        encode = body.get_image_features

        def recording(*arguments: Any, **options: Any) -> Any:
            output = encode(*arguments, **options)
            levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            self._features = torch.cat([torch.cat(list(images)) for images in levels], 1).float()
            return output

        body.get_image_features = recording
