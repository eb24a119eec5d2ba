"""The rotary positions of the sequences that a rank has seated."""

from itertools import accumulate

import numpy as np

from vlm.engine.commands import StepPlan
from vlm.models.family import Family
from vlm.text.positions import Positions


class SeatPositions:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._seats: dict[int, Positions] = {}  # only those whose positions are not their indices

    def __call__(self, plan: StepPlan, indices: np.ndarray) -> np.ndarray:
        """From each token's index in its sequence: [tokens, axes], or [tokens] where all axes agree."""
        for seating in plan.seatings:
            self._seats.pop(seating.seat, None)
            if seating.tiles and (described := self._family.positions(seating.tiles)):
                self._seats[seating.seat] = described
        if not self._seats:
            return indices
        rows = [self._seats.get(seat) for seat in plan.seats]
        positions = indices + np.repeat([row.offset if row else 0 for row in rows], plan.counts)
        for row, start, count, end in zip(rows, plan.starts, plan.counts, accumulate(plan.counts), strict=True):
            if row and start < len(row.listed):
                listed = row.listed[start : start + count]
                if positions.ndim == 1:
                    positions = positions[:, None].repeat(listed.shape[1], 1)
                positions[end - count :][: len(listed)] = listed
        return positions
