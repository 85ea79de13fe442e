import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.io import wavfile

from calmos_cache import CalmosError
from calmos_cache.audio.arrays import convert_array
from calmos_cache.audio.loading import read_windows
from calmos_cache.audio.scanning import scan_sources
from calmos_cache.audio.streams import UnusableAudioError
from tests.audio.files import (
    SAMPLE_RATE,
    create_id3_tag,
    create_signal,
    encode_with_ffmpeg,
    encode_with_libsndfile,
    scan_recording,
)

ID3V1_TAG = b"TAG" + bytes(125)
ENCODERS = {
    **{
        name: lambda samples, name=name: encode_with_libsndfile(samples, name)
        for name in ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "OGG", "MP3"]
    },
    "opus": lambda samples: encode_with_libsndfile(samples, "OGG", "OPUS"),
    "tagged mp3": lambda samples: create_id3_tag(50_000) + encode_with_libsndfile(samples, "MP3") + ID3V1_TAG,
    "m4a": lambda samples: encode_with_ffmpeg(samples, "mp4", "aac"),
    "fragmented m4a": lambda samples: encode_with_ffmpeg(samples, "mp4", "aac", movflags="empty_moov"),
    "webm": lambda samples: encode_with_ffmpeg(samples, "webm", "libopus"),
    "live webm": lambda samples: encode_with_ffmpeg(samples, "webm", "libopus", live="1"),
    "wma": lambda samples: encode_with_ffmpeg(samples, "asf", "wmav2"),
}
HEADERLESS_ENCODERS = {
    "aac": lambda samples: encode_with_ffmpeg(samples, "adts", "aac"),
    "vbr mp3": lambda samples: encode_with_ffmpeg(samples, "mp3", "libmp3lame", is_vbr=True, write_xing="0"),
    "cbr mp3": lambda samples: encode_with_ffmpeg(samples, "mp3", "libmp3lame", write_xing="0"),
}
ALL_ENCODERS = ENCODERS | HEADERLESS_ENCODERS


@pytest.fixture
def decode_bytes(tmp_path, capfd):
    def write_and_decode(data, name="clip.wav"):
        (tmp_path / name).write_bytes(data)
        return np.concatenate(list(read_windows(scan_recording(tmp_path / name))))

    yield write_and_decode
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("encoding", ALL_ENCODERS)
def test_content_selects_decoder(decode_bytes, encoding):
    data = ALL_ENCODERS[encoding](create_signal())
    expected = decode_bytes(data, "clip")
    assert len(expected) / SAMPLE_RATE == pytest.approx(3, abs=0.11)
    for name in ["clip.wav", "clip.mp3", "clip.m4a", "clip.raw"]:
        np.testing.assert_array_equal(decode_bytes(data, name), expected)


@pytest.mark.parametrize("encoding", ALL_ENCODERS)
def test_concatenated_files_decode_as_separate_files(decode_bytes, encoding):
    chunks = [ALL_ENCODERS[encoding](create_signal(1 + seed / 3, seed)) for seed in range(3)]
    decoded_files = list(map(decode_bytes, chunks))
    file_lengths = list(map(len, decoded_files))
    expected, decoded = np.concatenate(decoded_files), decode_bytes(b"".join(chunks))
    assert len(decoded) == len(expected)
    if encoding in ENCODERS:  # the others are one stream, whose decoder keeps its state between the chunks
        is_junction = np.abs(np.arange(len(decoded))[:, None] - np.cumsum(file_lengths)).min(1) < 200  # resampler edges
        np.testing.assert_allclose(decoded[~is_junction], expected[~is_junction], atol=1e-5)


@pytest.mark.parametrize("audio_format", ["WAV", "FLAC", "OGG", "MP3"])
def test_concatenated_sample_rates_must_match(decode_bytes, audio_format):
    chunks = [encode_with_libsndfile(create_signal(1), audio_format, rate=rate) for rate in (16_000, 24_000)]
    with pytest.raises(UnusableAudioError, match=r"16000 Hz.*24000 Hz"):
        decode_bytes(b"".join(chunks))


