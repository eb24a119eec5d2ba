"""The published sizes of each family, restated from their configs, as folders for `vlm plan` and dummy weights."""

import json
from pathlib import Path
from typing import NamedTuple

_QWEN3_IMAGES = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16, "merge_size": 2}
_QWEN3_IMAGES |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Size(NamedTuple):
    config: dict  # config.json, less what it leaves at the family's defaults
    parameters: int  # as the hub counts them, with a tied head counted once
    images: dict | None = None  # preprocessor_config.json

    def save(self, folder: Path, layers: int | None = None) -> str:
        """`layers` cuts the decoder short."""
        config = json.loads(json.dumps({"dtype": "bfloat16"} | self.config))
        if layers:
            text = config.get("text_config", config)
            text["num_hidden_layers"] = layers
            if "layer_types" in text:
                del text["layer_types"][layers:]
        (folder / "config.json").write_text(json.dumps(config))
        if self.images:
            (folder / "preprocessor_config.json").write_text(json.dumps(self.images))
        return str(folder)


def _decoder(width: int, inner: int, layers: int, heads: int, kv_heads: int, **others: object) -> dict:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "rms_norm_eps": 1e-6} | others


def _qwen2_vl(parameters: int, text: dict, tower_inner: int | None = None) -> Size:
    """With `tower_inner` it is a Qwen2.5-VL."""
    kind, vision = "qwen2_vl", {"hidden_size": text["hidden_size"]}
    if tower_inner:
        kind, text = "qwen2_5_vl", text | {"max_position_embeddings": 128000}
        vision = {"hidden_size": 1280, "intermediate_size": tower_inner, "tokens_per_second": 2}
        vision["out_hidden_size"] = text["hidden_size"]
    rope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    config = {"model_type": kind, "vision_config": vision, "rope_scaling": rope} | text
    return Size(config, parameters, {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2})


def _qwen3_vl_moe(parameters: int, text: dict) -> Size:
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    text = text | {"rope_scaling": rope, "rope_theta": 5e6, "max_position_embeddings": 262144}
    vision = {"out_hidden_size": text["hidden_size"]}
    return Size({"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": vision}, parameters, _QWEN3_IMAGES)


def _qwen3_5(
    parameters: int, text: dict, value_heads: int, experts: tuple = (), tower: tuple | None = (27, 1152, 4304, 16)
) -> Size:
    """`parameters` leaves out the head that predicts several tokens. `experts` is their number, and a token's."""
    kind, tied = "qwen3_5", text["hidden_size"] < 4096 and not experts
    text = text | {"linear_num_value_heads": value_heads, "rope_theta": 1e7, "max_position_embeddings": 262144}
    if experts:
        kind, inner = "qwen3_5_moe", text.pop("intermediate_size")
        text |= {"moe_intermediate_size": inner, "shared_expert_intermediate_size": inner}
        text |= {"num_experts": experts[0], "num_experts_per_tok": experts[1]}
    if not tower:
        return Size(text | {"model_type": f"{kind}_text"}, parameters)
    vision = dict(zip(("depth", "hidden_size", "intermediate_size", "num_heads"), tower, strict=True))
    config = {"text_config": text, "vision_config": vision | {"out_hidden_size": text["hidden_size"]}}
    return Size(config | {"model_type": kind, "tie_word_embeddings": tied}, parameters, _QWEN3_IMAGES)


_SMALL = {"vocab_size": 151936, "tie_word_embeddings": True}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "head_dim": 128}
_QWEN3_06B = _decoder(1024, 3072, 28, 16, 8, model_type="qwen3", head_dim=128, rope_theta=1e6, **_SMALL)
_QWEN3_30B = _decoder(2048, 6144, 48, 32, 4, moe_intermediate_size=768, **_EXPERTS)
_QWEN3_235B = _decoder(4096, 12288, 94, 64, 4, moe_intermediate_size=1536, **_EXPERTS)
_LIGHTON = {
    "model_type": "mistral3",
    "architectures": ["LightOnOCRForConditionalGeneration"],
    "text_config": _QWEN3_06B | {"max_position_embeddings": 16384},
    "vision_config": {"model_type": "pixtral", "hidden_act": "silu", "patch_size": 14, "image_size": 1540},
}

SIZES = {
    "LightOnOCR-2-1B": Size(_LIGHTON, 1_005_647_872, {"size": {"longest_edge": 1540}, "patch_size": 14}),
    "Qwen2-VL-2B": _qwen2_vl(2_208_985_600, _decoder(1536, 8960, 28, 12, 2, **_SMALL)),
    "Qwen2-VL-7B": _qwen2_vl(8_291_375_616, _decoder(3584, 18944, 28, 28, 4)),
    "Qwen2-VL-72B": _qwen2_vl(73_405_560_320, _decoder(8192, 29568, 80, 64, 8)),
    "Qwen2.5-VL-3B": _qwen2_vl(3_754_622_976, _decoder(2048, 11008, 36, 16, 2, **_SMALL), 3420),
    "Qwen2.5-VL-7B": _qwen2_vl(8_292_166_656, _decoder(3584, 18944, 28, 28, 4), 3420),
    "Qwen2.5-VL-32B": _qwen2_vl(33_452_718_336, _decoder(5120, 27648, 64, 40, 8), 3456),
    "Qwen2.5-VL-72B": _qwen2_vl(73_410_777_344, _decoder(8192, 29568, 80, 64, 8), 3456),
    "Qwen3-VL-30B-A3B": _qwen3_vl_moe(31_070_754_032, _QWEN3_30B),
    "Qwen3-VL-235B-A22B": _qwen3_vl_moe(235_670_022_896, _QWEN3_235B),
    "Qwen3.5-0.8B": _qwen3_5(852_985_920, _decoder(1024, 3584, 24, 8, 2), 16, tower=(12, 768, 3072, 12)),
    "Qwen3.5-2B": _qwen3_5(2_213_241_664, _decoder(2048, 6144, 24, 8, 2), 16, tower=(24, 1024, 4096, 16)),
    "Qwen3.5-4B": _qwen3_5(4_539_265_536, _decoder(2560, 9216, 32, 16, 4), 32, tower=(24, 1024, 4096, 16)),
    "Qwen3.5-9B": _qwen3_5(9_409_813_744, _decoder(4096, 12288, 32, 16, 4), 32),
    "Qwen3.5-27B": _qwen3_5(27_356_728_560, _decoder(5120, 17408, 64, 24, 4), 48),
    "Qwen3.5-35B-A3B": _qwen3_5(35_107_181_936, _decoder(2048, 512, 40, 16, 2), 32, (256, 8)),
    "Qwen3.5-122B-A10B": _qwen3_5(122_562_817_776, _decoder(3072, 1024, 48, 32, 2), 64, (256, 8)),
    "Qwen3.5-397B-A17B": _qwen3_5(396_802_360_816, _decoder(4096, 1024, 60, 32, 2), 64, (512, 10)),
    "Qwen3.8-2.4T-A95B": _qwen3_5(2_419_804_697_984, _decoder(8192, 2048, 92, 64, 4), 128, (512, 10), tower=None),
    "Qwen2.5-0.5B": Size(_decoder(896, 4864, 24, 14, 2, model_type="qwen2", rope_theta=1e6, **_SMALL), 494_032_768),
    "Qwen3-0.6B": Size(_QWEN3_06B, 596_049_920),
    "Qwen3-30B-A3B": Size(_QWEN3_30B | {"model_type": "qwen3_moe", "rope_theta": 1e6}, 30_532_122_624),
}
