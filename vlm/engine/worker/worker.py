"""One rank: its share of the weights, its KV cache and its tile encodings. It carries out the driver's commands."""

import logging
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch
from torch import Tensor

from vlm.engine.commands import (
    Allocate,
    Allocated,
    Command,
    EncodeTimes,
    Load,
    Loaded,
    Pools,
    Progress,
    Sample,
    StepPlan,
)
from vlm.engine.executor.child import crash
from vlm.engine.executor.ipc import Channel
from vlm.engine.scheduler.budgets import HUGE_EDGE, decode_rows, longest_length, step_budgets, tile_rows
from vlm.engine.worker import device
from vlm.engine.worker.encodings import Encodings
from vlm.engine.worker.inputs import DecodeInputs, InputBuilder, StepInputs
from vlm.engine.worker.load import load_shard, open_weights
from vlm.engine.worker.meter import WorkMeter
from vlm.engine.worker.runner import Runner
from vlm.engine.worker.sampler import PendingResult, RowLogprobs, Sampler, sampled_rows
from vlm.engine.worker.warmup import warmup_steps
from vlm.errors import EngineError
from vlm.kernels import select_kernels
from vlm.kernels.graphs import CaptureError
from vlm.kernels.logit_rules import SampledRow
from vlm.media.memory import return_freed_memory
from vlm.models import family_of
from vlm.parallel.mesh import Mesh
from vlm.text.decoder import Hidden, LayerFeatures

_PROGRESS_SECONDS = 0.5


