"""What the engine asks of a tower and its projector. The HTTP process reads this too, and loads no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, TypeVar

from vlm.prompt import Tile

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
# A run through a tower. It yields after each of the tower's layers, where it may be paused, and returns its result.
Pass = Generator[None, None, T]


def finish(running: Pass[T]) -> T:
    """Run the rest of a pass."""
    while True:
        try:
            next(running)
        except StopIteration as end:
            result: T = end.value
            return result


class Encoder(ABC):
    """Gives each tile one row of the decoder's `feature_width` for each of its prompt positions."""

    @abstractmethod
    def start(self, tiles: Sequence[Tile]) -> Pass[Sequence[Tensor]]:
        """The rows are valid until the next pass."""

    def __call__(self, tiles: Sequence[Tile]) -> Sequence[Tensor]:
        return finish(self.start(tiles))

    def capture(self) -> None:  # noqa: B027
        """Record CUDA graphs of the tower's layers, for small passes."""


class Tower(ABC):
    @abstractmethod
    def __call__(self, tiles: Sequence[Tile]) -> Pass[Tensor]: ...

    def capture(self) -> None:  # noqa: B027
        """As `Encoder.capture`."""


class ProjectedTower(Encoder):
    """`project` turns the tower's output into the rows of all tiles, end to end. `rows` counts those of one."""

    def __init__(
        self, tower: Tower, project: Callable[[Tensor, Sequence[Tile]], Tensor], rows: Callable[[Tile], int]
    ) -> None:
        self._tower, self._project, self._rows = tower, project, rows

    def capture(self) -> None:
        self._tower.capture()

    def start(self, tiles: Sequence[Tile]) -> Pass[Sequence[Tensor]]:
        return self._project((yield from self._tower(tiles)), tiles).split([*map(self._rows, tiles)])
