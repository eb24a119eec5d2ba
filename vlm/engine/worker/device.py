"""A rank's device, and how much of its memory the rank may use."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vlm.config import EngineConfig
from vlm.engine.commands import Placement
from vlm.engine.host import available_memory, usable_cores
from vlm.errors import ConfigError

# `vlm plan` cannot run the model, and leaves this much of a GPU for activations, graphs and workspaces.
_GPU_HEADROOM = 3 * 2**30
# Beyond what was measured: real steps fragment memory otherwise, and each layer's cache is rounded up.
_GPU_MARGIN = 2**29
# Where other programs hold part of a GPU, this much of it stays free, unless gpu_memory_utilization leaves less.
_GPU_KEPT_FREE = 0.08


def claim_device(config: EngineConfig, placement: Placement) -> torch.device:
    """Select the rank's device, and limit torch's threads to the rank's share of the cores."""
    # For a GPU too: threads that spin after copying pixels would slow the other ranks' launches.
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(torch.get_num_threads(), usable_cores())
        if (threads := max(1, cores // placement.local_ranks)) != torch.get_num_threads():
            torch.set_num_threads(threads)
    gpus = torch.cuda.device_count()
    if config.device == "cpu" or (config.device == "auto" and gpus == 0):
        return torch.device("cpu")
    if gpus <= placement.device_index:
        raise ConfigError(f"device cuda needs a GPU for each of {placement.local_ranks} ranks, and PyTorch sees {gpus}")
    torch.cuda.set_device(placement.device_index)
    return torch.device("cuda", placement.device_index)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turn running out of GPU memory at start-up into a ConfigError that names the settings to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "the GPU has too little free memory for the weights, the KV cache and the largest step. `vlm plan` shows "
            "what fits; try a larger tensor_parallel_size, quantization fp8, enforce_eager, or a smaller "
            f"max_num_batched_tokens, max_num_seqs or KV cache. PyTorch says: {error}"
        ) from None


def release_gpu_scratch() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def used_bytes(device: torch.device) -> int:
    """What is in use on a GPU. Before a rank loads, that is what the driver and other programs hold."""
    if device.type == "cpu":
        return 0
    release_gpu_scratch()
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def free_bytes(config: EngineConfig, device: torch.device, local_ranks: int, used_by_others: int) -> int:
    """What one rank may spend on its caches, now that its weights are loaded. `used_by_others` is from before that.

    A GPU is asked just after its largest step, while torch still holds that step's memory and the graphs'.
    """
    if device.type == "cpu":
        return spendable(config, "cpu", available_memory() / local_ranks)
    torch.cuda.synchronize(device)
    return spendable(config, "cuda", *torch.cuda.mem_get_info(device), used_by_others, _GPU_MARGIN)


def spendable(
    config: EngineConfig,
    device_type: str,
    free: float,
    total: int = 0,
    used_by_others: int = 0,
    headroom: int = _GPU_HEADROOM,
) -> int:
    """The part of a device's free memory that caches may take. `used_by_others` is outside our share."""
    if device_type == "cpu":
        return int(free * 0.8)
    not_ours = total * (1 - config.gpu_memory_utilization)
    kept_free = max(not_ours - used_by_others, min(not_ours, total * _GPU_KEPT_FREE))
    return int(free - kept_free) - headroom
