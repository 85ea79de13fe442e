import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache import CalmosError, evaluate, probe
from calmos_cache.cli import main
from calmos_cache.common.constants import METRICS
from tests.evaluation.test_metrics import compute_reference_metrics
from tests.studies.test_probe import relabel_corpus
from tests.support import write_synthetic_features


@pytest.fixture
def clips(tmp_path):
    random = np.random.default_rng(0)
    mos = random.uniform(1, 5, 60)
    table = pl.DataFrame(
        {"name": [f"c{i}" for i in range(60)], "system": [f"{i % 12:03}" for i in range(60)], "mos": mos}
    )
    table = table.with_columns(prediction=mos + random.normal(0, 1, 60), split=pl.Series(["val"] * 20 + ["test"] * 40))
    table.select("mos", "system", "split", path="wav/" + pl.col("name") + ".wav").write_csv(tmp_path / "labels.csv")
    return table.filter(split="test")


@pytest.mark.parametrize(
    "table_format", ["answer", "trailing separator", "lone column", "sheet", "sheet without labels", "scores"]
)
def test_evaluate_reads_prediction_formats(clips, tmp_path, table_format):
    path = tmp_path / "predictions.txt"
    if table_format == "answer":
        clips.select("name", "prediction").reverse().write_csv(path, include_header=False)
    elif table_format == "trailing separator":
        clips.select("name", "prediction", empty=None).write_csv(path, include_header=False)
    elif table_format == "lone column":
        clips.select(file="name", utmos="prediction").write_csv(path)
    elif table_format == "scores":
        clips.select(file="name", score="prediction").write_csv(path, separator=";")
    else:
        wav_path = "/their/disk/wav/" + pl.col("name") + ".wav"
        clips.select(
            wav_path=wav_path, system_id="system", sample_id=0, avg_score="mos", answer="prediction"
        ).write_csv(path)
    results = evaluate(
        path, None if table_format == "sheet without labels" else tmp_path / "labels.csv", out=tmp_path / "out"
    )
    assert results.select("split", "level", "n", "note").rows() == [
        ("test", "utterance", 40, None),
        ("test", "system", 12, None),
    ]
    for actual, scores in zip(
        results.select(METRICS).rows(), (clips, clips.group_by("system").agg(pl.mean("mos", "prediction"))), strict=True
    ):
        np.testing.assert_allclose(
            actual, compute_reference_metrics(*scores["mos", "prediction"].to_numpy().T), atol=1e-6
        )
    assert pl.read_csv(tmp_path / "out" / "results.csv")["srcc_low"].equals(results["srcc_low"])


def test_evaluate_reports_unmatched_ids(clips, tmp_path):
    clips[2:].select(id=pl.col("name").replace({"c30": "other"}), pred="prediction").write_csv(tmp_path / "p.csv")
    command = ["evaluate", str(tmp_path / "p.csv"), "--labels", str(tmp_path)]
    rejected = CliRunner().invoke(main, command)
    assert rejected.exit_code == 1
    assert "no prediction for 3 of 40 labelled clips" in rejected.output
    result = CliRunner().invoke(main, [*command, "--allow-partial"])
    assert "1 clip (other)" in result.output
    assert "3 clips (wav/c20.wav, wav/c21.wav, wav/c30.wav)" in result.output
    assert "predictions with no label: 1; labels with no prediction: 3" in result.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("c1,3\nc1.wav,4\n", "line 2: .* earlier prediction"),
        ("c1,3\nc2,nan\n", "line 2: .*not a number"),
        ("x,3\n", "no id in common"),
        ("path,mos,utmos\nc1,3,4\n", "--column prediction=NAME"),
        ("", "no rows"),
    ],
)
def test_evaluate_rejects_invalid_predictions(clips, tmp_path, text, message):
    (tmp_path / "answer.txt").write_text(text)
    with pytest.raises(CalmosError, match=message):
        evaluate(tmp_path / "answer.txt", tmp_path / "labels.csv")


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("labels", [None, "corpus"])
def test_evaluate_reproduces_probe_results(cache_directory, tmp_path, labels, folds):
    write_synthetic_features(cache_directory)
    relabel_corpus(id=pl.Series(["=", "'", "-", "@", "a"] * 30) + pl.col("id"))
    expected = probe("corpus", out=tmp_path / "out", method="ridge,ll", epochs=1, seeds=2, folds=folds).results
    columns = pl.exclude("recipe", "layer")
    assert evaluate(tmp_path / "out" / "predictions.csv", labels).select(columns).equals(expected.select(columns))


