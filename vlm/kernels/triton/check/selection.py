"""Compares each operation with the reference as a model first calls it, and replaces those that fail.

An operation is replaced whole, or for one weight format. Ranks then settle on the safest choice that any of them made:
each computes norms and routes experts for itself, so they need the same bits, and must all capture graphs or none.
"""

import logging
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.runtime.errors import OutOfResources

from vlm.errors import EngineError
from vlm.kernels.interface import Experts, Kernels, KVCache, PagedBatch, StateBatch, Weight
from vlm.kernels.triton.check.fallback import EAGER_ONLY
from vlm.kernels.triton.check.probes import PROBES, Inputs
from vlm.kernels.triton.weights import FORMATS

_log = logging.getLogger("vlm")


class Choice(IntEnum):
    """From the fastest to the safest."""

    USUAL = 0
    NO_SDPA = 1
    LESS_MEMORY = 2
    CAUTIOUS = 3
    PYTORCH = 4


_WORDS = {
    Choice.NO_SDPA: "Triton's kernel",
    Choice.LESS_MEMORY: "a smaller tile",
    Choice.CAUTIOUS: "the smallest tile",
    Choice.PYTORCH: "PyTorch's operation",
}
_COSTS_OF_PYTORCH = {
    **dict.fromkeys(EAGER_ONLY, ", without CUDA graphs"),
    "packed_attention": ", so a tower whose shape follows its images runs without CUDA graphs",
}
_TILED = ("packed_attention", "paged_attention", "linear", "mlp", "experts")
_BY_FORMAT = ("lookup", "linear", "mlp", "experts")
_NORMS = ("add_norm", "norm_for")  # they go with `norm`, since ranks may call different ones for one layer
Unit = tuple[str, str]  # an operation, and its weights' format if it has any
_UNITS = [(operation, format) for operation in PROBES for format in (FORMATS if operation in _BY_FORMAT else [""])]


@dataclass
class _Call:
    operation: str
    unit: Unit
    arguments: list[Any]
    options: dict[str, Any]
    passed: Choice | None = None


