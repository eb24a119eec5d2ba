"""95% intervals and paired tests, for verdicts and for scores between 0 and 1."""

from collections.abc import Sequence
from math import fsum, sqrt
from statistics import NormalDist

import numpy as np

Z_95 = NormalDist().inv_cdf(0.975)
_SIGN_BITS = 16  # a permutation test tries 2^16 patterns of signs: all of them, for up to 16 changed scores
_SIGNS_AT_ONCE = 2**22


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """Wilson's interval for a proportion."""
    centre = (correct + Z_95**2 / 2) / (total + Z_95**2)
    half = Z_95 * sqrt(correct * (total - correct) / total + Z_95**2 / 4) / (total + Z_95**2)
    return (centre - half if correct else 0.0), (centre + half if correct < total else 1.0)


def mean_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Agresti and Coull's interval, applied to a mean of scores.

    Scores pile up at one end, and a small sample often has none of the rare ones at the other. Student's interval and
    the bootstrap are then far too narrow.
    """
    return _padded_interval(scores, {0.0: Z_95**2 / 2, 1.0: Z_95**2 / 2})


def difference_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Agresti and Min's interval for the mean of paired differences, which keeps a width when nothing has changed."""
    return _padded_interval(differences, {-1.0: 0.5, 0.0: 1.0, 1.0: 0.5})


def _padded_interval(values: Sequence[float], padding: dict[float, float]) -> tuple[float, float]:
    """The normal interval after adding pseudo-observations: each a value with its weight. They span the range."""
    weighted = [*((value, 1.0) for value in values), *padding.items()]
    size = len(values) + sum(padding.values())
    centre = fsum(weight * value for value, weight in weighted) / size
    half = Z_95 * sqrt(fsum(weight * (value - centre) ** 2 for value, weight in weighted)) / size
    return max(min(padding), centre - half), min(max(padding), centre + half)


def mcnemar_p(lost: int, gained: int) -> float:
    """McNemar's exact two-sided test: how often fair coins would split the changed verdicts so unevenly."""
    changed = lost + gained
    tail, ways = 0, 1
    for heads in range(min(lost, gained) + 1):
        tail += ways
        ways = ways * (changed - heads) // (heads + 1)
    return min(1.0, 2 * tail / 2**changed)


def permutation_p(differences: Sequence[float]) -> float:
    """The paired two-sided permutation test: how often random signs give the differences so large a sum."""
    sizes = np.sort(np.abs([each for each in differences if each]))  # sorted, so that the rows' order is irrelevant
    observed = abs(fsum(differences)) - 1e-9  # an equal sum counts, however it is rounded

    def count_extreme(positive: np.ndarray) -> int:
        return int((np.abs(2 * (positive @ sizes) - sizes.sum()) >= observed).sum())

    if len(sizes) <= _SIGN_BITS:
        patterns = np.arange(2 ** len(sizes))[:, None] >> np.arange(len(sizes)) & 1
        return count_extreme(patterns) / len(patterns)
    random, draws, step = np.random.default_rng(0), 2**_SIGN_BITS, max(1, _SIGNS_AT_ONCE // len(sizes))
    shapes = ((min(step, draws - done), len(sizes)) for done in range(0, draws, step))
    return (1 + sum(count_extreme(random.integers(2, size=shape, dtype=bool)) for shape in shapes)) / (1 + draws)
