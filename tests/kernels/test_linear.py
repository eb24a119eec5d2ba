import random
from functools import reduce

import pytest
import torch
from torch.testing import assert_close

from vlm.errors import ConfigError
from vlm.kernels import QuantizedMatrix
from vlm.kernels.cpu import CpuKernels
from vlm.kernels.formats import FP8, as_floats
from vlm.kernels.reference import ReferenceKernels

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
ACTIVATIONS = [None, "silu", "gelu", "gelu_tanh", "quick_gelu"]


def random_products(repeats):
    """Arguments for `product`, over odd shapes, types and strides."""
    choose = random.Random(0).choice
    for rows in [*range(20), 63, 66, 130, 301] * repeats:
        outputs, inputs = choose([0, 1, 7, 16, 17, 33, 64, 100, 203]), choose([0, 1, 3, 8, 37, 130, 1501, 3200])
        gated, activation = choose([False, True]), choose(ACTIVATIONS)
        matrix = (torch.randn(outputs * (1 + gated), inputs) / max(inputs, 1) ** 0.5).to(choose(FLOATS))
        matrix = choose([matrix, matrix.T.contiguous().T, matrix.repeat(2, 2)[: len(matrix), :inputs]])
        bias = choose([None, torch.randn(len(matrix))])
        x, residual = torch.randn(rows, inputs), choose([None, torch.randn(rows, outputs)])
        yield x, matrix, bias, gated, activation, residual


def as_int8(matrix):
    return QuantizedMatrix.from_floats("int8", matrix)


def product(kernels, x, matrix, bias=None, gated=False, activation=None, residual=None):
    return kernels.linear(x, kernels.pack(matrix, bias, gated=gated), activation=activation, residual=residual)


def whole_numbers(rows, columns):
    """Rows that round to themselves, under any limit on the sum of two features."""
    x = torch.randint(-63, 64, (rows, columns)).float()
    x[:, :17] = 0
    x[:, :1] = 127
    return x


def unrotated(x):
    """What the kernels' rotation turns into `x`, whose width is a multiple of 64."""
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 6)
    signs = torch.tensor([(-1.0) ** (i & i >> 3).bit_count() for i in range(64)])
    return (x.unflatten(1, (-1, 64)) @ hadamard * signs / 8).flatten(1)


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def test_linear_matches_the_reference(native, reference, rounds):
    for x, *rest in random_products(4):
        rounded = x.bfloat16().float() if rounds else x
        assert_close(product(native, x, *rest), product(reference, rounded, *rest), atol=2e-5, rtol=1e-5)


def test_stored_int8_matches_the_reference_on_inputs_that_need_no_rounding(kernels):
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    for x, matrix, *rest in random_products(4):
        stored = as_int8(matrix).rounded()
        stored.values[:, 20:21] = -128
        x = whole_numbers(*x.shape) / 32
        assert_close(product(kernels, x, stored, *rest), product(reference, x, stored, *rest), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("rows", "columns"), [(1, 64), (5, 192), (40, 3200), (300, 128)])
def test_int8_is_exact_where_rotated_weights_and_inputs_need_no_rounding(kernels, rows, columns):
    x, matrix = unrotated(whole_numbers(rows, columns)) / 4, unrotated(whole_numbers(600, columns)) * 2
    assert torch.equal(product(kernels, x, as_int8(matrix)), (x.double() @ matrix.double().T).float())


def test_int8_products_are_good_to_two_percent(native, reference):
    for x, matrix, *_ in random_products(2):
        if len(x) * len(matrix) >= 64 and x.shape[1]:
            assert relative_error(product(native, x, as_int8(matrix)), x @ matrix.float().T) < 0.02


def test_one_large_feature_does_not_swamp_the_others(kernels):
    x, matrix = torch.randn(16, 768), torch.randn(100, 768)
    x[:, 5], matrix[:, 5] = 100, 0
    # Unrotated, inputs would move in steps of 0.8, which is an error of 23%.
    assert relative_error(product(kernels, x, as_int8(matrix)), x @ matrix.T) < 0.08


