import numpy as np
import pytest

from calmos_cache import CalmosError
from calmos_cache.audio import subprocesses
from calmos_cache.audio.arrays import Waveform
from calmos_cache.audio.loading import RandomAccessLoader, decode_windows, prepare_decoding, read_windows
from calmos_cache.audio.scanning import scan_files
from tests.audio.files import scan_recording
from tests.support import make_waveform, write_audio


@pytest.mark.parametrize("use_subprocesses", [False, True])
def test_parallel_loading_equals_sequential_loading(tmp_path, monkeypatch, use_subprocesses):
    monkeypatch.setattr(subprocesses, "cpu_count", lambda: 4)
    monkeypatch.setattr(subprocesses, "MIN_FILES_FOR_SUBPROCESSES", 1 if use_subprocesses else 1000)
    lengths = [700_000, 400_000, 300_000, 300_000, 500_000, *range(1000, 1040)]
    paths = [write_audio(tmp_path / f"{n}.wav", make_waveform(length, n), 22_050) for n, length in enumerate(lengths)]
    (tmp_path / "text.wav").write_text("not audio")
    reason, *recordings = scan_files("Checking", [tmp_path / "text.wav", *paths])
    assert "cannot be decoded" in reason
    assert recordings == list(map(scan_recording, paths))

    prepare_decoding(recordings)
    expected = [
        (recording.digest, *window) for recording in recordings for window in enumerate(read_windows(recording))
    ]
    for window, (digest, index, samples) in zip(
        decode_windows(recordings, 1, allow_subprocesses=True), expected, strict=True
    ):
        assert (window.digest, window.index) == (digest, index)
        np.testing.assert_array_equal(window.samples, samples)
    paths[-1].unlink()
    with pytest.raises(CalmosError, match="was modified or deleted"):
        list(decode_windows(recordings, 1, allow_subprocesses=True))


def test_files_and_arrays_give_identical_windows_in_any_order(tmp_path):
    waves = [make_waveform(length, seed) for seed, length in enumerate([500_000, 2000, 3000])]
    recordings = [scan_recording(write_audio(tmp_path / f"{index}.wav", wave)) for index, wave in enumerate(waves)]
    waveforms = [Waveform(recording.digest, wave) for recording, wave in zip(recordings, waves, strict=True)]
    expected = list(decode_windows(recordings, 1, allow_subprocesses=False))
    mixed = decode_windows([waveforms[0], recordings[1], waveforms[2]], 1, allow_subprocesses=False)
    for window, expected_window in zip(mixed, expected, strict=True):
        np.testing.assert_equal(vars(window), vars(expected_window))

    loader = RandomAccessLoader()
    loaded = loader.load_windows([(recordings[2], 0), (recordings[0], 1)]) + loader.load_windows([(recordings[0], 0)])
    np.testing.assert_equal(loaded, [expected[index].samples for index in (3, 1, 0)])
