import pytest
import torch
from torch.testing import assert_close

from vlm.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("rows", "width"), [(0, 8), (3, 0), (2, 1), (700, 19), (2, 17000)])
def test_each_operation_matches_the_reference_on_slices_of_columns(kernels, rows, width):
    torch.set_num_threads(2)
    x, y, column = (torch.randn(rows, 2 * width + 1) * 4).split([width, width, 1], dim=1)

    def results(k):
        gated = [k.gate(x, gates, name) for gates in (y, column) for name in (None, "sigmoid", "gelu_tanh")]
        return [k.add(x, y), k.add(x, y, 0.3), k.add(x, None, 7), k.soft_cap(x, 3), *gated]

    assert_close(results(kernels), results(REFERENCE), atol=1e-5, rtol=1e-5)


def test_a_soft_cap_keeps_the_digits_of_any_logit(kernels):
    sizes = torch.cat(
        [torch.logspace(-20, 30, 2000), torch.linspace(0, 200, 2000), torch.tensor([torch.inf, torch.nan])]
    )
    x = torch.stack([sizes, -sizes])
    assert_close(kernels.soft_cap(x, 30), (x.double() / 30).tanh().float() * 30, atol=0, rtol=1e-6, equal_nan=True)


def test_a_captured_step_repeats_them(kernels):
    hidden, scale = torch.empty(4, 40), torch.randn(20)

    def step(k, rows):
        x = k.add(hidden[:rows], None, 2)
        total, normed = k.add_norm(k.gate(x[:, 20:], x[:, :1], "sigmoid"), k.add(x[:, :20], None), scale, None, 1e-5)
        return k.soft_cap(k.add(total, normed), 5)

    replay = kernels.capture(lambda rows: step(kernels, rows), 4)
    for rows in (4, 1, 4):
        hidden.normal_()
        assert_close(replay(rows), step(REFERENCE, rows), atol=1e-5, rtol=1e-5)
