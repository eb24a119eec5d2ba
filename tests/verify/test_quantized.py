"""`vlm verify` on 4-bit and int8 checkpoints, and on weights that are rounded to four bits as they load."""

import sys

import pytest

from tests.support import checkpoints
from tests.support.families import FAMILIES, full_only
from tests.support.fp8 import edited
from tests.support.quantized import DECODER, EVERYTHING, FORMATS, save_quantized
from tests.verify.test_faults import with_rows_moved
from vlm.cli import main
from vlm.kernels import formats

SMALL = "--max-image-edge", 100, "--limit-mm-per-prompt", "image=1"


def notes(report):
    return " ".join(report["notes"])


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        (format, dtype) if (format, dtype) in [("awq", "bfloat16")] else full_only(format, dtype)
        for format in FORMATS
        for dtype in ("float32", "bfloat16")
        if format != "fp8"
    ],
)
def test_a_published_format(verify, tiny_pixtral, tmp_path, format, dtype):
    # AWQ cannot hold this model's odd number of tokens.
    model, _ = save_quantized(tiny_pixtral, tmp_path, format, DECODER if format == "awq" else EVERYTHING)
    report = verify(model, "--dtype", dtype, *SMALL)
    assert report["first_difference"] is None
    by_library = "gptq" not in format
    assert ("as compressed-tensors" in notes(report), "Not checked" in notes(report)) == (by_library, not by_library)


@pytest.mark.parametrize("format", ["w4a16 actorder", full_only("awq"), full_only("modelopt"), full_only("w8a8")])
def test_a_fault_in_the_engines_reader_is_not_shared(verify, tiny_llama, tmp_path, monkeypatch, format):
    """The engine's own processes are out of reach, so the fault goes where the reference would meet it."""
    model, _ = save_quantized(tiny_llama, tmp_path, format)
    monkeypatch.setattr("vlm.checkpoint.dequantize.as_floats", lambda matrix: matrix.dequantize().flip(1))
    assert verify(model, "--kernels", "reference")["first_difference"] is None
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    report = verify(model, "--kernels", "reference")
    assert report["first_difference"] == "logits"
    assert "Not checked" in notes(report) and "pip install compressed-tensors" in notes(report)


@pytest.mark.families
def test_gptq_is_checked_against_a_dequantized_copy(verify, tiny_llama, tmp_path):
    model, dequantized = save_quantized(tiny_llama, tmp_path, "gptq desc_act")
    report = verify(model, "--reference", dequantized)
    assert report["first_difference"] is None and "Not checked" not in notes(report)
    assert verify(model, "--reference", tiny_llama)["first_difference"] == "logits"


@pytest.mark.parametrize(
    "flags", ["--kernels reference", full_only("--kernels reference -tp 3"), full_only("--dtype bfloat16 -tp 2")]
)
def test_int4(verify, tiny_idefics3, flags):
    assert verify(tiny_idefics3, "--quantization", "int4", *SMALL, *flags.split())["first_difference"] is None


@pytest.mark.families
@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {"mlp_bias": True}), ("phi3", {"pad_token_id": 0}), ("mixtral", {})], ids=str
)
def test_int4_of_weights_in_bfloat16(verify, tmp_path, kind, settings):
    def narrow(tensors):
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})

    model = edited(checkpoints.save_text_model(tmp_path / "wide", kind, **settings), tmp_path / "narrow", narrow)
    flags = "--quantization", "int4", "--kernels", "reference", "--dtype", "float32"
    assert verify(model, *flags)["first_difference"] is None


@pytest.mark.families
@pytest.mark.parametrize("family", FAMILIES)
def test_int4_rounds_the_same_matrices_on_both_sides(verify, tmp_path, family):
    flags = "--quantization", "int4", "--kernels", "reference", "-tp", 2, "--limit-mm-per-prompt", "video=0,image=1"
    assert verify(FAMILIES[family](tmp_path), *flags)["first_difference"] is None


def test_int4_does_not_hide_a_fault(verify, tiny_llama, tmp_path):
    flags = "--quantization", "int4", "--dtype", "bfloat16"
    assert verify(tiny_llama, *flags)["first_difference"] is None
    copy = with_rows_moved(tiny_llama, tmp_path, "layers.1.self_attn.v_proj.weight")
    assert verify(tiny_llama, "--reference", copy, *flags)["first_difference"] == "logits"


def test_a_fault_in_the_rounding_that_both_sides_share(tiny_llama, monkeypatch, capsys):
    search = formats._search_scales
    monkeypatch.setattr(formats, "_search_scales", lambda floats, *rest: search(floats.flip(0), *rest))
    assert main(["verify", tiny_llama, "--quantization", "int4", "--kernels", "reference"]) == 1
    assert "rounding to four bits changes model." in capsys.readouterr().err
