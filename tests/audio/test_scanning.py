import av
import numpy as np
import pytest
import soundfile
import soxr

from calmos_cache import CalmosError
from calmos_cache.audio import libsndfile, scanning
from calmos_cache.audio.arrays import convert_array
from calmos_cache.audio.loading import compute_window_lengths, read_windows
from calmos_cache.audio.streams import UnusableAudioError
from tests.audio.files import scan_recording
from tests.support import make_waveform, write_audio


def read_samples(path):
    return np.concatenate(list(read_windows(scan_recording(path))))


@pytest.mark.parametrize("rate", [8_000, 16_000, 22_050, 32_000, 44_100, 192_000])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_audio_is_channel_mean_at_16_khz(tmp_path, monkeypatch, rate, channels):
    monkeypatch.setattr(libsndfile, "BLOCK_VALUES", 4096)
    samples = np.stack([make_waveform(30_001, seed) for seed in range(channels)], 1)
    expected = soxr.resample(samples.mean(1), rate, 16_000)
    np.testing.assert_allclose(read_samples(write_audio(tmp_path / "a.wav", samples, rate)), expected, atol=1e-6)
    np.testing.assert_allclose(convert_array(samples, rate), expected, atol=1e-6)


@pytest.mark.parametrize("suffix", [".mp3", ".ogg", ".flac"])
def test_block_size_does_not_change_samples(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(libsndfile, "BLOCK_VALUES", 5000)
    path = write_audio(tmp_path / f"a{suffix}", make_waveform(40_000))
    np.testing.assert_allclose(read_samples(path), soundfile.read(path, dtype="float32")[0], atol=1e-6)


def test_digest_depends_on_samples_and_rate_only(tmp_path):
    samples = (make_waveform(5_000) * 30_000).astype(np.int16)
    for name, rate in {"a.wav": 16_000, "b.flac": 16_000, "c.wav": 8_000}.items():
        soundfile.write(tmp_path / name, samples, rate)
    a, b, c = (scan_recording(tmp_path / name).digest for name in ("a.wav", "b.flac", "c.wav"))
    assert a == b != c


def test_window_lengths_are_equal_and_cover_clip():
    for length in [1, 480_000, 480_001, 960_000, *np.random.default_rng(0).integers(1, 10**8, 200).tolist()]:
        windows = compute_window_lengths(length)
        assert sum(windows) == length
        assert max(windows) <= min(480_000, min(windows) + 1)
        assert (len(windows) - 1) * 480_000 < length


@pytest.mark.parametrize(
    ("name", "corrupt_bytes", "reason"),
    [
        ("a.wav", lambda data: b"", "cannot be decoded"),
        ("a.wav", lambda data: data[: len(data) // 2], "truncated"),
        ("a.wav", lambda data: data[:-4] + np.float32("nan").tobytes(), "NaN"),
        ("a.ogg", lambda data: data[: len(data) * 3 // 4], "truncated"),
        ("a.w64", lambda data: data[: len(data) // 2], "truncated"),
        ("a.wav", lambda data: data.replace(b"data\x00\x71\x02", b"data\x00\x71\x01"), "longer than"),
        ("a.flac", lambda data: data[: len(data) // 2], "cannot be decoded|truncated"),
        ("a.mp3", lambda data: data[: len(data) // 2], "truncated"),
    ],
)
def test_corrupt_audio_is_rejected(tmp_path, name, corrupt_bytes, reason):
    path = write_audio(tmp_path / name, make_waveform(40_000))
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(UnusableAudioError, match=reason):
        scan_recording(path)


def test_piped_wav_is_fully_decoded(tmp_path):
    path = write_audio(tmp_path / "a.wav", make_waveform(5_000))
    head, _, body = path.read_bytes().partition(b"data")
    path.write_bytes(head + b"data\xff\xff\xff\xff" + body[4:])
    np.testing.assert_array_equal(read_samples(path), make_waveform(5_000))


def test_file_changed_after_scan_is_rejected(tmp_path):
    recording = scan_recording(write_audio(tmp_path / "a.wav", make_waveform(5_000)))
    write_audio(tmp_path / "a.wav", make_waveform(6_000, 1))
    with pytest.raises(CalmosError, match="changed"):
        list(read_windows(recording))


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "DOUBLE", "ULAW", "ALAW"])
def test_every_wav_sample_format(tmp_path, subtype):
    soundfile.write(tmp_path / "a.wav", make_waveform(5_000), 16_000, subtype)
    np.testing.assert_allclose(read_samples(tmp_path / "a.wav"), make_waveform(5_000), atol=0.015)


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.opus", "libopus")])
def test_compressed_containers(tmp_path, name, codec):
    wave = make_waveform(48_000, noise_level=0)
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([soxr.resample(wave, 16_000, 48_000)] * 2), "fltp", "stereo")
        frame.rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    decoded = read_samples(tmp_path / name)
    assert 0 <= len(decoded) - len(wave) < 1_000
    assert np.corrcoef(decoded[: len(wave)], wave)[0, 1] > 0.98
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[: (tmp_path / name).stat().st_size * 2 // 3])
    with pytest.raises(UnusableAudioError):
        scan_recording(tmp_path / name)


def test_channel_and_duration_limits(tmp_path, monkeypatch):
    with pytest.raises(UnusableAudioError, match="65 channels"):
        scan_recording(write_audio(tmp_path / "a.wav", np.zeros((10, 65))))
    monkeypatch.setattr(scanning, "MAX_SECONDS", 1)
    with pytest.raises(UnusableAudioError, match="lasts over"):
        scan_recording(write_audio(tmp_path / "a.wav", make_waveform(16_001)))
