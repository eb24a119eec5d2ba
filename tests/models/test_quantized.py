"""Published 4-bit and int8 checkpoints, against transformers on the weights that the format's library reads."""

import json
import logging
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints, fp8, qwen
from tests.support.families import FAMILIES, full_only, takes_images
from tests.support.fp8 import edited
from tests.support.mistral import save_mistral_layout
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.quantized import DECODER, EVERYTHING, FORMATS, quantize, save_quantized
from tests.support.same import assert_same, traced
from vlm import LLM
from vlm.checkpoint.dequantize import dequantized_tensors
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import forecast
from vlm.kernels.cpu import choose_isa
from vlm.models.discovery import resolve_settings

TEXT = [{"role": "user", "content": "Describe the weather in this picture."}]
IMAGES = [user("Compare ", noise(33, 120, 1), noise(50, 40))]
FOUR_BIT = [format for format in FORMATS if format not in ("w8a8", "fp8")]
native = pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")


def reply(folder, chat=TEXT, **options):
    with LLM(str(folder), **options) as llm:
        return llm.chat(chat, traced(6))[0]


def exact(format):
    """The native kernels round the inputs of int8 products, as W8A8 is meant to be run."""
    return {"kernels": "reference"} if format == "w8a8" else {}


def held_bytes(folder, **options):
    with LLM(str(folder), device="cpu", **options) as llm:
        return llm._frontend.engine.engine.limits.weight_bytes


def planned_bytes(folder, **options):
    ranks = forecast(EngineConfig(model=str(folder), device="cpu", **options)).capacity.ranks
    return [rank.weight_bytes for rank in ranks]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """With heads of 12, three ranks cut q, k, v and o inside packed words, and o and down inside groups."""
    source = checkpoints.save_text_model(tmp_path_factory.mktemp("awkward"), "qwen2", 5, 1, head_dim=12, hidden_size=80)

    @cache
    def saved(format):
        folder, wide = save_quantized(source, tmp_path_factory.mktemp("quantized"), format, EVERYTHING)
        return folder, Oracle(wide)

    return saved


@pytest.mark.parametrize("format", [*FOUR_BIT, "w8a8"])
def test_one_rank(awkward, format, caplog):
    folder, oracle = awkward(format)
    with caplog.at_level(logging.WARNING, "vlm"):
        oracle.check(reply(folder, **exact(format)), TEXT)
    assert "held as floats" not in caplog.text


_DEFAULT_TP = ("w4a16 asymmetric", "awq", "gptq desc_act", "nvfp4")


@pytest.mark.slow
@pytest.mark.parametrize("format", [f if f in _DEFAULT_TP else full_only(f) for f in (*FOUR_BIT, "w8a8")])
def test_three_ranks(awkward, format):
    folder, oracle = awkward(format)
    oracle.check(reply(folder, tensor_parallel_size=3, **exact(format)), TEXT)


def test_the_tolerance_tells_one_rounding_from_another(awkward):
    with pytest.raises(AssertionError, match="token"):
        awkward("w4a16")[1].check(reply(awkward("w4a16 actorder")[0]), TEXT)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("awq", "float16"), ("gptq desc_act", "bfloat16"), ("nvfp4", "bfloat16"), ("w8a8", "bfloat16")],
)
def test_in_sixteen_bits(awkward, format, dtype):
    """Inputs are rounded to 8 bits, which is bfloat16's precision."""
    folder, oracle = awkward(format)
    oracle.check(reply(folder, dtype=dtype), TEXT, "bfloat16")


@pytest.mark.parametrize(
    ("format", "modules", "options"),
    [
        ("awq", DECODER, {}),
        ("w4a16 actorder", EVERYTHING, {}),
        full_only("nvfp4", EVERYTHING, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
    ],
    ids=["wide tower", "quantized tower", "four ranks"],
)
def test_towers(tiny_idefics3, tmp_path, format, modules, options):
    folder, wide = save_quantized(tiny_idefics3, tmp_path, format, modules)
    Oracle(wide).check(reply(folder, IMAGES, **options), IMAGES)


@pytest.mark.slow
@pytest.mark.families
def test_a_rank_may_own_no_columns(tmp_path):
    source = checkpoints.save_idefics3(tmp_path / "source", tower_heads=2, query_heads=3, kv_heads=1)
    for format in ("awq", "gptq desc_act", "nvfp4"):
        folder, wide = save_quantized(source, tmp_path / format, format, EVERYTHING)
        Oracle(wide).check(reply(folder, IMAGES, tensor_parallel_size=3), IMAGES)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return qwen.save_qwen3_vl_moe(tmp_path_factory.mktemp("experts"), transposed=False)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("qwen3_5_moe_text", "gptq desc_act"),
        *(full_only(family, format) for family in FAMILIES for format in ("w4a16 asymmetric", "modelopt")),
    ],
)
def test_families(saved, experts, tmp_path, family, format, caplog):
    folder, wide = save_quantized(experts if family == "qwen3_vl_moe" else saved(family), tmp_path, format, EVERYTHING)
    chat = IMAGES if takes_images(folder) else TEXT
    Oracle(wide).check(reply(folder, chat), chat)
    assert "held as floats" not in caplog.text


