from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs
from scipy import stats

from calmos_cache import open_cache, probe
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.models.card import render_model_card
from calmos_cache.models.config import PredictionInterval
from calmos_cache.models.serialization import read_model, read_outlier_detector
from calmos_cache.models.uncertainty import compute_conformal_radius, cross_fit_residuals
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import TrainingTask
from tests.support import write_synthetic_features


@pytest.fixture
def features(cache_directory):
    write_synthetic_features(cache_directory, clip_count=600, has_frames=False, scale=(0, 100))
    return open_cache().features("corpus", "synthetic")


def make_validation_task(features, rows, mos):
    ratings = Ratings(mos, features.clips["system"].gather(rows).to_list())
    return TrainingTask([features], rows[:0], mos[:0], rows, ratings, rows[:0], Recipe(calibration="fitted"), "cpu")


def train_ridge(tmp_path, **options):
    results = probe("corpus", out=tmp_path / "out", method="ridge", **options)
    return tmp_path / "out" / "models" / results.records[0].name, results.records[0]


def test_radius_is_conformal_order_statistic():
    radii = [compute_conformal_radius(-np.arange(1, count + 1), np.arange(count)) for count in (8, 9, 10, 19, 20, 99)]
    assert radii == [None, 9, 10, 18, 19, 90]


@pytest.mark.parametrize("clip_count", [8, 150])
def test_residual_calibration_excludes_clip_and_system(features, clip_count):
    random, rows = np.random.default_rng(0), np.arange(clip_count)
    outputs = random.uniform(2, 4, clip_count)
    mos = 0.7 * outputs + 1 + random.normal(0, 0.2, clip_count)
    folds, expected = rows % 15 % 10, np.empty(clip_count)  # the synthetic systems are assigned round-robin
    for fold in set(folds):
        line = stats.linregress(outputs[folds != fold], mos[folds != fold])
        expected[folds == fold] = (line.slope * outputs + line.intercept - mos)[folds == fold]
    np.testing.assert_allclose(
        cross_fit_residuals(make_validation_task(features, rows, mos), outputs), expected, atol=1e-9
    )


def test_interval_has_nominal_coverage_with_small_validation_split(features):
    random, rows, coverages = np.random.default_rng(0), np.arange(19), []
    task = make_validation_task(features, rows, np.zeros(19))
    systems = features.clips["system"].head(19).to_list()
    for _ in range(300):
        outputs = random.uniform(2, 4, 219)
        mos = 0.5 * outputs + 1.7 + 0.15 * random.standard_t(5, 219)
        task = replace(task, val_ratings=Ratings(mos[:19], systems))
        gain, offset = task.fit_calibration(outputs)
        radius = compute_conformal_radius(cross_fit_residuals(task, outputs), rows)
        coverages.append(np.mean(abs(gain * outputs + offset - mos)[19:] <= radius))
    assert 0.89 < np.mean(coverages) < 0.925


@pytest.mark.parametrize(("folds", "clip_count"), [(None, 120), (5, 600)])
def test_saved_interval_uses_corpus_scale(features, tmp_path, folds, clip_count):
    directory, record = train_ridge(tmp_path, folds=folds)
    interval, test = read_model(directory)[1].interval, record.predictions.filter(split="test")
    assert interval.clip_count == clip_count
    assert 0.82 < ((test["prediction"] - test["mos"]).abs() <= interval.radius).mean() < 0.96


def test_distance_is_rms_z_score_and_flags_only_outliers(features, tmp_path):
    directory, record = train_ridge(tmp_path)
    detector, means = read_outlier_detector(directory), features.mean[:, : record.layer + 1]
    distances = np.array([detector.compute_distance([mean]) for mean in means])
    assert np.mean(distances > 1) < 0.005
    assert stats.pearsonr(distances, np.sqrt(np.square(stats.zscore(means)).mean((1, 2))))[0] > 0.98
    assert all(detector.compute_distance([mean + 5 * means.std(0)]) > 1 for mean in means[::20])


def test_card_escapes_markup_and_reports_missing_interval(features, tmp_path):
    config = read_model(train_ridge(tmp_path)[0])[1]
    interval = PredictionInterval(coverage=0.9, radius=None, clip_count=4, reason="4 validation clips are too few")
    card = render_model_card(structs.replace(config, corpus="<img src=x>\n# [a](b)", interval=interval))
    assert r"**Corpus:** \<img src=x\> \# \[a\](b)" in card
    assert "no interval: 4 validation clips" in card
