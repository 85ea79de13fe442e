import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from calmos_cache import extract, finetune, load_model, open_cache
from calmos_cache.audio import decoders, libsndfile, loading, scanning, spool
from calmos_cache.audio.loading import decode_windows, read_windows
from calmos_cache.audio.recordings import Segment
from calmos_cache.audio.scanning import scan_files, scan_sources
from tests.audio.files import create_signal, encode_with_ffmpeg, encode_with_libsndfile, scan_recording
from tests.support import write_audio

RATE = 24_000
ENCODERS = {
    "wav": lambda samples: encode_with_libsndfile(samples, "WAV", rate=RATE),
    "flac": lambda samples: encode_with_libsndfile(samples, "FLAC", rate=RATE),
    "mp3": lambda samples: encode_with_libsndfile(samples, "MP3", rate=RATE),
    "m4a": lambda samples: encode_with_ffmpeg(samples, "mp4", "aac", RATE),
}


def read_samples(recording):
    return np.concatenate(list(read_windows(recording)))


@pytest.mark.parametrize("suffix", ENCODERS)
def test_segment_equals_cut_file_and_source_is_decoded_at_most_twice(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(libsndfile, "BLOCK_VALUES", 7000)
    monkeypatch.setattr(spool, "_BLOCK_SAMPLES", 5000)
    path = tmp_path / f"long.{suffix}"
    path.write_bytes(ENCODERS[suffix](create_signal(10, rate=RATE)))
    with decoders.open_audio(path) as decoder:
        samples = np.concatenate(list(decoder.blocks))[:, 0]
    bounds = np.sort(np.random.default_rng(0).integers(0, 10 * RATE, (20, 2))).tolist()  # they overlap

    opened_paths = []
    with monkeypatch.context() as patch:
        for module in (scanning, loading, spool):
            patch.setattr(module, "open_audio", lambda path: opened_paths.append(path) or decoders.open_audio(path))
        recordings = scan_files("", [Segment(path, start / RATE, stop / RATE) for start, stop in bounds])
        windows = list(decode_windows(recordings, 1, allow_subprocesses=True))
    assert len(opened_paths) == (1 if suffix in ("wav", "flac") else 2)

    for (start, stop), recording, window in zip(bounds, recordings, windows, strict=True):
        soundfile.write(tmp_path / "cut.wav", samples[start:stop], RATE, "FLOAT")
        assert recording.digest == scan_recording(tmp_path / "cut.wav").digest
        np.testing.assert_allclose(window.samples, soxr.resample(samples[start:stop], RATE, 16_000), atol=1e-6)


def test_only_segment_past_end_is_rejected(tmp_path):
    path = write_audio(tmp_path / "a.wav", create_signal(2))
    bounds = [(0, None), (1, 2.01), (1, 2.5), (2, None), (1e300, None)]
    entire, rounded, *errors = scan_sources([Segment(path, *pair) for pair in bounds])
    assert entire.digest == scan_recording(path).digest
    assert rounded.duration == 1
    assert all("past the end of the file, at 2.000 s" in error for error in errors)


def test_full_spool_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(spool._get_spool(os.getpid()), "_max_bytes", 0)
    paths = [write_audio(tmp_path / f"{seed}.ogg", create_signal(2, seed)) for seed in range(2)]
    for path in paths * 2:
        [recording] = scan_sources([Segment(path, 0.5, 1)])
        np.testing.assert_array_equal(read_samples(recording), soundfile.read(path, dtype="float32")[0][8_000:16_000])


def test_extract_gives_segments_the_features_of_cut_files(tmp_path):
    chunks = [create_signal(1, seed) for seed in range(3)]
    write_audio(tmp_path / "long/a.wav", np.concatenate(chunks))
    (tmp_path / "long/labels.csv").write_text("path,start,end,mos\na.wav,0,1,2\na.wav,1,2,3\na.wav,2,3,4\n")
    for index, chunk in enumerate(chunks):
        write_audio(tmp_path / f"cut/{index}.wav", chunk)
    features = []
    for name in ("long", "cut"):
        extract(tmp_path / name, "mfcc", cache=tmp_path / f"{name}-cache")
        features.append(open_cache(tmp_path / f"{name}-cache").features(name, "mfcc"))
    assert features[0].clips["digest"].to_list() == features[1].clips["digest"].to_list()
    np.testing.assert_allclose(features[0].mean, features[1].mean, atol=1e-4)


def test_finetune_reads_segments(tmp_path, backbone):
    write_audio(tmp_path / "corpus/a.ogg", create_signal(10))
    splits = ["train", "train", "train", "val", "test"] * 4
    rows = [f"a.ogg,{index / 2},{index / 2 + 0.4},{1 + index % 4},{split}" for index, split in enumerate(splits)]
    (tmp_path / "corpus/labels.csv").write_text("\n".join(["path,start,end,mos,split", *rows]))
    options = {"cache": tmp_path / "cache", "out": tmp_path / "out", "epochs": 1, "precision": "fp32"}
    [record] = finetune(tmp_path / "corpus", backbone, **options).records
    scores = load_model(tmp_path / "out/models" / record.name).score(tmp_path / "corpus/labels.csv")
    score_by_id = {Path(path).name: score for path, score in scores["path", "prediction"].iter_rows()}
    expected = [score_by_id[clip_id] for clip_id in record.predictions["id"]]
    np.testing.assert_allclose(record.predictions["prediction"], expected, atol=2e-3)
