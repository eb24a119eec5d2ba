"""Works out, without loading a model, whether a layout fits and which is the smallest that does."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.checkpoint.adapters.merge import MergedTensors
from vlm.checkpoint.headers import NoHeadersError, refuse_unread, stored_entries
from vlm.checkpoint.spec import ModelSpec
from vlm.checkpoint.tensors import StoredTensors
from vlm.config import EngineConfig
from vlm.engine.capacity.report import Capacity, size_text
from vlm.engine.commands import Loaded, Pools, RankReport
from vlm.engine.host import available_memory
from vlm.engine.scheduler.budgets import choose_budgets, wanted_length
from vlm.engine.worker.device import spendable
from vlm.engine.worker.load import load_shard, with_adapter
from vlm.errors import ConfigError
from vlm.kernels import Kernels, Matrix, Weight, select_kernels
from vlm.kernels.reference import ReferenceKernels
from vlm.kernels.triton import weights as triton_weights
from vlm.models import family_of
from vlm.models.discovery import resolve_settings
from vlm.models.dummy import DummyTensors
from vlm.parallel.group import Group
from vlm.parallel.loader import TensorSource

_MAX_RANKS = 64


class Machine(msgspec.Struct, frozen=True):
    """The kind of device that is planned for, and its memory."""

    device: str
    memory_bytes: int
    shared: bool = False  # whether all ranks share `memory_bytes`; otherwise each has that much
    taken_bytes: int = 0  # by other programs, and by the GPU's driver

    @classmethod
    def of(cls, config: EngineConfig, device_memory: int | None) -> "Machine":
        if device_memory is not None:
            return cls("cpu" if config.device == "cpu" else "cuda", device_memory)
        if config.device != "cpu" and torch.cuda.device_count():
            free, total = torch.cuda.mem_get_info(0)
            return cls("cuda", total, taken_bytes=total - free)
        if config.device == "cuda":
            raise ConfigError("PyTorch sees no GPU; give the size of one, as in --device-memory 80GiB")
        return cls("cpu", int(available_memory()), shared=True)

    def spare_bytes(self, config: EngineConfig, held: list[int]) -> list[int]:
        """What is left on each rank's device, once the ranks of every replica hold this much."""
        if self.shared:
            spare = (self.memory_bytes // config.data_parallel_size - sum(held)) // config.ranks
            return [spare] * len(held)
        return [self.memory_bytes - self.taken_bytes - size for size in held]

    def free_bytes(self, config: EngineConfig, weights: list[int]) -> list[int]:
        """The free memory that each rank would report after loading weights of these sizes."""
        spares = self.spare_bytes(config, weights)
        return [spendable(config, self.device, spare, self.memory_bytes, self.taken_bytes) for spare in spares]

    def text(self) -> str:
        size = size_text(self.memory_bytes)
        if self.shared:
            return f"this machine's CPU, with {size} available"
        return f"a {'CPU' if self.device == 'cpu' else 'GPU'} with {size} for each rank"


class Layout(msgspec.Struct, frozen=True):
    """How a replica's ranks divide the model: TP x PP."""

    tensor_parallel_size: int
    pipeline_parallel_size: int


class Forecast(msgspec.Struct, frozen=True):
    """The answer of `vlm plan`. Its fields are those of `--json`."""

    model: str
    layout: Layout
    machine: Machine
    from_headers: bool  # whether shapes came from the safetensors headers, or from the config alone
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
    """Plan for devices of `device_memory` bytes each, or without it for this machine's."""
    return _Planner(config, device_memory).forecast()


class _Planner:
    def __init__(self, config: EngineConfig, device_memory: int | None) -> None:
        self._config = config
        self._machine = machine = Machine.of(config, device_memory)
        self._spec = spec = resolve_settings(config)
        self._family = family_of(spec)
        self._length = wanted_length(config, self._family)
        self._kernels = planned_kernels(torch.device(machine.device), getattr(torch, spec.dtype), config.kernels)
        self._notes: list[str] = []
        self._source: StoredTensors | MergedTensors | DummyTensors = DummyTensors(spec, "meta")
        try:
            if config.load_format != "dummy":
                self._source = _from_headers(config, spec)
        except NoHeadersError as error:
            self._spec = resolve_settings(replace(config, load_format="dummy"))
            self._notes.append(f"Going by the config alone, as {error}.")
        if spec.adapter:
            self._notes.append(f"The adapter {spec.adapter.name} is merged into {spec.adapter.base}.")
        needed = config.ranks * config.data_parallel_size
        if device_memory is None and machine.device == "cuda" and (gpus := torch.cuda.device_count()) < needed:
            self._notes.append(f"This layout needs {needed} GPUs, and this machine has {gpus}.")

    def forecast(self) -> Forecast:
        config = self._config
        reports = [self._measure(config, rank) for rank in range(config.ranks)]
        refuse_unread(self._family.unexpected(self._source.unread))
        room, longest = self._cache_size(replace(config, max_model_len="auto"), reports) or (Pools(0), 0)
        sized = self._cache_size(config, reports)
        # A length that does not fit is shown beside the cache that there is room for.
        room = room._replace(blocks=longest // config.block_size)
        pools, length = sized or (room, self._length or self._family.decoder.max_positions)
        smallest = None if sized else self._smallest_layout()
        return Forecast(
            model=config.model,
            layout=Layout(config.tensor_parallel_size, config.pipeline_parallel_size),
            machine=self._machine,
            from_headers=not isinstance(self._source, DummyTensors),
            notes=self._notes,
            capacity=Capacity.of(config, self._spec, self._loaded(config, reports), pools, length),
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

    def _cache_size(self, config: EngineConfig, reports: list[RankReport]) -> tuple[Pools, int] | None:
        """The pools and `max_model_len` that a server would choose, or None if it could not start."""
        try:
            budgets, length = choose_budgets(config, self._family, self._loaded(config, reports))
        except ConfigError:
            return None
        # A server does not check an explicit cache size, and would run out of memory later.
        held = [report.weight_bytes + report.bytes_of(budgets.pools) for report in reports]
        return (budgets.pools, length) if min(self._machine.spare_bytes(config, held)) >= 0 else None

    def _smallest_layout(self) -> Layout | None:
        for layout in self._layouts():
            config = replace(self._config, **msgspec.structs.asdict(layout))
            reports = []
            for rank in range(config.ranks):
                reports.append(self._measure(config, rank))
                if not self._cache_size(config, reports):  # no later rank can make room
                    break
            else:
                return layout
        return None

    def _layouts(self) -> Iterator[Layout]:
        """Layouts to try, by fewest ranks and then fewest stages. Those that plainly cannot fit are left out."""
        config, decoder = self._config, self._family.decoder
        if config.num_gpu_blocks_override and config.num_gpu_blocks_override * config.block_size < (self._length or 2):
            return
        whole = self._measure(replace(config, tensor_parallel_size=1, pipeline_parallel_size=1), 0)
        # Ranks that share one memory gain no room from being more, unless each is given a cache of its own.
        most = 1 if self._machine.shared and not config.kv_cache_memory_bytes else _MAX_RANKS
        for ranks in range(1, most + 1):
            # The fullest rank holds at least an even share.
            sizes = "weight_bytes", "block_bytes", "window_block_bytes", "state_bytes"
            even = replace(whole, feature_bytes=0, **{name: getattr(whole, name) // ranks for name in sizes})
            best_case = replace(config, tensor_parallel_size=ranks, pipeline_parallel_size=1, mm_encoder_cache_gb=0)
            if not self._cache_size(best_case, [even]):
                continue
            for stages in range(1, min(ranks, decoder.max_stages) + 1):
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
        return f"No layout of up to {_MAX_RANKS} ranks fits"


def _from_headers(config: EngineConfig, spec: ModelSpec) -> StoredTensors | MergedTensors:
    named = replace(config, model=spec.adapter.base) if spec.adapter else config
    base = StoredTensors(stored_entries(named, Path(spec.folder), spec.weights_format), spec.weights_format)
    if not spec.adapter:
        return base
    folder = Path(spec.adapter.folder)
    entries = stored_entries(replace(config, model=spec.adapter.name), folder, "adapter")
    return with_adapter(spec, base, StoredTensors(entries), folder)


def planned_kernels(device: torch.device, dtype: torch.dtype, choice: str) -> Kernels:
    """As `select_kernels`, but only to be asked for sizes, so the machine needs neither Triton nor a GPU."""
    if choice == "triton" or (choice == "auto" and device.type == "cuda"):
        return _TritonSizes(torch.device("meta"), dtype)
    return select_kernels(device, dtype, choice)


def measure_rank(
    config: EngineConfig, spec: ModelSpec, source: TensorSource, kernels: Kernels, rank: int
) -> RankReport:
    """Load a rank on the meta device, and return what it would report on `kernels`, apart from weights' padding."""
    stage, tp_rank = divmod(rank, config.tensor_parallel_size)
    group = _StubGroup(tp_rank, config.tensor_parallel_size)
    return load_shard(config, spec, source, _MetaKernels(kernels), group, stage).report


class _MetaKernels(ReferenceKernels):
    """Packs each matrix into a meta tensor of the size that another back end would give it."""

    def __init__(self, real: Kernels) -> None:
        super().__init__(torch.device("meta"), real.dtype)
        self.activation_dtype = real.activation_dtype
        self._real = real

    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        rows, columns = matrix.shape
        size = self._real.packed_bytes(matrix) + (0 if bias is None else rows * self.activation_dtype.itemsize)
        data = torch.empty(size, dtype=torch.uint8, device=self.device)
        return Weight("meta", rows // 2 if gated else rows, columns, gated, data)

    def cached_head_size(self, size: int) -> int:
        return self._real.cached_head_size(size)


class _TritonSizes(ReferenceKernels):
    """Gives the GPU back end's name and sizes without importing Triton."""

    def describe(self) -> str:
        return "Triton"

    def packed_bytes(self, matrix: Matrix) -> int:
        return triton_weights.packed_bytes(self.dtype, matrix)


class _StubGroup(Group):
    """One rank of a group whose collectives do nothing, since the other ranks do not exist."""

    def sum(self, tensor: Tensor) -> None:
        pass

    def max(self, tensor: Tensor) -> None:
        pass
