"""A step replayed from CUDA graphs, one for each of a few batch sizes."""

import gc
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor


def buckets(max_rows: int) -> list[int]:
    """The batch sizes that are captured, in rising order. Above 8 rows, under half of a batch is padding."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 64)]
    return [size for size in sizes if size < max_rows] + [max_rows]


def capture(device: torch.device, step: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
    """As `Kernels.capture`. Rows are rounded up to a bucket, so every row of the step's inputs must be safe to run.

    On a CPU the buckets run without graphs.
    """
    sizes = buckets(max_rows)
    run = _Graphs(device, step, sizes) if device.type == "cuda" else step
    return lambda rows: run(sizes[bisect_left(sizes, rows)])[:rows]


class _Graphs:
    def __init__(self, device: torch.device, step: Callable[[int], Tensor], sizes: list[int]) -> None:
        self._step = step  # keeps alive the tensors whose addresses the graphs hold
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        gc.collect()  # an old graph that is destroyed during a capture spoils it
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._output = torch.empty_like(step(sizes[-1]))
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for size in reversed(sizes):  # the smaller fit in the memory of the largest
                step(size)  # compiling, and cuBLAS's and NCCL's first use of a stream, cannot be captured
                torch.cuda.synchronize(device)
                graph = self._graphs[size] = torch.cuda.CUDAGraph()
                # NCCL's watchdog thread queries events, which the default mode would take for an error.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._output[:size].copy_(step(size))
                finally:
                    graph.capture_end()
        torch.cuda.current_stream(device).wait_stream(stream)

    def __call__(self, size: int) -> Tensor:
        self._graphs[size].replay()
        return self._output
