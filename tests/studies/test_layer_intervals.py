import numpy as np
import pytest
from scipy import stats

from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.evaluation.results import ScoredSplit
from calmos_cache.studies.layer_intervals import average_curves, compute_layer_intervals


def simulate_split(random, system_count, error_scale=0.5):
    """Systems explain half of the variance of both the scores (1) and the errors."""
    systems = np.arange(system_count).repeat(8)
    mos, errors = (random.normal(size=(2, system_count))[:, systems] + random.normal(size=(2, len(systems)))) / 2**0.5
    ratings = Ratings(mos, list(map(str, systems)))
    return ScoredSplit(("corpus", "val", "utterance"), True, ratings, mos + error_scale * errors, np.zeros(len(mos)))


def test_intervals_cover_the_population_values():
    lcc = 1.25**-0.5
    expected = {"mse": 0.25, "lcc": lcc, "srcc": 6 / np.pi * np.arcsin(lcc / 2)}
    random = np.random.default_rng(0)
    trials = [compute_layer_intervals(simulate_split(random, 20)) for _ in range(300)]
    for metric, value in expected.items():
        coverage = np.mean([trial[metric][0] <= value <= trial[metric][1] for trial in trials])
        assert 0.9 <= coverage <= 0.99, metric


@pytest.mark.parametrize(("system_count", "error_scale", "absent"), [(9, 0.5, "srcc"), (20, 0, "mse")])
def test_no_interval_for_few_units_or_no_error(system_count, error_scale, absent):
    assert absent not in compute_layer_intervals(simulate_split(np.random.default_rng(0), system_count, error_scale))


def test_seeds_add_their_student_interval():
    estimates = np.array([0.5, 0.6, 0.55])
    ((estimate, low, high),) = average_curves([np.array([[x, x - 0.1, x]]) for x in estimates], "srcc")
    _, expected_high = stats.t.interval(0.95, 2, estimates.mean(), stats.sem(estimates))
    assert (estimate, high) == pytest.approx((0.55, expected_high))
    assert low == pytest.approx(0.55 - np.hypot(0.1, expected_high - 0.55))
