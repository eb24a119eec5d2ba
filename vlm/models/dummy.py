"""Made-up weights, for sizing and timing a model from its config alone."""

import math
import zlib

import torch
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.models.discovery import stored_dtype
from vlm.models.registry import family_of
from vlm.parallel.scales import OPTIONAL_SCALES

_ROW_STEP = 17
_STARTS = 2**16
_ONES = ("weight", "scale", "scalar", "_max")  # other vectors are zeros, and a lower bound is -1


class DummyTensors:
    """A TensorSource that has whatever the config calls for. Values depend on the name alone, not on the layout."""

    def __init__(self, spec: ModelSpec, device: str = "cpu") -> None:
        self._dtype, self._device = getattr(torch, stored_dtype(spec.config)), device
        self._has_head = family_of(spec).stores_head
        self._noise = torch.empty(0)
        self.unread: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return not name.endswith(OPTIONAL_SCALES) and (self._has_head or not name.endswith("lm_head"))

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        assert shape is not None
        if len(shape) < 2 or self._device == "meta":
            value = name.endswith(_ONES) - name.endswith("_min")
            return torch.full(shape, value, dtype=self._dtype, device=self._device)
        # Rows are overlapping windows on one run of noise, since drawing billions of numbers takes minutes.
        rows, columns = shape[0], math.prod(shape[1:])
        while len(self._noise) < _STARTS + rows * _ROW_STEP + columns:
            more = torch.randn(2**20, generator=torch.Generator().manual_seed(len(self._noise)))
            self._noise = torch.cat([self._noise, 0.02 * more]).to(self._dtype)
        start = zlib.crc32(name.encode()) % _STARTS
        return self._noise.as_strided((rows, columns), (_ROW_STEP, 1), start).unflatten(1, shape[1:])
