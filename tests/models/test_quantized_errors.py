"""A quantized checkpoint that cannot be served is refused, with the setting or the tensor that is at fault."""

import json
import shutil
from functools import cache

import pytest
import torch

from tests.support.fp8 import edited, save_fp8_method
from tests.support.quantized import save_quantized
from vlm import LLM, ConfigError
from vlm.config import EngineConfig
from vlm.kernels.cpu import choose_isa
from vlm.models.discovery import resolve_settings

DOWN = "model.layers.0.mlp.down_proj."
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}


@pytest.fixture(scope="module")
def stored(tiny_llama, tmp_path_factory):
    return cache(lambda format: save_quantized(tiny_llama, tmp_path_factory.mktemp("bad"), format, "0.mlp.down")[0])


def compressed(format=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def poked(value):
    def change(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("format", "leaf", "change", "cause"),
    [
        *(("w4a16 asymmetric", leaf, None, "") for leaf in ("weight_scale", "weight_zero_point")),
        ("w4a16 actorder", "weight_g_idx", None, ""),
        *(("awq", leaf, None, "") for leaf in ("qweight", "qzeros", "scales")),
        ("gptq desc_act", "g_idx", None, ""),
        ("nvfp4", "weight_global_scale", None, ""),
        ("modelopt", "weight_scale_2", None, ""),
        ("w8a8", "weight_scale", None, ""),
        ("w4a16", "weight_packed", lambda t: t[:, 1:], r"has shape \[96, 20\], but the config needs \[96, 21\]"),
        ("w4a16", "weight_packed", torch.Tensor.float, "is stored as F32, but must be I32"),
        ("w4a16", "weight_scale", lambda t: t[:, 1:], r"has shape \[96, 5\]"),
        ("w4a16", "weight_scale", poked(torch.inf), "holds a scale that is not finite"),
        ("w4a16", "weight_shape", poked(167), r"holds \[96, 167\], but the config needs \[96, 168\]"),
        ("w4a16 asymmetric", "weight_zero_point", lambda t: t[1:], "has shape"),
        ("w4a16 actorder", "weight_g_idx", poked(-1), "names a group outside 0 to 5"),
        ("awq", "scales", lambda t: t.T, r"has shape \[96, 6\], but the config needs \[6, 96\]"),
        ("awq", "scales", poked(torch.nan), "holds a scale that is not finite"),
        ("awq", "qzeros", torch.Tensor.half, "is stored as F16"),
        ("gptq", "qzeros", lambda t: t + 0x11111111, "holds a zero point off the centre"),
        ("gptq", "bias", lambda _: torch.ones(96), "is not zero"),
        ("gptq desc_act", "g_idx", poked(6), "names a group outside 0 to 5"),
        ("gptq desc_act", "g_idx", lambda t: t[1:], "has shape"),
        ("nvfp4", "weight_scale", lambda t: t.view(torch.uint8), "is stored as U8"),
        ("nvfp4", "weight_scale", poked(torch.nan), "holds a scale that is not finite"),
        ("nvfp4", "weight_global_scale", poked(0), "gives a scale that is not finite"),
        ("modelopt", "weight_scale_2", lambda _: torch.ones(96), "has shape"),
        ("w8a8", "weight_zero_point", lambda _: torch.ones(96, 1, dtype=torch.int8), "holds a zero point off"),
    ],
)
def test_a_bad_tensor_is_named(stored, tmp_path, format, leaf, change, cause):
    def edit(tensors):
        tensor = tensors.pop(DOWN + leaf, None)
        if change:
            tensors[DOWN + leaf] = change(tensor).contiguous()

    with pytest.raises(ConfigError, match=f"the tensor {DOWN}{leaf} {cause}" if change else f"no tensor {DOWN}{leaf}$"):
        LLM(edited(stored(format), tmp_path / "bad", edit))


@pytest.mark.parametrize(
    ("format", "config", "cause"),
    [
        ("awq", None, "qweight is in AWQ's or GPTQ's layout, but the config names neither"),
        ("awq", GPTQ, "qweight has shape"),
        ("gptq", AWQ, "qweight has shape"),
        ("gptq", GPTQ | {"group_size": 64}, r"scales has shape \[6, 96\], but the config needs \[3, 96\]"),
        ("gptq", GPTQ | {"checkpoint_format": "gptq_v2"}, "qzeros holds a zero point off the centre"),
        ("w4a16", compressed(group_size=64), "weight_scale has shape"),
        ("w4a16 asymmetric", compressed(), "weight_zero_point holds a zero point off the centre"),
        ("nvfp4", compressed(), "weight_packed is packed as fp4, but the config names no such scheme"),
        ("w8a8", None, "weight is stored as I8, but the config names no int8 scheme"),
    ],
)
def test_a_config_that_its_tensors_contradict(stored, tmp_path, format, config, cause):
    with pytest.raises(ConfigError, match=DOWN + cause):
        LLM(edited(stored(format), tmp_path / "bad", quantization_config=config))


def test_a_file_that_is_cut_short_names_the_tensor_that_it_ends_in(stored, tmp_path):
    file = edited(stored("awq"), tmp_path / "bad") / "model.safetensors"
    content = file.read_bytes()
    length = int.from_bytes(content[:8], "little")
    start, _ = json.loads(content[8 : 8 + length])[DOWN + "qweight"]["data_offsets"]
    file.write_bytes(content[: 8 + length + start + 100])
    with pytest.raises(ConfigError, match=f"cut short: it ends in the tensor {DOWN}qweight"):
        LLM(file.parent)


@pytest.fixture(scope="module")
def settings_of(tiny_llama, tmp_path_factory):
    """Reads a folder that has no weights."""
    folder = tmp_path_factory.mktemp("weightless") / "model"
    shutil.copytree(tiny_llama, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    plain = json.loads((folder / "config.json").read_text())

    def read(config, **options):
        (folder / "config.json").write_text(json.dumps(plain | {"quantization_config": config}))
        return resolve_settings(EngineConfig(model=str(folder), **options))

    return read


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes' is not supported; these are: .*awq"),
        ({"quant_method": "mxfp4"}, "'mxfp4' is not supported"),
        ({"bits": 4, "group_size": 64}, "has no quant_method"),
        ("awq", "must be an object"),
        (AWQ | {"version": "gemv"}, "AWQ with version 'gemv'"),
        (AWQ | {"format": "gemv_fast"}, "AWQ with version 'gemv_fast'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        *((GPTQ | {"bits": bits}, f"GPTQ with bits {bits} is not") for bits in (2, 3, 8)),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "GPTQ with bits 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "checkpoint_format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation'"),
        (GPTQ | {"group_size": -2}, "must be positive"),
        (GPTQ | {"group_size": "wide"}, "is not valid"),
        (compressed(num_bits=2), "int2 weights"),
        (compressed("pack-quantized", num_bits=8), "int8 weights in the format 'pack-quantized'"),
        (compressed("int-quantized", num_bits=8), "int8 weights and a scale for each 1 x 32"),
        (compressed("int-quantized", num_bits=8, symmetric=False), "asymmetric int8"),
        (compressed("marlin-24"), "'marlin-24'"),
        (compressed("mxfp4-pack-quantized", type="float"), "MXFP4"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "quant_algo 'MXFP8'"),
        ({"quant_algo": "MIXED_PRECISION"}, "is not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_schemes_are_refused_before_the_weights_are_needed(settings_of, config, cause):
    with pytest.raises(ConfigError, match=cause):
        settings_of(config)


@pytest.mark.parametrize(
    ("config", "agreeing"),
    [
        (AWQ, {"awq", "awq_marlin", "int4"}),
        (GPTQ, {"gptq", "gptq_marlin", "int4"}),
        (compressed(), {"compressed-tensors", "int4"}),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"modelopt", "modelopt_fp4", "int4"}),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, {"modelopt", "fp8"}),
        ({"quant_method": "fp8"}, {"fp8", "compressed-tensors"}),
        (None, {"int4", "int8", "fp8"}),
    ],
)
def test_the_option_must_agree_with_the_checkpoint(settings_of, config, agreeing):
    methods = "awq", "awq_marlin", "gptq", "gptq_marlin", "modelopt", "modelopt_fp4", "compressed-tensors"
    for asked in ("int4", "int8", "fp8", *methods):
        if asked in agreeing:
            assert settings_of(config, quantization=asked).rounding == (None if config else asked)
        else:
            with pytest.raises(ConfigError, match=f"quantization is {asked}, but .* is (already in|not quantized)"):
                settings_of(config, quantization=asked)


