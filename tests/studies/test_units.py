"""Calibration and intervals count independent units."""

import json

import numpy as np
import polars as pl
import pytest

from calmos_cache import open_cache, probe
from calmos_cache.evaluation import metrics
from calmos_cache.store.revisions import History, Revision
from tests.simulations import Population, simulate_confidence_intervals, simulate_models
from tests.studies.support import ROW_INDEX, relabel_corpus
from tests.support import write_synthetic_features

CLUSTERED = Population(0.9, has_equal_sizes=False)


@pytest.mark.parametrize("system_count", [5, 8, 20, 100])
def test_confidence_intervals_cover_or_are_empty(system_count, monkeypatch):
    monkeypatch.setattr(metrics, "REPLICATE_COUNT", 200)
    trial_count = {20: 60, 100: 20}.get(system_count, 1)
    coverage = simulate_confidence_intervals(CLUSTERED, system_count, trial_count, population_size=2000)
    assert coverage is None if system_count < 10 else coverage.mean() >= 0.9


@pytest.mark.parametrize("calibration", ["shrunk", "fitted"])
@pytest.mark.parametrize("system_count", [1, 5, 8, 20, 100])
def test_calibration_preserves_mse_and_prediction_intervals_cover(system_count, calibration):
    coverage, mse_ratio = simulate_models(CLUSTERED, system_count, 60, calibration)
    assert mse_ratio <= 1.03
    assert coverage is None if system_count < 9 else 0.85 <= coverage <= 0.95


@pytest.mark.parametrize("system_count", [3, 8, 20])
def test_calibration_removes_a_clear_bias(system_count):
    assert simulate_models(Population(0.5, bias=-1.5), system_count, 30)[1] < 0.8


def run_ridge(tmp_path, **options):
    results = probe("corpus", out=tmp_path / "out", method="ridge", **options)
    model_directory = tmp_path / "out" / "models" / results.records[0].name
    return results, json.loads((model_directory / "model.json").read_text())


def test_folds_of_one_system_give_no_calibration_and_no_interval(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, has_frames=False)
    system_index = ROW_INDEX % 15 // 3
    splits = system_index.replace_strict({0: "val", 1: "test"}, default="train")
    relabel_corpus(system=system_index.cast(pl.String), split=splits)
    results, settings = run_ridge(tmp_path, folds=5)
    assert settings["calibration"] == [1, 0]
    assert settings["interval"]["radius"] is None
    assert "validation has 5" in settings["interval"]["reason"]
    for table in (results.results, results.summary):
        assert table["mse_low"].is_null().all()
        assert table["note"].str.contains("there are 5").all()


@pytest.mark.parametrize("has_new_systems", [False, True])
def test_few_systems_are_the_units_unless_they_occur_in_training(cache_directory, tmp_path, has_new_systems):
    write_synthetic_features(cache_directory, has_frames=False)
    system = (ROW_INDEX % 3).cast(pl.String)
    is_renamed = (pl.col("split") != "train") & (system != "0") & has_new_systems
    relabel_corpus(system=pl.when(is_renamed).then("new" + system).otherwise(system))
    results, settings = run_ridge(tmp_path)
    assert settings["interval"]["units"] == (3 if has_new_systems else 30)
    assert (results.results.filter(level="utterance")["mse_low"].is_null() == has_new_systems).all()


def test_constant_mse_is_that_of_the_training_mean(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, has_frames=False, scale=(0, 100))
    results, _ = run_ridge(tmp_path)
    clips = open_cache().load_revision("corpus").clips
    errors = clips.filter(split="test").select("system", pl.col("mos") - clips.filter(split="train")["mos"].mean())
    expected = [(table["mos"] ** 2).mean() for table in (errors, errors.group_by("system").mean())]
    np.testing.assert_allclose(results.summary.filter(split="test")["constant_mse"], expected, rtol=1e-6)


def remove_units(output_directory):
    for path in output_directory.glob("cells/*.json"):
        content = json.loads(path.read_text())
        del content["format"]
        content["inputs"].pop("statistics", None)
        del content["predictions"]["unit"], content["predictions"]["constant_prediction"]
        path.write_text(json.dumps(content))


@pytest.mark.parametrize("has_few_systems", [False, True])
def test_records_without_units_are_checked_when_another_corpus_runs(cache_directory, tmp_path, has_few_systems):
    write_synthetic_features(cache_directory, has_frames=False)
    if not has_few_systems:
        relabel_corpus(system=pl.lit(None, pl.String))
    revision = open_cache().load_revision("corpus")
    History(cache_directory, "other").save(Revision("other", revision.clips, revision.scale, revision.split_by, False))
    expected = probe("corpus", out=tmp_path, method="ridge").results
    remove_units(tmp_path)
    results = probe("other", out=tmp_path, method="ridge").results.filter(corpus="corpus")
    assert results.equals(expected.clear() if has_few_systems else expected)
    assert len(list(tmp_path.glob("superseded/*/cells/*.json"))) == has_few_systems


@pytest.mark.parametrize("has_few_systems", [False, True])
def test_records_without_units_are_reused_unless_their_numbers_change(cache_directory, tmp_path, jobs, has_few_systems):
    write_synthetic_features(cache_directory, has_frames=False)
    if not has_few_systems:
        relabel_corpus(system=pl.lit(None, pl.String))
    expected = probe("corpus", out=tmp_path, method="ridge,kernel").results
    remove_units(tmp_path)
    jobs.clear()
    results = probe("corpus", out=tmp_path, method="ridge").results
    assert len(jobs) == has_few_systems
    assert results.equals(expected.filter(method="ridge") if has_few_systems else expected)


def test_kernel_card_discloses_training_features(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, has_frames=False)
    probe("corpus", out=tmp_path, method="ridge,kernel")
    kernel_card, ridge_card = (path.read_text() for path in sorted(tmp_path.glob("models/*/README.md")))
    assert "mean features of every layer for 90 training clips" in kernel_card
    assert "contains training data" not in ridge_card
