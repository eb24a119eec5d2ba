"""The ways in which checkpoints store experts, against transformers."""

import pytest
import torch

from tests.support import fp8, qwen
from tests.support.families import full_only
from tests.support.oracle import Oracle
from tests.support.same import traced
from vlm import LLM, ConfigError
from vlm.cli import main

CHAT = [{"role": "user", "content": [{"type": "text", "text": "Describe the weather in this picture."}]}]
BLOCK = [16, 32]


def check(folder, reference, **options):
    with LLM(folder, **options) as llm:
        Oracle(reference).check(llm.chat(CHAT, traced(6))[0], CHAT)


def stacks(tensors):
    return [name for name in tensors if ".experts." in name]


def test_either_orientation_where_one_tensor_is_square(tmp_path):
    """transformers judges each tensor alone, so it can read only the first."""
    usual = qwen.save_qwen3_vl_moe(tmp_path / "usual", transposed=False, moe_intermediate_size=48)

    def transpose(tensors):
        tensors |= {name: tensors[name].mT.contiguous() for name in stacks(tensors)}

    check(usual, usual)
    check(fp8.edited(usual, tmp_path / "transposed", transpose), usual)


@pytest.mark.parametrize("ranks", [1, full_only(2)])
def test_stacked_fp8_with_a_scale_for_each_block(saved, tmp_path, ranks):
    wide = {}

    def quantize(tensors):
        for name in stacks(tensors):  # which are transposed, and so are their scales
            parts = zip(*(fp8.quantized(matrix.T, BLOCK) for matrix in tensors[name]), strict=True)
            tensors[name], tensors[f"{name}_scale_inv"], wide[name] = (torch.stack(p).mT.contiguous() for p in parts)

    method = {"quant_method": "fp8", "weight_block_size": BLOCK}
    stored = fp8.edited(saved("qwen3_vl_moe"), tmp_path / "fp8", quantize, quantization_config=method)
    check(
        stored,
        fp8.edited(saved("qwen3_vl_moe"), tmp_path / "wide", lambda t: t.update(wide)),
        tensor_parallel_size=ranks,
    )
    if ranks > 1:
        assert main(["verify", str(stored)]) == 0


def test_a_stack_with_too_few_experts_is_named(saved, tmp_path):
    def drop_one(tensors):
        tensors[stacks(tensors)[0]] = tensors[stacks(tensors)[0]][1:]

    with pytest.raises(ConfigError, match=r"experts\.gate_up_proj and down_proj have shapes .* needs \[12, 80, 96\]"):
        LLM(fp8.edited(saved("qwen3_vl_moe"), tmp_path / "model", drop_one))


@pytest.mark.parametrize(
    ("change", "named"), [({"norm_topk_prob": False}, "norm_topk_prob"), ({"num_experts_per_tok": 13}, "12 experts")]
)
def test_refusals(saved, tmp_path, change, named):
    with pytest.raises(ConfigError, match=named):
        LLM(fp8.edited(saved("qwen3_moe"), tmp_path / "model", **change))
