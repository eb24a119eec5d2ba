from dataclasses import replace

import pytest
import torch

from tests.support.matrices import FOUR_BIT_FORMS, assert_near, random_matrix
from vlm.kernels import Experts, QuantizedMatrix
from vlm.kernels.cpu import CpuKernels
from vlm.kernels.formats import ENCODINGS, INT4_GROUP, join_rows

STORED_FORMS = [form for form in FOUR_BIT_FORMS if "normal4" not in form]
EMPTY_SHAPES = [(0, 5, 64), (5, 0, 64), (1, 9, 0), (9, 9, 0)]


def held(kernels, matrix):
    """The weights that a back end multiplies by: the library rounds floats its own way."""
    if matrix.unrounded:
        return kernels.lookup(kernels.pack(matrix), torch.arange(matrix.shape[0]))
    return matrix.dequantize()


@pytest.mark.parametrize("form", FOUR_BIT_FORMS)
def test_in_float32_a_product_is_that_of_the_dequantized_matrix(kernels, form):
    for rows, outputs, columns in [(1, 150, 1100), (2, 33, 200), (70, 70, 330), (3, 1, 1), *EMPTY_SHAPES]:
        matrix, x = random_matrix(form, outputs, columns, torch.bfloat16), torch.randn(rows, columns)
        x[:, :1] *= 100
        assert_near(
            kernels.linear(x, kernels.pack(matrix)), (x.double() @ held(kernels, matrix).double().T).float(), 2e-6
        )


@pytest.mark.parametrize("form", FOUR_BIT_FORMS)
def test_in_16_bits_a_row_is_near_and_the_same_in_any_batch(isa, form):
    kernels, matrix = CpuKernels(torch.bfloat16, isa), random_matrix(form, 74, 700, torch.bfloat16)
    x, bias, residual = torch.randn(200, 700), torch.randn(74).bfloat16(), torch.randn(200, 37)
    weight = kernels.pack(matrix, bias, gated=True)
    together = kernels.linear(x, weight, activation="silu", residual=residual)
    gate, up = (x @ held(kernels, matrix).T + bias).chunk(2, 1)
    assert_near(together, torch.nn.functional.silu(gate) * up + residual, 1.6e-2)
    torch.set_num_threads(2)
    for rows in map(slice, [0, 1, 3, 6, 170], [1, 3, 6, 13, 200]):
        assert torch.equal(kernels.linear(x[rows], weight, activation="silu", residual=residual[rows]), together[rows])


@pytest.mark.parametrize("form", STORED_FORMS)
def test_rows_are_looked_up_exactly_and_stay_packed(kernels, form):
    matrix, rows = random_matrix(form, 64, 1024, torch.float16), torch.tensor([63, 0, 17, 17])
    weight = kernels.pack(matrix)
    assert torch.equal(kernels.lookup(weight, rows), matrix.dequantize()[rows])
    stored = matrix.shape.numel() // 2 + sum(part.nbytes for part in (matrix.scales, matrix.zeros) if part is not None)
    assert weight.nbytes == kernels.packed_bytes(matrix) < stored * (1.05 if weight.order is None else 1.6)


def test_the_largest_codes_and_inputs_do_not_saturate(isa):
    kernels, x = CpuKernels(torch.bfloat16, isa), torch.tensor([[1.0], [-1.0]]).repeat(3, 256)
    matrix = QuantizedMatrix(
        "normal4", torch.tensor([[7], [15]], dtype=torch.uint8).repeat(1, 256), torch.ones(2, 2), 128
    )
    for some in (x, x[:2]):
        assert_near(kernels.linear(some, kernels.pack(matrix)), some @ matrix.dequantize().T, 1e-6)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_row(native, broken):
    floats, x = torch.randn(8, 256), torch.randn(5, 256)
    floats[3, 200] = x[1, 7] = broken
    spoiled = torch.zeros(5, 8, dtype=torch.bool)
    spoiled[1] = spoiled[:, 3] = True
    assert torch.equal(native.linear(x, native.pack(QuantizedMatrix.in_four_bits(floats))).isnan(), spoiled)
    assert QuantizedMatrix.in_four_bits(floats).dequantize().isnan().any(1).tolist() == [i == 3 for i in range(8)]


def test_the_search_for_scales_beats_scaling_by_the_largest_weight(kernels):
    floats, levels = torch.randn(64, 1024), torch.tensor(ENCODINGS["normal4"].levels).float()
    groups = floats.view(-1, INT4_GROUP, 1)
    plain = (groups - levels * groups.abs().amax(1, keepdim=True) / levels.max()).square().amin(2).mean()
    matrix = QuantizedMatrix.in_four_bits(floats)
    for rounded in (matrix.dequantize(), held(kernels, matrix)):
        assert (rounded - floats).square().mean() < 0.9 * plain


def test_a_few_large_weights_do_not_take_up_the_range(kernels):
    floats = torch.randn(64, 1024)
    floats[:, ::64] *= 30
    assert (
        held(kernels, QuantizedMatrix.in_four_bits(floats)) - floats
    ).square().mean() < 0.01 * floats.square().mean()


def test_a_rank_rounds_whole_groups_as_one_rank_would(kernels):
    floats, cut = torch.randn(8, 4 * INT4_GROUP), INT4_GROUP + 48
    whole, part = (held(kernels, QuantizedMatrix.in_four_bits(floats[:, first:], first)) for first in (0, cut))
    assert torch.equal(part[:, -2 * INT4_GROUP :], whole[:, -2 * INT4_GROUP :])


def test_experts_may_each_have_their_own_order(kernels):
    ups, downs = ([random_matrix("scattered int4", *shape, None) for _ in range(3)] for shape in [(96, 80), (80, 48)])
    x, scores = torch.randn(9, 80), torch.randn(9, 3)
    results = []
    for form in (lambda matrix: matrix, QuantizedMatrix.dequantize):
        experts = Experts([kernels.pack(form(up), gated=True) for up in ups], [kernels.pack(form(d)) for d in downs])
        results.append(kernels.experts(x, scores, experts, 2, "silu", None))
    assert_near(*results, 1e-5)


def test_rows_are_joined_packed_only_if_their_groups_agree():
    a, b = (random_matrix("scattered int4", 4, 96, None) for _ in range(2))
    for other, packed in [(b, False), (replace(b, column_groups=a.column_groups), True)]:
        joined = join_rows([a, other])
        assert isinstance(joined, QuantizedMatrix) == packed
        assert torch.equal(joined.dequantize() if packed else joined, torch.cat([a.dequantize(), other.dequantize()]))