class Selection:
    def __init__(self, kernels: Kernels, choices: Mapping[Choice, Kernels], *, may_fall_back: bool) -> None:
        """Takes over the operations of `kernels`, which is none of the `choices`."""
        self._kernels, self._choices, self._may_fall_back = kernels, choices, may_fall_back
        self._chosen = dict.fromkeys(_UNITS, Choice.USUAL)
        self._calls: dict[Hashable, _Call] = {}

    def check(self, run: Callable[[], object], largest: Callable[[Tensor], None]) -> None:
        """As `Kernels.self_check`."""
        self._route(self._checked, list(PROBES))
        try:
            run()
            # A choice that another rank forces may fail here in turn.
            for _ in Choice:
                choices = torch.tensor(list(self._chosen.values()), device=self._kernels.device)
                largest(choices)
                for unit, choice in zip(_UNITS, map(Choice, choices.tolist()), strict=True):
                    if choice > self._chosen[unit]:
                        self._replace(unit, choice, "failed its check on another rank")
                        self._settle(unit)
        finally:
            self._calls.clear()
            replaced = {operation for (operation, _), choice in self._chosen.items() if choice}
            self._route(self._replaced, [name for name in PROBES if _unit(name, ())[0] in replaced])

    @property
    def allows_graphs(self) -> bool:
        return not any(unit[0] in EAGER_ONLY and choice == Choice.PYTORCH for unit, choice in self._chosen.items())

    @property
    def pads_lengths(self) -> bool:
        return self._chosen["packed_attention", ""] != Choice.PYTORCH

    def describe(self) -> list[str]:
        return [f"{_WORDS[choice]} for {_name(unit)}" for unit, choice in self._chosen.items() if choice]

    def _route(self, through: Callable[..., Any], operations: list[str]) -> None:
        """Attributes hide these methods. The others are called directly, so passing costs a step nothing."""
        for operation in PROBES:
            vars(self._kernels).pop(operation, None)
        vars(self._kernels).update({operation: partial(through, operation) for operation in operations})

    def _replaced(self, operation: str, *arguments: Any, **options: Any) -> Any:
        return getattr(self._choices[self._chosen[_unit(operation, arguments)]], operation)(*arguments, **options)

    def _checked(self, operation: str, *arguments: Any, **options: Any) -> Any:
        unit = _unit(operation, arguments)
        key = operation, *options, *map(_signature, [*arguments, *options.values()])
        if key not in self._calls and not _is_empty(arguments):
            named = {name: _shape_of(value) for name, value in options.items()}
            self._calls[key] = _Call(operation, unit, list(map(_shape_of, arguments)), named)
            self._settle(unit)
        while True:
            try:
                return self._replaced(operation, *arguments, **options)
            except Exception as error:  # at a size that the probe did not reach
                if self._chosen[unit] == Choice.PYTORCH:
                    raise
                self._give_up(unit, _explain(error))
                self._settle(unit)

    def _settle(self, unit: Unit) -> None:
        """Go down the choices until one passes for every shape seen so far."""
        while (choice := self._chosen[unit]) != Choice.PYTORCH:
            call = next((call for call in self._calls.values() if call.unit == unit and call.passed != choice), None)
            if call is None:
                return
            if fault := self._fault(call, choice):
                self._give_up(unit, fault)
            else:
                call.passed = choice

    def _fault(self, call: _Call, choice: Choice) -> str | None:
        def results(choice: Choice) -> list[Tensor]:
            # By default the reference could pick the very fused attention that it is to judge.
            with sdpa_kernel(SDPBackend.MATH) if choice == Choice.PYTORCH else nullcontext():
                return list(PROBES[call.operation](Inputs(self._choices[choice]), *call.arguments, **call.options))

        try:
            expected = results(Choice.PYTORCH)
        except Exception as failure:  # which says nothing against the kernel
            if not self._may_fall_back:
                raise
            _log.warning("The kernel for %s is unchecked, as its reference %s.", _name(call.unit), _explain(failure))
            return None
        try:
            error = max(map(relative_error, results(choice), expected))
        except Exception as failure:
            return _explain(failure)
        return None if error <= _tolerance(call, self._kernels.dtype) else f"is off by {error:.0%}"

    def _give_up(self, unit: Unit, fault: str) -> None:
        if not self._may_fall_back:
            raise EngineError(f"the kernel for {_name(unit)} {fault}, and VLM_KERNEL_FALLBACK is 0")
        try:
            torch.ones(1, device=self._kernels.device).item()
        except Exception as error:  # such as after an illegal address
            raise EngineError(
                f"the kernel for {_name(unit)} {fault}, and left the GPU unusable; use kernels='reference'"
            ) from error
        helps = {
            Choice.NO_SDPA: unit[0] == "packed_attention",
            # After a wrong result, a like tile could have the same fault, and pass by luck.
            Choice.LESS_MEMORY: unit[0] in _TILED and OutOfResources.__name__ in fault,
            Choice.CAUTIOUS: unit[0] in _TILED,
            Choice.PYTORCH: True,
        }
        self._replace(unit, next(choice for choice in helps if helps[choice] and choice > self._chosen[unit]), fault)

    def _replace(self, unit: Unit, choice: Choice, fault: str) -> None:
        self._chosen[unit] = choice
        cost = _COSTS_OF_PYTORCH.get(unit[0], "") if choice == Choice.PYTORCH else ""
        _log.warning("The kernel for %s %s. Using %s instead%s.", _name(unit), fault, _WORDS[choice], cost)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest, as a share of its column's largest value, since real weights have columns far above the rest."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return torch.inf
    if not expected.is_floating_point() or not expected.numel():
        return float(not torch.equal(actual, expected))
    known = expected.isfinite().all(0)  # random inputs may overflow float16
    actual, expected = (part.float().where(known, 0) for part in (actual, expected))
    sizes = expected.abs().amax(0)
    errors = (actual - expected).abs() / sizes.maximum(sizes.mean()).clamp(min=1e-6)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def _tolerance(call: _Call, dtype: torch.dtype) -> float:
    """Far above rounding, and far below a wrong tile. The reference does not round activations to FP8."""
    if call.operation == "logit_rules":
        return 1e-4
    if call.operation == "norm_for":
        return 0.08
    if call.unit in (("mlp", "fp8"), ("experts", "fp8")):
        return 0.2
    return 0.06 if dtype == torch.bfloat16 or call.unit[1] == "fp8" else 0.015


def _explain(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):  # no fault of the kernel's
        raise error
    lines = str(error).strip().splitlines() or [""]
    return f"raised {type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1][:200].rstrip('.')}"


def _name(unit: Unit) -> str:
    return unit[0] + (f" ({unit[1]})" if unit[1] else "")


def _unit(operation: str, arguments: tuple[Any, ...]) -> Unit:
    for argument in arguments if operation in _BY_FORMAT else ():
        if isinstance(argument, Weight | Experts):
            return operation, (argument if isinstance(argument, Weight) else argument.up[0]).format
    return "norm" if operation in _NORMS else operation, ""


def _is_empty(arguments: tuple[Any, ...]) -> bool:
    """Whether the rank has no part in this layer."""
    first = arguments[0]
    return not (first.out_features if isinstance(first, Weight) else first.numel() if isinstance(first, Tensor) else 1)


def _shape_of(value: Any) -> Any:
    """Activations and caches without their memory."""
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, KVCache):
        return replace(value, keys=_shape_of(value.keys), values=_shape_of(value.values))
    return value


def _signature(value: Any) -> Hashable:
    """What chooses a kernel's variant, apart from the number of rows."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape[1:]
    if isinstance(value, PagedBatch | StateBatch):
        return getattr(value, "last_visible", None) is None
    if isinstance(value, Experts):
        return frozenset(map(_signature, [*value.up, *value.down])), len(value.up), value.gains is None
    if is_dataclass(value):
        return tuple(_signature(getattr(value, field.name)) for field in fields(value))
    return None if isinstance(value, list | tuple) else value