def stack_as_compressed_tensors(folder, fuse):
    from compressed_tensors.entrypoints.convert.converters import MoEExpertPacker

    packer = MoEExpertPacker.from_pretrained(folder, fuse_gate_up=fuse)
    return packer.process(load_file(Path(folder) / "model.safetensors"))


def stack_as_modelopt(folder, transposed):
    tensors = {}
    for name, tensor in load_file(Path(folder) / "model.safetensors").items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(\w+)", name)):
            tensors[name] = tensor
            continue
        stack = f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj_{found[4]}".removesuffix("_weight")
        tensors.setdefault(stack, {}).setdefault(int(found[2]), {})[found[3]] = torch.atleast_1d(tensor)
    for name, parts in tensors.items():
        if isinstance(parts, dict):
            stack = torch.stack([torch.cat([own[key] for key in sorted(own)]) for _, own in sorted(parts.items())])
            tensors[name] = stack.mT.contiguous() if transposed and stack.dim() == 3 else stack
    return tensors


@pytest.mark.parametrize(
    ("format", "stack", "choice"),
    [
        ("w4a16 asymmetric", stack_as_compressed_tensors, True),
        ("modelopt", stack_as_modelopt, False),
        full_only("nvfp4", stack_as_compressed_tensors, True),
        full_only("w4a16", stack_as_compressed_tensors, False),
        full_only("w8a8", stack_as_compressed_tensors, True),
        full_only("modelopt", stack_as_modelopt, True),
    ],
)
def test_stacked_experts(experts, tmp_path, format, stack, choice):
    folder, wide = save_quantized(experts, tmp_path, format)
    save_file(stack(folder, choice), Path(folder) / "model.safetensors")
    Oracle(wide).check(reply(folder, IMAGES, **exact(format)), IMAGES)
    expected = load_file(Path(wide) / "model.safetensors")
    torch.testing.assert_close(
        dequantized_tensors(resolve_settings(EngineConfig(model=folder)), torch.float32), expected
    )


@pytest.mark.parametrize("format", ["fp8", "w4a16 asymmetric", full_only("nvfp4")])
def test_mistrals_layout(tiny_llama, tmp_path, format):
    """Queries and keys are stored in another order of rows, which their scales and zero points must follow."""
    folder = save_mistral_layout(Oracle(tiny_llama).model, tiny_llama, tmp_path / "quantized")
    packed, wide, config = quantize(load_file(folder / "consolidated.safetensors"), format, r"\.w\w$")
    copy = shutil.copytree(folder, tmp_path / "dequantized")
    save_file(wide, copy / "consolidated.safetensors")
    save_file(packed, folder / "consolidated.safetensors")
    params = json.loads((folder / "params.json").read_text()) | {"quantization": config}
    (folder / "params.json").write_text(json.dumps(params))
    assert_same(reply(folder), reply(copy))