def test_mp3_without_length_header_follows_one_with_it(decode_bytes):
    chunks = [ALL_ENCODERS[encoding](create_signal()) for encoding in ("MP3", "vbr mp3")]
    assert len(decode_bytes(b"".join(chunks))) == sum(len(decode_bytes(chunk)) for chunk in chunks)


@pytest.mark.parametrize("encoding", ALL_ENCODERS)
@pytest.mark.parametrize("size_fraction", [0.413, 0.957])
def test_truncated_file_is_rejected(decode_bytes, encoding, size_fraction):
    data = ALL_ENCODERS[encoding](np.random.default_rng(0).normal(0, 0.1, 10 * SAMPLE_RATE).astype(np.float32))
    with pytest.raises(UnusableAudioError, match=r"truncated|cannot be decoded"):
        decode_bytes(data[: int(len(data) * size_fraction) - 9])


@pytest.mark.parametrize("encoding", ["OGG", "opus"])
def test_ogg_is_rejected_if_cut_at_any_offset_of_its_last_page(decode_bytes, encoding):
    data = ENCODERS[encoding](create_signal(6))
    assert len(decode_bytes(data + ID3V1_TAG)) == 6 * SAMPLE_RATE
    last_page = data.rindex(b"OggS")
    for size in [last_page, last_page + 3, last_page + 20, last_page + 30, len(data) - 1]:
        with pytest.raises(UnusableAudioError, match="truncated"):
            decode_bytes(data[:size])


@pytest.mark.parametrize("audio_format", ["AVR", "MAT4", "MAT5", "MPC2K", "SDS", "SVX", "VOC", "WVE"])
def test_truncated_legacy_format_is_rejected(decode_bytes, audio_format):
    data = encode_with_libsndfile(create_signal(), audio_format)
    assert len(decode_bytes(data)) >= 3 * SAMPLE_RATE
    with pytest.raises(UnusableAudioError, match="truncated"):
        decode_bytes(data[:-1000])


def replace_wav_sizes(data, riff_size, data_size):
    return data[:4] + riff_size.to_bytes(4, "little") + data[8:40] + data_size.to_bytes(4, "little") + data[44:]


@pytest.mark.parametrize(
    ("riff_size", "data_size"),
    [
        (0, 0),
        (36, 0),
        (2**32 - 1, 0),
        (2**32 - 1, 2**32 - 1),
        (0x7FFFF024, 0x7FFFF000),
        (2 * 10**9 + 36, 2 * 10**9),
        (10**8, 10**8),
    ],
)
def test_streamed_wav_runs_to_end_of_file(decode_bytes, riff_size, data_size):
    data = encode_with_libsndfile(create_signal(), "WAV")
    streamed = replace_wav_sizes(data, riff_size, data_size)
    np.testing.assert_array_equal(decode_bytes(streamed), decode_bytes(data))
    np.testing.assert_array_equal(decode_bytes(streamed * 2), np.tile(decode_bytes(data), 2))


def test_large_size_is_not_always_placeholder(decode_bytes):
    data = replace_wav_sizes(encode_with_libsndfile(create_signal(), "WAV"), 3_123_456_036, 3_123_456_000)
    with pytest.raises(UnusableAudioError, match="truncated"):
        decode_bytes(data)


def test_wav_may_end_in_metadata_but_not_in_undeclared_samples(decode_bytes):
    data = encode_with_libsndfile(create_signal(), "WAV")
    for trailer in [create_id3_tag(9000), b"JUNK" + (9000).to_bytes(4, "little") + b"x" * 9000, bytes(9000)]:
        np.testing.assert_array_equal(decode_bytes(data + trailer), decode_bytes(data))
    with pytest.raises(UnusableAudioError, match="longer than"):
        decode_bytes(data + bytes(100) + data[44:])


def test_flac_without_sample_count_is_decoded(decode_bytes):
    data = encode_with_libsndfile(create_signal(), "FLAC")
    np.testing.assert_array_equal(decode_bytes(data[:22] + bytes(20) + data[42:]), decode_bytes(data))


