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
    surplus: int = 0  # what the engine holds beyond `parameters`, or leaves out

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


def _qwen3_vl(parameters: int, text: dict) -> Size:
    kind = "qwen3_vl_moe" if "num_experts" in text else "qwen3_vl"
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    text = text | {"rope_scaling": rope, "rope_theta": 5e6, "max_position_embeddings": 262144}
    vision = {"out_hidden_size": text["hidden_size"]}
    return Size({"model_type": kind, "text_config": text, "vision_config": vision}, parameters, _QWEN3_IMAGES)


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


def _gemma3(parameters: int, text: dict) -> Size:
    text = text | {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    vision |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    return Size(config, parameters, {"size": {"height": 896, "width": 896}})


def _gemma4(parameters: int, text: dict, vision: dict, kind: str = "gemma4") -> Size:
    """`parameters` leaves out those for audio."""
    config = {"model_type": kind, "text_config": text | {"final_logit_softcapping": 30.0}, "vision_config": vision}
    # Keys that are values too are held twice, and the tower's positions only as far as an image can reach.
    doubled = text["num_hidden_layers"] // 6 * text.get("num_global_key_value_heads", 0) * 512 * text["hidden_size"]
    unreached = 2 * (10240 - 3360) * vision.get("hidden_size", 0)
    return Size(config, parameters, {"max_soft_tokens": 280}, doubled - unreached)


_GEMMA3_TEXT = {"model_type": "gemma3_text", "vocab_size": 262144, "sliding_window": 512}
_GEMMA3_TEXT |= {"max_position_embeddings": 32768}
_E2B = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_E2B |= {"layer_types": 7 * [*4 * ["sliding_attention"], "full_attention"]}
_GEMMA4_LARGE = {"attention_k_eq_v": True, "use_bidirectional_attention": "vision", "sliding_window": 1024}
_GEMMA4_LARGE |= {"max_position_embeddings": 262144, "hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA4_12B = _decoder(3840, 15360, 48, 16, 8, num_global_key_value_heads=1, **_GEMMA4_LARGE)
_GEMMA4_26B = _decoder(2816, 2112, 30, 16, 8, num_global_key_value_heads=2, **_GEMMA4_LARGE, **_GEMMA4_EXPERTS)
_GEMMA4_31B = _decoder(5376, 21504, 60, 32, 16, num_global_key_value_heads=4, **_GEMMA4_LARGE)
_CLIPPED_TOWER = {"hidden_size": 768, "use_clipped_linears": True}
_GEMMA4_TOWER = _decoder(1152, 4304, 27, 16, 16, head_dim=72, standardize=True)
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
    "gemma-3-270m": Size(_decoder(640, 2048, 18, 4, 1, **_GEMMA3_TEXT), 268_098_176),
    "gemma-3-1b": Size(_decoder(1152, 6912, 26, 4, 1, **_GEMMA3_TEXT), 999_885_952),
    "gemma-3-4b": _gemma3(4_300_079_472, _decoder(2560, 10240, 34, 8, 4)),
    "gemma-3-12b": _gemma3(12_187_325_040, _decoder(3840, 15360, 48, 16, 8)),
    "gemma-3-27b": _gemma3(27_432_406_640, _decoder(5376, 21504, 62, 32, 16, head_dim=128, query_pre_attn_scalar=168)),
    "gemma-4-E2B": _gemma4(4_797_114_083, _decoder(1536, 6144, 35, 8, 1, **_E2B), _CLIPPED_TOWER),
    "gemma-4-E4B": _gemma4(7_632_344_554, _decoder(2560, 10240, 42, 8, 2, num_kv_shared_layers=18), _CLIPPED_TOWER),
    "gemma-4-12B": _gemma4(11_957_272_624, _GEMMA4_12B, {}, "gemma4_unified"),
    "gemma-4-26B-A4B": _gemma4(25_805_936_206, _GEMMA4_26B, _GEMMA4_TOWER),
    "gemma-4-31B": _gemma4(31_273_088_876, _GEMMA4_31B, _GEMMA4_TOWER),
    "LightOnOCR-2-1B": Size(_LIGHTON, 1_005_647_872, {"size": {"longest_edge": 1540}, "patch_size": 14}),
    "Qwen2-VL-2B": _qwen2_vl(2_208_985_600, _decoder(1536, 8960, 28, 12, 2, **_SMALL)),
    "Qwen2-VL-7B": _qwen2_vl(8_291_375_616, _decoder(3584, 18944, 28, 28, 4)),
    "Qwen2-VL-72B": _qwen2_vl(73_405_560_320, _decoder(8192, 29568, 80, 64, 8)),
    "Qwen2.5-VL-3B": _qwen2_vl(3_754_622_976, _decoder(2048, 11008, 36, 16, 2, **_SMALL), 3420),
    "Qwen2.5-VL-7B": _qwen2_vl(8_292_166_656, _decoder(3584, 18944, 28, 28, 4), 3420),
    "Qwen2.5-VL-32B": _qwen2_vl(33_452_718_336, _decoder(5120, 27648, 64, 40, 8), 3456),
    "Qwen2.5-VL-72B": _qwen2_vl(73_410_777_344, _decoder(8192, 29568, 80, 64, 8), 3456),
    "Qwen3-VL-8B": _qwen3_vl(8_767_123_696, _decoder(4096, 12288, 36, 32, 8)),
    "Qwen3-VL-30B-A3B": _qwen3_vl(31_070_754_032, _QWEN3_30B),
    "Qwen3-VL-235B-A22B": _qwen3_vl(235_670_022_896, _QWEN3_235B),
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
