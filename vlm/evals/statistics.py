"""Intervals at 95%, and the exact paired test."""

from math import sqrt
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    half = _Z * sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    return (centre - half if correct else 0.0), (centre + half if correct < total else 1.0)


def mcnemar_p(lost: int, gained: int) -> float:
    """Two-sided and exact: how often fair coins would split the changed verdicts at least this unevenly."""
    changed = lost + gained
    tail, ways = 0, 1
    for heads in range(min(lost, gained) + 1):
        tail += ways
        ways = ways * (changed - heads) // (heads + 1)
    return min(1.0, 2 * tail / 2**changed)


def difference_interval(lost: int, gained: int, total: int) -> tuple[float, float]:
    """Agresti and Min's interval for paired proportions, which keeps a width when no verdict has changed."""
    size = total + 2
    centre = (gained - lost) / size
    half = _Z * sqrt(lost + gained + 1 - (gained - lost) ** 2 / size) / size
    return max(-1.0, centre - half), min(1.0, centre + half)
