"""CUDA's graphs on a CPU. A replay repeats the recorded launches on the same memory, and runs no other Python."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from vlm.kernels import graphs


def replay_on_the_cpu(monkeypatch):
    """For PyTorch's operations, and Triton's kernels under its interpreter."""
    for name in ("graph_pool_handle", "Stream", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", _Graph)
    monkeypatch.setattr(graphs, "capture_shapes", graphs._Graphs)


class _Graph(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        self._launches, launch = [], GridExecutor.__call__

        def record(*arguments, **options):
            self._launches.append(partial(launch, *arguments, **options))

        self._patch = mock.patch.object(GridExecutor, "__call__", record)
        self._patch.start()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self._patch.stop()

    def replay(self):
        for launch in self._launches:
            launch()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        call = partial(operation, *arguments, **options or {})
        results = tree_leaves(result := call())
        if "lift_fresh" in operation.__name__ or not all(isinstance(each, Tensor) for each in results):
            raise RuntimeError(f"{operation} passes values between the host and the device during a capture")
        if "empty" in operation.__name__:  # so that reading what was never written shows
            self._launches.append(partial(result.fill_, torch.nan if result.is_floating_point() else 127))
        else:
            self._launches.append(partial(_repeat, call, results))
        return result


def _repeat(call, results):
    for recorded, new in zip(results, tree_leaves(call()), strict=True):
        if recorded.data_ptr() != new.data_ptr():
            recorded.copy_(new)
