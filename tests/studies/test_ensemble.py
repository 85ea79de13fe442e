import numpy as np
import polars as pl
import pytest
from torch import nn

from calmos_cache import CalmosError, load_model, probe
from tests.studies.support import IS_TEST, relabel_corpus
from tests.support import snapshot_directory, write_synthetic_features
from tests.targets import add_targets

pytestmark = pytest.mark.usefixtures("no_report")
METHODS = "ridge,kernel,ensemble"


def get_ensembles(results):
    return [record for record in results.records if record.key.method == "ensemble"]


def get_test_scores(record):
    return record.predictions.filter(split="test")["prediction"].to_numpy()


def create_head(layer_count, width):
    return nn.Sequential(nn.Flatten(), nn.Linear(layer_count * width, 1), nn.Flatten(0))


def test_saved_model_reproduces_weighted_members(out, cache_directory):
    write_synthetic_features(cache_directory, "second", clip_count=450, seed=1)
    results = probe("c", method="ridge,kernel,am,ensemble", epochs=2, out=out)
    (ensemble,) = get_ensembles(results)
    members = {record.name: record for record in results.records if record is not ensemble}
    assert ensemble.key.backbone == "second+synthetic" and set(ensemble.details.members) == set(members)
    scores = np.column_stack([get_test_scores(members[name]) for name in ensemble.details.members])
    np.testing.assert_allclose(get_test_scores(ensemble), scores @ ensemble.details.weights, atol=1e-3)
    scored = load_model(out / ensemble.model_path).score("c")
    joined = ensemble.predictions.filter(split="test").join(scored, left_on="id", right_on="path")
    assert len(joined) == len(scores)
    np.testing.assert_allclose(joined["prediction_right"], joined["prediction"], atol=1e-2)
    errors = {record.name: record.evaluations["c", "test", "utterance"].result.mse for record in results.records}
    assert errors[ensemble.name] < np.median(list(errors.values()))


def test_test_labels_change_no_prediction(out, tmp_path):
    (before,) = get_ensembles(probe("a", method=METHODS, out=out))
    relabel_corpus("a", mos=pl.when(IS_TEST).then(6 - pl.col("mos")).otherwise("mos"))
    (after,) = get_ensembles(probe("a", method=METHODS, out=tmp_path / "other"))
    assert before.predictions["prediction"].equals(after.predictions["prediction"])


def test_a_fold_does_not_see_its_test_labels(out, tmp_path):
    is_changed = pl.col("id") == "wav/7.wav"
    (before,) = get_ensembles(probe("a", method=METHODS, folds=3, out=out))
    relabel_corpus("a", mos=pl.when(is_changed).then(1.0).otherwise("mos"))
    (after,) = get_ensembles(probe("a", method=METHODS, folds=3, out=tmp_path / "other"))
    scores = [record.predictions.filter(is_changed, split="test")["prediction"].item() for record in (before, after)]
    assert scores[0] == scores[1] and before.details.weights != after.details.weights


def test_lodo_has_an_ensemble_for_each_case_and_seed(out):
    results = probe(["a", "c"], method="ensemble,ridge,ll", protocol="lodo", hold_out="c", epochs=1, seeds=2, out=out)
    ensembles = get_ensembles(results)
    assert [(record.key.case, record.seed) for record in ensembles] == [
        (case, seed) for case in ("c", "mixed") for seed in (0, 1)
    ]
    assert [name.split("_", 2)[2] for name in ensembles[1].details.members] == [
        "ll_default_seed1",
        "ridge_default_seed0",
    ]
    assert "synthetic ensemble" in {*results.comparisons["first"], *results.comparisons["second"]}


def test_alone_it_runs_the_default_methods_and_custom_heads(out):
    results = probe("a", method="ensemble", heads={"mine": create_head}, epochs=1, out=out)
    expected = ["ridge", "kernel", "ll", "ws", "bl", "am", "mine", "ensemble"]
    assert [record.key.method for record in results.records] == expected


def test_it_is_reused_until_its_members_change(out):
    probe("a", method="ridge,ll,ensemble", epochs=1, seeds=2, out=out)
    assert (out / "models/a_synthetic_ridge_default_seed0/model.safetensors").stat().st_nlink == 3
    models = snapshot_directory(out / "models")
    assert len(get_ensembles(probe("a", method="ensemble,ll,ridge", epochs=1, out=out))) == 2
    assert len(get_ensembles(probe("a", method="ridge", out=out))) == 2
    assert snapshot_directory(out / "models") == models and not (out / "superseded").exists()
    (ensemble,) = get_ensembles(probe("a", method="ridge,kernel,ll,ensemble", epochs=1, out=out))
    assert len(ensemble.details.members) == 3
    assert not get_ensembles(probe("a", method="ll", epochs=2, out=out))


def test_changed_head_replaces_the_ensemble(out):
    def create_changed_head(layer_count, width):
        return create_head(layer_count, width).insert(0, nn.Tanh())

    options = {"method": "ridge,ensemble", "epochs": 2, "out": out}
    (before,) = get_ensembles(probe("a", heads={"mine": create_head}, **options))
    (after,) = get_ensembles(probe("a", heads={"mine": create_changed_head}, **options))
    assert before.details.weights != after.details.weights
    assert not get_ensembles(probe("a", heads={"mine": create_head}, epochs=2, out=out))


def test_each_target_has_its_own_weights(out, cache_directory):
    add_targets(cache_directory, {"BAK": (pl.col("mos") + pl.int_range(pl.len()) % 3 - 1).clip(1, 5)}, "a")
    ensembles = get_ensembles(probe("a", method=METHODS, out=out))
    assert ensembles[0].details.weights != ensembles[1].details.weights
    scored = load_model(out / ensembles[0].model_root).score("a")
    for record in ensembles:
        joined = record.predictions.filter(split="test").join(scored, left_on="id", right_on="path")
        np.testing.assert_allclose(joined[record.key.target], joined["prediction"], atol=1e-4)


def test_one_member_is_refused_before_training(out, jobs):
    with pytest.raises(CalmosError, match="needs two members"):
        probe("a", method="kernel,ensemble", out=out)
    assert not jobs
