"""Turns the tensor names of Mistral's own layout into transformers'."""

import re
from collections.abc import Callable, Iterable

_ATTENTION = [(r"\.attention\.w([qkvo])\.", r".attention.\1_proj.")]
_MLP = [
    (rf"\.feed_forward\.w{number}\.", f".feed_forward.{name}_proj.")
    for number, name in enumerate(("gate", "down", "up"), start=1)
]
_VISION = [
    (r"^vision_encoder\.", "vision_tower."),
    (r"^vision_language_adapter\.w_in\.", "multi_modal_projector.linear_1."),
    (r"^vision_language_adapter\.w_out\.", "multi_modal_projector.linear_2."),
    (r"^pre_mm_projector_norm\.", "multi_modal_projector.norm."),
    (r"^patch_merger\.", "multi_modal_projector.patch_merger."),
]
_DECODER = [
    (r"^tok_embeddings\.", "embed_tokens."),
    (r"\.attention\.", ".self_attn."),
    (r"\.kv_fake_quantizer\.qscale_act$", ".kv_scale"),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.feed_forward\.(gate|experts)\.", r".block_sparse_moe.\1."),
    (r"\.feed_forward\.", ".mlp."),
]


def renamer(stored: Iterable[str]) -> Callable[[str], str]:
    """For a checkpoint with these names. Beside a tower, transformers keeps the decoder one level down."""
    prefix = "language_model." if any(name.startswith("vision_encoder.") for name in stored) else ""

    def rename(name: str) -> str:
        name = _replaced(name, _ATTENTION + _MLP)
        if (vision := _replaced(name, _VISION)) != name:
            return vision
        if name.startswith("output."):
            return f"{prefix}lm_head{name.removeprefix('output')}"
        # This also hides a tensor that already has transformers' name, whose rotary pairs must not be reordered.
        return f"{prefix}model.{_replaced(name, _DECODER)}"

    return rename


def _replaced(name: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