class Worker:
    """Call `load`, then `allocate`, then `execute` and `sample` for each step."""

    # What `execute` leaves for `sample`. Only the leader of the last stage has logits.
    _plan: StepPlan
    _step: StepInputs | DecodeInputs
    _logits: Tensor | None = None
    _scores: Sequence[RowLogprobs] = ()

    @torch.inference_mode()
    @device.explain_out_of_memory()
    def load(self, command: Load) -> Loaded:
        """Claim a device, join the other ranks, and read this rank's share of the weights."""
        config, spec, placement = command.config, command.spec, command.placement
        self._config, self._spec, self._family = config, spec, family_of(spec)
        self._device = device.claim_device(config, placement)
        self.on_gpu = self._device.type != "cpu"
        used_by_others = device.used_bytes(self._device)
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        self._mesh = Mesh(command.rank, *sizes, placement.rendezvous, self._device)
        self._group = self._mesh.group
        self._kernels = kernels = select_kernels(self._device, getattr(torch, spec.dtype), config.kernels)
        with open_weights(config, spec, show_progress=command.rank == placement.device_index == 0) as checkpoint:
            shard = load_shard(config, spec, checkpoint, kernels, self._group, self._mesh.stage)
        self._decoder, self._encodings = shard.decoder, Encodings(shard.encode, kernels, leads=self._group.leads)
        # The layers of this stage and of later ones that have image features added to their output.
        self._image_layers = max(0, shard.decoder.config.image_layers - shard.report.layers[0])
        return_freed_memory()
        if self.on_gpu:
            one_block = Allocate(Pools(1, 1, 1), longest_length(config, self._family))
            self._config = msgspec.structs.replace(config, enforce_eager=True)  # the check comes before any graph
            kernels.self_check(lambda: self.allocate(one_block), self._group.max)
            self._config = config
            # A tower that takes no tiles has not been checked, and its graphs would only take memory.
            if shard.encode and not config.enforce_eager and tile_rows(config, self._family, HUGE_EDGE):
                try:
                    shard.encode.capture()
                except CaptureError as error:
                    self._do_without_graphs("the tower", error, sharded=config.mm_encoder_tp_mode != "data")
            self.allocate(one_block)  # to see what is left beside the graphs and the largest step
        free_bytes = device.free_bytes(config, self._device, placement.local_ranks, used_by_others)
        return Loaded(shard.report, self._device.type, kernels.describe(), free_bytes, checkpoint.unread)

    @torch.inference_mode()
    @device.explain_out_of_memory()
    def allocate(self, command: Allocate) -> Allocated:
        """Make the pools and the tables of batch rows, in place of any earlier ones. A GPU then warms up."""
        config, spec = self._config, self._spec
        table_shape = decode_rows(config), -(-command.max_model_len // config.block_size)
        self._sampler = Sampler(self._kernels, spec, config.max_num_seqs)
        self._input_builder = InputBuilder(self._family, self._decoder, self._device, config.block_size, table_shape)
        try:
            self._replace_runner(command.pools, table_shape)
        except CaptureError as error:
            self._do_without_graphs("the decoder", error)
            self._config = msgspec.structs.replace(config, enforce_eager=True)
        if self._config is not config:  # only now, as the error held on to the pools
            self._replace_runner(command.pools, table_shape)
        if self.on_gpu:
            for plan, sample in warmup_steps(config, self._family, command.max_model_len):
                self.execute(plan)
                if self._mesh.is_last:
                    self.sample(sample)
            self._encodings.clear()
        return Allocated()

    @torch.inference_mode()
    def execute(self, plan: StepPlan) -> EncodeTimes | None:
        """Run this stage's layers on the plan. The last stage keeps the logits for `sample`."""
        self._plan = plan
        if self._mesh.is_first:
            self._encodings.update(plan)
        if plan.batch_rows:
            self._run_decoder(plan)
        else:
            self._wait_for_first_stage()
        return EncodeTimes(seconds) if plan.timed and (seconds := self._encodings.timer.take()) else None

    @torch.inference_mode()
    def sample(self, command: Sample) -> PendingResult | None:
        """Choose tokens. Only the group's leader does, and has a result, so that ranks cannot disagree."""
        plan = self._plan
        if self._group.leads:
            self._sampler.add_sequences(plan.new_sequences)
        rows: list[SampledRow] = []
        logprobs: list[RowLogprobs] = []
        if plan.sampling_rows and self._logits is not None:
            rows = sampled_rows(plan, command)
            tokens, logprobs = self._sampler.sample(self._logits, rows)
        else:
            count = len(plan.token_ids if plan.drafts else plan.sampling_rows)
            tokens = torch.zeros(count, dtype=torch.int64, device=self._device)
        if plan.sampling_rows:
            self._group.broadcast(tokens)
            if isinstance(step := self._step, StepInputs):
                self._runner.last_sampled[step.sampling_batch_rows] = tokens  # never read after a row's drafts
            elif self._runner.native:
                self._runner.native.remember(step, tokens.tolist())
        scores, self._scores, self._logits = self._scores, (), None  # the next step needs their memory
        return PendingResult(tokens, rows, logprobs, plan.scorings, scores) if self._group.leads else None

    def close(self) -> None:
        """Free the weights and the caches now, whoever still refers to the worker."""
        vars(self).clear()
        torch.cuda.empty_cache()

    def _replace_runner(self, pools: Pools, table_shape: tuple[int, int]) -> None:
        config = self._config
        if self.on_gpu:
            vars(self).pop("_runner", None)  # with its graphs
            device.release_gpu_scratch()
        self._runner = Runner(
            self._decoder,
            self._kernels,
            pools=pools,
            block_size=config.block_size,
            table_shape=table_shape,
            step_tokens=step_budgets(config, self._family, on_cpu=not self.on_gpu)[0],
            first_stage=self._mesh.is_first,
            alone=config.ranks == 1,
            eager=config.enforce_eager,
        )

    def _do_without_graphs(self, part: str, error: CaptureError, *, sharded: bool = True) -> None:
        """Log the failure, or stop. Other ranks that share the part would go on capturing, and wait for its sums."""
        failure = f"CUDA graphs of {part} could not be captured ({error})"
        if not (error.harmless and (self._group.size == 1 or not sharded) and self._kernels.may_fall_back):
            raise EngineError(f"{failure}; start with --enforce-eager (enforce_eager=True)") from error
        logging.getLogger("vlm").warning("%s. It runs eagerly instead, which is slower.", failure)

    def _run_decoder(self, plan: StepPlan) -> None:
        self._step = step = self._input_builder.build(plan, native=self._runner.native is not None)
        if isinstance(step, DecodeInputs):
            self._decode_natively(step)
            return
        if self._mesh.is_first:
            hidden, features = self._merge_images(plan, step) if plan.features else (None, None)
        else:
            hidden, features = self._receive_from_previous_stage(step)
        output = self._runner(step, hidden, features)
        if self._mesh.is_last:
            self._compute_logits(plan, step, output)
        else:
            self._send_to_next_stage(output, features)

    def _decode_natively(self, step: DecodeInputs) -> None:
        assert self._runner.native
        hidden = None if self._mesh.is_first else self._decoder.from_rows(self._receive_rows(len(step.plan.token_ids)))
        output = self._runner.native(step, hidden)
        if self._mesh.is_last:
            self._logits = output
        elif output is not None:
            self._mesh.send_to_next_stage(output)

    def _wait_for_first_stage(self) -> None:
        """In a step with no rows. If it ended at once, the driver would queue a whole pass ahead of any new request."""
        if not self._mesh.is_first:
            self._receive_rows(1)
        if not self._mesh.is_last:
            row = torch.zeros(1, self._decoder.row_width, dtype=self._kernels.activation_dtype, device=self._device)
            self._mesh.send_to_next_stage(row)

    def _merge_images(self, plan: StepPlan, step: StepInputs) -> tuple[Hidden, LayerFeatures | None]:
        """Embed the tokens, with tile encodings in the image slots. Also returns any features for later layers."""
        parts = [self._encodings[part.key][part.first_row :][: len(part.token_indices)] for part in plan.features]
        slots, rows = step.image_tokens, torch.cat(parts).unflatten(1, (-1, self._decoder.config.width))
        hidden = self._runner.embed(step, (slots, rows[:, 0]))
        return hidden, LayerFeatures(slots, rows[:, 1:]) if self._image_layers else None

    def _send_to_next_stage(self, hidden: Tensor, features: LayerFeatures | None) -> None:
        """Features for later stages' layers travel as further rows, so a step is one message."""
        if features:
            hidden = torch.cat([hidden, features.rows[:, len(self._decoder.layers) :].flatten(0, 1)])
        self._mesh.send_to_next_stage(hidden)

    def _receive_from_previous_stage(self, step: StepInputs) -> tuple[Hidden, LayerFeatures | None]:
        tokens, slots, width = len(step.token_ids), len(step.image_tokens), self._decoder.config.width
        rows = self._receive_rows(tokens + slots * self._image_layers)
        if len(rows) == tokens:
            return self._decoder.from_rows(rows), None
        return Hidden(rows[:tokens]), LayerFeatures(step.image_tokens, rows[tokens:].view(slots, -1, width))

    def _receive_rows(self, count: int) -> Tensor:
        rows = torch.empty(count, self._decoder.row_width, dtype=self._kernels.activation_dtype, device=self._device)
        return self._mesh.receive_from_previous_stage(rows)

    def _compute_logits(self, plan: StepPlan, step: StepInputs, hidden: Tensor) -> None:
        self._scores = self._sampler.score(plan.scorings, hidden, self._decoder.logits)
        if plan.sampling_rows:
            if len(step.sampling_tokens) < len(hidden):
                hidden = hidden[step.sampling_tokens]
            self._logits = self._decoder.logits(hidden)


Incoming = Command


def serve(inbox: queue.SimpleQueue[Command], channel: Channel) -> None:
    """The main loop of a rank's process. `executor/child.py` calls it, and fills the inbox with `Incoming`."""

    def send_when_ready(pending: PendingResult) -> None:
        try:
            channel.send(pending.result())
        except Exception as error:  # a GPU reports a fault to whoever waits for it
            crash(channel, error)

    def report_progress() -> None:
        try:
            while True:
                time.sleep(_PROGRESS_SECONDS)
                if meter.has_advanced() and not worker.on_gpu:
                    channel.send(Progress())
        except Exception as error:
            crash(channel, error)

    worker, meter = Worker(), WorkMeter()
    threading.Thread(target=report_progress, name="vlm-progress", daemon=True).start()
    result_thread = ThreadPoolExecutor(1, "vlm-results")  # waits for a GPU, while this thread queues the next step
    while True:
        match command := inbox.get():
            case Load():
                channel.send(worker.load(command))
            case Allocate():
                channel.send(worker.allocate(command))
            case StepPlan():
                with meter:
                    times = worker.execute(command)
                if times:
                    channel.send(times)
            case Sample():
                with meter:
                    pending = worker.sample(command)
                if pending and worker.on_gpu:
                    result_thread.submit(send_when_ready, pending)
                elif pending:
                    channel.send(pending.result())
