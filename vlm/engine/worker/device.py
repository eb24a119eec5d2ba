"""A rank's device, and its share of this machine's cores and memory."""

import ctypes
import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from vlm.config import EngineConfig
from vlm.engine.commands import Placement
from vlm.errors import ConfigError

_CGROUPS = Path("/sys/fs/cgroup")
# `vlm plan` cannot run the model, and leaves this much of a GPU for activations, graphs and workspaces.
_GPU_HEADROOM = 3 * 2**30
# Beyond what was measured: real steps fragment memory otherwise, and each layer's cache is rounded up.
_GPU_MARGIN = 2**29
# Where other programs hold part of a GPU, this much of it stays free, unless gpu_memory_utilization leaves less.
_GPU_KEPT_FREE = 0.08


def claim_device(config: EngineConfig, place: Placement) -> torch.device:
    # For a GPU too: threads that spin after copying pixels would slow the other ranks' launches.
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(torch.get_num_threads(), usable_cores())
        if (threads := max(1, cores // place.local_ranks)) != torch.get_num_threads():
            torch.set_num_threads(threads)
    gpus = torch.cuda.device_count()
    if config.device == "cpu" or (config.device == "auto" and gpus == 0):
        return torch.device("cpu")
    if gpus <= place.device_index:
        raise ConfigError(f"device cuda needs a GPU for each of {place.local_ranks} ranks, and PyTorch sees {gpus}")
    torch.cuda.set_device(place.device_index)
    return torch.device("cuda", place.device_index)


@contextmanager
def naming_remedies() -> Iterator[None]:
    """For a start, where running out of a GPU's memory is a matter of settings."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "the GPU has too little free memory for the weights, the KV cache and the largest step. `vlm plan` shows "
            "what fits; try a larger tensor_parallel_size, quantization fp8, or a smaller max_num_batched_tokens, "
            f"max_num_seqs or KV cache. PyTorch says: {error}"
        ) from None


def release_loading_scratch() -> None:
    """glibc keeps freed memory that lies between live blocks, and loading leaves a tenth of a gigabyte of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_gpu_scratch() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def taken_bytes(device: torch.device) -> int:
    """What is in use on a GPU. Before a rank loads, that is what the driver and other programs hold."""
    if device.type == "cpu":
        return 0
    release_gpu_scratch()
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def free_bytes(config: EngineConfig, device: torch.device, local_ranks: int, taken: int) -> int:
    """What one rank may spend on its caches, now that its weights are loaded. `taken` is from before that.

    A GPU is asked just after its largest step, while torch still holds that step's memory and the graphs'.
    """
    if device.type == "cpu":
        return spendable(config, "cpu", available_memory() / local_ranks)
    torch.cuda.synchronize(device)
    return spendable(config, "cuda", *torch.cuda.mem_get_info(device), taken, _GPU_MARGIN)


def spendable(
    config: EngineConfig, device_type: str, free: float, total: int = 0, taken: int = 0, headroom: int = _GPU_HEADROOM
) -> int:
    """The part of a device's free memory that caches may take. What others have `taken` is outside our share."""
    if device_type == "cpu":
        return int(free * 0.8)
    not_ours = total * (1 - config.gpu_memory_utilization)
    kept_free = max(not_ours - taken, min(not_ours, total * _GPU_KEPT_FREE))
    return int(free - kept_free) - headroom


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """The affinity mask, or the container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(folder / "cpu.max") for folder in _own_cgroups(cgroups)]
    quotas.append(_numbers(cgroups / "cpu/cpu.cfs_quota_us") + _numbers(cgroups / "cpu/cpu.cfs_period_us"))
    # Rounded down: threads that outrun the quota are all stopped together.
    return max(1, min([cores, *(quota[0] // quota[1] for quota in quotas if len(quota) == 2)]))


def available_memory() -> float:
    available: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    if (kibibytes := _field(Path("/proc/meminfo"), "MemAvailable:")) is not None:
        available = kibibytes * 1024
    places = [(folder, "memory.max", "anon") for folder in _own_cgroups(_CGROUPS)]
    for folder, limit_file, used_field in [*places, (_CGROUPS / "memory", "memory.limit_in_bytes", "total_rss")]:
        limit = min(_numbers(folder / limit_file), default=math.inf)
        available = min(available, limit - (_field(folder / "memory.stat", used_field) or 0))
    return available


def _own_cgroups(root: Path) -> list[Path]:
    """This process's version 2 group and those above it, any of which may set a limit."""
    paths = [Path(line[3:].lstrip("/")) for line in _text(Path("/proc/self/cgroup")).splitlines() if line[:3] == "0::"]
    return [root, *(root / part for path in paths for part in (path, *path.parents))]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _field(path: Path, name: str) -> int | None:
    return next((int(line.split()[1]) for line in _text(path).splitlines() if line.split()[:1] == [name]), None)
