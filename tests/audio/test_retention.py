import tempfile

import numpy as np
import pytest

from calmos_cache.audio import libsndfile, retention, subprocesses
from calmos_cache.audio.loading import decode_windows
from calmos_cache.audio.recordings import Segment
from calmos_cache.audio.retention import SampleBudget
from calmos_cache.audio.scanning import scan_files
from tests.support import make_waveform, write_audio


@pytest.fixture(params=["threads", "subprocesses"])
def readers(request, monkeypatch):
    monkeypatch.setattr(libsndfile, "BLOCK_VALUES", 5000)
    if request.param == "subprocesses":
        monkeypatch.setattr(subprocesses, "cpu_count", lambda: 4)
        monkeypatch.setattr(subprocesses, "MIN_FILES_FOR_SUBPROCESSES", 1)


def list_windows(recordings):
    return [vars(window) for window in decode_windows(recordings, 320, allow_subprocesses=False)]


@pytest.mark.usefixtures("readers")
def test_retained_samples_equal_decoded_samples(tmp_path):
    stereo = np.stack([make_waveform(30_001, seed) for seed in range(2)], 1)
    paths = [write_audio(tmp_path / f"{rate}.wav", stereo, rate) for rate in (8_000, 16_000, 32_000, 44_100)]
    paths += [write_audio(tmp_path / f"a{suffix}", make_waveform(40_000), 24_000) for suffix in (".mp3", ".flac")]
    paths.append(write_audio(tmp_path / "two_windows.wav", make_waveform(250_001), 8_000))
    segments = [Segment(path, *bounds) for path in paths[3:6] for bounds in ((0.1, 0.5), (0.3, None))]
    expected = scan_files("", paths + segments)
    recordings = scan_files("", paths + segments, SampleBudget(1 << 30))
    assert recordings == expected
    expected_windows = list_windows(expected)
    for path in paths:
        path.unlink()
    np.testing.assert_equal(list_windows(recordings), expected_windows)


@pytest.mark.usefixtures("readers")
def test_clips_beyond_budget_are_decoded_again(tmp_path):
    waves = [make_waveform(1000, seed) for seed in range(12)]
    paths = [write_audio(tmp_path / f"{index}.wav", wave) for index, wave in enumerate(waves)]
    budget = SampleBudget(21_000)
    recordings = scan_files("", paths, budget)
    retained_bytes = sum(recording.samples.nbytes for recording in recordings if recording.samples is not None)
    assert 0 < retained_bytes == 21_000 - budget.remaining_bytes <= 21_000
    np.testing.assert_array_equal([window["samples"] for window in list_windows(recordings)], waves)


def test_long_clip_is_not_retained(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MAX_RETAINED_SECONDS", 1)
    paths = [write_audio(tmp_path / f"{length}.wav", make_waveform(length)) for length in (16_000, 16_001)]
    assert [recording.samples is None for recording in scan_files("", paths, SampleBudget(1 << 30))] == [False, True]


@pytest.mark.parametrize("directory_name", ["", "missing"])
def test_subprocess_returns_arrays_with_or_without_temporary_directory(tmp_path, monkeypatch, directory_name):
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(tmp_path / directory_name))

    def create_ramps():  # pickled by value, so the subprocess does not import this module
        return "result", [np.arange(length, dtype=np.float32) for length in (3, 5)]

    np.testing.assert_equal(subprocesses.read_in_subprocess(create_ramps), ("result", [[0, 1, 2], [0, 1, 2, 3, 4]]))
    assert not list(tmp_path.iterdir())
