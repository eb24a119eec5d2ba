"""Host values to a device and back, without making the host wait for the work queued there.

torch's allocator of pinned memory reuses a block only once the copies that involve it have ended.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is aligned otherwise


def to_device(host: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor's values on `device`. For a CPU that is the tensor itself."""
    if device.type == "cpu":
        return host
    pinned = torch.empty(host.shape, dtype=host.dtype, pin_memory=device.type == "cuda")
    return pinned.copy_(host).to(device, non_blocking=True)


def stage(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.tensor(values, dtype=dtype, device=device)`, which would wait for the device."""
    return to_device(torch.tensor(values, dtype=dtype), device)


def stage_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Contiguous arrays of any types and shapes, in one copy."""
    parts = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return parts
    *starts, size = accumulate((-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays), initial=0)
    host = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    raw = host.numpy()
    for start, array in zip(starts, arrays, strict=True):
        raw[start : start + array.nbytes] = array.ravel().view(np.uint8)
    whole = host.to(device, non_blocking=True)
    return [
        whole[at : at + part.nbytes].view(part.dtype).view(part.shape) for at, part in zip(starts, parts, strict=True)
    ]


class Readback:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._host, self._device = tensor.to("cpu", non_blocking=True), tensor.device
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Waits for the work queued before the copy, and not for any queued since."""
        if self._arrived:
            # A new thread's device is the first, and waiting there would open a context in another rank's memory.
            with torch.cuda.device(self._device):
                self._arrived.synchronize()
        return self._host
