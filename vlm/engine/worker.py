"""One rank: its share of the weights, its KV cache and its tile encodings. It does as the driver's commands say."""

from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from vlm.engine import hardware
from vlm.engine.messages import TokenLogprobs
from vlm.engine.plan import (
    LAST_SAMPLED,
    Allocate,
    Allocated,
    Answer,
    Command,
    Load,
    Loaded,
    Sample,
    Scoring,
    StepPlan,
    StepResult,
)
from vlm.engine.runner import Runner
from vlm.engine.sampler import Sampler, score
from vlm.kernels import select_kernels
from vlm.models import family_of
from vlm.models.checkpoint import Checkpoint
from vlm.models.family import VisionFamily
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader

# Prompt logprobs need a row of logits for every token, so they are made this many at a time.
_SCORED_ROWS = 64


class Worker:
    @torch.inference_mode()
    def obey(self, command: Command) -> Answer | None:
        match command:
            case Load():
                return self._load(command)
            case Allocate():
                return self._allocate(command)
            case StepPlan():
                self._execute(command)
                return None
            case Sample():
                return self._sample(command.masks)

    def _load(self, command: Load) -> Loaded:
        self._config, spec = command.config, command.spec
        self._device = hardware.claim_device(self._config, command.rank)
        self._group = Group.join(command.rank, self._config.tensor_parallel_size, command.rendezvous, self._device)
        self._kernels = kernels = select_kernels(self._device, getattr(torch, spec.dtype), self._config.kernels)
        self._sampler = Sampler(kernels, spec.stop_token_ids, spec.vocab_size)
        self._encodings: dict[bytes, Tensor] = {}
        family = family_of(spec)
        with Checkpoint(Path(spec.folder), show_progress=self._group.leads) as checkpoint:
            loader = Loader(checkpoint, kernels, self._group, quantization=self._config.quantization)
            self._decoder = family.load_decoder(loader)
            if isinstance(family, VisionFamily):
                self._encode = family.load_encoder(loader)
        hardware.release_loading_scratch()
        kv_width = sum(sum(layer.attention.heads.widths[1:]) for layer in self._decoder.layers)
        return Loaded(
            device_type=self._device.type,
            kernels=kernels.describe(),
            weight_bytes=loader.held_bytes,
            block_bytes=kv_width * self._config.block_size * kernels.dtype.itemsize,
            feature_bytes=family.decoder.width * kernels.activation_dtype.itemsize,
            free_bytes=hardware.free_bytes(self._config, self._device),
        )

    def _allocate(self, command: Allocate) -> Allocated:
        config = self._config
        self._runner = Runner(
            self._decoder,
            self._kernels,
            blocks=command.blocks,
            block_size=config.block_size,
            seats=config.max_num_seqs,
            length=command.max_model_len,
            eager=config.enforce_eager,
        )
        self._last_sampled = self._indices([0] * config.max_num_seqs)
        return Allocated()

    def _execute(self, plan: StepPlan) -> None:
        if self._group.leads:
            for seating in plan.seatings:
                self._sampler.seat(seating)
        for key in plan.evict:
            del self._encodings[key]
        if plan.encode:
            for tile, encoding in zip(plan.encode, self._encode(plan.encode), strict=True):
                self._encodings[tile.key] = encoding.clone()  # a view would keep its batch-mates alive

        hidden = self._runner(plan, self._embed(plan))
        self._plan = plan
        self._scores = [self._score(scoring, hidden) for scoring in plan.scorings]
        if plan.sampling_rows:
            if len(plan.sampling_rows) < len(hidden):
                ends = list(accumulate(plan.counts))
                hidden = hidden[self._indices([ends[row] - 1 for row in plan.sampling_rows])]
            self._logits = self._decoder.head.logits(hidden)

    def _embed(self, plan: StepPlan) -> Tensor:
        token_ids = self._indices(plan.token_ids)
        if LAST_SAMPLED in plan.token_ids:
            seats = [seat for seat, count in zip(plan.seats, plan.counts, strict=True) for _ in range(count)]
            token_ids = torch.where(token_ids == LAST_SAMPLED, self._last_sampled[self._indices(seats)], token_ids)
        inputs = self._decoder.embedding.embed(token_ids)
        for part in plan.features:
            rows = self._encodings[part.key][part.first_row : part.first_row + len(part.token_indices)]
            inputs[self._indices(part.token_indices)] = rows
        return inputs

    def _score(self, scoring: Scoring, hidden: Tensor) -> list[TokenLogprobs]:
        scores = []
        for start in range(0, len(scoring.successors), _SCORED_ROWS):
            successors = self._indices(scoring.successors[start : start + _SCORED_ROWS])
            logits = self._decoder.head.logits(hidden[scoring.first_token_index + start :][: len(successors)])
            if logits is not None:
                scores += score(logits, successors, scoring.top)
        return scores

    def _sample(self, masks: dict[int, bytes]) -> StepResult | None:
        """The leader alone chooses, so that ranks cannot disagree."""
        plan, result = self._plan, StepResult(scores=self._scores)
        if plan.sampling_rows:
            seats = [plan.seats[row] for row in plan.sampling_rows]
            if self._logits is None:
                tokens = self._indices([0] * len(seats))
            else:
                positions = [plan.starts[row] + plan.counts[row] for row in plan.sampling_rows]
                tokens, result.logprobs = self._sampler.sample(self._logits, seats, positions, masks)
                result.token_ids = tokens.tolist()
            self._group.broadcast(tokens)
            self._last_sampled[self._indices(seats)] = tokens
        return result if self._group.leads else None

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
