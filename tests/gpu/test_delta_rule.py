import pytest
import torch

from tests.support.delta import DeltaNet, assert_kept_states_resume, random_inputs, random_rule
from tests.support.matrices import NARROW_DTYPES, TOLERANCES, assert_near, reference_kernels, triton_kernels
from vlm.kernels import DeltaHeads


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (DeltaHeads(0, 0, 8, 8, 4), torch.float32),
        (DeltaHeads(1, 1, 3, 1, 1), torch.float32),
        (DeltaHeads(1, 1, 300, 7, 3), torch.float32),
        *((DeltaHeads(2, 4, 12, 20, 4), dtype) for dtype in [torch.float32, *NARROW_DTYPES]),
    ],
    ids=str,
)
def test_the_delta_rule_matches_the_reference(device, heads, dtype):
    rule, sequences = random_rule(heads), random_inputs(heads, 2, 7).to(dtype)
    sequences[1, 2, -1:], sequences[1, 3, -1:] = 200, -6  # time steps that erase a state, and that barely touch it
    both = (DeltaNet(kernels, rule, 2) for kernels in (triton_kernels(device, dtype), reference_kernels()))
    actual, expected = (torch.cat(net.in_chunks(sequences, [[1, 5], [0, 1], [3, 1]])) for net in both)
    assert_near(actual, expected, TOLERANCES[dtype])


def test_kept_states_resume(device):
    rule = random_rule(DeltaHeads(1, 2, 8, 8, 4))
    assert_kept_states_resume(DeltaNet(triton_kernels(device, torch.float32), rule, 4))