def test_a_model_that_compressed_tensors_saves_whole(tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    source = checkpoints.save_text_model(tmp_path / "source", hidden_size=128, intermediate_size=256)
    oracle, folder = Oracle(source), shutil.copytree(source, tmp_path / "quantized")
    model = oracle.model
    apply_quantization_config(model, QuantizationConfig(config_groups={"W4A16_ASYM": ["Linear"]}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.unflatten(1, (-1, 128))
            found = calculate_qparams(groups.amin(2), groups.amax(2), module.quantization_scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = found
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert "model.layers.0.mlp.up_proj.weight_packed" in load_file(folder / "model.safetensors")
    compressor.decompress_model(model)
    oracle.check(reply(folder, quantization="compressed-tensors"), TEXT)


@pytest.mark.parametrize(
    ("format", "file", "settings", "flag"),
    [
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}, "awq"),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}, "gptq_marlin"),
        ("modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "modelopt_fp4"),
    ],
)
def test_settings_in_a_file_of_their_own(awkward, tmp_path, format, file, settings, flag):
    source, oracle = awkward(format)
    folder = edited(source, tmp_path / "model", quantization_config=None)
    (folder / file).write_text(json.dumps(settings, indent=2), "utf-8-sig", newline="\r\n")
    oracle.check(reply(folder, quantization=flag), TEXT)


def test_modelopts_mixed_precision(tiny_llama, tmp_path):
    """NVFP4 in the MLPs and FP8 in attention."""
    tensors, layers = load_file(Path(tiny_llama) / "model.safetensors"), {}
    packed, wide, _ = quantize(tensors, "modelopt", r"\.mlp\.")
    for name in [name for name in tensors if ".self_attn." in name]:
        packed[name], scale, wide[name] = fp8.quantized(tensors[name], tensors[name].shape)
        packed[f"{name}_scale"], layers[name.removesuffix(".weight")] = scale.view(()), {"quant_algo": "FP8"}
    layers |= {f"model.layers.{index}.mlp": {"quant_algo": "NVFP4", "group_size": 16} for index in range(3)}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    folder = edited(tiny_llama, tmp_path / "mixed", lambda each: each.update(packed), quantization_config=config)
    Oracle(edited(tiny_llama, tmp_path / "wide", lambda each: each.update(wide))).check(reply(folder), TEXT)
    assert planned_bytes(folder, load_format="dummy") == planned_bytes(folder)


@pytest.mark.slow
@pytest.mark.families
@pytest.mark.parametrize("kernels", ["native", "triton"])
def test_each_expert_has_its_own_order_and_some_are_left_wide(saved, tmp_path, kernels):
    folder, wide = save_quantized(saved("qwen3_moe"), tmp_path, "gptq desc_act", r"experts\.[^1]")
    Oracle(wide).check(reply(folder, kernels=kernels, tensor_parallel_size=2 if kernels == "native" else 1), TEXT)


def test_a_header_that_leaves_the_tensors_unaligned(awkward, tmp_path):
    source, oracle = awkward("awq")
    file = edited(source, tmp_path / "model") / "model.safetensors"
    content = file.read_bytes()
    length = int.from_bytes(content[:8], "little")
    file.write_bytes((length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" " + content[8 + length :])
    oracle.check(reply(file.parent), TEXT)


def test_autogptqs_zero_biases_and_missing_index(awkward, tmp_path):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(".g_idx")]:
            del tensors[name]
            tensors.setdefault(name.replace("g_idx", "bias"), torch.zeros(tensors[name[:-5] + "scales"].shape[1]))

    source, oracle = awkward("gptq")
    oracle.check(reply(edited(source, tmp_path / "model", change)), TEXT)


def test_fused_parts_in_different_formats_are_widened_with_a_warning(tiny_llama, tmp_path, caplog):
    folder, wide = save_quantized(tiny_llama, tmp_path, "awq", r"\.[qk]_proj$")
    Oracle(wide).check(reply(folder), TEXT)
    assert caplog.text.count("self_attn.v_proj are not quantized alike") == 1


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """These sizes need no padding."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 384, "num_hidden_layers": 2, "head_dim": 32}
    return checkpoints.save_text_model(tmp_path_factory.mktemp("roomy"), dtype=torch.float16, **sizes)


@native
@pytest.mark.parametrize("format", ["awq", "gptq desc_act", "nvfp4", "w8a8", full_only("w4a16"), full_only("modelopt")])
def test_weights_stay_packed_and_are_planned_and_made_up_at_that_size(roomy, tmp_path, format):
    folder, _ = save_quantized(roomy, tmp_path, format)
    [held] = held_bytes(folder)
    assert held < 1.1 * (Path(folder) / "model.safetensors").stat().st_size
    assert planned_bytes(folder) == [held]
    (Path(folder) / "model.safetensors").unlink()
    assert planned_bytes(folder) == [held]
    assert held_bytes(folder, load_format="dummy") == [held]


@native
@pytest.mark.slow
@pytest.mark.families
def test_the_plan_allows_for_groups_that_ranks_have_scattered(roomy, tmp_path):
    folder, _ = save_quantized(roomy, tmp_path, "gptq desc_act")
    held = held_bytes(folder, tensor_parallel_size=2)
    assert planned_bytes(folder, tensor_parallel_size=2) == pytest.approx(held, rel=0.03)


@native
def test_a_config_alone_leaves_wide_what_it_ignores(roomy, tmp_path):
    folder, _ = save_quantized(roomy, tmp_path, "w4a16", r"layers\.1\.mlp")
    from_headers = planned_bytes(folder)
    (Path(folder) / "model.safetensors").unlink()
    assert planned_bytes(folder) == from_headers
