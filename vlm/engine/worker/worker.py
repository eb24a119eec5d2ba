"""One rank: its share of the weights, its KV cache and its tile encodings. It does as the driver's commands say."""

import gc
import queue
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from vlm.engine.commands import (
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
)
from vlm.engine.executor.child import crash
from vlm.engine.executor.ipc import Channel
from vlm.engine.host import release_loading_scratch
from vlm.engine.scheduler.budgets import longest_length
from vlm.engine.worker import device
from vlm.engine.worker.inputs import Stager, StepInputs
from vlm.engine.worker.load import load_shard, open_weights
from vlm.engine.worker.runner import Runner
from vlm.engine.worker.sampler import PendingResult, Sampler, Scored, score
from vlm.engine.worker.warmup import rehearsal
from vlm.kernels import select_kernels
from vlm.kernels.staging import stage
from vlm.models import family_of
from vlm.parallel.mesh import Mesh
from vlm.text.decoder import LayerFeatures

# Prompt logprobs need a row of logits for every token, so they are made this many at a time.
_SCORED_ROWS = 64


class Worker:
    @torch.inference_mode()
    def obey(self, command: Command) -> Answer | PendingResult | None:
        match command:
            case Load():
                with device.naming_remedies():
                    return self._load(command)
            case Allocate():
                with device.naming_remedies():
                    return self._allocate(command)
            case StepPlan():
                self._execute(command)
                return EncodeTimes(seconds) if command.timed and (seconds := self._stopwatch.take()) else None
            case Sample():
                return self._sample(command.masks)

    def _load(self, command: Load) -> Loaded:
        config, spec, place = command.config, command.spec, command.place
        self._config, self._spec, self._family = config, spec, family_of(spec)
        self._device = device.claim_device(config, place)
        self.on_gpu = self._device.type != "cpu"
        taken = device.taken_bytes(self._device)
        self._stopwatch = Stopwatch(self._device)
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        self._mesh = Mesh(command.rank, *sizes, place.rendezvous, self._device)
        self._group = self._mesh.group
        self._kernels = kernels = select_kernels(self._device, getattr(torch, spec.dtype), config.kernels)
        with open_weights(config, spec, show_progress=command.rank == place.device_index == 0) as checkpoint:
            shard = load_shard(config, spec, checkpoint, kernels, self._group, self._mesh.stage)
        self._decoder, self._encode = shard.decoder, shard.encode
        # Those of this stage and of later ones.
        self._image_layers = max(0, shard.decoder.config.image_layers - shard.report.layers[0])
        release_loading_scratch()
        if self.on_gpu:  # with a pool of one block, to see what is left beside the graphs and the largest step
            self._allocate(Allocate(1, longest_length(config, self._family)))
        free_bytes = device.free_bytes(config, self._device, place.local_ranks, taken)
        return Loaded(shard.report, self._device.type, kernels.describe(), free_bytes, checkpoint.unread)

    def _allocate(self, command: Allocate) -> Allocated:
        config, spec = self._config, self._spec
        table_shape = config.max_num_seqs, -(-command.max_model_len // config.block_size)
        self._sampler = Sampler(self._kernels, spec.stop_token_ids, spec.vocab_size)
        self._encodings: dict[bytes, Tensor] = {}
        self._stager = Stager(self._family, self._device, config.block_size, table_shape)
        if self.on_gpu:
            vars(self).pop("_runner", None)  # with its graphs
            device.release_gpu_scratch()
        self._runner = Runner(
            self._decoder,
            self._kernels,
            blocks=command.blocks,
            block_size=config.block_size,
            table_shape=table_shape,
            first_stage=self._mesh.is_first,
            eager=config.enforce_eager,
        )
        if self.on_gpu:
            for plan, sample in rehearsal(config, self._family, command.max_model_len):
                self._execute(plan)
                if self._mesh.is_last:
                    self._sample(sample.masks)
            self._encodings.clear()
        return Allocated()

    def _execute(self, plan: StepPlan) -> None:
        step = self._stager(plan)
        if self._mesh.is_first:
            self._update_encodings(plan)
            inputs, features = self._merge_images(plan, step) if plan.features else (None, None)
        else:
            inputs, features = self._take_over(step)
        hidden = self._runner(step, inputs, features)
        if self._mesh.is_last:
            self._prepare_to_sample(plan, step, hidden)
        else:
            self._pass_on(hidden, features)

    def _pass_on(self, hidden: Tensor, features: LayerFeatures | None) -> None:
        """Features for later stages' layers travel as further rows, so a step is one message."""
        if features:
            hidden = torch.cat([hidden, features.rows[:, len(self._decoder.layers) :].flatten(0, 1)])
        self._mesh.pass_on(hidden)

    def _take_over(self, step: StepInputs) -> tuple[Tensor, LayerFeatures | None]:
        tokens, slots, width = len(step.token_ids), len(step.image_tokens), self._decoder.config.width
        shape = (tokens + slots * self._image_layers, width)
        rows = self._mesh.take_over(torch.empty(shape, dtype=self._kernels.activation_dtype, device=self._device))
        if len(rows) == tokens:
            return rows, None
        return rows[:tokens], LayerFeatures(step.image_tokens, rows[tokens:].view(slots, -1, width))

    def _update_encodings(self, plan: StepPlan) -> None:
        for key in plan.evict:
            del self._encodings[key]
        if plan.encode:
            assert self._encode
            with self._stopwatch.lap() if plan.timed and self._group.leads else nullcontext():
                encodings = self._encode(plan.encode)
            for tile, encoding in zip(plan.encode, encodings, strict=True):
                self._encodings[tile.key] = encoding.clone()  # a view would keep its batch-mates alive

    def _prepare_to_sample(self, plan: StepPlan, step: StepInputs, hidden: Tensor) -> None:
        if self._group.leads:
            for new_sequence in plan.new_sequences:
                self._sampler.batch_row(new_sequence)
        self._plan, self._step = plan, step
        self._scores = [self._score(scoring, hidden) for scoring in plan.scorings]
        if plan.sampling_rows:
            if len(plan.sampling_rows) < len(hidden):
                hidden = hidden[step.sampling_tokens]
            self._logits = self._decoder.head.logits(hidden)

    def _merge_images(self, plan: StepPlan, step: StepInputs) -> tuple[Tensor, LayerFeatures | None]:
        inputs = self._runner.embed(step)
        parts = [self._encodings[part.key][part.first_row :][: len(part.token_indices)] for part in plan.features]
        slots, rows = step.image_tokens, torch.cat(parts).unflatten(1, (-1, inputs.shape[1]))
        inputs[slots] = rows[:, 0]
        return inputs, LayerFeatures(slots, rows[:, 1:]) if self._image_layers else None

    def _score(self, scoring: Scoring, hidden: Tensor) -> list[Tensor]:
        scores = []
        for start in range(0, len(scoring.successors), _SCORED_ROWS):
            successors = stage(scoring.successors[start : start + _SCORED_ROWS], torch.int64, self._device)
            logits = self._decoder.head.logits(hidden[scoring.first_token_index + start :][: len(successors)])
            if logits is not None:
                scores.append(score(logits, successors, scoring.top))
        return scores

    def _sample(self, masks: dict[int, bytes]) -> PendingResult | None:
        """The leader alone chooses, so that ranks cannot disagree."""
        plan, sampling_batch_rows = self._plan, self._step.sampling_batch_rows
        logprobs: list[Scored] = []
        if plan.sampling_rows and self._logits is not None:
            batch_rows = [plan.batch_rows[row] for row in plan.sampling_rows]
            positions = [plan.starts[row] + plan.counts[row] for row in plan.sampling_rows]
            tokens, logprobs = self._sampler.sample(self._logits, batch_rows, positions, masks)
        else:
            tokens = torch.zeros_like(sampling_batch_rows)
        if plan.sampling_rows:
            self._group.broadcast(tokens)
            self._runner.last_sampled[sampling_batch_rows] = tokens
        scores, self._scores, self._logits = self._scores, [], None  # the next step needs their memory
        return PendingResult(tokens, logprobs, scores) if self._group.leads else None


Incoming = Command


def serve(inbox: queue.SimpleQueue[Command], channel: Channel) -> None:
    def deliver(pending: PendingResult) -> None:
        try:
            channel.send(pending.result())
        except Exception as error:  # a GPU reports a fault to whoever waits for it
            crash(channel, error)

    worker = Worker()
    courier = ThreadPoolExecutor(1, "vlm-results")  # waits for a GPU, while this thread queues the next step
    gc.freeze()
    while True:
        answer = worker.obey(inbox.get())
        if not isinstance(answer, PendingResult):
            if answer is not None:
                channel.send(answer)
        elif worker.on_gpu:
            courier.submit(deliver, answer)
        else:
            channel.send(answer.result())


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._pending: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._seconds: list[float] = []

    @contextmanager
    def lap(self) -> Iterator[None]:
        if self._on_gpu:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._pending.append((start, end))
        else:
            began = time.perf_counter()
            yield
            self._seconds.append(time.perf_counter() - began)

    def take(self) -> list[float]:
        """The seconds of each lap that the device has finished since the last call."""
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._seconds.append(start.elapsed_time(end) / 1000)
        seconds, self._seconds = self._seconds, []
        return seconds
