import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache import CalmosError, evaluate, open_cache, probe
from calmos_cache.cli import main
from tests.studies.support import IS_TEST, relabel_corpus
from tests.targets import add_targets


def create_predictions(corpora="a", noise=0.1):
    """Return scores on 1 to 5, in another order than the corpora's."""
    tables = []
    for revision in map(open_cache().load_revision, corpora):
        scores = np.interp(revision.clips["mos"], revision.scale, (1, 5))
        scores += np.random.default_rng(0).normal(0, noise, len(scores))
        tables.append(revision.clips.select("id", "split", corpus=pl.lit(revision.name), prediction=scores).reverse())
    return pl.concat(tables)


def test_baseline_is_compared_but_never_the_best_model(out, tmp_path):
    create_predictions().filter(IS_TEST).write_csv(path := tmp_path / "scores.csv")
    arguments = ["probe", "a", "--method", "ridge", "--baseline", f"@<i>={path}", "--out", str(out)]
    printed = CliRunner().invoke(main, arguments, catch_exceptions=False).output
    assert "@<i>" in printed
    assert f"Model: {out / 'models' / 'a_synthetic_ridge'}" in printed
    assert "@&lt;i&gt;" in (out / "report.html").read_text()
    results = pl.read_csv(out / "results.csv").filter(method="'@<i>")
    columns = "split", "level", "n", "mse", "mse_high", "srcc_low"
    assert results[columns].equals(evaluate(path, "a")[columns])
    assert set(pl.read_csv(out / "comparisons.csv")["first", "second"].rows()) == {("synthetic ridge", "'@<i>")}
    assert evaluate([out / "predictions.csv", path], "a")["method"].n_unique() == 3


@pytest.mark.parametrize("options", [{"folds": 3}, {"protocol": "lodo"}, {"protocol": "pooled"}])
def test_copy_of_a_method_has_its_results(out, options, no_report):
    corpora = ["a"] if "folds" in options else ["a", "b"]
    own = probe(corpora, method="ridge", out=out, **options).predictions
    is_last_case = pl.col("case").is_null() | (pl.col("case") == "mixed")
    copy = own.filter(is_last_case, IS_TEST)["corpus", "id", "prediction"]
    scores = create_predictions(corpora).update(copy, on=["corpus", "id"])
    results = probe(corpora, method="ridge", out=out, baseline={"copy": scores}, **options)
    tested = results.predictions.filter(IS_TEST)
    columns = "case", "corpus", "id", "unit", "mos"
    assert tested.filter(method="copy")[columns].equals(tested.filter(method="ridge")[columns])
    assert set(results.comparisons.filter(is_last_case)["difference", "low", "high"].rows()) == {(0, 0, 0)}


def test_missing_or_ambiguous_clips_are_rejected_before_training(out, jobs):
    with pytest.raises(CalmosError, match=r"no prediction for 1 of the 30 test clips of a \(wav/45.wav\)"):
        probe("a", method="ridge", out=out, baseline={"x": create_predictions().remove(id="wav/45.wav")})
    with pytest.raises(CalmosError, match="a clip of a and of b"):
        probe(["a", "b"], method="ridge", out=out, baseline={"x": create_predictions().drop("corpus")})
    with pytest.raises(CalmosError, match="which is a method"):
        probe("a", method="ridge", out=out, baseline={"ridge": create_predictions()})
    assert not jobs


def test_baseline_persists_until_it_is_replaced(out, no_report):
    def get_mse(corpora, **options):
        rows = probe(corpora, method="ridge", out=out, **options).results.filter(IS_TEST, method="x", level="utterance")
        return dict(rows["corpus", "mse"].rows())

    by_directory = create_predictions("ab").select("prediction", path="/data/" + pl.col("corpus") + "/" + pl.col("id"))
    first = get_mse(["a", "b"], baseline={"x": by_directory})
    assert get_mse("b") == first
    assert set(pl.read_csv(out / "means.csv")["method"]) == {"ridge", "x"}
    replaced = get_mse("a", baseline={"x": create_predictions(noise=0.2)})
    assert replaced == {"a": pytest.approx(4 * first["a"], abs=1e-5)}
    assert get_mse("b") == replaced  # b has the same ids as a
    relabel_corpus("a", mos=6 - pl.col("mos"))
    assert get_mse("a")["a"] > 1


def test_mapping_uses_only_the_validation_clips_of_seen_corpora(out, no_report):
    scores = create_predictions("ac").with_columns(pl.col("prediction") * 100 + 50 * (pl.col("corpus") == "c"))
    unmapped = probe("a", unseen="c", method="ridge", out=out, baseline={"x": scores}).results.filter(method="x")
    assert unmapped["mse"].is_null().all()
    results = probe("a", unseen="c", method="ridge", out=out, baseline={"x": scores}, linear_mapping=True)
    clips = results.predictions.filter(method="x", mapping="linear").join(scores, on=["corpus", "id"], suffix="_raw")
    line = np.polyfit(*clips.filter(split="val")["prediction_raw", "mos"].to_numpy().T, 1)
    unseen = clips.filter(corpus="c")
    assert len(unseen) == 150
    np.testing.assert_allclose(unseen["prediction"], 25 * (np.polyval(line, unseen["prediction_raw"].to_numpy()) - 1))


def test_each_fold_has_its_own_mapping(out, jobs, no_report):
    scores = create_predictions(noise=0.5)
    results = probe("a", folds=3, method="ridge", out=out, baseline={"x": scores}, linear_mapping=True)
    clips = jobs[0].dataset.clips.join(scores, on="id", maintain_order="left")
    mapped = dict(results.predictions.filter(IS_TEST, method="x")["id", "prediction"].rows())
    for fold in jobs[0].case.partitions:
        line = np.polyfit(*clips[fold.val]["prediction", "mos"].to_numpy().T, 1)
        expected = np.polyval(line, clips[fold.test]["prediction"].to_numpy())
        np.testing.assert_allclose([mapped[clip_id] for clip_id in clips[fold.test]["id"]], expected)


def test_baseline_columns_match_targets(out, cache_directory, no_report):
    scores = create_predictions()
    add_targets(cache_directory, corpus="a")
    wide = scores.select("id", sig="prediction", BAK=6 - pl.col("prediction"))
    results = probe("a", method="ridge", out=out, baseline={"wide": wide, "plain": scores})
    rows = results.results.filter(IS_TEST, pl.col("backbone").is_null(), level="utterance")
    assert rows["method", "target"].rows() == [("wide", "SIG"), ("wide", "BAK"), ("plain", "OVRL")]
    assert (rows["mse"] < 0.1).all()
    assert set(results.comparisons["second", "target"].rows()) == set(rows["method", "target"].rows())
