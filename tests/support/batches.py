"""Paged batches for the tests of attention."""

from dataclasses import replace

import torch


def with_images(batch, size):
    """Every other run of `size` positions, from the first, is an image whose tokens see each other."""
    counts = batch.query_starts.diff()
    lengths = batch.context_lengths.repeat_interleave(counts)
    own = lengths - batch.query_starts[1:].repeat_interleave(counts) + torch.arange(len(lengths))
    ends = torch.minimum((own // size + 1) * size, lengths) - 1
    return replace(batch, last_visible=torch.where(own // size % 2 == 0, ends, own).int())
