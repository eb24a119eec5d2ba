import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from vlm.kernels.formats import QuantizedMatrix, as_floats
from vlm.kernels.interface import Experts

WIDTH, COUNT, CHOSEN, MAX_ROWS = 37, 5, 2, 40


def random_matrix(rows, columns, fp8):
    matrix = torch.randn(rows, columns) / max(columns, 1) ** 0.5
    return QuantizedMatrix.from_floats("fp8", matrix).rounded() if fp8 else matrix


def token_by_token(x, router, ups, downs, residual):
    out = x.double() * residual
    for row, token in zip(out, x.double(), strict=True):
        best, choices = (router.double() @ token).topk(CHOSEN)
        for share, expert in zip(best.softmax(0), choices, strict=True):
            gate, up = (as_floats(ups[expert]).double() @ token).tensor_split(2)
            row += share * (as_floats(downs[expert]).double() @ (silu(gate) * up))
    return out.float()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("inner", "residual"), [(0, True), (13, False), (75, True)])
def test_experts_match_a_dense_computation(kernels, captured, fp8, inner, residual):
    ups = [random_matrix(2 * inner, WIDTH, fp8) for _ in range(COUNT)]
    downs = [random_matrix(WIDTH, inner, fp8) for _ in range(COUNT)]
    experts = Experts([kernels.pack(up, gated=True) for up in ups], [kernels.pack(down) for down in downs])
    router, hidden = torch.randn(COUNT, WIDTH) / 6, torch.empty(MAX_ROWS, WIDTH)
    packed_router, identity = kernels.pack(router), kernels.pack(torch.eye(WIDTH))

    def step(rows):
        # The products on either side make a captured step pass its own buffers in and out.
        x = kernels.linear(hidden[:rows], identity)
        y = kernels.experts(x, kernels.linear(x, packed_router), experts, CHOSEN, "silu", x if residual else None)
        return kernels.linear(y, identity)

    run = kernels.capture(step, MAX_ROWS) if captured else step
    for rows in (1, MAX_ROWS, 0, 3, 1, MAX_ROWS):
        hidden.normal_()
        assert_close(run(rows), token_by_token(hidden[:rows], router, ups, downs, residual), atol=1e-5, rtol=1e-5)
