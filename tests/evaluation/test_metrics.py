import numpy as np
import polars as pl
import pytest
from scipy import stats

from calmos_cache.evaluation import metrics
from calmos_cache.evaluation.metrics import (
    Ratings,
    average_over_seeds,
    compute_noise_ceiling,
    compute_paired_differences,
    compute_weighted_metrics,
)


def compute_reference_metrics(x, y):
    return [np.mean((x - y) ** 2), stats.pearsonr(x, y)[0], stats.spearmanr(x, y)[0], stats.kendalltau(x, y)[0]]


@pytest.mark.parametrize("seed", range(20))
def test_weighted_metrics_match_scipy_on_repeated_items(seed):
    random = np.random.default_rng(seed)
    size = random.integers(8, 200)
    x = random.normal(size=size).round(seed % 3)
    y = (x + random.normal(size=size)).round(seed % 4)
    weights = random.integers(0, 4, (3, size))
    for actual, counts in zip(compute_weighted_metrics(x, y, weights), weights, strict=True):
        np.testing.assert_allclose(actual, compute_reference_metrics(x.repeat(counts), y.repeat(counts)), atol=1e-10)


@pytest.mark.parametrize("unit_count", [30, 900])
def test_replicates_match_scipy_on_resampled_clips(monkeypatch, unit_count):
    monkeypatch.setattr(metrics, "REPLICATE_COUNT", 100)
    monkeypatch.setattr(metrics, "_MAX_BATCH_WEIGHTS", 900 * 60)
    random, unit = np.random.default_rng(1), np.arange(900) % unit_count
    x = random.integers(8, 41, 900) / 8
    y = (1e4 + x + random.normal(size=900)).round(2)
    actual = Ratings(x, [f"{number:03}" for number in unit]).run_bootstrap(y, "utterance").replicates
    for replicate, draw in zip(
        actual, np.random.default_rng(0).integers(unit_count, size=(100, unit_count)), strict=True
    ):
        counts = np.bincount(draw, minlength=unit_count)[unit]
        np.testing.assert_allclose(replicate, compute_reference_metrics(x.repeat(counts), y.repeat(counts)), rtol=1e-10)


def test_system_level_weights_systems_equally():
    random = np.random.default_rng(0)
    clips = pl.DataFrame({"s": random.choice(list("aaaabbcdefg"), 90), "x": random.random(90), "y": random.random(90)})
    means = clips.group_by("s").mean()
    actual = Ratings(clips["x"].to_numpy(), clips["s"].to_list()).compute_metrics(clips["y"].to_numpy(), "system")
    np.testing.assert_allclose(actual, compute_reference_metrics(means["x"].to_numpy(), means["y"].to_numpy()))


def test_undefined_correlation_is_explained():
    ratings, constant = Ratings(np.array([1.0, 2, 4]), ["a"] * 3), np.full(3, 0.1)
    assert np.isnan(ratings.compute_metrics(constant, "utterance")).tolist() == [False, True, True, True]
    assert "predictions are equal" in ratings.explain_undefined(constant, "utterance")
    assert "only one system" in ratings.explain_undefined(np.arange(3.0), "system")
    assert ratings.explain_undefined(np.arange(3.0), "utterance") is None


def draw_clustered_errors(random, systems):
    """Half of an MSE of 0.5 is shared by a system's clips."""
    return random.normal(0, 0.5, systems.max() + 1)[systems] + random.normal(0, 0.5, len(systems))


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.setattr(metrics, "REPLICATE_COUNT", 200)
    random, systems = np.random.default_rng(0), np.arange(240) % 40
    return random, systems, Ratings(random.normal(size=240), systems.astype(str).tolist())


def test_interval_coverage_with_clustered_errors(simulation):
    random, systems, ratings = simulation
    runs = (
        ratings.run_bootstrap(ratings.mos + draw_clustered_errors(random, systems), "utterance") for _ in range(150)
    )
    covered = [low <= 0.5 <= high for low, high in (run.compute_intervals()[0] for run in runs)]
    assert 0.89 <= np.mean(covered) <= 0.99  # resampling clips would cover about 0.8


