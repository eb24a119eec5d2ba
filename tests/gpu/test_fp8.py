"""FP8 inputs that a norm or a gate rounds itself, and what is handed to `torch._scaled_mm`."""

import pytest
import torch
from triton.runtime.jit import KernelInterface

from tests.support.matrices import (
    FP8_SUM_TOLERANCE,
    NARROW_DTYPES,
    TOLERANCES,
    assert_near,
    random_matrix,
    rounded_by_token,
    triton_kernels,
)
from vlm.kernels import FP8, Experts, QuantizedMatrix
from vlm.kernels.triton import experts, scaled_mm
from vlm.kernels.triton.epilogue import epilogue, epilogue_to_fp8
from vlm.kernels.triton.fp8 import quantize_per_token
from vlm.kernels.triton.linear import matmul

DTYPE = NARROW_DTYPES[-1]  # on a GPU, the one that cuBLAS takes


@pytest.fixture
def kernels(device):
    kernels = triton_kernels(device, DTYPE)
    if not kernels.fp8_activations:
        pytest.skip("this GPU has no FP8")
    return kernels


@pytest.fixture
def launched(monkeypatch):
    names, launcher = [], KernelInterface.__getitem__
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda k, grid: names.append(k.fn.__name__) or launcher(k, grid)
    )
    return names


def fp8_weight(kernels, rows, columns, gated=False):
    return kernels.pack(random_matrix("fp8", rows, columns, DTYPE), gated=gated)


