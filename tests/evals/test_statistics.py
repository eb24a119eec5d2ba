import random

import numpy as np
import pytest
from scipy import stats

from vlm.evals.statistics import difference_interval, mcnemar_p, mean_interval, permutation_p, wilson_interval


@pytest.mark.parametrize(("count", "total"), [(0, 1), (1, 1), (0, 30), (7, 30), (15, 30), (329, 900), (5100, 10500)])
def test_against_scipy(count, total):
    result = stats.binomtest(count, total)
    assert wilson_interval(count, total) == pytest.approx(tuple(result.proportion_ci(method="wilson")))
    assert mcnemar_p(count, total - count) == pytest.approx(result.pvalue)


def test_no_changed_verdict_is_no_evidence():
    low, high = difference_interval([0] * 900)
    assert mcnemar_p(0, 0) == permutation_p([0] * 900) == 1
    assert low == -high < 0


def test_the_interval_of_a_difference_covers_the_truth():
    rng = random.Random(0)
    samples = [rng.choices([-1, 1, 0], [0.05, 0.1, 0.85], k=200) for _ in range(1000)]
    intervals = [difference_interval(each) for each in samples]
    assert 930 < sum(low <= 0.05 <= high for low, high in intervals) < 975


SCORES = {
    "anls": lambda rng, size: rng.choice(3, size, p=[0.1, 0.1, 0.8]).choose([0, rng.uniform(0.5, 1, size), 1]),
    "a few ruined pages": lambda rng, size: np.where(rng.random(size) < 0.05, 0.95, rng.beta(1, 50, size)),
    "spread out": lambda rng, size: rng.random(size),
}


@pytest.mark.parametrize("size", [10, 30, 200])
@pytest.mark.parametrize("kind", SCORES)
def test_the_intervals_of_scores_cover_the_truth(kind, size):
    rng = np.random.default_rng(0)
    a = SCORES[kind](rng, (400, size))
    b = np.where(rng.random(a.shape) < 0.3, SCORES[kind](rng, a.shape) ** 2, a)  # most replies stay as they were
    for interval, samples in ((mean_interval, a), (difference_interval, b - a)):
        lows, highs = np.array([interval(sample) for sample in samples.tolist()]).T
        assert ((lows <= samples.mean()) & (samples.mean() <= highs)).mean() > 0.93
        assert ((lows <= samples.mean(1)) & (samples.mean(1) <= highs)).all()


@pytest.mark.parametrize("kind", SCORES)
def test_with_many_scores_the_intervals_are_students(kind):
    a, b = SCORES[kind](np.random.default_rng(0), (2, 20_000))
    for ours, test in (
        (mean_interval(a), stats.ttest_1samp(a, 0)),
        (difference_interval(b - a), stats.ttest_rel(b, a)),
    ):
        low, high = test.confidence_interval()
        assert ours == pytest.approx((low, high), abs=0.02 * (high - low))


@pytest.mark.parametrize("size", [2, 7, 12])
def test_the_exact_permutation_test_against_scipy(size):
    differences = np.random.default_rng(size).choice([-0.3, 0, 0.1, 0.2, 0.7], size)  # with sums that tie
    expected = stats.permutation_test([differences], np.sum, permutation_type="samples", n_resamples=np.inf)
    assert permutation_p(differences) == pytest.approx(expected.pvalue)


def test_the_sampled_permutation_test_of_verdicts_is_mcnemars():
    differences = [-1] * 40 + [0] * 50 + [1] * 60
    assert permutation_p(differences) == pytest.approx(stats.binomtest(40, 100).pvalue, abs=0.003)
    assert permutation_p(differences[::-1]) == permutation_p(differences)
