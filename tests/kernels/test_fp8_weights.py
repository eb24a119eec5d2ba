import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from vlm.errors import ConfigError
from vlm.kernels.formats import FP8, QuantizedMatrix
from vlm.kernels.reference import ReferenceKernels

CODES = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


def random_matrix(rows, columns, group=0, offset=0):
    values = CODES[torch.randint(len(CODES), (rows, columns))].view(FP8)
    scales = torch.rand(rows, -(-(columns + offset) // group) if group else 1) + 0.1
    return QuantizedMatrix("fp8", values, scales / 100 / max(columns, 1) ** 0.5, group, offset)


def random_matrices():
    """Each with a number of input rows and whether it is gated, over odd shapes, groups and strides."""
    choose = random.Random(0).choice
    for rows in [*range(15), 63, 130, 301] * 8:
        outputs, inputs = choose([0, 1, 7, 16, 17, 33, 64, 100, 203]), choose([0, 1, 3, 16, 37, 256, 700, 1601])
        gated, groups = (
            choose([False, True]),
            choose([(0, 0), (0, 0), (1, 0), (5, 3), (128, 0), (128, 127), (128, 96), (300, 640)]),
        )
        matrix = random_matrix(outputs * (1 + gated), inputs, *groups)
        codes = matrix.values.view(torch.uint8)
        codes = choose([codes, codes.T.contiguous().T, codes.repeat(2, 2)[: len(codes), :inputs]])
        yield rows, replace(matrix, values=codes.view(FP8)), gated


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    """Float16 takes the same path as float32."""
    return getattr(torch, request.param)


def test_linear_matches_the_reference(native):
    choose = random.Random(1).choice
    for rows, matrix, gated in random_matrices():
        height, inputs = matrix.shape
        # Neither needs rounding, where bfloat16 is what the weights are multiplied in.
        x, bias = torch.randn(rows, inputs).bfloat16().float(), choose([None, torch.randn(height).bfloat16()])
        residual, activation = choose([None, torch.randn(rows, height // (1 + gated))]), choose([None, "silu", "gelu"])
        actual, expected = (
            k.linear(x, k.pack(matrix, bias, gated=gated), activation=activation, residual=residual)
            for k in (native, REFERENCE)
        )
        assert_close(actual, expected, atol=2e-5, rtol=1e-5)


def test_lookup_is_exact(native):
    for _, matrix, _ in random_matrices():
        rows = torch.randperm(matrix.shape[0])
        assert torch.equal(native.lookup(native.pack(matrix), rows), matrix.dequantize()[rows])


@pytest.mark.parametrize("rows", [1, 2, 6, 7])
@pytest.mark.parametrize("size", [0, 2.0**-100, 2.0**-70, 1, 2.0**31, 2.0**32, 2.0**100])
@pytest.mark.parametrize("flush", [False, True])
def test_every_code_is_multiplied_exactly(native, rows, size, flush):
    matrix = QuantizedMatrix("fp8", CODES.view(FP8)[:, None], torch.ones(len(CODES), 1))
    weight, x = native.pack(matrix), torch.full((rows, 1), float(size))
    torch.set_flush_denormal(flush)
    try:
        actual = native.linear(x, weight)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(actual, x * matrix.dequantize().T)


@pytest.mark.parametrize("groups", [(0, 0), (128, 37), (128, 32)])
@pytest.mark.parametrize("last", [1.0, 1e20, torch.nan])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(native, groups, last):
    weight = native.pack(random_matrix(2 * 75, 1700, *groups), torch.randn(2 * 75), gated=True)
    x = torch.randn(200, 1700)
    x[-2, 5] = last
    whole = native.linear(x, weight, activation="silu")
    for threads, rows in enumerate([1, 2, 3, 4, 5, 6, 7, 16, 33, 200]):
        torch.set_num_threads(1 + threads % 3)
        actual = native.linear(x[-rows:], weight, activation="silu")
        assert_close(actual, whole[-rows:], atol=0, rtol=0, equal_nan=True)


def test_weights_take_a_byte_each_beside_their_scales(native):
    assert native.pack(random_matrix(64, 256)).nbytes == 64 * (256 + 4)
    assert native.pack(random_matrix(64, 256, 128, 1)).nbytes == 64 * (256 + 3 * 4)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("place", [(0, 0), (20, 17), (34, 36)])
def test_nan_is_refused(native, code, place):
    matrix = random_matrix(35, 37)
    matrix.values.view(torch.uint8)[place] = code
    with pytest.raises(ConfigError, match="NaN"):
        native.pack(matrix)


def test_a_malformed_matrix_is_refused(kernels):
    matrix = random_matrix(4, 16, 8)
    for message, change in [
        ("scales must", {"group_offset": 1}),
        ("scales must", {"group_size": 0}),
        ("scales must", {"scales": matrix.scales[1:]}),
        ("negative", {"group_offset": -1}),
        ("float8_e4m3fn", {"values": torch.ones(4, 16)}),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.pack(replace(matrix, **change))
