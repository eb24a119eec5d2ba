import random

import pytest
import torch
from torch.testing import assert_close

from vlm.kernels import QuantizedMatrix
from vlm.kernels.cpu import CpuKernels
from vlm.kernels.reference import ReferenceKernels

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
ACTIVATIONS = [None, "silu", "gelu", "gelu_tanh"]


def random_products(repeats):
    """Arguments for `product`, over odd shapes, types and strides."""
    choose = random.Random(0).choice
    for rows in [*range(20), 63, 66, 130, 301] * repeats:
        outputs, inputs = choose([0, 1, 7, 16, 17, 33, 64, 100, 203]), choose([0, 1, 3, 8, 37, 130, 1501])
        gated, activation = choose([False, True]), choose(ACTIVATIONS)
        matrix = (torch.randn(outputs * (1 + gated), inputs) / max(inputs, 1) ** 0.5).to(choose(FLOATS))
        matrix = choose([matrix, matrix.T.contiguous().T, matrix.repeat(2, 2)[: len(matrix), :inputs]])
        bias = choose([None, torch.randn(len(matrix))])
        x, residual = torch.randn(rows, inputs), choose([None, torch.randn(rows, outputs)])
        yield x, matrix, bias, gated, activation, residual


def as_int8(matrix):
    return QuantizedMatrix.from_floats("int8", matrix)


def product(kernels, x, matrix, bias=None, gated=False, activation=None, residual=None, *, int8=False):
    weight = kernels.pack(as_int8(matrix) if int8 else matrix, bias, gated=gated)
    return kernels.linear(x, weight, activation=activation, residual=residual)


def test_linear_matches_the_reference(native, reference, isa, dtype):
    for x, *rest in random_products(4):
        rounded = x.bfloat16().float() if "bf16" in isa and dtype == torch.bfloat16 else x
        assert_close(product(native, x, *rest), product(reference, rounded, *rest), atol=2e-5, rtol=1e-5)


def test_int8_matches_the_reference_on_inputs_that_need_no_rounding(native, reference):
    for x, *rest in random_products(4):
        x = (x * 1000).round()
        x[:, :1] = 32767
        x /= 2**12
        assert_close(
            product(native, x, *rest, int8=True), product(reference, x, *rest, int8=True), atol=2e-5, rtol=1e-5
        )


@pytest.mark.parametrize("inputs", [1, 255, 517, 3072, 28672])
def test_int8_sums_never_overflow_and_inputs_move_by_half_a_step(kernels, inputs):
    signs = torch.randn(inputs).sign()
    matrix = torch.stack([signs, -signs, torch.ones(inputs), torch.randn(inputs)])
    outlier = torch.randn(inputs).index_fill(0, torch.tensor([0]), 1e4)
    x = torch.stack([signs, signs * 1e30, signs * 1e-30, -torch.ones(inputs), torch.randn(inputs), outlier])
    weight = kernels.pack(as_int8(matrix))
    rounded, magnitudes = kernels.lookup(weight, torch.arange(4)).double(), x.double().abs()
    steps = torch.maximum(magnitudes.amax(1) / 32767, magnitudes.sum(1) / 2**23)
    error = kernels.linear(x, weight) - x.double() @ rounded.T
    assert (error.abs() <= 0.51 * steps[:, None] * rounded.abs().sum(1)).all()


@pytest.mark.parametrize("value", [0, 1e-44, torch.nan, torch.inf, -torch.inf])
def test_int8_keeps_an_empty_or_broken_row_to_itself(kernels, value):
    x, matrix = torch.randn(5, 37), torch.randn(20, 37)
    expected = product(kernels, x, matrix, int8=True)
    x[2], matrix[3] = 0, 0
    x[2, 35] = matrix[3, 4] = value
    expected[2] = expected[:, 3] = 0 if abs(value) < 1 else torch.nan
    assert_close(product(kernels, x, matrix, int8=True), expected, atol=1e-30, rtol=0, equal_nan=True)


def test_int8_weights_are_those_of_the_reference(native, reference):
    for _, matrix, *_ in random_products(1):
        rows, quantized = torch.randperm(len(matrix)), as_int8(matrix)
        actual, expected = (k.lookup(k.pack(quantized), rows) for k in (native, reference))
        assert torch.equal(actual, expected)
        assert ((actual - matrix[rows]).abs() <= 0.501 * quantized.scales[rows]).all()
        # As a checkpoint would give them.
        assert torch.equal(native.lookup(native.pack(quantized.rounded()), rows), expected)


def test_int8_weights_take_a_byte_each_and_a_scale_for_each_row(native):
    matrix = torch.randn(64, 10)
    assert native.pack(as_int8(matrix)).nbytes == 640 + 64 * 4


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_good_to_rounding(kernels, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -200, -88.5, 88.5, 200, 1e30])])[:, None]
    exact = ReferenceKernels(torch.device("cpu"), torch.float64)
    exact.activation_dtype = torch.float64
    expected = exact.linear(x.double(), exact.pack(torch.ones(1, 1)), activation=activation)
    actual = kernels.linear(x, kernels.pack(torch.ones(1, 1)), activation=activation)
    assert_close(actual, expected.float(), atol=5e-7, rtol=5e-7)


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(native, int8):
    matrix = torch.randn(2 * 75, 700)
    weight = native.pack(as_int8(matrix) if int8 else matrix, torch.randn(2 * 75), gated=True)
    x = torch.randn(200, 700)
    whole = native.linear(x, weight, activation="silu")
    for threads, rows in enumerate([1, 2, 3, 4, 7, 16, 200]):
        torch.set_num_threads(1 + threads % 3)
        assert torch.equal(native.linear(x[-rows:], weight, activation="silu"), whole[-rows:])


def test_lookup_gives_the_rows_rounded_as_torch_rounds_them(native, reference):
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16)
    halves = [every_half.view(dtype).view(-1, 64) for dtype in (torch.float16, torch.bfloat16)]
    ties = (halves[0][:-1].float() + halves[0].flatten()[1:-63].view(-1, 64).float()) / 2
    wide = torch.randn(45, 67) * 10 ** torch.linspace(-9, 6, 67)
    for matrix in [*halves, ties, wide, torch.empty(5, 0)]:
        rows = torch.randperm(len(matrix))
        actual, expected = (k.lookup(k.pack(matrix), rows) for k in (native, reference))
        assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "stored", "width"),
    [(torch.float32, torch.bfloat16, 2), (torch.float32, torch.float32, 4), (torch.bfloat16, torch.float32, 2)],
)
def test_weights_are_never_widened(isa, dtype, stored, width):
    assert CpuKernels(dtype, isa).pack(torch.zeros(64, 10, dtype=stored)).nbytes == 640 * width


def test_large_outputs_are_reused_only_when_no_view_is_left(kernels):
    weight, x = kernels.pack(torch.randn(512, 8)), torch.randn(100, 8)
    view = kernels.linear(x, weight)[1:]
    expected, address = view.clone(), view.untyped_storage().data_ptr()
    other = kernels.linear(-x, weight)
    assert torch.equal(view, expected)
    del view
    assert kernels.linear(x, weight).data_ptr() == address != other.data_ptr()
