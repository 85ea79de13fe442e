import io
import sys

import numpy as np
import polars as pl
import pytest

from calmos_cache import evaluate, extract
from tests.scoring.support import HIGH_FREQUENCY_TONE, invoke_cli
from tests.support import make_waveform, run_command, write_audio


def test_cached_corpus_needs_no_audio_weights_or_transformers(study_directory):
    arguments = ["predict", study_directory / "am", "corpus", "--cache", study_directory / "cache"]
    result = run_command(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1", "PYTHONPATH": ":".join(sys.path)})
    rows = pl.read_parquet(study_directory / "am.parquet").join(
        pl.read_csv(result.stdout.encode()), left_on="id", right_on="path"
    )
    assert len(rows) == 24
    np.testing.assert_allclose(rows["prediction_right"], rows["prediction"], atol=2e-3)
    assert "torch" in result.stderr
    assert "transformers" not in result.stderr


def test_cached_corpus_excludes_skipped_clips(study_directory, backbone, label_table):
    (label_table.parent / "wav" / "3.wav").unlink()
    extract(label_table, backbone, precision="fp32", frames="none", skip_missing=True)
    result = invoke_cli("predict", study_directory / "ridge", "corpus")
    assert (result.exit_code, len(pl.read_csv(io.StringIO(result.stdout)))) == (0, 11)
    assert "excludes 1 clip" in result.stderr


def test_predict_reports_unusable_files_and_scores_others(study_directory, backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    waves = {"=good.wav": make_waveform(5000), "a/short.wav": make_waveform(9), "a/whistle.flac": HIGH_FREQUENCY_TONE}
    for name, wave in waves.items():
        write_audio(tmp_path / name, wave)
    (tmp_path / "a" / "text.wav").write_text("text")
    (tmp_path / "empty").mkdir()
    result = invoke_cli(
        "predict", study_directory / "ridge", "=good.wav", "a", "absent.wav", "empty", "--backbone", backbone
    )
    assert result.exit_code == 1
    for text in [
        "short.wav cannot",
        "text.wav cannot",
        "absent.wav cannot",
        "no audio files",
        "4 of 6",
        "Out of distribution",
    ]:
        assert text in result.stderr
    rows = pl.read_csv(io.StringIO(result.stdout))
    assert rows.columns == ["path", "prediction", "low", "high", "unfamiliar"]
    assert rows["path", "unfamiliar"].rows() == [("'=good.wav", False), ("a/whistle.flac", True)]
    assert f"Mean of 2 scores: {rows['prediction'].mean():.3f}." in result.stderr
    assert all(1 <= low <= score <= high <= 5 and low < high for score, low, high in rows[:, 1:4].rows())


def test_evaluate_reads_both_output_formats(study_directory, backbone, tmp_path):
    table, options = study_directory / "corpus" / "labels.csv", ["--backbone", backbone, "--precision", "fp32"]
    expected = pl.read_parquet(study_directory / "ridge.parquet").filter(split="test")
    for name, audio, output_format in [("answer.txt", table.parent, "answer"), ("scores.csv", table, "csv")]:
        result = invoke_cli(
            "predict", study_directory / "ridge", audio, "--out", tmp_path / name, "--format", output_format, *options
        )
        assert (result.exit_code, result.stdout) == (0, "")
        (mse,) = evaluate(tmp_path / name, table).filter(split="test", level="utterance")["mse"]
        assert mse == pytest.approx(((expected["mos"] - expected["prediction"]) ** 2).mean(), abs=1e-4)
    assert (tmp_path / "answer.txt").read_text().startswith("0.wav,")
    duplicate_path = write_audio(tmp_path / "0.wav", make_waveform(5000))
    result = invoke_cli("predict", study_directory / "ridge", table, duplicate_path, "--format", "answer", *options)
    assert "called 0.wav" in result.stderr
    assert (
        "replace one of the inputs"
        in invoke_cli("predict", study_directory / "ridge", table, "--out", table, *options).stderr
    )
