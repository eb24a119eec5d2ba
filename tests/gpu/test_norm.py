import pytest
import torch

from tests.support.matrices import NARROW_DTYPES, TOLERANCES, assert_near, reference_kernels, triton_kernels


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW_DTYPES], ids=str)
@pytest.mark.parametrize("centred", [False, True], ids=["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("shape", [(3, 72), (2, 5120), (1, 7), (0, 16), (2, 0)], ids=str)
def test_norm(device, dtype, centred, shape):
    x = (300 * torch.randn(shape) + 200).to(dtype)  # whose squares overflow float16
    x[1:2] = 0
    scale, shift = torch.randn(2, shape[1]).to(dtype)
    expected = reference_kernels().norm(x.float(), scale.float(), shift.float() if centred else None, 1e-5)
    actual = triton_kernels(device, dtype).norm(
        x.to(device), scale.to(device), shift.to(device) if centred else None, 1e-5
    )
    assert actual.dtype == dtype
    assert_near(actual, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW_DTYPES], ids=str)
@pytest.mark.parametrize("centred", [False, True], ids=["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("shape", [(19, 72), (2, 5120), (0, 16)], ids=str)
def test_residual_with_norm(device, dtype, centred, shape):
    x, update = (3 * torch.randn(2, *shape) + 1).to(dtype)
    scale, shift = torch.randn(2, shape[1]).to(dtype)
    expected = reference_kernels().norm((x + update).float(), scale.float(), shift.float() if centred else None, 1e-5)
    given, added = x.to(device, copy=True), update.to(device, copy=True)
    total, normed = triton_kernels(device, dtype).add_norm(
        given, added, scale.to(device), shift.to(device) if centred else None, 1e-5
    )
    assert torch.equal(given.cpu(), x)
    assert torch.equal(total.cpu(), x + update)
    assert_near(normed, expected, TOLERANCES[dtype])
