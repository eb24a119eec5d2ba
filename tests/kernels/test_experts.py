import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from vlm.kernels.formats import QuantizedMatrix, as_floats
from vlm.kernels.interface import Experts, Kernels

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


@pytest.mark.parametrize("form", ["float", "int8", "fp8", "mixed"])
def test_each_token_gets_its_experts_products_whatever_the_batch_and_threads(native, form):
    def pack(index, rows, columns, gated):
        matrix, name = torch.randn(rows, columns) / columns**0.5, ["float", "int8", "fp8"][index % 3]
        name = name if form == "mixed" else form
        stored = matrix if name == "float" else QuantizedMatrix.from_floats(name, matrix)
        return native.pack(stored, torch.randn(rows), gated=gated)

    count, width, inner = 12, 100, 40
    ups, downs = (
        [pack(i, *shape) for i in range(count)] for shape in [(2 * inner, width, True), (width, inner, False)]
    )
    experts = Experts(ups, downs, torch.rand(count) + 0.5)
    (x, residual), scores = torch.randn(2, 210, width), torch.randn(210, count)
    scores[:, 5] += 9  # more tokens than one block holds
    scores[:, 7] -= 9

    def run(rows, threads):
        torch.set_num_threads(threads)
        return native.experts(x[rows], scores[rows], experts, 4, "gelu_tanh", residual[rows])

    whole = run(slice(None), 1)
    expected = Kernels.experts(native, x, scores, experts, 4, "gelu_tanh", residual)
    assert_close(whole, expected, atol=1e-5, rtol=1e-5)
    for rows, threads in [(slice(3, 4), 3), (slice(9, 14), 2), (slice(1, None), 3)]:
        assert torch.equal(run(rows, threads), whole[rows])


def test_scores_that_are_not_finite_spoil_only_their_own_token(kernels):
    ups, downs = [kernels.pack(torch.randn(8, 6), gated=True)] * 5, [kernels.pack(torch.randn(6, 4))] * 5
    x, scores = torch.randn(4, 6), torch.randn(4, 5)
    scores[0], scores[1], scores[2, 3] = torch.nan, -torch.inf, torch.inf
    together, alone = (kernels.experts(x[i:], scores[i:], Experts(ups, downs), 2, "silu", None) for i in (0, 3))
    assert together[:3].isnan().all()
    assert torch.equal(together[3:], alone)
