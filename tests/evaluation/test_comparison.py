"""`evaluate` with several predictors, data frames, targets and the linear mapping."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache import CalmosError, evaluate
from calmos_cache.cli import main
from calmos_cache.evaluation import report


@pytest.fixture
def clips(tmp_path):
    """`good` and `bad` are predictions. The labels are in tmp_path."""
    random = np.random.default_rng(0)
    mos = random.uniform(1, 5, 120).round(2)
    table = pl.DataFrame({"path": [f"c{i}.wav" for i in range(120)], "system": np.arange(120) % 20, "mos": mos})
    table = table.with_columns(split=pl.Series(["val"] * 40 + ["test"] * 80))
    table.write_csv(tmp_path / "labels.csv")
    return table.with_columns(good=mos + random.normal(0, 0.2, 120), bad=mos + random.normal(0, 0.9, 120))


@pytest.fixture
def no_page(monkeypatch):
    monkeypatch.setattr(report, "_write_page", lambda evaluation, directory: None)


def create_pandas_stub(frame, index):
    """Return what `evaluate` uses of a pandas data frame with an unnamed index."""
    indexed = frame.select(pl.Series("", index), pl.all())
    return SimpleNamespace(
        index=SimpleNamespace(names=[None], inferred_type="string" if isinstance(index[0], str) else "integer"),
        to_csv=lambda index: (indexed if index else frame).write_csv(),
    )


def compute_mse(clips, column):
    return clips.filter(split="test").select(((pl.col(column) - pl.col("mos")) ** 2).mean()).item()


def test_command_compares_files_without_torch(clips, tmp_path):
    for name in ("good", "bad"):
        (tmp_path / name).mkdir()
        shuffled = clips.select("path", prediction=name).sample(fraction=1, shuffle=True, seed=len(name))
        shuffled.write_csv(tmp_path / name / "answer.csv")
    command = "evaluate bad/answer.csv good/answer.csv @<b>$=good/answer.csv --labels labels.csv --out out"
    code = f"import sys; from calmos_cache.cli import main; main({command.split()}, standalone_mode=False); "
    code += "assert 'torch' not in sys.modules"
    assert "second is better" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    comparisons = pl.read_csv(tmp_path / "out" / "comparisons.csv").filter(level="utterance", metric="mse")
    assert comparisons["first", "second", "split", "verdict"].rows() == [
        ("bad/answer", "good/answer", "test", "second is better"),
        ("bad/answer", "'@<b>$", "test", "second is better"),
        ("good/answer", "'@<b>$", "test", "no detectable difference"),
    ]
    expected_difference = compute_mse(clips, "bad") - compute_mse(clips, "good")
    assert comparisons["difference"][0] == pytest.approx(expected_difference, abs=1e-6)
    assert comparisons["low", "high", "p_value", "p_adjusted"].row(2) == (0, 0, 1, 1)
    assert 0 < comparisons["p_value"][0] < comparisons["p_adjusted"][0] < 0.05
    page_path = tmp_path / "out" / "report.html"
    page = page_path.read_text()
    assert "@&lt;b&gt;$" in page
    assert "<b>" not in page
    page_path.unlink()
    report.redraw_evaluation(tmp_path / "out")
    assert page_path.read_text() == page
    columns = "n", "mse", "srcc_low"
    summary = pl.read_csv(tmp_path / "out" / "summary.csv")
    assert evaluate(tmp_path / "out" / "predictions.csv")[columns].equals(summary[columns])


def test_data_frames_equal_files(clips, tmp_path):
    frame = clips.select("path", prediction="good")
    frame.write_csv(tmp_path / "good.csv")
    pandas_like = create_pandas_stub(frame, index=range(len(frame)))
    expected = evaluate(tmp_path / "good.csv", tmp_path / "labels.csv")
    assert evaluate(frame, tmp_path / "labels.csv").equals(expected)
    assert evaluate([pandas_like], clips.drop("good", "bad")).drop("corpus").equals(expected.drop("corpus"))
    named = evaluate({"a": frame, "b": clips.select("path", "bad")}, tmp_path / "labels.csv")
    assert named.filter(method="a")["mse", "srcc_low"].equals(expected["mse", "srcc_low"])
    with pytest.raises(CalmosError, match="got int"):
        evaluate([frame, 3], tmp_path / "labels.csv")


def test_only_a_pandas_index_of_text_holds_ids(clips, tmp_path):
    labels = tmp_path / "labels.csv"
    expected = evaluate(clips["path", "good"], labels)
    assert evaluate(create_pandas_stub(clips.select("good"), clips["path"]), labels).equals(expected)
    assert evaluate(create_pandas_stub(clips["path", "good"], clips["path"].reverse()), labels).equals(expected)
    with pytest.raises(CalmosError, match="no rows of id and prediction"):
        evaluate(create_pandas_stub(clips.select("good"), range(len(clips))), labels)


def test_table_without_corpus_is_paired_with_one_that_names_it(clips, tmp_path, no_page, caplog):
    good, bad = (clips.select("path", "mos", prediction=name) for name in ("good", "bad"))
    evaluate([good, bad.with_columns(corpus=pl.lit("a"))], out=tmp_path / "out")
    assert pl.read_csv(tmp_path / "out" / "comparisons.csv")["corpus", "verdict"].row(0) == ("a", "first is better")
    assert "none are compared" not in caplog.text
    evaluate([good, bad.with_columns(split=pl.lit("val"))])
    assert "none are compared" in caplog.text


def test_partial_predictors_are_scored_on_shared_clips(clips, tmp_path, no_page):
    predictors = {"good": clips["path", "good"][:-3], "bad": clips["path", "bad"][40:]}
    with pytest.raises(CalmosError, match="no prediction for 3 of 120"):
        evaluate(predictors, tmp_path / "labels.csv")
    results = evaluate(predictors, tmp_path / "labels.csv", allow_partial=True, out=tmp_path / "out")
    rows = results.filter(level="utterance")
    assert rows["method", "split", "n"].rows() == [("good", "val", 40), ("good", "test", 77), ("bad", "test", 77)]
    assert rows["mse"][2] == pytest.approx(compute_mse(clips[:-3], "bad"), abs=1e-6)


def test_tables_without_labels_must_agree(clips):
    good, bad = (clips.select("path", "mos", prediction=name) for name in ("good", "bad"))
    assert evaluate([good, bad])["method", "n"].rows() == [("predictor 1", 120), ("predictor 2", 120)]
    with pytest.raises(CalmosError, match=r"lacks 1 clip of predictor 1 \(c0.wav\)"):
        evaluate([good, bad[1:]])
    with pytest.raises(CalmosError, match="true scores differ"):
        evaluate([good, bad.with_columns(mos=pl.col("mos").reverse())])


def test_linear_mapping_is_fitted_to_validation_clips(clips, tmp_path, no_page):
    clips = clips.with_columns(percent=25 * pl.col("good") + 10 * (pl.col("split") == "test"))
    predictors, out = {name: clips["path", name] for name in ("percent", "bad")}, tmp_path / "out"
    unmapped = evaluate(predictors, tmp_path / "labels.csv", out=out).filter(method="percent")
    assert unmapped["mse"].is_null().all()
    assert "--linear-mapping" in unmapped["note"][0]
    assert set(pl.read_csv(out / "comparisons.csv").filter(metric="mse")["verdict"]) == {"on different scales"}
    mapped = evaluate(predictors, tmp_path / "labels.csv", out=out, linear_mapping=True)
    line = np.polyfit(*clips.filter(split="val")["percent", "mos"].to_numpy().T, 1)
    expected = compute_mse(clips.with_columns(mapped=np.polyval(line, clips["percent"].to_numpy())), "mapped")
    row = mapped.filter(method="percent", split="test", level="utterance")["mse", "mapping"].row(0)
    assert row == (pytest.approx(expected, abs=1e-6), "linear")
    with pytest.raises(CalmosError, match="0 validation clips"):
        evaluate(predictors["percent"][40:], tmp_path / "labels.csv", linear_mapping=True)


def test_each_target_with_a_column_is_scored(clips):
    labels = clips.select("path", "split", SIG="mos", OVRL=6 - pl.col("mos"))
    wide = clips.select("path", SIG="good", SIG_low=1, OVRL=6 - pl.col("bad"))
    results = evaluate(wide, labels, target="SIG,OVRL").filter(split="test")
    assert results["target"].to_list() == ["SIG", "OVRL"]
    np.testing.assert_allclose(results["mse"], [compute_mse(clips, "good"), compute_mse(clips, "bad")], atol=1e-6)
    for predictions in (wide, clips["path", "good"]):
        assert evaluate(predictions, labels, target="SIG").filter(split="test").equals(results[0])
    with pytest.raises(CalmosError, match="one column of predictions"):
        evaluate(clips["path", "good"], labels, target="SIG,OVRL")


def test_outputs_replace_neither_inputs_nor_other_results(clips, tmp_path, no_page):
    path, labels = tmp_path / "predictions.csv", tmp_path / "labels.csv"
    clips["path", "good"].write_csv(path)
    with pytest.raises(CalmosError, match="one of the inputs"):
        evaluate({"a": path}, labels, out=tmp_path)
    evaluate({"a": path}, labels, out=tmp_path / "out")
    with pytest.raises(CalmosError, match="has a comparison"):
        evaluate(path, labels, out=tmp_path / "out")
    repeated = CliRunner().invoke(main, ["evaluate", f"a={path}", f"a={path}", "--labels", str(labels)])
    assert "'a' is empty or repeated" in repeated.output


def test_command_leads_with_the_highest_srcc(clips, tmp_path):
    for name in ("bad", "good"):
        clips.select("path", prediction=name).write_csv(tmp_path / f"{name}.csv")
    paths = [str(tmp_path / f"{name}.csv") for name in ("bad", "good", "labels")]
    lines = CliRunner().invoke(main, ["evaluate", *paths[:2], "--labels", paths[2]]).stdout.splitlines()
    expected = clips.filter(split="test").select(pl.corr("good", "mos", method="spearman")).item()
    assert "good has the highest utterance SRCC on the test clips" in lines[0]
    assert f"SRCC {expected:.3f} [" in lines[2]
