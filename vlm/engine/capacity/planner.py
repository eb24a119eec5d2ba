"""Works out, without loading a model, whether a layout fits and which is the smallest that does."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.checkpoint.headers import NoHeadersError, stored_shapes
from vlm.checkpoint.spec import ModelSpec
from vlm.checkpoint.tensors import StoredTensors, refuse_unread
from vlm.config import EngineConfig
from vlm.engine.capacity.report import Capacity, size_text
from vlm.engine.commands import Loaded, RankReport
from vlm.engine.scheduler.budgets import choose_budgets, wanted_length
from vlm.engine.worker.device import available_memory, spendable
from vlm.engine.worker.load import load_shard
from vlm.errors import ConfigError
from vlm.kernels import Fp8Matrix, Kernels, Matrix, Weight, select_kernels
from vlm.kernels.cpu import CpuKernels
from vlm.kernels.reference import ReferenceKernels
from vlm.kernels.triton import weights
from vlm.models import family_of
from vlm.models.discovery import describe_settings
from vlm.models.dummy import DummyTensors
from vlm.parallel.group import Group
from vlm.parallel.loader import TensorSource


class Machine(msgspec.Struct, frozen=True):
    device: str
    memory_bytes: int
    shared: bool = False  # all ranks draw on the one memory, where otherwise each has this much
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
        """What `free_bytes` would tell ranks that have loaded these weights."""
        spares = self.spare_bytes(config, weights)
        return [spendable(config, self.device, spare, self.memory_bytes, self.taken_bytes) for spare in spares]

    def text(self) -> str:
        size = size_text(self.memory_bytes)
        if self.shared:
            return f"this machine's CPU, with {size} available"
        return f"a {'CPU' if self.device == 'cpu' else 'GPU'} with {size} for each rank"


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


def planned_kernels(device: torch.device, dtype: torch.dtype, choice: str) -> Kernels:
    """As `select_kernels`, but only to be measured, so the machine needs neither Triton nor a GPU."""
    if choice == "triton" or (choice == "auto" and device.type == "cuda"):
        return _TritonMeter(torch.device("meta"), dtype)
    return select_kernels(device, dtype, choice)


def measure_rank(
    config: EngineConfig, spec: ModelSpec, source: TensorSource, kernels: Kernels, rank: int
) -> RankReport:
    """What `rank` would report on these kernels, but for the native ones' padding."""
    stage, member = divmod(rank, config.tensor_parallel_size)
    meter = kernels if isinstance(kernels, _TritonMeter) else _Meter(kernels)
    return load_shard(config, spec, source, meter, _Alone(member, config.tensor_parallel_size), stage).report


class _Meter(ReferenceKernels):
    """Packs meta tensors in the types that another back end would store."""

    def __init__(self, real: Kernels) -> None:
        super().__init__(torch.device("meta"), real.dtype)
        self.activation_dtype = real.activation_dtype
        self._native = isinstance(real, CpuKernels)

    def pack(
        self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False, scales: Tensor | None = None
    ) -> Weight:
        rows, columns = matrix.shape
        if not self._native:
            storage, scales = self.activation_dtype, None
        elif isinstance(matrix, Fp8Matrix):
            storage, scales = matrix.values.dtype, matrix.scales
        elif scales is not None:
            storage = torch.int8
        else:
            storage = min(self.dtype, matrix.dtype, key=lambda dtype: dtype.itemsize)
        data = torch.empty(rows, columns, dtype=storage, device=self.device)
        bias = None if bias is None else bias.to(self.activation_dtype)
        return Weight(rows // 2 if gated else rows, columns, gated, data, bias, scales)


class _TritonMeter(ReferenceKernels):
    """Packs meta tensors with the GPU back end's own code."""

    def describe(self) -> str:
        return "Triton"

    def pack(
        self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False, scales: Tensor | None = None
    ) -> Weight:
        return weights.pack(self.device, self.dtype, matrix, bias, gated, scales)


class _Alone(Group):
    """A member of a group whose other ranks are not there."""

    def sum(self, tensor: Tensor) -> None:
        pass

    def max(self, tensor: Tensor) -> None:
        pass
