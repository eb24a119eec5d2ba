import itertools

import pytest
import torch

from tests.support.matrices import (
    FOUR_BIT_FORMS,
    FP8_SUM_TOLERANCE,
    NARROW_DTYPES,
    TOLERANCES,
    assert_near,
    random_matrix,
    reference_kernels,
    rounded_by_token,
    triton_kernels,
)
from vlm.errors import ConfigError

PATHS = [
    ("H100", "float"),
    ("H100", "int8"),
    ("H100", "fp8"),
    ("H100", "cut blocks"),
    ("A100", "fp8"),
    ("A100", "cut blocks"),
]
EVERYTHING = {"gated": True, "bias": True, "activation": "silu", "residual": True}


def check(kernels, form, shape, gated=False, bias=False, activation=None, residual=False):
    (rows, outputs, inputs), dtype, device, reference = shape, kernels.dtype, kernels.device, reference_kernels()
    matrix = random_matrix(form, outputs * (1 + gated), inputs, dtype)
    biases = torch.randn(outputs * (1 + gated)).to(dtype) if bias else None
    x, added = (torch.randn(rows, inputs) * (0.5 + torch.rand(rows, 1))).to(dtype), torch.randn(rows, outputs).to(dtype)
    x[1:2] = 0
    rounds = kernels.fp8_activations and form != "float" and matrix.format == "fp8" and x.numel()
    expected = reference.linear(
        rounded_by_token(x) if rounds else x.float(),
        reference.pack(matrix, biases, gated=gated),
        activation=activation,
        residual=added.float() if residual else None,
    )
    weight, given = kernels.pack(matrix, biases, gated=gated), added.to(device, copy=True)
    actual = kernels.linear(x.to(device), weight, activation=activation, residual=given if residual else None)
    assert actual.dtype == dtype
    assert form in FOUR_BIT_FORMS or weight.data.itemsize == (dtype.itemsize if form == "float" else 1)
    assert torch.equal(given.cpu(), added)
    assert_near(actual, expected, max(TOLERANCES[dtype], FP8_SUM_TOLERANCE if rounds and given.is_cuda else 0))


@pytest.mark.parametrize(("like", "form"), PATHS)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(torch.float32, (3, 37, 50)), *itertools.product(NARROW_DTYPES, [(70, 48, 96), (131, 70, 45)])],
    ids=str,
)
def test_every_form_of_weight(device, like, form, dtype, shape):
    check(triton_kernels(device, dtype, like), form, shape, **EVERYTHING)


@pytest.mark.parametrize("form", ["float", "fp8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"residual": True},
        {"bias": True, "residual": True},
        *({"activation": name} for name in ("gelu", "gelu_tanh", "quick_gelu")),
    ],
    ids=str,
)
def test_each_epilogue(device, form, options):
    check(triton_kernels(device, torch.float32), form, (17, 70, 32), **options)


@pytest.mark.parametrize(("like", "form"), [*PATHS[1:], ("H100", "odd blocks"), ("A100", "blocks")])
@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
def test_few_rows_split_the_inner_dimension(device, like, form, dtype, monkeypatch):
    from vlm.kernels.triton import linear

    epilogue, splits = linear.epilogue, []
    monkeypatch.setattr(linear, "epilogue", lambda *given: splits.append(len(given[1])) or epilogue(*given))
    check(triton_kernels(device, dtype, like), form, (2, 19, 400 if form == "odd blocks" else 2064), **EVERYTHING)
    assert splits[0] > 1


@pytest.mark.parametrize(("form", "shape"), [("int8", (600, 70, 16)), ("float", (2, 1100, 8))])
def test_many_tiles(device, form, shape):
    check(triton_kernels(device, torch.float32), form, shape, activation="silu")


def test_a_row_wider_than_a_block_is_rounded_by_its_largest(device):
    from vlm.kernels.triton.fp8 import quantize_per_token

    x = torch.randn(2, 17000)
    x[0, -1] = -50
    rounded = quantize_per_token(triton_kernels(device, torch.float32).target, x.to(device))
    torch.testing.assert_close(rounded.values.float().mul(rounded.scales).cpu(), rounded_by_token(x))


@pytest.mark.parametrize("form", ["float", "int8", "fp8"])
@pytest.mark.parametrize("shape", [(0, 16, 16), (2, 0, 16), (2, 16, 0)], ids=str)
def test_empty_sizes(device, form, shape):
    check(triton_kernels(device, torch.float32), form, shape, **EVERYTHING)


@pytest.mark.parametrize("form", ["float", "int8", "fp8", "odd blocks"])
def test_lookup(device, form):
    kernels, reference, rows = triton_kernels(device, torch.float32), reference_kernels(), torch.tensor([8, 0, 8, 3])
    matrix = random_matrix(form, 9, 50, torch.float32)
    actual = kernels.lookup(kernels.pack(matrix), rows.to(device))
    torch.testing.assert_close(actual.cpu(), reference.lookup(reference.pack(matrix), rows))


def test_activations_can_be_kept_exact(device, monkeypatch):
    monkeypatch.setenv("VLM_FP8_ACTIVATIONS", "0")
    kernels = triton_kernels(device, torch.float32)
    assert not kernels.fp8_activations
    check(kernels, "fp8", (70, 48, 96))
    monkeypatch.setenv("VLM_FP8_ACTIVATIONS", "off")
    with pytest.raises(ConfigError, match="must be 0 or 1"):
        triton_kernels(device, torch.float32)


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ConfigError, match="use dtype float32 or float16"):
        triton_kernels(torch.device("cpu"), torch.bfloat16)
