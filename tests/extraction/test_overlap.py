"""Scanning beside loading, decoding once, and the estimate before a large extraction."""

import re
import threading
from collections import Counter

import numpy as np
import pytest

from calmos_cache import CalmosError, extract, open_cache
from calmos_cache.audio import loading as audio_loading
from calmos_cache.audio import retention, scanning
from calmos_cache.backbones import loading
from calmos_cache.extraction import estimates, run
from calmos_cache.extraction.overlap import BackgroundScan
from tests.support import make_waveform, write_audio, write_corpus

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture
def loaded_devices(monkeypatch):
    devices, load_encoder = [], loading.load_encoder

    def record_load(checkpoint, device, precision):
        devices.append(device)
        return load_encoder(checkpoint, device, precision)

    monkeypatch.setattr(loading, "load_encoder", record_load)
    return devices


def wrap_open_audio(monkeypatch, callback):
    """Call `callback(path)` before each decoding."""
    open_audio = scanning.open_audio

    def open_after_callback(path):
        callback(path)
        return open_audio(path)

    for module in (scanning, audio_loading):
        monkeypatch.setattr(module, "open_audio", open_after_callback)


@pytest.mark.parametrize("device", DEVICES)
def test_each_file_is_decoded_once_with_identical_features(label_table, backbone, tmp_path, monkeypatch, device):
    write_audio(label_table.parent / "wav" / "0.wav", make_waveform(20_000), 44_100)
    paths = []
    wrap_open_audio(monkeypatch, paths.append)
    extract(label_table, backbone, device=device)
    assert list(Counter(paths).values()) == [1] * 12

    for name in ("CPU_BUDGET_BYTES", "GPU_BUDGET_BYTES"):
        monkeypatch.setattr(retention, name, 0)
    extract(label_table, backbone, device=device, cache=tmp_path / "twice")
    assert list(Counter(paths).values()) == [3] * 12
    once, twice = (open_cache(root).features("corpus", backbone.name) for root in (None, tmp_path / "twice"))
    np.testing.assert_array_equal(once.mean, twice.mean)
    np.testing.assert_array_equal(once.frames("wav/0.wav"), twice.frames("wav/0.wav"))


@pytest.mark.parametrize("has_features", [False, True])
def test_encoder_loads_once_during_scan(label_table, backbone, tmp_path, monkeypatch, loaded_devices, has_features):
    if has_features:
        extract(write_corpus(tmp_path / "other", seed=1), backbone, device="cpu")
    loaded_devices.clear()
    load_event, load_encoder, overlaps = threading.Event(), loading.load_encoder, []
    monkeypatch.setattr(loading, "load_encoder", lambda *arguments: load_event.set() or load_encoder(*arguments))
    wrap_open_audio(monkeypatch, lambda path: path.name == "11.wav" and overlaps.append(load_event.wait(60)))
    monkeypatch.setattr(scanning, "get_reader_count", lambda: 1)
    assert extract(label_table, backbone, device="cpu")[0].encoded == 12
    assert (overlaps, loaded_devices) == ([True], ["cpu"])


def test_weights_are_not_loaded_without_work(label_table, backbone, loaded_devices):
    write_audio(label_table.parent / "wav" / "0.wav", make_waveform(100))  # too short, so never cached
    options = {"skip_missing": True, "device": "cpu"}
    extract(label_table, backbone, dry_run=True, **options)
    assert not loaded_devices
    for part in ("1/2", "1/2", "1/1", "1/1"):
        extract(label_table, backbone, part=part, **options)
    assert len(loaded_devices) == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, CalmosError])
def test_failure_while_loading_cancels_scan(tmp_path, backbone, cache_directory, monkeypatch, error):
    table, paths = write_corpus(tmp_path / "corpus", 40), []
    exit_event, exit_scan = threading.Event(), BackgroundScan.__exit__

    def signal_and_exit(scan, *exception):
        threading.Timer(0.05, exit_event.set).start()
        exit_scan(scan, *exception)

    def fail_loading(*arguments):
        raise error

    monkeypatch.setattr(BackgroundScan, "__exit__", signal_and_exit)
    monkeypatch.setattr(loading, "load_encoder", fail_loading)
    monkeypatch.setattr(scanning, "get_reader_count", lambda: 1)
    monkeypatch.setattr(scanning, "_MAX_FILES_PER_TASK", 1)
    wrap_open_audio(monkeypatch, lambda path: paths.append(path) or len(paths) == 1 or exit_event.wait(60))
    monkeypatch.setattr(scanning, "map_in_threads", lambda title, function, tasks, *_: list(map(function, tasks)))
    with pytest.raises(error):
        extract(table, backbone, device="cpu")
    assert len(paths) <= 2
    assert not cache_directory.exists()


def test_dry_run_logs_size_of_each_frame_option(tmp_path, backbone, caplog):
    caplog.set_level("INFO", "calmos_cache")
    write_audio(tmp_path / "corpus" / "a.wav", make_waveform(160_000))
    extract(tmp_path / "corpus", backbone, dry_run=True)
    # 3 layers x 32 channels: 384 bytes of means, and 192 for each of 500 or 32 frames.
    assert "--frames all takes 96.4 kB; --frames 32 takes 6.5 kB; --frames none takes 384 bytes." in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_large_extraction_logs_times(label_table, backbone, cache_directory, monkeypatch, caplog, device):
    caplog.set_level("INFO", "calmos_cache")
    monkeypatch.setattr(run, "LARGE_JOB_BYTES", 1)
    assert extract(label_table, backbone, device=device)[0].encoded == 12
    assert re.search(r"--frames all takes [\d.]+ kB and about 0:\d\d:\d\d; --frames none takes", caplog.text)
    assert re.search(r"disk was measured at [\d.]+ .B/s, and the encoder at [\d,.]+ times real time", caplog.text)
    assert not list(cache_directory.rglob("*.tmp"))


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        (estimates.Rates(disk=100, encoder=0.5), ["0:16:04", "0:01:05", "0:00:20"]),
        (estimates.Rates(disk=100, encoder=None), ["0:16:04", "0:01:05", "0:00:04"]),
    ],
)
def test_estimate_is_slower_of_disk_and_encoder(tmp_path, backbone, monkeypatch, caplog, rates, expected):
    caplog.set_level("INFO", "calmos_cache")
    write_audio(tmp_path / "corpus" / "a.wav", make_waveform(160_000))
    monkeypatch.setattr(run, "LARGE_JOB_BYTES", 1)
    monkeypatch.setattr(run, "measure_rates", lambda job, encoder: rates)
    extract(tmp_path / "corpus", backbone)
    assert re.findall(r"and (?:about )?(\d:\d\d:\d\d)", caplog.text) == expected
