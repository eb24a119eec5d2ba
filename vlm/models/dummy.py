"""Made-up weights, for sizing and timing a model from its config alone."""

import math
import re
import zlib
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.kernels import FP8
from vlm.models.discovery import stored_dtype
from vlm.models.registry import family_of
from vlm.parallel.scales import OPTIONAL_SCALES, QUANTIZED_LEAVES
from vlm.parallel.schemes import Scheme
from vlm.parallel.stored import scattered_groups

_ROW_STEP = 17
_STARTS = 2**16
_ONES = ("weight", "scale", "scalar", "_max")  # other vectors are zeros, and a lower bound is -1
_SPREAD = 0.02  # of a matrix's elements
_CODE_SPREADS = {"fp8": 32.0, "int8": 32.0, "int4": 4.6, "fp4": 2.9}
_compiled = cache(re.compile)  # a config may list more patterns than `re` keeps
_ROUTER = re.compile(r"\.(gate|shared_expert_gate|router\.proj)$")


class DummyTensors:
    """A TensorSource that has whatever the config calls for. Values depend on the name alone, not on the layout.

    If the config is quantized, so are the matrices that it targets in the decoder's layers, in compressed-tensors'
    layout. The tower and the vocabulary stay wide, as they do in most checkpoints.
    """

    def __init__(self, spec: ModelSpec, device: str = "cpu") -> None:
        family, quantization = family_of(spec), spec.quantization
        self._dtype, self._device = getattr(torch, stored_dtype(spec.config)), device
        self._scale_dtype = torch.float16 if quantization.method in ("awq", "gptq") else self._dtype
        self._has_head = family.stores_head
        # A config may name a module as transformers does now or did before, or as vLLM does.
        self._bodies = {*family.body_names, "model.language_model", "language_model.model", "model"}
        self._ignore = quantization.ignore
        self._schemes = sorted(quantization.schemes, key=lambda scheme: "" in scheme.targets)  # a name wins over "all"
        self._scheme_in_layer = cache(self._find_scheme)
        self._shapes: dict[str, tuple[int, int]] = {}  # of quantized modules, whose values are read before their scales
        self._noise: dict[torch.dtype, Tensor] = {}
        self.unread: set[str] = set()

    def __contains__(self, name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        if leaf in QUANTIZED_LEAVES:
            return (scheme := self._scheme(module)) is not None and leaf in _leaves(scheme)
        return not name.endswith(OPTIONAL_SCALES) and (self._has_head or not name.endswith("lm_head"))

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        module, _, leaf = name.rpartition(".")
        is_matrix = leaf in QUANTIZED_LEAVES or (leaf == "weight" and (shape is None or len(shape) == 2))
        if is_matrix and (scheme := self._scheme(module)):
            return self._quantized(module, leaf, shape, scheme)
        assert shape is not None
        if len(shape) < 2:
            return self._full(shape, name.endswith(_ONES) - name.endswith("_min"), self._dtype)
        return self._random(name, shape, self._dtype)

    def _scheme(self, module: str) -> Scheme | None:
        body, _, inside = module.partition(".layers.")
        if not self._schemes or body not in self._bodies or _ROUTER.search(inside):
            return None
        return self._scheme_in_layer(re.sub(r"experts\.\d+", "experts.0", inside))

    def _find_scheme(self, inside: str) -> Scheme | None:
        names = [f"{body}.layers.{inside}" for body in self._bodies]
        if _matches(self._ignore, names):
            return None
        return next((scheme for scheme in self._schemes if _matches(scheme.targets, names)), None)

    def _quantized(self, module: str, leaf: str, shape: tuple[int, ...] | None, scheme: Scheme) -> Tensor:
        step = _SPREAD / _CODE_SPREADS[scheme.format]
        if leaf in ("weight", "weight_packed"):
            dtype = {"fp8": FP8, "int8": torch.int8, "int4": torch.int32, "fp4": torch.uint8}[scheme.format]
            if shape is None:  # only the type is wanted
                return self._full((), 0, dtype)
            self._shapes[module] = shape[0], shape[1] * (1 if leaf == "weight" else 2 * dtype.itemsize)
            return self._random(module, shape, dtype)
        rows, columns = self._shapes[module]
        height, width = scheme.block or (1, columns)
        table = -(-rows // height), -(-columns // width)
        if leaf == "weight_g_idx":
            assert shape is not None
            return scattered_groups(shape[0], width).to(self._device)
        if leaf == "weight_zero_point":
            return self._full((-(-rows // 8), table[1]), 0x77777777, torch.int32)
        if leaf == "weight_global_scale":
            return self._full((1,), 1 / step, torch.float32)
        return self._full(table, 1, FP8) if scheme.format == "fp4" else self._full(table, step, self._scale_dtype)

    def _full(self, shape: tuple[int, ...], value: float, dtype: torch.dtype) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=self._device)

    def _random(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._device == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        # Rows are overlapping windows on one run of noise, since drawing billions of numbers takes minutes.
        rows, columns = shape[0], math.prod(shape[1:])
        noise = self._noise.get(dtype, torch.empty(0, dtype=dtype))
        while len(noise) < _STARTS + rows * _ROW_STEP + columns:
            noise = self._noise[dtype] = torch.cat([noise, _drawn(dtype, seed=len(noise))])
        start = zlib.crc32(name.encode()) % _STARTS
        return noise.as_strided((rows, columns), (_ROW_STEP, 1), start).unflatten(1, shape[1:])


def _drawn(dtype: torch.dtype, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    if dtype in (torch.int32, torch.uint8):  # packed codes
        return torch.randint(256, (2**20,), generator=generator, dtype=torch.uint8).view(dtype)
    normal = torch.randn(2**20, generator=generator)
    return (normal * (_CODE_SPREADS["int8"] if dtype.itemsize == 1 else _SPREAD)).clamp(-127, 127).to(dtype)


def _leaves(scheme: Scheme) -> list[str]:
    optional = {
        "weight_packed": scheme.format in ("int4", "fp4"),
        "weight_global_scale": scheme.format == "fp4",
        "weight_zero_point": not scheme.symmetric,
        "weight_g_idx": scheme.act_order,
    }
    return ["weight_scale", *(leaf for leaf, present in optional.items() if present)]


def _matches(patterns: Iterable[str], names: list[str]) -> bool:
    try:
        return any(any(map(_compiled(pattern).match, names)) for pattern in patterns)
    except re.error as error:
        raise ConfigError(f"the quantization_config has a pattern for modules that is not valid: {error}") from None
