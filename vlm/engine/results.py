"""A step's tokens and logprobs, on their way from the device in one copy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vlm.engine.commands import StepResult
from vlm.engine.messages import TokenLogprobs
from vlm.kernels.staging import Readback

Scored = tuple[list[int], Tensor]  # indices in `sampling_rows`, and their rows from `score`


def score(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """For each row, its token's rank, the `top` likeliest tokens (-1 asks for all), then the logprobs of all these.

    The result is int32, and holds the bits of the floats.
    """
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > chosen).sum(1, keepdim=True) + 1
    best = logprobs.topk(logprobs.shape[1] if top < 0 else min(top, logprobs.shape[1]))
    return torch.cat([ranks.int(), best.indices.int(), chosen.view(torch.int32), best.values.view(torch.int32)], 1)


class PendingResult:
    def __init__(self, tokens: Tensor, logprobs: Sequence[Scored], scores: Sequence[Sequence[Tensor]]) -> None:
        """`scores` has, for each of the plan's scorings, its rows from `score` in any number of pieces."""
        tables = [table for _, table in logprobs] + [table for pieces in scores for table in pieces]
        self._tokens, self._shapes = len(tokens), [table.shape for table in tables]
        self._rows, self._pieces = [rows for rows, _ in logprobs], [len(pieces) for pieces in scores]
        self._copy = Readback(torch.cat([tokens.int(), *(table.flatten() for table in tables)]) if tables else tokens)

    def result(self) -> StepResult:
        """Waits for this step, and not for one queued behind it."""
        flat, at, tables = self._copy.wait().numpy(), self._tokens, []
        result = StepResult(flat[:at].tolist())
        for shape in self._shapes:
            tables.append(_unpacked(flat[at : at + shape.numel()].reshape(shape)))
            at += shape.numel()
        remaining = iter(tables)
        for rows in self._rows:
            result.logprobs.update(zip(rows, next(remaining), strict=True))
        result.scores = [[entry for _ in range(pieces) for entry in next(remaining)] for pieces in self._pieces]
        return result


def _unpacked(table: np.ndarray) -> list[TokenLogprobs]:
    half = table.shape[1] // 2
    rows = zip(table[:, :half].tolist(), table.view(np.float32)[:, half:].tolist(), strict=True)
    return [TokenLogprobs(floats[0], whole[0], whole[1:], floats[1:]) for whole, floats in rows]
