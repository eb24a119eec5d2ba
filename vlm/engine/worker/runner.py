"""Runs the decoder on a step's tokens, over this rank's pools."""

from functools import partial

import torch
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED, Pools
from vlm.engine.worker.inputs import StepInputs
from vlm.engine.worker.native import NativeDecode
from vlm.engine.worker.padded import CapturedSteps
from vlm.kernels import Kernels
from vlm.kernels.cpu import CpuKernels
from vlm.text.decoder import RECURRENT, Decoder, Hidden, LayerFeatures


class Runner:
    """The native kernels replay a decode step, by `native`. A GPU replays all but the longest steps from graphs."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        *,
        pools: Pools,
        block_size: int,
        table_shape: tuple[int, int],
        step_tokens: int,
        first_stage: bool,
        alone: bool,
        eager: bool,
    ) -> None:
        """`table_shape` is the most tokens of a decode step, and the most blocks of a sequence."""
        self._decoder = decoder
        # CUDA graphs come in a few shapes, so they need padding, and one more block for it to write to.
        padded = kernels.fits_graphs and not eager
        self._caches = [
            state.allocate(kernels, pools[pool] + (padded and pool != RECURRENT), block_size)
            for state, pool in decoder.states
        ]
        self.last_sampled = torch.zeros(table_shape[0], dtype=torch.int64, device=kernels.device)  # by batch row
        # Not a method: a cycle through the captured step would keep the cache alive.
        self._embed_pending = partial(_embed_pending, decoder, self.last_sampled)
        self.native: NativeDecode | None = None
        self._captured: CapturedSteps | None = None
        if padded:
            embed = self._embed_pending if first_stage else None
            self._captured = CapturedSteps(
                decoder, kernels, self._caches, block_size, table_shape, pools, embed, step_tokens
            )
        elif isinstance(kernels, CpuKernels) and not eager:
            self.native = NativeDecode(
                decoder, kernels, self._caches, block_size, table_shape, self.last_sampled, alone=alone
            )

    def embed(self, step: StepInputs, images: tuple[Tensor, Tensor] | None = None) -> Hidden:
        """As `Decoder.embed`, for the step's tokens."""
        if step.has_pending:
            return self._embed_pending(step.token_ids, step.batch_rows, images)
        return self._decoder.embed(step.token_ids, images)

    def __call__(self, step: StepInputs, hidden: Hidden | None, features: LayerFeatures | None) -> Tensor:
        """The stage's `output_rows`, valid until the next call. `hidden` replaces the tokens' own embeddings."""
        rows, decoder = len(step.token_ids), self._decoder
        if self._captured and (output := self._captured.decode(step, hidden, features)) is not None:
            return output
        hidden = hidden or self.embed(step)
        if self._captured and (output := self._captured.chunks(step, hidden, features)) is not None:
            return output
        wanted = None if step.scores or len(step.sampling_tokens) == rows else step.sampling_tokens
        output = decoder(hidden, decoder.rotations(step.positions), self._caches, step.batches, features, wanted)
        return decoder.output_rows(output, hidden)


def _embed_pending(
    decoder: Decoder,
    last_sampled: Tensor,
    token_ids: Tensor,
    batch_rows: Tensor,
    images: tuple[Tensor, Tensor] | None = None,
) -> Hidden:
    """A token that the driver had not yet seen is the one that its batch row last sampled."""
    return decoder.embed(torch.where(token_ids == LAST_SAMPLED, last_sampled[batch_rows], token_ids), images)
