"""Runs the decoder on a step's tokens, over this rank's KV cache."""

from functools import partial

import torch
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED
from vlm.engine.worker.fixed_step import LayersStep, PaddedStep
from vlm.engine.worker.inputs import StepInputs
from vlm.kernels import Kernels
from vlm.kernels.cpu import CpuKernels
from vlm.text.decoder import Decoder, LayerFeatures


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        *,
        blocks: int,
        block_size: int,
        table_shape: tuple[int, int],
        first_stage: bool,
        eager: bool,
    ) -> None:
        self._decoder, self._first_stage = decoder, first_stage
        self._padded = not (eager or isinstance(kernels, CpuKernels))
        self._caches = [
            kernels.new_kv_cache(blocks + self._padded, block_size, layer.attention.heads, layer.kv_scales)
            for layer in decoder.layers
        ]
        self.last_sampled = torch.zeros(table_shape[0], dtype=torch.int64, device=kernels.device)  # by seat
        # Not a method: a cycle through the captured step would keep the cache alive.
        self._embed_awaited = partial(_embed_awaited, decoder, self.last_sampled)
        self._fixed: LayersStep | PaddedStep
        if self._padded:
            embed = self._embed_awaited if first_stage else None
            self._fixed = PaddedStep(decoder, kernels, self._caches, table_shape, blocks, embed)
        else:
            self._fixed = LayersStep(decoder, kernels, self._caches, table_shape)
        self._replay = None if eager else kernels.capture(self._fixed, table_shape[0])

    def embed(self, step: StepInputs) -> Tensor:
        if step.awaits:
            return self._embed_awaited(step.token_ids, step.seats)
        return self._decoder.embedding.embed(step.token_ids)

    def __call__(self, step: StepInputs, inputs: Tensor | None, features: LayerFeatures | None) -> Tensor:
        """The final hidden state of each token, valid until the next call. `inputs` replace the embedding."""
        rows = len(step.token_ids)
        fixed = rows == len(step.batch.context_lengths) and not features
        if self._padded:  # it takes positions on one axis, and on the first stage no inputs but token ids
            fixed = fixed and step.positions.dim() == 1 and (inputs is None) == self._first_stage
        elif inputs is None:
            inputs = self.embed(step)
        if fixed and self._replay:
            self._fixed.fill(step, inputs)
            return self._replay(rows)
        inputs = self.embed(step) if inputs is None else inputs
        return self._decoder(inputs, self._decoder.rotation(step.positions), self._caches, step.batch, features)


def _embed_awaited(decoder: Decoder, last_sampled: Tensor, token_ids: Tensor, seats: Tensor) -> Tensor:
    return decoder.embedding.embed(torch.where(token_ids == LAST_SAMPLED, last_sampled[seats], token_ids))