@pytest.mark.parametrize("inputs", [1, 255, 517, 3072, 2**17])
def test_int8_sums_never_overflow_and_inputs_move_by_half_a_step(kernels, isa, inputs):
    signs = torch.randn(inputs).sign()
    matrix = as_int8(torch.stack([signs, -signs, torch.ones(inputs), torch.randn(inputs)])).rounded()
    x = torch.stack([signs, signs * 1e25, signs * 1e-30, -torch.ones(inputs), torch.randn(inputs)])
    # Without VNNI, x86 needs the sum of two inputs to fit a byte too.
    steps = x.double().abs().amax(1) / 127 * (2 if isa in ("avx2", "avx512", "bf16_emulated") else 1)
    exact = matrix.dequantize().double()
    error = product(kernels, x, matrix) - x.double() @ exact.T
    assert (error.abs() <= 0.51 * steps[:, None] * exact.abs().sum(1)).all()


def test_int8_refuses_rows_whose_sums_could_overflow(kernels):
    with pytest.raises(ConfigError, match="131,072 columns"):
        kernels.pack(as_int8(torch.ones(1, 2**17 + 1)))


@pytest.mark.parametrize("value", [0, 1e-44, torch.nan, torch.inf, -torch.inf])
def test_int8_keeps_an_empty_or_broken_row_to_itself(kernels, value):
    x, matrix = torch.randn(5, 37), torch.randn(20, 37)
    expected = product(kernels, x, as_int8(matrix))
    x[2], matrix[3] = 0, 0
    x[2, 35] = matrix[3, 4] = value
    expected[2] = expected[:, 3] = 0 if abs(value) < 1 else torch.nan
    assert_close(product(kernels, x, as_int8(matrix)), expected, atol=1e-30, rtol=0, equal_nan=True)


def test_int8_lookup_gives_stored_rows_exactly_and_rotated_ones_within_a_percent(native):
    for _, matrix, *_ in random_products(1):
        rows, stored = torch.randperm(len(matrix)), as_int8(matrix).rounded()
        assert torch.equal(native.lookup(native.pack(stored), rows), stored.dequantize()[rows])
        if matrix.numel():
            assert relative_error(native.lookup(native.pack(as_int8(matrix)), rows), matrix[rows]) < 0.01


def test_int8_weights_take_a_byte_each_and_a_scale_for_each_row(native):
    assert native.pack(as_int8(torch.randn(64, 128))).nbytes == 64 * (128 + 4)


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
    matrix = torch.randn(2 * 75, 3300)
    weight = native.pack(as_int8(matrix) if int8 else matrix, torch.randn(2 * 75), gated=True)
    x = torch.randn(300, 3300)
    whole = native.linear(x, weight, activation="silu")
    for threads, rows in enumerate([1, 2, 3, 4, 7, 16, 17, 33, 300]):
        torch.set_num_threads(1 + threads % 3)
        assert torch.equal(native.linear(x[-rows:], weight, activation="silu"), whole[-rows:])


@pytest.mark.parametrize("form", ["bfloat16", "int8", "fp8", "fp8 in groups"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(800, 688, 64), (40, 1100, 8200)], ids=["tall", "large"])
def test_sizes_that_are_divided_in_other_ways(isa, form, rows, outputs, inputs):
    """Many rows are rounded and written block by block, and a large matrix is cut along its inputs."""
    kernels, x = CpuKernels(torch.bfloat16, isa), whole_numbers(rows, inputs) / 64
    matrix = whole_numbers(outputs, inputs).clamp(-15, 15)
    stored = {
        "bfloat16": matrix,
        "int8": QuantizedMatrix("int8", matrix.char(), torch.ones(outputs, 1)),
        "fp8": QuantizedMatrix("fp8", matrix.to(FP8), torch.ones(outputs, 1)),
        "fp8 in groups": QuantizedMatrix("fp8", matrix.to(FP8), 2.0 ** torch.randint(2, (outputs, 200)), 96, 32),
    }[form]
    weight, expected = kernels.pack(stored), x @ as_floats(stored).T
    assert torch.equal(kernels.linear(x, weight), expected)
    assert torch.equal(kernels.linear(x, weight, residual=expected), 2 * expected)
    assert torch.equal(kernels.linear(x[:2], weight), expected[:2])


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
    assert CpuKernels(dtype, isa).pack(torch.zeros(64, 32, dtype=stored)).nbytes == 64 * 32 * width


def test_large_outputs_are_reused_only_when_no_view_is_left(kernels):
    weight, x = kernels.pack(torch.randn(512, 8)), torch.randn(100, 8)
    view = kernels.linear(x, weight)[1:]
    expected, address = view.clone(), view.untyped_storage().data_ptr()
    other = kernels.linear(-x, weight)
    assert torch.equal(view, expected)
    del view
    assert kernels.linear(x, weight).data_ptr() == address != other.data_ptr()
