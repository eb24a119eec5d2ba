import random

import pytest
import torch
from torch.testing import assert_close

from vlm.kernels.cpu import CpuKernels
from vlm.kernels.reference import ReferenceKernels

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
ACTIVATIONS = [None, "silu", "gelu", "gelu_tanh"]


def test_linear_matches_the_reference(native, reference):
    choose = random.Random(0).choice
    for rows in [*range(20), 63, 66, 130, 301] * 4:
        outputs, inputs = choose([0, 1, 7, 16, 17, 33, 64, 100, 203]), choose([0, 1, 3, 8, 37, 130, 1501])
        gated, activation = choose([False, True]), choose(ACTIVATIONS)
        matrix = (torch.randn(outputs * (1 + gated), inputs) / max(inputs, 1) ** 0.5).to(choose(FLOATS))
        matrix = choose([matrix, matrix.T.contiguous().T, matrix.repeat(2, 2)[: len(matrix), :inputs]])
        bias = choose([None, torch.randn(len(matrix))])
        x, residual = torch.randn(rows, inputs), choose([None, torch.randn(rows, outputs)])
        actual, expected = (
            k.linear(x, k.pack(matrix, bias, gated=gated), activation=activation, residual=residual)
            for k in (native, reference)
        )
        assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_good_to_rounding(kernels, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -200, -88.5, 88.5, 200, 1e30])])[:, None]
    exact = ReferenceKernels(torch.device("cpu"), torch.float64)
    exact.activation_dtype = torch.float64
    expected = exact.linear(x.double(), exact.pack(torch.ones(1, 1)), activation=activation)
    actual = kernels.linear(x, kernels.pack(torch.ones(1, 1)), activation=activation)
    assert_close(actual, expected.float(), atol=5e-7, rtol=5e-7)


def test_a_row_does_not_depend_on_its_batch_or_the_threads(native):
    weight = native.pack(torch.randn(2 * 75, 700), torch.randn(2 * 75), gated=True)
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