def in_blocks(rows, columns):
    scales = (0.5 + torch.rand(rows // 128, columns // 128)).repeat_interleave(128, 0) * columns**-0.5
    return QuantizedMatrix("fp8", torch.randn(rows, columns).to(FP8), scales, 128)


@pytest.mark.parametrize(("rows", "added", "centred"), [(3, False, True), (70, True, False)])
def test_a_norm_rounds_as_a_pass_of_its_own_would(kernels, launched, rows, added, centred):
    weight, (x, update) = fp8_weight(kernels, 32, 48), torch.randn(2, rows, 48).to(kernels.device, DTYPE)
    scale, shift = torch.randn(2, 48).to(x)
    total, normed = kernels.norm_for(
        weight, x, update.clone() if added else None, scale, shift if centred else None, 1e-5
    )
    actual = kernels.linear(normed, weight)
    assert "_quantize_per_token" not in launched
    assert torch.equal(total, x + update if added else x)
    assert_near(normed, kernels.norm(total, scale, shift if centred else None, 1e-5).float().cpu(), TOLERANCES[DTYPE])
    assert torch.equal(actual, kernels.linear(normed.clone(), weight))
    assert "_quantize_per_token" in launched


@pytest.mark.parametrize(
    ("rows", "width", "gated", "passes"),
    [(70, 32, True, 1), (70, 32, False, 1), (2, 2048, True, 1), (2, 32, True, 2)],
    ids=["cuBLAS", "no gate", "split", "gated in the product"],
)
def test_a_gate_rounds_as_a_pass_of_its_own_would(kernels, launched, rows, width, gated, passes):
    up, down = fp8_weight(kernels, 48 * (1 + gated), width, gated), fp8_weight(kernels, 16, 48)
    x = torch.randn(rows, width).to(kernels.device, DTYPE)
    actual = kernels.mlp(x, up, down, "silu")
    assert launched.count("_quantize_per_token") == passes  # one is for `x`
    assert torch.equal(actual, kernels.linear(kernels.linear(x, up, activation="silu"), down))


@pytest.mark.parametrize(("width", "passes"), [(2048, 1), (32, 2)], ids=["split", "gated in the product"])
def test_the_gate_of_experts_rounds_as_a_pass_of_its_own_would(kernels, launched, monkeypatch, width, passes):
    ups = [fp8_weight(kernels, 96, width, gated=True) for _ in range(3)]
    downs = [fp8_weight(kernels, width, 48) for _ in range(3)]
    x, scores = (torch.randn(2, columns).to(kernels.device, DTYPE) for columns in (width, 3))
    inputs = x, scores, Experts(ups, downs), 2, "silu", None
    actual = kernels.experts(*inputs)
    assert launched.count("_quantize_per_token") == passes  # one is for `x`

    def unfused(target, x, up, activation, routes, table):
        return matmul(target, x, up, True, activation, routes=routes, table=table)

    monkeypatch.setattr(experts, "matmul_to_fp8", unfused)
    assert torch.equal(actual, kernels.experts(*inputs))
    assert launched.count("_quantize_per_token") == passes + 2


def test_a_gated_row_wider_than_a_block_is_rounded_by_its_largest(kernels):
    width = 17000
    parts, reader = torch.randn(1, 2, 2 * width).to(kernels.device, DTYPE), fp8_weight(kernels, 1, width)
    parts[0, 0, [5, width + 5]] = parts[0, 1, [width - 1, -1]] = 9
    actual = epilogue_to_fp8(kernels.target, parts, DTYPE, "silu", True, reader)
    expected = quantize_per_token(kernels.target, epilogue(kernels.target, parts, DTYPE, "silu", True))
    assert torch.equal(actual.codes[:2], expected.codes[:2]) and torch.equal(actual.scales, expected.scales)


@pytest.mark.parametrize("setting", ["", "1"])
def test_fast_accumulation_is_an_option(kernels, monkeypatch, setting):
    asked, multiply = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: asked.append(k["use_fast_accum"]) or multiply(*a, **k))
    monkeypatch.setenv("VLM_FP8_FAST_ACCUMULATION", setting)
    kernels, matrix = triton_kernels(kernels.device, DTYPE), random_matrix("fp8", 32, 64, DTYPE)
    x = torch.randn(70, 64).to(DTYPE)
    actual = kernels.linear(x.to(kernels.device), kernels.pack(matrix))
    assert asked == [bool(setting)]
    assert_near(actual, rounded_by_token(x) @ matrix.dequantize().T, TOLERANCES[DTYPE])


def block_scaled_mm(a, b, scale_a, scale_b, *, out_dtype):
    """Stands in for cuBLAS on a CPU, and asks what PyTorch's ScaledBlas.cpp does of 1x128 by 128x128 scaling."""
    (rows, inner), columns = a.shape, b.shape[1]
    assert a.dtype == b.dtype == FP8 and (a.stride(), b.stride()) == ((inner, 1), (1, inner))
    assert rows % 4 == 0  # cuBLAS's own condition
    assert (scale_a.shape, scale_a.stride()) == ((rows, inner // 128), (1, rows))
    assert (scale_b.shape, scale_b.stride()) == ((inner // 128, columns // 128), (1, inner // 128))
    wide_a, wide_b = scale_a.repeat_interleave(128, 1), scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * wide_a) @ (b.float() * wide_b)).to(out_dtype)


@pytest.fixture
def takes_blocks(kernels, monkeypatch):
    if kernels.device.type == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", block_scaled_mm)
        monkeypatch.setattr(scaled_mm, "takes_block_scales", lambda _, device: scaled_mm.gives_block_products(device))
    elif not scaled_mm.takes_block_scales(kernels.target, kernels.device):
        pytest.skip("block scales need Hopper and cuBLAS 12.9")


def test_block_scales_go_to_cublas(kernels, takes_blocks, launched):
    matrix, x = in_blocks(256, 512), (torch.randn(67, 512) * (0.5 + torch.rand(67, 1))).to(DTYPE)
    actual = kernels.linear(x.to(kernels.device), kernels.pack(matrix))
    assert launched == ["_quantize_per_token"]
    assert_near(actual, rounded_by_token(x) @ matrix.dequantize().T, max(TOLERANCES[DTYPE], FP8_SUM_TOLERANCE))


def test_other_blocks_stay_with_triton(kernels, takes_blocks):
    by_row = in_blocks(128, 512)
    by_row.scales[5] *= 2
    weights = (
        kernels.pack(by_row),
        kernels.pack(in_blocks(128, 384)),
        kernels.pack(in_blocks(128, 512), torch.ones(128)),
    )
    assert [weight.block_scales for weight in weights] == [None] * 3


def test_a_wrong_block_product_is_noticed(monkeypatch):
    def with_one_scale(a, b, scale_a, scale_b, **options):
        return block_scaled_mm(a, b, scale_a, torch.ones_like(scale_b), **options)

    monkeypatch.setattr(torch, "_scaled_mm", with_one_scale)
    assert not scaled_mm.gives_block_products(torch.device("cpu"))
