"""A step replayed from CUDA graphs, one for each of a few shapes."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlm.errors import EngineError

# A longer step keeps a GPU busy while the host launches the next, and its graph would hold more memory.
_MOST_CHUNK_TOKENS = 2048
# Before this version, PyTorch's allocator and generator stay in a capture that CUDA refuses to end.
_SURVIVES_BROKEN_CAPTURES = torch.__version__ >= "2.13"


class CaptureError(EngineError):
    """A step that runs eagerly could not be captured. If that was `harmless`, the process can go on without graphs."""

    def __init__(self, cause: BaseException, *, harmless: bool) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}".partition("\n")[0])
        self.harmless = harmless


class Shape(NamedTuple):
    tokens: int
    sequences: int


def buckets(max_rows: int) -> list[int]:
    """The batch sizes that are captured, in rising order. Above 8 rows, under half of a batch is padding."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 64)]
    return [size for size in sizes if size < max_rows] + [max_rows]


def chunk_shapes(max_tokens: int, max_sequences: int) -> list[Shape]:
    """The shapes with more tokens than sequences that are captured, in rising order.

    Empty sequences cost attention some idle programs, so a small batch gets shapes of its own.
    """
    tokens = [16, 32, 64, *range(128, _MOST_CHUNK_TOKENS + 1, 128)]
    tokens = tokens[: bisect_left(tokens, max_tokens) + 1]
    return sorted({Shape(count, min(most, max_sequences, count - 1)) for count in tokens for most in (8, 64, count)})


def capture(device: torch.device, step: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
    """As `Kernels.capture`. Rows are rounded up to a bucket, so every row of the step's inputs must be safe to run."""
    sizes = buckets(max_rows)
    run = capture_shapes(device, lambda shape: step(shape.tokens), [Shape(size, size) for size in sizes])

    def replay(rows: int) -> Tensor:
        size = sizes[bisect_left(sizes, rows)]
        return run(Shape(size, size))[:rows]

    return replay


def capture_shapes(
    device: torch.device, step: Callable[[Shape], Tensor], shapes: Sequence[Shape]
) -> Callable[[Shape], Tensor]:
    """A faster `step` for just these shapes. Its results differ only in their rows: at most one for each token.

    A result is valid until the next call. On a CPU the step runs without graphs. After a CaptureError no shape has
    a graph: destroying one can free the cuBLAS workspace that the others use.
    """
    return _Graphs(device, step, shapes) if device.type == "cuda" else step


class _Graphs:
    def __init__(self, device: torch.device, step: Callable[[Shape], Tensor], shapes: Sequence[Shape]) -> None:
        self._step = step  # keeps alive the tensors whose addresses the graphs hold
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        gc.collect()  # an old graph that is destroyed during a capture spoils it
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        largest = step(max(shapes))
        outputs = largest.new_empty(max(shapes).tokens, *largest.shape[1:])
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for shape in sorted(shapes, reverse=True):  # the smaller fit in the memory of the largest
                # Compiling, and cuBLAS's and NCCL's first use of a stream, cannot be captured.
                output = outputs[: len(step(shape))]
                torch.cuda.synchronize(device)
                self._graphs[shape] = self._record(shape, output, pool), output
        torch.cuda.current_stream(device).wait_stream(stream)

    def __call__(self, shape: Shape) -> Tensor:
        graph, output = self._graphs[shape]
        graph.replay()
        return output

    def _record(self, shape: Shape, output: Tensor, pool: Any) -> torch.cuda.CUDAGraph:
        graph, ended = torch.cuda.CUDAGraph(), False
        try:
            # NCCL's watchdog thread queries events, which the default mode would take for an error.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output.copy_(self._step(shape))
            finally:
                graph.capture_end()
                ended = True
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = error if ended else error.__context__ or error  # the end fails only because the step did
            raise CaptureError(cause, harmless=ended or _SURVIVES_BROKEN_CAPTURES) from error
        return graph
