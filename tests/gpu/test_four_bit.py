from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu import test_experts
from tests.gpu.test_linear import EVERYTHING, check
from tests.support.matrices import FOUR_BIT_FORMS, NARROW_DTYPES, random_matrix, triton_kernels
from vlm.kernels import QuantizedMatrix
from vlm.kernels.formats import ENCODINGS
from vlm.kernels.triton.four_bit import level_table, plane


@pytest.mark.parametrize("form", FOUR_BIT_FORMS)
@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.float32, (3, 19, 150)), *((dtype, (20, 37, 272)) for dtype in NARROW_DTYPES)], ids=str
)
def test_every_form(device, form, dtype, shape):
    check(triton_kernels(device, dtype), form, shape, **EVERYTHING)


@pytest.mark.parametrize("form", ["int4 with zeros", "fp4"])
@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
def test_many_tiles_and_no_epilogue(device, form, dtype):
    check(triton_kernels(device, dtype, "A100"), form, (131, 133, 128))


@pytest.mark.parametrize("form", ["cut int4", "fp4", "normal4"])
@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
def test_few_rows_split_the_inner_dimension(device, form, dtype, monkeypatch):
    from vlm.kernels.triton import linear

    epilogue, splits = linear.epilogue, []
    monkeypatch.setattr(linear, "epilogue", lambda *given: splits.append(len(given[1])) or epilogue(*given))
    check(triton_kernels(device, dtype), form, (2, 19, 1040), **EVERYTHING)
    assert splits[0] > 1


@pytest.mark.parametrize("form", ["cut int4", "fp4", "normal4"])
@pytest.mark.parametrize("shape", [(0, 16, 16), (2, 0, 16), (2, 16, 0)], ids=str)
def test_empty_sizes(device, form, shape):
    check(triton_kernels(device, torch.float32), form, shape, **EVERYTHING)


@pytest.mark.parametrize("form", FOUR_BIT_FORMS)
def test_lookup(device, form):
    kernels, rows = triton_kernels(device, torch.float32), torch.tensor([8, 0, 8, 3] * 5)
    matrix = random_matrix(form, 9, 150, torch.float32).rounded()
    actual = kernels.lookup(kernels.pack(matrix), rows.to(device))
    torch.testing.assert_close(actual.cpu(), matrix.dequantize()[rows], rtol=1e-6, atol=0)


@pytest.mark.parametrize("form", FOUR_BIT_FORMS)
def test_shapes_alone_give_the_packed_size(device, form):
    kernels, matrix = triton_kernels(device, torch.float32), random_matrix(form, 8, 1000, torch.float32)
    size = kernels.pack(matrix).nbytes
    parts = {name: part.to("meta") for name, part in vars(matrix).items() if isinstance(part, torch.Tensor)}
    shapes = replace(matrix, **parts | {"column_groups": matrix.column_groups})
    assert kernels.packed_bytes(matrix) == kernels.packed_bytes(shapes) == size


@pytest.mark.parametrize(("form", "bits"), [("int4", 4.125), ("normal4", 4.125), ("fp4", 4.5 + 32 / 512)])
def test_weights_stay_packed(device, form, bits):
    weight = triton_kernels(device, torch.float32).pack(random_matrix(form, 8, 512, torch.float32))
    assert weight.nbytes * 8 == bits * 8 * 512


@pytest.mark.parametrize("form", ["int4 with zeros", "fp4", "cut normal4"])
@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
def test_grouped_experts(device, form, dtype):
    test_experts.check(triton_kernels(device, dtype), [form] * 3, 5, 48, 27, bias=form == "fp4")


def test_experts_whose_groups_are_scattered_unalike_run_together(device, monkeypatch):
    from vlm.kernels.triton import experts

    # As a rank's part of a matrix with activation order: it has some columns of every group.
    def scattered(groups, rows, columns, dtype):
        matrix = random_matrix("scattered int4", rows, 32 * groups, dtype)
        values = torch.randint(16, (rows, columns), dtype=torch.uint8)
        return replace(matrix, values=values, column_groups=torch.randperm(columns) % groups)

    monkeypatch.setattr(test_experts, "random_matrix", scattered)
    monkeypatch.setattr(experts, "linear", None)
    kernels = triton_kernels(device, torch.float32)
    assert [len(kernels.pack(scattered(groups, 4, 48, None)).data) for groups in (7, 20, 12)] == [1, 3, 2]
    test_experts.check(kernels, [7, 20, 12], 3, 48, 32)


def test_experts_with_and_without_zero_points(device):
    test_experts.check(triton_kernels(device, torch.float32), ["int4", "int4 by rows", "int4"], 3, 32, 16)


def test_small_weights_keep_their_precision_in_float16(device):
    """Their scales are far below float16's least normal number."""
    kernels, x = triton_kernels(device, torch.float16), torch.randn(2, 128).half()
    matrix = QuantizedMatrix.in_four_bits(torch.randn(16, 128) * 1e-4).rounded()
    actual, expected = kernels.linear(x.to(device), kernels.pack(matrix)).cpu(), x.float() @ matrix.dequantize().T
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@triton.jit
def _first_plane(words, LEVELS: tl.constexpr):
    at = words + tl.arange(0, 16)
    tl.store(at, plane(tl.load(at), 0, LEVELS, True, False))


@pytest.mark.parametrize("format", ["int4", "fp4", "normal4"])
def test_codes_become_the_bits_of_bfloat16(device, format):
    """The interpreter cannot compute in bfloat16, but can make its bits."""
    words, (table, gain) = (torch.arange(16, dtype=torch.int32) * 0x10001).to(device), level_table(format)
    _first_plane[(1,)](words, table)
    floats = words.cpu().view(torch.bfloat16).double().view(16, 2)
    levels = floats * 2.0**133 / gain if table else floats - 136
    assert levels.tolist() == [[level, level] for level in ENCODINGS[format].levels]
