import pytest
import torch

from tests.support.matrices import NARROW_DTYPES, TOLERANCES, assert_near, reference_kernels, triton_kernels


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # a sigmoid reaches zero that way
@pytest.mark.parametrize("dtype", [torch.float32, *NARROW_DTYPES], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (3, 0), (40, 19), (1, 1100)])
def test_each_operation_matches_the_reference_on_slices_of_columns(device, dtype, rows, width):
    fused = (torch.randn(rows, 2 * width + 1) * 4).to(dtype)

    def results(k):
        x, y, column = fused.to(k.device, k.activation_dtype).split([width, width, 1], dim=1)
        gated = k.gate(x, y, "gelu_tanh"), k.gate(x, column, "sigmoid"), k.gate(x, y, None)
        return k.add(x, y, 0.3), k.add(x, None, 7), k.soft_cap(x, 3), k.soft_cap(x.float(), 1e5), *gated

    for actual, expected in zip(results(triton_kernels(device, dtype)), results(reference_kernels()), strict=True):
        assert_near(actual, expected, TOLERANCES[actual.dtype])
