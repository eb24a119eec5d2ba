"""One rank: its share of the weights, its KV cache and its tile encodings. It does as the driver's commands say."""

from contextlib import nullcontext
from itertools import accumulate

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
    EncodeTimes,
    Load,
    Loaded,
    Sample,
    Scoring,
    StepPlan,
    StepResult,
)
from vlm.engine.runner import Runner
from vlm.engine.sampler import Sampler, score
from vlm.engine.seat_positions import SeatPositions
from vlm.engine.shard import load_shard
from vlm.engine.stopwatch import Stopwatch
from vlm.kernels import select_kernels
from vlm.models import family_of
from vlm.models.checkpoint import open_weights
from vlm.parallel.mesh import Mesh
from vlm.text.decoder import LayerFeatures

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
                return EncodeTimes(seconds) if command.timed and (seconds := self._stopwatch.take()) else None
            case Sample():
                return self._sample(command.masks)

    def _load(self, command: Load) -> Loaded:
        config, spec, place = command.config, command.spec, command.place
        self._config = config
        self._device = hardware.claim_device(config, place)
        self._stopwatch = Stopwatch(self._device)
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        self._mesh = Mesh(command.rank, *sizes, place.rendezvous, self._device)
        self._group = self._mesh.group
        self._kernels = kernels = select_kernels(self._device, getattr(torch, spec.dtype), config.kernels)
        self._sampler = Sampler(kernels, spec.stop_token_ids, spec.vocab_size)
        self._encodings: dict[bytes, Tensor] = {}
        with open_weights(config, spec, show_progress=command.rank == place.device_index == 0) as checkpoint:
            shard = load_shard(config, spec, checkpoint, kernels, self._group, self._mesh.stage)
        self._decoder, self._encode = shard.decoder, shard.encode
        self._positions = SeatPositions(family_of(spec))
        # Those of this stage and of later ones.
        self._image_layers = max(0, shard.decoder.config.image_layers - shard.report.layers[0])
        hardware.release_loading_scratch()
        free_bytes = hardware.free_bytes(config, self._device, place.neighbours)
        return Loaded(shard.report, self._device.type, kernels.describe(), free_bytes, checkpoint.unread)

    def _allocate(self, command: Allocate) -> Allocated:
        config = self._config
        self._runner = Runner(
            self._decoder,
            self._kernels,
            self._positions,
            blocks=command.blocks,
            block_size=config.block_size,
            seats=config.max_num_seqs,
            length=command.max_model_len,
            eager=config.enforce_eager,
        )
        self._last_sampled = self._indices([0] * config.max_num_seqs)
        return Allocated()

    def _execute(self, plan: StepPlan) -> None:
        if self._mesh.is_first:
            self._update_encodings(plan)
            inputs, features = self._embed(plan)
        else:
            inputs, features = self._take_over(plan)
        hidden = self._runner(plan, inputs, features)
        if self._mesh.is_last:
            self._prepare_to_sample(plan, hidden)
        else:
            self._pass_on(hidden, features)

    def _pass_on(self, hidden: Tensor, features: LayerFeatures | None) -> None:
        """Features for later stages' layers travel as further rows, so a step is one message."""
        if features:
            hidden = torch.cat([hidden, features.rows[:, len(self._decoder.layers) :].flatten(0, 1)])
        self._mesh.pass_on(hidden)

    def _take_over(self, plan: StepPlan) -> tuple[Tensor, LayerFeatures | None]:
        tokens, width = sum(plan.counts), self._decoder.config.width
        slots = sum(len(part.token_indices) for part in plan.features)
        shape = (tokens + slots * self._image_layers, width)
        rows = self._mesh.take_over(torch.empty(shape, dtype=self._kernels.activation_dtype, device=self._device))
        if len(rows) == tokens:
            return rows, None
        return rows[:tokens], LayerFeatures(self._slots(plan), rows[tokens:].view(slots, -1, width))

    def _update_encodings(self, plan: StepPlan) -> None:
        for key in plan.evict:
            del self._encodings[key]
        if plan.encode:
            assert self._encode
            with self._stopwatch.lap() if plan.timed and self._group.leads else nullcontext():
                encodings = self._encode(plan.encode)
            for tile, encoding in zip(plan.encode, encodings, strict=True):
                self._encodings[tile.key] = encoding.clone()  # a view would keep its batch-mates alive

    def _prepare_to_sample(self, plan: StepPlan, hidden: Tensor) -> None:
        if self._group.leads:
            for seating in plan.seatings:
                self._sampler.seat(seating)
        self._plan = plan
        self._scores = [self._score(scoring, hidden) for scoring in plan.scorings]
        if plan.sampling_rows:
            if len(plan.sampling_rows) < len(hidden):
                ends = list(accumulate(plan.counts))
                hidden = hidden[self._indices([ends[row] - 1 for row in plan.sampling_rows])]
            self._logits = self._decoder.head.logits(hidden)

    def _embed(self, plan: StepPlan) -> tuple[Tensor, LayerFeatures | None]:
        token_ids = self._indices(plan.token_ids)
        if LAST_SAMPLED in plan.token_ids:
            seats = [seat for seat, count in zip(plan.seats, plan.counts, strict=True) for _ in range(count)]
            token_ids = torch.where(token_ids == LAST_SAMPLED, self._last_sampled[self._indices(seats)], token_ids)
        inputs = self._decoder.embedding.embed(token_ids)
        if not plan.features:
            return inputs, None
        parts = [self._encodings[part.key][part.first_row :][: len(part.token_indices)] for part in plan.features]
        slots, rows = self._slots(plan), torch.cat(parts).unflatten(1, (-1, inputs.shape[1]))
        inputs[slots] = rows[:, 0]
        return inputs, LayerFeatures(slots, rows[:, 1:]) if self._image_layers else None

    def _slots(self, plan: StepPlan) -> Tensor:
        return self._indices([index for part in plan.features for index in part.token_indices])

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
