from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from benchmarks.significance import SCENARIOS
from calmos_cache.evaluation import metrics
from calmos_cache.evaluation.metrics import Bootstrap, PairedDifferences, Ratings, average_over_seeds
from calmos_cache.evaluation.significance import run_paired_tests


@pytest.mark.parametrize("metric", ["mse", "srcc"])
@pytest.mark.parametrize("seed_counts", [(1,), (1, 2, 3)])
def test_interval_verdict_and_adjusted_p_value_agree(monkeypatch, metric, seed_counts):
    monkeypatch.setattr(metrics, "REPLICATE_COUNT", 200)
    random = np.random.default_rng(0)
    ratings = Ratings(random.uniform(1, 5, 120), (np.arange(120) % 40).astype(str))

    def simulate_method(index):
        errors = random.normal(0, 0.2 + 0.05 * index, 120) + random.normal(
            0, 0.02, (seed_counts[index % len(seed_counts)], 120)
        )
        return average_over_seeds([ratings.run_bootstrap(ratings.mos + row, "utterance") for row in errors])

    tests = run_paired_tests(list(combinations(map(simulate_method, range(16)), 2)), metric)
    rejections = [test.p_adjusted <= 0.05 for test in tests]
    assert 10 < sum(rejections) < 110
    assert rejections == [test.low > 0 or test.high < 0 for test in tests]
    assert rejections == [test.to_columns("difference", "a", "b")["verdict"].endswith("better") for test in tests]
    assert all(test.p_value <= test.p_adjusted <= min(1, 120 * test.p_value) for test in tests)
    assert (np.diff([test.p_adjusted for test in sorted(tests, key=lambda test: test.p_value)]) >= 0).all()


def test_p_value_approximates_paired_t_test():
    random = np.random.default_rng(0)
    ratings, errors = Ratings(np.zeros(400), [None] * 400), random.uniform(0, 1, (2, 400)) + np.array([[0], [0.04]])
    (test,) = run_paired_tests([tuple(ratings.run_bootstrap(row**0.5, "utterance") for row in errors)], "mse")
    assert test.p_adjusted == test.p_value
    assert stats.norm.isf(test.p_value / 2) == pytest.approx(abs(stats.ttest_rel(*errors).statistic), rel=0.2)


def test_p_values_approximate_t_test_and_tukey_range_on_system_means():
    random, systems = np.random.default_rng(0), np.arange(600) // 2
    ratings = Ratings(np.zeros(600), systems.astype(str))
    noise = random.uniform(-0.5, 0.5, (4, 300))
    system_errors = noise - noise.mean(1, keepdims=True) + np.array([[1], [1.02], [1.05], [1.065]])
    bootstraps = [ratings.run_bootstrap(row[systems] ** 0.5, "utterance") for row in system_errors]
    tests = run_paired_tests(list(combinations(bootstraps, 2)), "mse")
    statistics = np.abs([stats.ttest_rel(*pair).statistic for pair in combinations(system_errors, 2)])
    z_scores = stats.norm.isf([test.p_value / 2 for test in tests])
    # The replicates' skewness has a Monte Carlo error, which can only widen a margin.
    max_tail_factor = 1 + 2 * 3 * (6 / metrics.REPLICATE_COUNT) ** 0.5
    assert (z_scores < 1.05 * statistics).all()
    assert (z_scores > statistics / max_tail_factor).all()
    tukey_p_values = stats.studentized_range.sf(z_scores * 2**0.5, 4, np.inf)
    np.testing.assert_allclose([test.p_adjusted for test in tests], tukey_p_values, atol=0.04)


def test_false_positives_with_ten_systems(monkeypatch):
    monkeypatch.setattr(metrics, "REPLICATE_COUNT", 200)
    unadjusted, adjusted, power = SCENARIOS[0].measure_rates(60).T
    assert unadjusted.max() <= 0.05
    assert adjusted.max() <= 0.05
    assert power[0].min() > 0.05  # of MSE; with so few systems it is low


@pytest.mark.parametrize("seed_counts", [(2, 2), (3, 3), (2, 10)])
def test_false_positives_with_unequal_seed_variances(seed_counts):
    random = np.random.default_rng(0)

    def simulate_method(seed_count, deviation):
        scores = random.normal(0, deviation, seed_count)
        variance = np.full(4, scores.var(ddof=1) / seed_count)
        return Bootstrap(np.full(4, scores.mean()), np.zeros((2, 4)), 40, seed_count, variance)

    pairs = [tuple(map(simulate_method, seed_counts, (1, 0.1))) for _ in range(2000)]
    rate = np.mean(PairedDifferences(pairs, "mse").compute_p_values() <= 0.05)
    assert stats.binomtest(round(2000 * rate), 2000, 0.05, "greater").pvalue > 0.01  # pooling would give over 10%
