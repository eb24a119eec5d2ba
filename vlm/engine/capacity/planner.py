"""Works out, without loading a model, whether a layout fits and which is the smallest that does."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from vlm.checkpoint.headers import NoHeadersError, stored_shapes
from vlm.checkpoint.tensors import StoredTensors, refuse_unread
from vlm.config import EngineConfig
from vlm.engine.capacity.report import Capacity, size_text
from vlm.engine.capacity_machine import Machine
from vlm.engine.capacity_meter import measure_rank, planned_kernels
from vlm.engine.commands import Loaded, RankReport
from vlm.engine.scheduler.budgets import choose_budgets, wanted_length
from vlm.errors import ConfigError
from vlm.models import family_of
from vlm.models.discovery import describe_settings
from vlm.models.dummy import DummyTensors

_MOST_RANKS = 64


class Layout(msgspec.Struct, frozen=True):
    tensor_parallel_size: int
    pipeline_parallel_size: int


class Forecast(msgspec.Struct, frozen=True):
    model: str
    layout: Layout
    machine: Machine
    from_headers: bool
    notes: list[str]
    capacity: Capacity
    fits: bool
    longest_len: int  # the largest max_model_len that fits this layout; 0 if none does
    smallest_layout: Layout | None  # searched for only if this one does not fit
    problem: str | None

    def text(self) -> str:
        tp, pp = self.layout.tensor_parallel_size, self.layout.pipeline_parallel_size
        title = f"{self.model} at TP {tp} x PP {pp}, on {self.machine.text()}."
        return "\n".join([title, *self.notes, self.capacity.table()])


def forecast(config: EngineConfig, device_memory: int | None = None) -> Forecast:
    """`device_memory` is the size of each rank's device. Without it, the devices are this machine's."""
    return _Planner(config, device_memory).forecast()


class _Planner:
    def __init__(self, config: EngineConfig, device_memory: int | None) -> None:
        self._config = config
        self._machine = machine = Machine.of(config, device_memory)
        self._spec = spec = describe_settings(config)
        self._family = family_of(spec)
        self._length = wanted_length(config, self._family)
        self._kernels = planned_kernels(torch.device(machine.device), getattr(torch, spec.dtype), config.kernels)
        self._notes: list[str] = []
        self._source: StoredTensors | DummyTensors = DummyTensors(spec, "meta")
        try:
            if config.load_format != "dummy":
                self._source = stored_shapes(config, Path(spec.folder))
        except NoHeadersError as error:
            self._spec = describe_settings(replace(config, load_format="dummy"))
            self._notes.append(f"Going by the config alone, as {error}.")
        needed = config.ranks * config.data_parallel_size
        if device_memory is None and machine.device == "cuda" and (gpus := torch.cuda.device_count()) < needed:
            self._notes.append(f"This layout needs {needed} GPUs, and this machine has {gpus}.")

    def forecast(self) -> Forecast:
        config = self._config
        reports = [self._measure(config, rank) for rank in range(config.ranks)]
        refuse_unread(self._source.unread)
        _, longest = self._sized(replace(config, max_model_len="auto"), reports) or (0, 0)
        sized = self._sized(config, reports)
        # A length that does not fit is shown beside the cache that there is room for.
        blocks, length = sized or (longest // config.block_size, self._length or self._family.decoder.max_positions)
        smallest = None if sized else self._smallest_layout()
        return Forecast(
            model=config.model,
            layout=Layout(config.tensor_parallel_size, config.pipeline_parallel_size),
            machine=self._machine,
            from_headers=isinstance(self._source, StoredTensors),
            notes=self._notes,
            capacity=Capacity.of(config, self._spec, self._loaded(config, reports), blocks, length),
            fits=sized is not None,
            longest_len=longest,
            smallest_layout=smallest,
            problem=None if sized else f"{self._shortfall(reports, longest)}. {self._advice(smallest)}",
        )

    def _measure(self, config: EngineConfig, rank: int) -> RankReport:
        return measure_rank(config, self._spec, self._source, self._kernels, rank)

    def _loaded(self, config: EngineConfig, reports: list[RankReport]) -> list[Loaded]:
        free = self._machine.free_bytes(config, [report.weight_bytes for report in reports])
        device, kernels = self._machine.device, self._kernels.describe()
        return [Loaded(report, device, kernels, size) for report, size in zip(reports, free, strict=True)]

    def _sized(self, config: EngineConfig, reports: list[RankReport]) -> tuple[int, int] | None:
        """The blocks and the length that a server would choose, if it could start."""
        try:
            budgets, length = choose_budgets(config, self._family, self._loaded(config, reports))
        except ConfigError:
            return None
        # A server takes a cache size that it is given on trust, and would run out of memory.
        held = [report.weight_bytes + budgets.blocks * report.block_bytes for report in reports]
        return (budgets.blocks, length) if min(self._machine.spare_bytes(config, held)) >= 0 else None

    def _smallest_layout(self) -> Layout | None:
        for layout in self._layouts():
            config = replace(self._config, **msgspec.structs.asdict(layout))
            reports = []
            for rank in range(config.ranks):
                reports.append(self._measure(config, rank))
                if not self._sized(config, reports):  # no later rank can make room
                    break
            else:
                return layout
        return None

    def _layouts(self) -> Iterator[Layout]:
        """Fewest ranks first, then fewest stages. Those that plainly cannot fit are left out, to save time."""
        config, decoder = self._config, self._family.decoder
        if config.num_gpu_blocks_override and config.num_gpu_blocks_override * config.block_size < (self._length or 2):
            return
        whole = self._measure(replace(config, tensor_parallel_size=1, pipeline_parallel_size=1), 0)
        # Ranks that share one memory gain no room from being more, unless each is given a cache of its own.
        most = 1 if self._machine.shared and not config.kv_cache_memory_bytes else _MOST_RANKS
        for ranks in range(1, most + 1):
            # The fullest rank holds at least an even share.
            weights, block = whole.weight_bytes // ranks, whole.block_bytes // ranks or 1
            even = replace(whole, weight_bytes=weights, block_bytes=block, feature_bytes=0)
            best_case = replace(config, tensor_parallel_size=ranks, pipeline_parallel_size=1, mm_encoder_cache_gb=0)
            if not self._sized(best_case, [even]):
                continue
            for stages in range(1, min(ranks, decoder.layers) + 1):
                if ranks % stages == 0 and ranks // stages <= decoder.heads.query:
                    yield Layout(ranks // stages, stages)

    def _shortfall(self, reports: list[RankReport], longest: int) -> str:
        if longest:
            return f"a sequence of {self._length:,} tokens does not fit; --max-model-len {longest} or less does"
        weights = size_text(max(report.weight_bytes for report in reports))
        if self._config.num_gpu_blocks_override or self._config.kv_cache_memory_bytes:
            return f"a KV cache of the given size does not fit beside {weights} of weights on a rank, or holds no block"
        return (
            f"the model does not fit: {weights} of weights on a rank, and the reserve for activations, "
            "leave no room for a KV cache"
        )

    def _advice(self, layout: Layout | None) -> str:
        if layout:
            tp, pp = layout.tensor_parallel_size, layout.pipeline_parallel_size
            return f"The smallest layout that fits is --tensor-parallel-size {tp} --pipeline-parallel-size {pp}"
        if self._machine.shared:
            return "No layout fits in this machine's memory; --device-memory plans for other devices"
        return f"No layout of up to {_MOST_RANKS} ranks fits"
