"""Host values to a device and back, without making the host wait for the work queued there.

torch's allocator of pinned memory reuses a block only once the copies that involve it have ended.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def to_device(host: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor's values on `device`. For a CPU that is the tensor itself."""
    if device.type == "cpu":
        return host
    return _pinned(host, device).to(device, non_blocking=True)


def stage(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.tensor(values, dtype=dtype, device=device)`, which would wait for the device."""
    return to_device(torch.tensor(values, dtype=dtype), device)


def copy_in(target: Tensor, host: Tensor) -> None:
    """Overwrite a contiguous tensor on any device with a CPU tensor of its type."""
    target.copy_(host if target.is_cpu else _pinned(host, target.device), non_blocking=True)


def _pinned(host: Tensor, device: torch.device) -> Tensor:
    return torch.empty(host.shape, dtype=host.dtype, pin_memory=device.type == "cuda").copy_(host)


class Readback:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Waits for the work queued before the copy, and not for any queued since."""
        if self._arrived:
            self._arrived.synchronize()
        return self._host
