import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats

from calmos_cache import CalmosError, extract, load_model, probe
from tests.scoring.support import invoke_cli
from tests.support import ReferenceEncoder, make_waveform, write_audio, write_corpus


def make_burst_waveform(seconds, burst_start):
    """As clean as the best training clips, except for one second as noisy as the worst."""
    wave, burst = make_waveform(round(16_000 * seconds), 0, 0.003), round(16_000 * burst_start)
    wave[burst : burst + 16_000] += np.random.default_rng(0).normal(0, 0.2, 16_000)
    return wave


def find_lowest_time(timeline):
    return timeline["time"][timeline["score"].arg_min()]


@pytest.fixture(scope="module")
def train_model(tmp_path_factory):
    corpus = write_corpus(tmp_path_factory.mktemp("timeline") / "corpus", 20)

    def train(backbone, method):
        directory = tmp_path_factory.mktemp("model")
        extract(corpus, backbone, cache=directory / "cache", precision="fp32", frames="none")
        (record,) = probe("corpus", cache=directory / "cache", out=directory / "out", method=method).records
        return directory / "out" / "models" / record.name

    return train


@pytest.mark.parametrize(("variant", "method"), [("w2v-bert", "linear"), ("whisper", "ridge"), ("unispeech", "linear")])
def test_timeline_matches_smoothed_reference_frames(train_model, get_backbone_directory, variant, method):
    backbone = get_backbone_directory(variant)
    model, wave = load_model(train_model(backbone, method), backbone), make_burst_waveform(4, 2.5)
    frames = torch.from_numpy(ReferenceEncoder(backbone).compute_frames(wave))
    layers = slice(None) if method == "linear" else [model.config.layer]
    gain, offset = model.config.calibration
    frame_scores = gain * model.head(frames[layers])[0].numpy() + offset
    timeline = model.predict_timeline(wave, 16_000)
    np.testing.assert_allclose(timeline["time"], np.arange(0.05, 4, 0.1))
    weights = stats.norm.pdf(0.02 * np.arange(len(frame_scores)) + 0.01, timeline["time"].to_numpy()[:, None], 0.25)
    expected = weights @ frame_scores / weights.sum(1)
    np.testing.assert_allclose(timeline["score"], expected, atol=0.15 * frame_scores.std())
    assert timeline["score"].mean() == pytest.approx(frame_scores.mean(), abs=1e-3)


def test_times_span_windows_and_follow_segments(train_model, tmp_path):
    model = load_model(train_model("mfcc", "ridge"))
    path = write_audio(tmp_path / "long.wav", make_burst_waveform(71.23, 63))
    timeline = model.predict_timeline(path)
    assert len(timeline) == 712
    assert 63.2 < find_lowest_time(timeline) < 63.8
    clean_scores = timeline.filter((pl.col("time") - 63.5).abs() > 2)["score"]
    assert np.ptp(clean_scores.to_numpy()) < 0.1 * np.ptp(timeline["score"].to_numpy())  # flat at edges and joins

    (tmp_path / "segments.csv").write_text("path,start,end\nlong.wav,60,66\n")
    timeline = model.predict_timeline(tmp_path / "segments.csv")
    assert timeline["time"][[0, -1]].to_list() == [60.05, 65.95]
    assert 63.2 < find_lowest_time(timeline) < 63.8


def test_scores_are_not_clipped_and_short_clips_have_one_row(study_directory, backbone):
    model = load_model(study_directory / "ridge", backbone)
    waves = [make_burst_waveform(3, 1), make_waveform(400), make_waveform(400)]
    long, *short = model.predict_timeline(waves, 16_000).partition_by("path")
    model.head.offset -= 100
    shifted = model.predict_timeline(waves[0], 16_000)
    assert shifted["score"].max() < 1
    assert find_lowest_time(shifted) == find_lowest_time(long)
    assert [len(timeline) for timeline in short] == [1, 1]
    assert short[0]["time"][0] <= 400 / 16_000
    with pytest.raises(CalmosError, match="Clip 1 cannot be scored"):
        model.predict_timeline([waves[0], make_waveform(9)], 16_000)


@pytest.fixture
def run_predict(study_directory, backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: invoke_cli("predict", study_directory / "ridge", *arguments, "--backbone", backbone)


def test_timeline_option_keeps_scores_and_encodes_once(run_predict, backbone, label_table, encoded_digests):
    extract(label_table, backbone, precision="fp32", frames="none")
    write_audio(Path("=new.wav"), make_waveform(16_000))
    arguments = "=new.wav", "corpus/wav/1.wav", "absent.wav", "--precision", "bf16"
    expected = run_predict(*arguments)
    encoded_digests.clear()
    result = run_predict(*arguments, "--timeline", "timeline.csv")
    assert (result.exit_code, result.stdout) == (1, expected.stdout)
    assert len(encoded_digests) == len(set(encoded_digests)) == 2
    means = pl.read_csv("timeline.csv").group_by("path", maintain_order=True).agg(pl.col("score").mean())
    assert means["path"].to_list() == ["'=new.wav", "corpus/wav/1.wav"]
    predictions = pl.read_csv(io.StringIO(result.stdout))["prediction"]
    np.testing.assert_allclose(means["score"].clip(1, 5), predictions, atol=1e-5)


def test_timeline_replaces_only_its_own_output(run_predict, label_table):
    for path in ["corpus/labels.csv", "corpus/wav/0.wav"]:
        content = Path(path).read_bytes()
        assert "--timeline would replace one of the inputs" in run_predict("corpus/", "--timeline", path).stderr
        assert Path(path).read_bytes() == content
    assert "the same file" in run_predict("corpus/", "--timeline", "a.csv", "--out", "./a.csv").stderr
    for _ in range(2):
        assert run_predict("corpus/wav", "--timeline", "corpus/wav/timeline.csv").exit_code == 0


def test_table_without_rows_is_an_error(run_predict):
    """Success would pass an earlier run's outputs off as this run's."""
    Path("clips.csv").write_text("path\n")
    result = run_predict("clips.csv", "--out", "scores.csv", "--timeline", "timeline.csv")
    assert result.exit_code == 1 and "clips.csv cannot be scored: it lists no audio files" in result.stderr


def test_timeline_refuses_other_heads_and_cached_corpora(study_directory, backbone, label_table, encoded_digests):
    path = label_table.with_name("timeline.csv")
    for method, audio, message in [("am", label_table, "--method linear"), ("ridge", "corpus", "needs audio")]:
        options = "--backbone", backbone, "--cache", study_directory / "cache", "--timeline", path
        result = invoke_cli("predict", study_directory / method, audio, *options)
        assert (result.exit_code, result.stdout, path.exists(), encoded_digests) == (1, "", False, [])
        assert message in result.stderr


@pytest.mark.cuda
def test_cuda_timeline_matches_cpu(study_directory, backbone):
    waves = [make_burst_waveform(33, 20), make_waveform(9000)]
    cpu, cuda = (load_model(study_directory / "ridge", backbone, device) for device in ("cpu", "cuda"))
    expected, actual = (model.predict_timeline(waves, 16_000)["score"] for model in (cpu, cuda))
    np.testing.assert_allclose(actual, expected, atol=0.01)