def test_mp3_equals_libsndfile_output(decode_bytes, tmp_path):
    """Digests in existing caches depend on these exact samples."""
    for encoding in ("MP3", "tagged mp3", "cbr mp3"):
        for prefix in (b"", bytes(500))[: 1 if encoding == "tagged mp3" else 2]:
            decoded = decode_bytes(prefix + ALL_ENCODERS[encoding](create_signal()), "clip.mp3")
            with soundfile.SoundFile(tmp_path / "clip.mp3") as file:
                np.testing.assert_array_equal(decoded, file.read(dtype="float32"))


def test_pcm_16_equals_libsndfile_output(decode_bytes, tmp_path):
    decoded = decode_bytes(encode_with_libsndfile(np.arange(-32_768, 32_768).astype(np.int16), "WAV"))
    np.testing.assert_array_equal(decoded, soundfile.read(tmp_path / "clip.wav", dtype="float32")[0])


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("matroska", "libopus")])
def test_audio_track_of_video_is_decoded(decode_bytes, container, codec):
    data = encode_with_ffmpeg(create_signal(), container, codec, has_video=True)
    assert len(decode_bytes(data)) / SAMPLE_RATE == pytest.approx(3, abs=0.05)
    with pytest.raises(UnusableAudioError):
        decode_bytes(data[: len(data) * 2 // 3])


def test_playlist_is_not_followed(decode_bytes, tmp_path):
    (tmp_path / "other.aac").write_bytes(ALL_ENCODERS["aac"](create_signal()))
    with pytest.raises(UnusableAudioError, match="cannot be decoded"):
        decode_bytes(b"ffconcat version 1.0\nfile other.aac\n")


def test_only_ffmpeg_formats_need_pyav(decode_bytes, monkeypatch):
    files = {encoding: ALL_ENCODERS[encoding](create_signal()) for encoding in ("WAV", "OGG", "vbr mp3", "m4a")}
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(CalmosError, match="PyAV"):
        decode_bytes(files.pop("m4a"))
    assert all(len(decode_bytes(data)) >= 3 * SAMPLE_RATE for data in files.values())


def test_permission_error_is_named(tmp_path, monkeypatch):
    def deny_access(*arguments, **options):
        raise PermissionError(13, "Permission denied")

    path = tmp_path / "a.wav"
    path.write_bytes(encode_with_libsndfile(create_signal(), "WAV"))
    recording = scan_recording(path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", deny_access)
        assert scan_sources([path]) == ["it cannot be read (permission denied)"]
        with pytest.raises(CalmosError, match="permission denied"):
            list(read_windows(recording))


@pytest.mark.parametrize(("gain", "is_rejected"), [(-1, True), (-0.7, True), (-0.2, False), (0, False), (1, False)])
def test_cancelling_channels_are_rejected(decode_bytes, gain, is_rejected):
    stereo = create_signal()[:, None] * np.float32([1, gain])
    for decode in (
        lambda: decode_bytes(encode_with_libsndfile(stereo, "WAV", "FLOAT")),
        lambda: convert_array(stereo, SAMPLE_RATE),
    ):
        if is_rejected:
            with pytest.raises(UnusableAudioError, match="antiphase"):
                decode()
        else:
            np.testing.assert_allclose(decode(), stereo.mean(1), atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "subtype"), [("uint8", "PCM_U8"), ("int16", "PCM_16"), ("int32", "PCM_24"), ("float32", "FLOAT")]
)
@pytest.mark.filterwarnings("ignore:Chunk")
def test_array_equals_its_file(decode_bytes, tmp_path, dtype, subtype):
    expected = decode_bytes(
        encode_with_libsndfile(np.stack([create_signal(seed=0), create_signal(seed=1)], 1), "WAV", subtype)
    )
    samples = wavfile.read(tmp_path / "clip.wav")[1]
    assert samples.dtype == dtype
    for array in (samples, samples.T, samples.T[None]):
        np.testing.assert_array_equal(convert_array(array, SAMPLE_RATE), expected)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((8, 900)), "batch"),
        (np.ones(900, np.int64), "int64"),
        (np.full(900, 9000, np.int32), "16-bit"),
        (np.full(900, 9000.0), "full scale"),
        (np.zeros(0), "no samples"),
    ],
)
def test_ambiguous_array_is_rejected(array, cause):
    with pytest.raises(UnusableAudioError, match=cause):
        convert_array(array, SAMPLE_RATE)