def held_bytes(folder, **options):
    with LLM(folder, **options) as llm:
        return llm._frontend.engine.engine.limits.weight_bytes[0]


@pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")
def test_int8_rounds_what_an_older_modelopt_checkpoint_left_wide(tiny_llama, tmp_path):
    source, _ = save_fp8_method(tiny_llama, tmp_path, lambda shape: shape, "weight_scale")
    folder = edited(source, tmp_path / "older", quantization_config=None)
    unnamed = held_bytes(folder, quantization="int8")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert unnamed == held_bytes(folder, quantization="int8") < held_bytes(folder)
    assert resolve_settings(EngineConfig(model=str(folder), quantization="fp8")).rounding == "fp8"


@pytest.mark.parametrize(
    ("file", "settings"),
    [("quantize_config.json", GPTQ), ("quantize_config.json", GPTQ | {"bits": 8}), ("quant_config.json", AWQ)],
)
def test_a_packers_file_that_is_left_beside_floats_does_not_count(tiny_llama, tmp_path, file, settings):
    folder = edited(tiny_llama, tmp_path / "merged")
    (folder / file).write_text(json.dumps(settings))
    for asked in (None, "int8", "int4"):
        assert resolve_settings(EngineConfig(model=str(folder), quantization=asked)).rounding == asked


def test_another_tools_file_does_not_hide_the_config(stored, tmp_path):
    folder = edited(stored("awq"), tmp_path / "model")
    (folder / "quant_config.json").write_text('{"calibration": "c4"}')
    assert resolve_settings(EngineConfig(model=str(folder))).quantization.method == "awq"


def test_weights_that_are_pruned_but_stored_dense_are_not_quantized(tiny_llama, tmp_path):
    folder = edited(tiny_llama, tmp_path / "model", compression_config={"sparsity_config": {"format": "dense"}})
    assert resolve_settings(EngineConfig(model=str(folder), quantization="int8")).rounding == "int8"
