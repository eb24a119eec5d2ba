"""Bad arguments are refused, by name, before any memory is touched."""

from dataclasses import replace

import pytest
import torch

from vlm.kernels import Draw, Experts, Heads, PagedBatch, QuantizedMatrix, Rotation
from vlm.kernels.reference import ReferenceKernels


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 5), "x must have shape"),
        (torch.ones(4), "x must have two dimensions"),
        (torch.ones(2, 4).double(), "x must be torch.float32"),
        (torch.ones(2, 4, device="meta"), "on the CPU"),
        (torch.ones(4, 2).T, "x must be contiguous"),
    ],
)
def test_linear_refuses_a_bad_input(kernels, x, message):
    with pytest.raises(ValueError, match=message):
        kernels.linear(x, kernels.pack(torch.ones(3, 4)))


def test_mismatched_operands_are_refused(kernels):
    x, matrix = torch.ones(2, 4), torch.ones(3, 4)
    foreign = ReferenceKernels(torch.device("cpu"), torch.float32).pack(matrix)
    plain = kernels.pack(matrix)
    for message, attempt in {
        "weight must": lambda: kernels.linear(x, foreign),
        "residual must": lambda: kernels.linear(x, kernels.pack(matrix), residual=x),
        "activation": lambda: kernels.linear(x, kernels.pack(matrix), activation="relu"),
        "bias must": lambda: kernels.pack(matrix, torch.ones(4)),
        "scales must": lambda: kernels.pack(QuantizedMatrix.from_floats("int8", matrix, torch.ones(4))),
        "one scale for each row": lambda: kernels.pack(QuantizedMatrix("int8", matrix.char(), torch.ones(3, 2), 2)),
        "even number": lambda: kernels.pack(matrix, gated=True),
        "scale must": lambda: kernels.norm(x, torch.ones(3), None, 1e-5),
        "lengths": lambda: kernels.packed_attention(torch.ones(2, 6), Heads(1, 1, 2), [3, -1], None),
        "whole groups": lambda: kernels.packed_attention(torch.ones(2, 14), Heads(3, 2, 2), [2], None),
        "rotated pairs": lambda: kernels.packed_attention(torch.ones(2, 6), Heads(1, 1, 2), [2], Rotation(x, x)),
        "second operand must": lambda: kernels.gate(x, x[:, :2], "sigmoid"),
        "one shape": lambda: kernels.experts(x, x[:, :1], Experts([plain], [plain]), 1, "silu", None),
        "cannot choose 2 of 1": lambda: kernels.experts(x, x[:, :1], Experts([plain], [plain]), 2, "silu", None),
        "logits must": lambda: kernels.sample(x, [Draw(0, 0, 1, 0, 0)]),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


@pytest.mark.parametrize("row", [-1, 3])
def test_lookup_refuses_a_row_outside_the_matrix(kernels, row):
    with pytest.raises(IndexError, match="outside the matrix"):
        kernels.lookup(kernels.pack(torch.ones(3, 4)), torch.tensor([0, row]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": torch.tensor([0, 8])}, "slot is outside"),
        ({"slots": torch.tensor([-1, 1])}, "slot is outside"),
        ({"query_starts": ints(0, 3)}, "query_starts must rise"),
        ({"context_lengths": ints(1)}, "shorter than its new tokens"),
        ({"context_lengths": ints(5)}, "longer than its block table"),
        ({"block_tables": ints([2])}, "block is outside"),
        ({"block_tables": ints([-1])}, "block is outside"),
        ({"last_visible": ints(-1, 1)}, "last_visible must"),
        ({"last_visible": ints(1, 2)}, "last_visible must"),
        ({"last_visible": ints(1, 0)}, "last_visible must"),
    ],
)
def test_paged_attention_refuses_a_bad_index(kernels, change, message):
    heads = Heads(1, 1, 2)
    cache = kernels.new_kv_cache(2, 4, heads)
    cache.keys.zero_()
    batch = replace(PagedBatch(torch.tensor([0, 1]), ints(0, 2), ints(2), ints([0])), **change)
    with pytest.raises(IndexError, match=message):
        kernels.paged_attention(
            torch.ones(2, 6), heads, Rotation(*torch.ones(2, 2, 1)), cache, batch, None, bidirectional=True
        )
    assert not cache.keys.any()