@pytest.mark.parametrize(("container", "codec"), [("adts", "aac"), ("mp3", "libmp3lame")])
def test_sample_rate_change_in_headerless_stream_is_rejected(decode_bytes, container, codec):
    options = {"write_xing": "0"} if container == "mp3" else {}
    chunks = [encode_with_ffmpeg(create_signal(), container, codec, rate, **options) for rate in (16_000, 24_000)]
    with pytest.raises(UnusableAudioError, match="sample rate"):
        decode_bytes(b"".join(chunks))


@pytest.mark.parametrize("first", ["WAV", "FLAC", "tagged mp3", "m4a"])
@pytest.mark.parametrize("second", ["WAV", "FLAC", "OGG", "m4a"])
def test_concatenation_of_two_formats_is_fully_decoded(decode_bytes, first, second):
    chunks = [ENCODERS[first](create_signal(1)), ENCODERS[second](create_signal(1, seed=1))]
    np.testing.assert_array_equal(decode_bytes(b"".join(chunks)), np.concatenate(list(map(decode_bytes, chunks))))


def test_flac_track_in_matroska_is_one_stream(decode_bytes):
    assert len(decode_bytes(encode_with_ffmpeg(create_signal(1), "matroska", "flac"))) == SAMPLE_RATE


@pytest.mark.parametrize("chunk", [b"FLLR\xcc\x0f\0\0" + bytes(4044), b"LIST\x14\0\0\0INFOINAM\x08\0\0\0data set"])
def test_streamed_wav_with_chunks_before_the_data(decode_bytes, chunk):
    data = ENCODERS["WAV"](create_signal())
    streamed = b"RIFF" + bytes(4) + data[8:36] + chunk + b"data" + bytes(4) + data[44:]
    np.testing.assert_array_equal(decode_bytes(streamed), decode_bytes(data))


def test_webm_with_a_start_offset_is_not_truncated(decode_bytes):
    data = encode_with_ffmpeg(create_signal(), "webm", "libopus", output_ts_offset="5")
    assert abs(len(decode_bytes(data)) - 3 * SAMPLE_RATE) < SAMPLE_RATE / 50


def test_int32_array_of_24_bit_samples_is_rejected():
    with pytest.raises(CalmosError, match="24-bit"):
        convert_array((create_signal() * 2**23).astype(np.int32), SAMPLE_RATE)


@pytest.mark.parametrize("seconds", [1, 10])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        *product(["MP3", "tagged mp3", "vbr mp3"], ["aac"]),
        *product(["FLAC", "OGG", "m4a", "fragmented m4a", "WAV"], ["tagged mp3", "aac"]),
        *product(["FLAC", "m4a"], ["MP3", "cbr mp3", "vbr mp3"]),
    ],
)
def test_appended_mp3_or_aac_is_rejected(decode_bytes, first, second, seconds):
    data = ALL_ENCODERS[first](create_signal(2)) + ALL_ENCODERS[second](create_signal(seconds, seed=1))
    with pytest.raises(UnusableAudioError, match=r"appended|longer than|cannot be decoded"):
        decode_bytes(data)


@pytest.mark.parametrize("rate", [8_000, 22_050, 44_100, 48_000])
def test_appended_mp3_is_detected_in_each_mpeg_version(decode_bytes, rate):
    data = b"".join(encode_with_libsndfile(create_signal(1, rate=rate), name, rate=rate) for name in ("FLAC", "MP3"))
    with pytest.raises(UnusableAudioError, match="appended"):
        decode_bytes(data)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_mp3_track_is_not_an_appended_stream(decode_bytes, container):
    data = encode_with_ffmpeg(create_signal(), container, "libmp3lame")
    assert len(decode_bytes(data)) / SAMPLE_RATE == pytest.approx(3, abs=0.11)