def test_evaluate_ignores_other_directory_and_external_method_column(clips, tmp_path):
    directories = pl.Series(["/other/wav/"] + ["/theirs/wav/"] * 39)
    clips.select("prediction", id=directories + pl.col("name"), method="system").write_csv(tmp_path / "p.csv")
    assert evaluate(tmp_path / "p.csv", tmp_path, allow_partial=True)["n"].to_list() == [39, 12]
    with pytest.raises(CalmosError, match="no column 'utmos'"):
        evaluate(tmp_path / "p.csv", tmp_path, column={"system": "utmos"})


def test_evaluate_rejects_ambiguous_id(tmp_path):
    (tmp_path / "labels.csv").write_text("path,mos\na/1.wav,3\nb/1.wav,4\n")
    (tmp_path / "answer.txt").write_text("1,3.5\n")
    with pytest.raises(CalmosError, match=r"line 1: 1 could be a/1\.wav and b/1\.wav"):
        evaluate(tmp_path / "answer.txt", tmp_path / "labels.csv")


@pytest.mark.parametrize("predicted_scale", [(0, 1), (1, 5), (0, 100)])
@pytest.mark.parametrize("label_scale", [(0, 1), (1, 5), (0, 100)])
def test_mse_is_null_if_scales_differ(tmp_path, label_scale, predicted_scale):
    quality, path = np.linspace(0.1, 0.9, 20), tmp_path / "p.csv"
    mos, predicted = (np.interp(quality, (0, 1), scale) for scale in (label_scale, predicted_scale))
    pl.DataFrame({"id": range(20), "mos": mos, "prediction": predicted}).write_csv(path)
    (row,) = evaluate(path, scale=label_scale).to_dicts()
    assert row["srcc"] == 1
    if label_scale == predicted_scale:
        assert (row["mse"], row["note"]) == (0, None)
    else:
        assert row["mse"] is row["mse_high"] is None
        assert "scale of {} to {}".format(*label_scale) in row["note"]


def test_constant_mse_uses_training_labels(tmp_path):
    (tmp_path / "labels.csv").write_text("path,mos,split\na.wav,1,train\nb.wav,3,train\nc.wav,3,test\nd.wav,5,test\n")
    (tmp_path / "answer.txt").write_text("c,3\nd,4\n")
    assert evaluate(tmp_path / "answer.txt", tmp_path / "labels.csv")["mse", "constant_mse"].rows() == [(0.5, 5)]


def test_evaluate_rejects_output_that_overwrites_input(tmp_path):
    (tmp_path / "results.csv").write_text(text := "id,mos,prediction\na,4,3\n")
    with pytest.raises(CalmosError, match="one of the inputs"):
        evaluate(tmp_path / "results.csv", out=tmp_path)
    assert (tmp_path / "results.csv").read_text() == text


def test_evaluate_rejects_two_spellings_of_a_system(tmp_path):
    (tmp_path / "p.csv").write_text("id,system,mos,prediction\na,VITS,4,3\nb,vits,3,3\n")
    with pytest.raises(CalmosError, match="vits"):
        evaluate(tmp_path / "p.csv")


def test_evaluate_rejects_true_score_outside_scale(tmp_path):
    (tmp_path / "p.csv").write_text("id,mos,prediction\na,4875,3\n")
    with pytest.raises(CalmosError, match="line 2: the score 4875 is outside"):
        evaluate(tmp_path / "p.csv")
