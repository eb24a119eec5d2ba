"""Mixtures of experts, whose weights are stored as a module for each expert or stacked in two tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vlm.architecture import Activation
from vlm.errors import ConfigError
from vlm.kernels import Experts
from vlm.parallel.layers import MLP, Residual, all_reduce, rank_range, stack_rows
from vlm.parallel.loader import Loader
from vlm.parallel.scales import QUANTIZED_LEAVES
from vlm.parallel.stored import unstacked

_MODULES = ("gate_proj", "up_proj", "down_proj")


class MixtureOfExperts:
    """A router, and each token's `top_k` experts, weighted by the softmax of their scores."""

    def __init__(
        self,
        loader: Loader,
        width: int,
        inner: int,
        activation: Activation,
        *,
        experts: int,
        top_k: int,
        names: Sequence[str] = _MODULES,
    ) -> None:
        self._kernels, self._group = loader.kernels, loader.group
        self._activation, self._top_k = activation, top_k
        # A rounded router would send tokens to other experts, and save next to nothing.
        router = loader.at("gate").unquantized()
        self._router = router.pack(router.matrix((experts, width)))
        self._experts = load_experts(loader.at("experts"), width, inner, experts, names)
        self.up = self._experts.up[0]  # as an MLP's: a matrix that reads the input

    def add_to(self, residual: Tensor, x: Tensor) -> Residual:
        scores, added = self._kernels.linear(x, self._router), self._other_terms(residual, x)
        y = self._kernels.experts(x, scores, self._experts, self._top_k, self._activation, added)
        return Residual(all_reduce(y, self._kernels, self._group))

    def _other_terms(self, residual: Tensor, x: Tensor) -> Tensor | None:
        """What this rank adds to the sum beside its part of the chosen experts."""
        return residual if self._group.leads else None


class MixtureWithSharedExpert(MixtureOfExperts):
    """Every token also passes through one more expert, which has a gate of its own."""

    def __init__(
        self, loader: Loader, width: int, inner: int, activation: Activation, *, experts: int, top_k: int, shared: int
    ) -> None:
        super().__init__(loader, width, inner, activation, experts=experts, top_k=top_k)
        self._shared = MLP(loader.at("shared_expert"), _MODULES, (width, shared, width), activation, bias=False)
        gate = loader.at("shared_expert_gate").unquantized()
        self._gate = gate.pack(gate.matrix((1, width)))

    def _other_terms(self, residual: Tensor, x: Tensor) -> Tensor:
        return self._shared.gated_term(residual, x, self._kernels.linear(x, self._gate))


def load_experts(loader: Loader, width: int, inner: int, count: int, names: Sequence[str] = _MODULES) -> Experts:
    """Each rank holds some inner columns of every expert, so the load is level under any routing.

    `names` are those of an expert's gate, up and down, where each is a module.
    """
    columns, ups, downs = rank_range(loader, inner), [], []
    if loader.has("0"):
        for index in range(count):
            gate, up, down = (loader.at(f"{index}.{name}") for name in names)
            ups.append(stack_rows([(gate, inner, columns), (up, inner, columns)], width, bias=False, gated=True))
            downs.append(down.pack(down.matrix((width, inner), columns=columns), columns=columns))
        return Experts(ups, downs)
    transposed = _is_transposed(loader, width, inner, count)
    if loader.has("gate_proj"):  # compressed-tensors may stack without fusing
        for parts in zip(*(_unstacked(loader, name, count) for name in _MODULES[:2]), strict=True):
            ups.append(stack_rows([(part, inner, columns) for part in parts], width, bias=False, gated=True))
    else:
        halves = columns, range(inner + columns.start, inner + columns.stop)
        for both in _unstacked(loader, "gate_up_proj", count, transposed):
            ups.append(stack_rows([(both, 2 * inner, rows) for rows in halves], width, bias=False, gated=True))
    for down in _unstacked(loader, "down_proj", count, transposed):
        downs.append(down.pack(down.matrix((width, inner), columns=columns), columns=columns))
    return Experts(ups, downs)


def _is_transposed(loader: Loader, width: int, inner: int, count: int) -> bool:
    """Older checkpoints store [experts, in, out]. One of the two tensors may be square, but never both."""
    if any(loader.has(f"down_proj.{leaf}") for leaf in ("weight", *QUANTIZED_LEAVES)):
        return False
    stacks = [loader.source.read(loader.prefix + name, None) for name in ("gate_up_proj", "down_proj")]
    shapes, per_element = [list(stack.shape) for stack in stacks], [1 + (each.dtype == torch.uint8) for each in stacks]
    usual = [[count, 2 * inner, width // per_element[0]], [count, width, inner // per_element[1]]]
    if shapes not in (usual, [[count, columns, rows] for _, rows, columns in usual]):
        raise ConfigError(
            f"the tensors {loader.prefix}gate_up_proj and down_proj have shapes {shapes[0]} and {shapes[1]}, "
            f"but the config needs {usual[0]} and {usual[1]}, or both transposed"
        )
    return shapes != usual


def _unstacked(loader: Loader, name: str, count: int, transposed: bool = False) -> Iterator[Loader]:
    for part in unstacked(loader.source, loader.prefix + name, count, transposed):
        yield replace(loader, source=part, prefix=f"{loader.prefix}{name}.")
