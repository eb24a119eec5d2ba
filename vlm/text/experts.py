"""A mixture of experts. Each rank holds some inner columns of every expert, so the load is level under any routing."""

from dataclasses import dataclass

from torch import Tensor

from vlm.kernels import Activation, Experts
from vlm.parallel.layers import Residual, own_range, stack_rows, summed
from vlm.parallel.loader import Loader


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int  # for each token


class MixtureOfExperts:
    def __init__(self, loader: Loader, width: int, inner: int, activation: Activation, routing: Routing) -> None:
        self._kernels, self._group = loader.kernels, loader.group
        self._activation, self._chosen = activation, routing.chosen
        # A rounded router would send tokens to other experts, and save next to nothing.
        router = loader.at("gate").unquantized("int8", "fp8")
        self._router = router.pack(router.matrix((routing.experts, width)))
        mine = own_range(loader, inner)
        ups, downs = [], []
        for index in range(routing.experts):
            gate, down, up = (loader.at(f"experts.{index}.{name}") for name in ("w1", "w2", "w3"))
            ups.append(stack_rows([(gate, inner, mine), (up, inner, mine)], width, bias=False, gated=True))
            downs.append(down.pack(down.matrix((width, inner), columns=mine), summed=True))
        self._experts = Experts(ups, downs)

    def add_to(self, residual: Tensor, x: Tensor) -> Residual:
        scores, added = self._kernels.linear(x, self._router), residual if self._group.leads else None
        y = self._kernels.experts(x, scores, self._experts, self._chosen, self._activation, added)
        return Residual(summed(y, self._kernels, self._group))
