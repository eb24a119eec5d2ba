"""Timers, and the limits of the device that times are held against."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Limits:
    source: str
    bandwidth: float  # bytes per second
    flops: float  # dense bf16


# From NVIDIA's data sheets, by the name that the driver gives.
_PUBLISHED = {
    "NVIDIA H100 80GB HBM3": Limits("published", 3.35e12, 989e12),
    "NVIDIA H200": Limits("published", 4.8e12, 989e12),
    "NVIDIA A100-SXM4-80GB": Limits("published", 2.039e12, 312e12),
}


def dtype_on(device: torch.device) -> torch.dtype:
    """Triton's interpreter has no bfloat16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def wall_seconds(call: Callable[[], object], device: torch.device) -> float:
    """The median after a warm-up, host work included. On a CPU, one cold run."""

    def once() -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first = once()
    return statistics.median(once() for _ in range(3)) if device.type == "cuda" else first


def device_seconds(call: Callable[[], object], device: torch.device, graph: bool = True) -> float:
    """The median between device events, from a cold cache. A graph leaves out the cost of launching."""
    if device.type != "cuda":
        return wall_seconds(call, device)
    from triton.testing import do_bench

    call()
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            call()
        call = captured.replay
    return do_bench(call, warmup=20, rep=100, return_mode="median") / 1e3


def limits_of(device: torch.device) -> list[Limits]:
    """As measured by a large copy and a large product, then as published if that is known."""
    edge, name = (8192, torch.cuda.get_device_name(device)) if device.type == "cuda" else (64, "")
    source = torch.randn(8 * edge, edge, device=device, dtype=torch.bfloat16)
    copy = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / device_seconds(lambda: copy.copy_(source), device, graph=False)
    flops = 2 * edge**3 / device_seconds(lambda: source[:edge] @ source[-edge:].T, device)
    return [Limits("measured", bandwidth, flops), *filter(None, [_PUBLISHED.get(name)])]
