import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from calmos_cache import CalmosError, load_model
from calmos_cache.audio import scanning, subprocesses
from calmos_cache.scoring.inputs import find_clips
from tests.support import make_waveform, write_audio


def test_arrays_and_tensors_match_files(study_directory, backbone, tmp_path):
    model = load_model(study_directory / "ridge", backbone, precision="fp32")
    path = write_audio(tmp_path / "long.wav", make_waveform(700_000), 22_050)  # two windows
    wave = soundfile.read(path)[0]
    clips = [wave, torch.tensor(wave, requires_grad=True), path, np.stack([2 * wave, 0 * wave], 1), make_waveform(9000)]
    scores = model.predict(iter(clips), sample_rate=22_050)
    np.testing.assert_allclose(scores[:4], model.predict(path)[0], atol=1e-4)
    assert abs(scores[4] - scores[0]) > 1e-3
    assert model.predict(torch.tensor(wave).bfloat16(), 22_050) == pytest.approx(scores[0], abs=0.03)
    assert model.predict([]).shape == (0,)


def test_subprocesses_resolve_paths_from_working_directory(study_directory, backbone, tmp_path, monkeypatch):
    model = load_model(study_directory / "ridge", backbone)
    paths = [write_audio(tmp_path / str(noise) / "~a.wav", make_waveform(5000, 0, noise)) for noise in (0.01, 0.1)]
    expected = model.predict(paths)
    monkeypatch.setattr(scanning, "should_use_subprocesses", lambda file_count: True)
    monkeypatch.setattr(subprocesses, "get_reader_count", lambda: 1)
    for path, score in zip(paths, expected, strict=True):
        monkeypatch.chdir(path.parent)
        assert model.predict("~a.wav").tolist() == [score]


def test_find_clips_accepts_table_without_scores(label_table):
    clip_list = label_table.with_name("new.csv")
    clip_list.write_text("path,note\nwav/3.wav,x\nwav/gone.wav,y\nwav/1.wav,z\n")
    rows = [(Path(clip.name).name, clip.error) for clip in find_clips(clip_list, None, None)]
    assert rows == [("3.wav", None), ("gone.wav", "it is missing"), ("1.wav", None)]
    write_audio(label_table.parent / "again" / "1.wav", make_waveform(900))
    clip_list.write_text("path\n1.wav\n")
    with pytest.raises(CalmosError, match="could mean"):
        find_clips(clip_list, None, None)


def test_find_clips_rejects_unreadable_directory(label_table, monkeypatch):
    def scan_directory(directory, original=os.scandir):
        if Path(directory).name == "wav":
            raise PermissionError(13, "Permission denied", directory)
        return original(directory)

    monkeypatch.setattr(os, "scandir", scan_directory)
    with pytest.raises(CalmosError, match=r"Cannot list .*wav"):
        find_clips(label_table.parent, None, None)


def test_predict_accepts_array_with_its_rate(study_directory, backbone, tmp_path):
    model = load_model(study_directory / "ridge", backbone, precision="fp32")
    path = write_audio(tmp_path / "a.wav", make_waveform(9000), 22_050)
    samples, rate = soundfile.read(path)
    expected = model.predict(path)[0]
    assert model.predict((samples, rate)) == pytest.approx([expected], abs=1e-4)
    scores = model.predict([(rate, samples), (torch.tensor(samples)[None], rate)])
    assert scores == pytest.approx([expected] * 2, abs=1e-4)
    with pytest.raises(CalmosError, match="sample_rate=16000"):
        model.predict((samples, rate), 16_000)


@pytest.mark.parametrize("name", ["long.wav", "long.ogg"])
def test_predict_scores_each_segment_of_table(study_directory, backbone, tmp_path, name):
    path = write_audio(tmp_path / name, np.concatenate([make_waveform(16_000, seed) for seed in range(3)]))
    samples = soundfile.read(path, dtype="float32")[0]
    (tmp_path / "clips.csv").write_text(f"path,start,end\n{name},2,\n{name},0.5,1.5\n{name},2,9\n")
    model = load_model(study_directory / "ridge", backbone, precision="fp32")
    scores = model.score(tmp_path / "clips.csv")
    assert scores["path"].to_list() == [f"{path}#2-", f"{path}#0.5-1.5", f"{path}#2-9"]
    expected = model.predict([samples[32_000:], samples[8_000:24_000]], 16_000)
    np.testing.assert_allclose(scores["prediction"][:2], expected, atol=1e-5)
    assert "past the end" in scores["problem"][2]
