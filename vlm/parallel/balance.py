"""Rescales a gated MLP's neurons before it is rounded to 4 bits. The function that it computes stays the same.

A few neurons have far larger weights than the rest, and so far larger outputs, which multiply the error in their
columns of `down`. Scaling those columns up, and `up`'s rows down, makes that error smaller.
"""

import torch
from torch import Tensor

SAMPLE = 64  # the first neurons, which say what size is usual
_LEAST, _MOST = 1 / 4, 16


def balance(both: Tensor, biases: Tensor | None, down: Tensor, sample: Tensor) -> Tensor:
    """Rescale `both` (gate's rows, then up's) and its `biases` in place, and return the `down` that goes with them.

    `sample` is like `both`, and starts at the whole model's first neuron, so that all ranks scale alike.
    """
    sizes = _sizes(both)
    usual = (sizes if sample is both else _sizes(sample))[:SAMPLE].median()
    if not 0 < usual < torch.inf:
        return down
    # In the weights' own type, or torch would make float32 copies of them.
    scales = (sizes / usual).sqrt().clamp(_LEAST, _MOST).to(both.dtype)
    both[len(scales) :] /= scales[:, None]
    if biases is not None:
        biases[len(scales) :] /= scales
    return down * scales


def _sizes(both: Tensor) -> Tensor:
    return torch.linalg.vector_norm(both, dim=1).float().view(2, len(both) // 2).prod(0)