def test_paired_differences_control_false_positives_and_detect_worse_method(simulation):
    random, systems, ratings = simulation

    def simulate_method(error_scale):
        return ratings.run_bootstrap(ratings.mos + error_scale * draw_clustered_errors(random, systems), "utterance")

    false_positives = []
    for _ in range(60):
        runs = [simulate_method(1) for _ in range(4)]
        _, low, high = compute_paired_differences([(a, b) for i, a in enumerate(runs) for b in runs[:i]], "mse").T
        false_positives.append(((low > 0) | (high < 0)).any())
    assert np.mean(false_positives) <= 0.1  # six uncorrected tests would give about 0.2
    assert compute_paired_differences([(simulate_method(2), simulate_method(1))], "mse")[0, 1] > 0


def test_seed_variance_widens_interval(simulation):
    _, _, ratings = simulation
    runs = [ratings.run_bootstrap(ratings.mos + offset, "utterance") for offset in (0.1, 0.2, 0.3)]
    averaged = average_over_seeds(runs)
    assert averaged.estimate[0] == pytest.approx(0.14 / 3)
    assert np.ptp(runs[0].compute_intervals()[0]) < 1e-9 < 0.04 < np.ptp(averaged.compute_intervals()[0])


@pytest.mark.parametrize("seed_count", [2, 3])
def test_false_positive_rate_with_dominant_seed_variance(seed_count):
    """The rate is integrated: with equal variances, Student's statistic is independent of each side's share of them."""
    shares = stats.beta.ppf(np.arange(0.5, 100) / 100, (seed_count - 1) / 2, (seed_count - 1) / 2)

    def create_bootstrap(variance):
        return metrics.Bootstrap(np.zeros(4), np.zeros((200, 4)), 40, seed_count, np.full(4, variance))

    pairs = [(create_bootstrap(share), create_bootstrap(1 - share)) for share in shares]
    critical_values = [compute_paired_differences([pair], "mse")[0, 2] for pair in pairs]
    assert 0.02 < 2 * stats.t.sf(critical_values, 2 * seed_count - 2).mean() < 0.05


def test_few_systems_have_intervals_only_with_clip_units():
    mos, systems = np.arange(30.0), list("abc") * 10
    by_clip = Ratings(mos, systems, units=[None] * 30)
    assert np.isnan(by_clip.run_bootstrap(mos**2, "system").compute_intervals()).all()
    assert np.isfinite(by_clip.run_bootstrap(mos**2, "utterance").compute_intervals()).all()
    by_system = Ratings(mos, systems).run_bootstrap(mos**2, "utterance")
    assert np.isnan(by_system.compute_intervals()).all()
    assert "there are 3" in by_system.reason


def test_dominant_system_has_no_interval():
    ratings = Ratings(np.arange(100.0), ["a"] * 85 + [None] * 15)
    assert "contain most of the clips" in ratings.run_bootstrap(np.arange(100.0), "utterance").reason


@pytest.mark.parametrize("level", ["utterance", "system"])
def test_pooled_correlations_are_weighted_means_within_corpora(level):
    random, systems = np.random.default_rng(0), np.arange(90) // 3
    offsets = np.where(systems < 10, 0, 5)
    clips = pl.DataFrame({"system": systems, "corpus": offsets})
    clips = clips.with_columns(x=offsets + random.normal(size=90), y=offsets + random.normal(size=90))
    ratings = Ratings(clips["x"].to_numpy(), systems.astype(str), corpora=offsets.astype(str))
    corpora = (clips if level == "utterance" else clips.group_by("system").mean()).partition_by("corpus")
    expected = [compute_reference_metrics(corpus["x"].to_numpy(), corpus["y"].to_numpy()) for corpus in corpora]
    bootstrap = ratings.run_bootstrap(clips["y"].to_numpy(), level)
    np.testing.assert_allclose(bootstrap.estimate, np.average(expected, 0, list(map(len, corpora))))
    assert (bootstrap.compute_intervals()[1:, 0] < 0).all()


def test_noise_ceiling_matches_metrics_of_true_scores():
    random = np.random.default_rng(0)
    truth = random.normal(3, 0.8, 20_000)
    ratings = truth[:, None] + random.normal(0, 0.9, (20_000, 8))
    ceiling = compute_noise_ceiling(ratings.mean(1), ratings.var(1, ddof=1), np.full(20_000, 8))
    np.testing.assert_allclose(ceiling, compute_reference_metrics(truth, ratings.mean(1))[:2], atol=0.005)
