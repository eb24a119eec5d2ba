import pytest
import torch

from tests.support.matrices import (
    NARROW_DTYPES,
    TOLERANCES,
    assert_near,
    random_matrix,
    reference_kernels,
    triton_kernels,
)
from vlm.kernels import Experts, Kernels


def packed(back_ends, forms, width, inner, dtype, bias=False):
    """The same experts for each back end. Those with biases have gains too."""

    def layer(rows, columns, gated):
        matrices = [random_matrix(form, rows, columns, dtype) for form in forms]
        biases = [torch.randn(rows).to(dtype) if bias else None for _ in forms]
        return [
            [kernels.pack(m, b, gated=gated) for m, b in zip(matrices, biases, strict=True)] for kernels in back_ends
        ]

    gains = torch.rand(len(forms)) + 0.5
    placed = [gains.to(kernels.device) if bias else None for kernels in back_ends]
    return map(Experts, layer(2 * inner, width, True), layer(width, inner, False), placed)


def check(kernels, forms, tokens, width, inner, chosen=2, bias=False):
    dtype, device, reference = kernels.dtype, kernels.device, reference_kernels()
    ours, theirs = packed([kernels, reference], forms, width, inner, dtype, bias)
    x, residual = torch.randn(2, tokens, width).to(dtype)
    # Distinct in every type. The first expert is the busiest, and the last is idle.
    scores = torch.rand(tokens, len(forms)).argsort(1) / 2
    scores[:, 0] += 0.75
    scores[:, -1] -= 8
    inputs = x.to(device), scores.to(device, dtype), ours, chosen, "silu", residual.to(device)
    if kernels.fp8_activations and ours.up[0].format == "fp8":
        # A last bit between the layers can change an FP8 rounding, so compare with `linear`, tested on its own.
        expected = Kernels.experts(kernels, *inputs).float().cpu()
    else:
        expected = reference.experts(x.float(), scores, theirs, chosen, "silu", residual.float())
    assert_near(kernels.experts(*inputs), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW_DTYPES], ids=str)
@pytest.mark.parametrize(
    ("like", "form"), [("H100", "float"), ("H100", "int8"), ("H100", "fp8"), ("H100", "odd blocks"), ("A100", "fp8")]
)
def test_every_form_of_weight(device, like, form, dtype):
    check(triton_kernels(device, dtype, like), [form] * 3, 5, 40, 27, bias=form == "fp8")


@pytest.mark.parametrize(("tokens", "experts", "chosen"), [(1, 8, 2), (23, 5, 3), (70, 3, 2), (6, 2, 1), (0, 4, 2)])
def test_any_routing(device, tokens, experts, chosen):
    check(triton_kernels(device, torch.float32), ["float"] * experts, tokens, 24, 16, chosen)


@pytest.mark.parametrize(("width", "inner"), [(260, 8), (8, 260)])
def test_a_split_inner_dimension(device, width, inner):
    check(triton_kernels(device, torch.float32), ["float"] * 3, 1, width, inner, bias=True)


@pytest.mark.parametrize(("forms", "inner"), [(["float"] * 3, 0), (["int8", "float", "int8"], 16)])
def test_experts_that_cannot_be_grouped(device, forms, inner):
    check(triton_kernels(device, torch.float32), forms, 3, 24, inner)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_pair_is_listed_once_whatever_the_scores(device):
    from vlm.kernels.triton.routing import route

    scores = torch.randn(600, 5, device=device)
    scores[0], scores[1], scores[2], scores[3, 2] = torch.nan, -torch.inf, 0, torch.inf
    routes = route(scores, 2, None)
    assert routes.choices[:, :3].tolist() == [[0] * 3, [1] * 3]
    assert torch.equal(routes.choices.T[4:].long(), scores[4:].topk(2).indices)
    assert routes.counts.sum() == 1200
    for expert, count in enumerate(routes.counts.tolist()):
        assert routes.pairs[expert, :count].tolist() == (routes.choices.flatten() == expert).nonzero()[:, 0].tolist()
