import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file, save_file

from calmos_cache import CalmosError, extract, open_cache
from calmos_cache.backbones.encoder import EncoderShape, PackedEncoder
from calmos_cache.extraction import plan
from calmos_cache.runtime.workers import Workers
from calmos_cache.store import writer
from tests.support import (
    ReferenceEncoder,
    compute_relative_error,
    make_waveform,
    snapshot_directory,
    write_audio,
    write_corpus,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def load_features(backbone, corpus="corpus"):
    return open_cache().features(corpus, backbone.name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", ["w2v-bert", "wav2vec2-group", "wavlm-stable", "data2vec", "whisper", "unispeech"])
def test_cached_features_match_transformers_across_windows(
    tmp_path, get_backbone_directory, variant, device, monkeypatch
):
    monkeypatch.setattr(writer, "SHARD_BYTES", 100_000)  # the long clip then spans shards
    backbone, reference = get_backbone_directory(variant), ReferenceEncoder(get_backbone_directory(variant))
    waves = {f"{length}.wav": make_waveform(length, length) for length in (1_700, 9_000, 20_000, 490_001)}
    for name, wave in waves.items():
        write_audio(tmp_path / "corpus" / name, wave)
    extract(tmp_path / "corpus", backbone, precision="fp32", device=device)
    features = load_features(backbone)
    assert features.mean.dtype == np.float32
    for clip_id, mean in zip(features.ids, features.mean, strict=True):
        expected = reference.compute_frames(waves[clip_id])
        assert compute_relative_error(mean, expected.mean(1)).max() < 1e-4
        assert compute_relative_error(features.frames(clip_id), expected).max() < 2e-3


@pytest.mark.parametrize("device", DEVICES)
def test_frame_options_reduce_stored_features(tmp_path, backbone, device):
    for length in (1_000, 16_000, 1_000_000):
        write_audio(tmp_path / "corpus" / f"{length}.wav", make_waveform(length))

    def extract_features(name, **options):
        (summary,) = extract(
            tmp_path / "corpus", backbone, cache=tmp_path / name, precision="fp32", device=device, **options
        )
        size = sum(path.stat().st_size for path in (tmp_path / name).rglob("*.h5"))
        assert 0.99 * summary.bytes < size < summary.bytes + 20_000
        return open_cache(tmp_path / name).features("corpus", backbone.name)

    full, sampled = extract_features("full"), extract_features("sampled", frames=7, frame_layers="1-last")
    quantized = extract_features("quantized", frame_dtype="int8")
    assert sampled.frame_layers == (1, 2)
    np.testing.assert_allclose(sampled.mean, full.mean, atol=1e-6)
    np.testing.assert_array_equal(sampled.frames("1000.wav"), full.frames("1000.wav")[1:])
    np.testing.assert_array_equal(sampled.frames("16000.wav"), full.frames("16000.wav")[1:, 3::7])
    assert sampled.frames("1000000.wav").shape[1] == 7
    for clip_id in full.ids:
        assert compute_relative_error(quantized.frames(clip_id), full.frames(clip_id)).mean() < 0.01
    sparse = extract_features("sparse", frames=1, frame_dtype="int8")  # some windows keep no frame
    assert compute_relative_error(sparse.frames("1000000.wav"), full.frames("1000000.wav")[:, 1561:1562]).max() < 0.01


def test_second_run_encodes_only_new_clips(label_table, backbone, cache_directory, tmp_path):
    assert extract(label_table, backbone)[0].encoded == 12
    snapshot = snapshot_directory(cache_directory)
    assert extract(label_table, backbone, skip_missing=True)[0].encoded == 0
    assert snapshot_directory(cache_directory) == snapshot
    assert extract(shutil.copytree(label_table.parent / "wav", tmp_path / "renamed"), backbone)[0].encoded == 0
    assert extract(label_table, shutil.copytree(backbone, tmp_path / "alias"))[0].encoded == 0
    old = load_features(backbone).mean
    write_audio(label_table.parent / "wav" / "3.wav", make_waveform(7_000, 99))
    assert extract(label_table, backbone, relabel=True)[0].encoded == 1
    assert (load_features(backbone).mean != old).any(axis=(1, 2)).nonzero()[0].tolist() == [3]
    assert snapshot.items() <= snapshot_directory(cache_directory).items()


def test_fully_cached_run_imports_no_torch(label_table, backbone):
    extract(label_table, backbone)
    code = "import sys, calmos_cache; print(calmos_cache.extract(*sys.argv[1:])[0].cached, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, label_table, backbone], text=True).split() == [
        "12",
        "False",
    ]


@pytest.mark.usefixtures("bfloat16_cpu")
def test_auto_accepts_cached_bfloat16_without_hardware_support(label_table, backbone, monkeypatch):
    extract(label_table, backbone, precision="bf16", part="1/2")
    monkeypatch.setattr(Workers, "has_bfloat16", False)
    extract(label_table, backbone)
    assert load_features(backbone).sources == {"bf16 means": 6, "fp32 means": 6}


def test_extract_rejects_mixed_scales(label_table, backbone, tmp_path, cache_directory):
    other = write_corpus(tmp_path / "mushra")
    pl.read_csv(other).with_columns(pl.col("mos") * 20).write_csv(other)
    with pytest.raises(CalmosError, match=r"corpus/labels\.csv lie within 1 to 5"):
        extract([label_table, other], backbone, scale=(0, 100))
    assert not cache_directory.exists()


@pytest.mark.usefixtures("bfloat16_cpu")
def test_shards_serve_only_requests_they_satisfy(label_table, backbone):
    requests = [
        ({"precision": "bf16", "frames": "none"}, 12),
        ({"precision": "int8", "frames": "none"}, 0),
        ({"precision": "bf16", "frames": 4}, 12),
        ({"precision": "bf16", "frames": 4, "frame_layers": "last", "frame_dtype": "int8"}, 0),
        ({"precision": "bf16", "frames": 3}, 12),
        ({"precision": "fp32"}, 12),
        ({"precision": "bf16", "frames": 5}, 0),
    ]
    for options, expected_count in requests:
        assert extract(label_table, backbone, **options)[0].encoded == expected_count, options
    assert load_features(backbone).sources == {"fp32 means": 12}


def test_reencoding_for_other_frames_is_logged(label_table, backbone, caplog):
    caplog.set_level("INFO", "calmos_cache")
    extract(label_table, backbone, frames=4)
    assert "encoded again" not in caplog.text
    extract(write_corpus(label_table.parent, 14), backbone)
    assert re.search(r"12 of them will be encoded again .* their means and \w+ frames \(4 ", caplog.text)


def test_all_frames_serve_sampled_request(label_table, backbone, tmp_path):
    extract(label_table, backbone, precision="fp32", part="1/2")
    assert extract(label_table, backbone, precision="fp32", frames=4)[0].encoded == 6
    extract(label_table, backbone, precision="fp32", frames=4, cache=tmp_path / "sampled")
    mixed, sampled = load_features(backbone), open_cache(tmp_path / "sampled").features("corpus", backbone.name)
    for clip_id in mixed.ids:
        assert compute_relative_error(mixed.frames(clip_id), sampled.frames(clip_id)).max() < 1e-3


def copy_with_scaled_weight(backbone, directory, name, gain):
    directory = shutil.copytree(backbone, directory / backbone.name)
    weights = load_file(directory / "model.safetensors")
    save_file({**weights, name: weights[name] * gain}, directory / "model.safetensors", {"format": "pt"})
    return directory


def test_changed_weights_create_new_feature_set(label_table, backbone, tmp_path):
    (old,) = extract(label_table, backbone)
    (new,) = extract(label_table, copy_with_scaled_weight(backbone, tmp_path, "encoder.layer_norm.weight", 2))
    assert new.encoded == 12
    with pytest.raises(CalmosError, match=f"several.*@{new.feature_set[:8]}"):
        load_features(backbone)
    means = [
        open_cache().features("corpus", f"{backbone.name}@{summary.feature_set[:8]}").mean for summary in (old, new)
    ]
    assert not np.allclose(*means)


@pytest.mark.parametrize(
    ("gain", "reason", "tiers"), [(np.nan, "not finite", []), (1e6, "overflow float16", ["means"])]
)
def test_non_finite_features_are_not_stored(label_table, backbone, tmp_path, cache_directory, gain, reason, tiers):
    with pytest.raises(CalmosError, match=rf"wav/\d+.wav: .*{reason}"):
        extract(label_table, copy_with_scaled_weight(backbone, tmp_path, "encoder.layer_norm.weight", gain))
    assert [path.parent.name for path in cache_directory.rglob("*.h5")] == tiers


def test_missing_audio_fails_before_writing(label_table, backbone, cache_directory, caplog):
    for clip in (2, 5):
        (label_table.parent / "wav" / f"{clip}.wav").unlink()
    with pytest.raises(CalmosError, match=r"2 of 12 clips: wav/2.wav, wav/5.wav.*--skip-missing"):
        extract(label_table, backbone)
    assert not cache_directory.exists()
    extract(label_table, backbone, skip_missing=True)
    assert "wav/2.wav, wav/5.wav" in caplog.text
    assert load_features(backbone).skipped == ["wav/2.wav", "wav/5.wav"]


def test_unusable_audio_requires_skip_missing(label_table, backbone):
    (label_table.parent / "wav" / "2.wav").write_text("not audio")
    write_audio(label_table.parent / "wav" / "5.wav", make_waveform(399))
    with pytest.raises(CalmosError, match=r"(?s)2.wav: it cannot be decoded.*5.wav: it lasts 24 ms"):
        extract(label_table, backbone)
    with pytest.raises(CalmosError, match="has no corpus 'corpus'"):
        load_features(backbone)
    assert extract(label_table, backbone, skip_missing=True)[0].encoded == 0
    assert len(load_features(backbone).ids) == 10


def test_insufficient_space_error_suggests_option(label_table, backbone, cache_directory, monkeypatch):
    monkeypatch.setattr(plan, "get_free_bytes", lambda directory: 10_000)
    with pytest.raises(CalmosError, match=r"10\.0 kB free\. With --frames none"):
        extract(label_table, backbone)
    assert extract(label_table, backbone, dry_run=True)[0].bytes > 10_000
    assert not cache_directory.exists()
    assert extract(label_table, backbone, frames="none")[0].encoded == 12


def test_corrupt_shard_is_quarantined_and_reencoded(label_table, backbone, cache_directory):
    extract(label_table, backbone)
    expected, path = load_features(backbone).mean, next(cache_directory.glob("features/*/means/*.h5"))
    path.write_bytes(path.read_bytes().replace(expected[0, 0].tobytes(), bytes(expected[0, 0].nbytes)))
    with pytest.raises(CalmosError, match=path.name):
        load_features(backbone).read_means()
    assert extract(label_table, backbone)[0].encoded == 12
    np.testing.assert_array_equal(load_features(backbone).mean, expected)


def test_batches_halve_on_out_of_memory(label_table, backbone, tmp_path, monkeypatch):
    extract(label_table, backbone, precision="fp32", cache=tmp_path / "unlimited")
    encode, batch_limit = PackedEncoder.encode, 2

    def encode_with_batch_limit(self, batch):
        if len(batch) > batch_limit:
            raise torch.OutOfMemoryError
        return encode(self, batch)

    monkeypatch.setattr(PackedEncoder, "encode", encode_with_batch_limit)
    extract(label_table, backbone, precision="fp32")
    expected = open_cache(tmp_path / "unlimited").features("corpus", backbone.name).mean
    assert compute_relative_error(load_features(backbone).mean, expected).max() < 1e-5
    batch_limit = 0
    with pytest.raises(CalmosError, match="lacks the memory"):
        extract(label_table, backbone, cache=tmp_path / "none")


def test_interrupted_run_stores_finished_clips(label_table, backbone, monkeypatch):
    encode, batch_sizes = PackedEncoder.encode, []

    def encode_until_interrupt(self, batch):
        batch_sizes.append(len(batch))
        if len(batch_sizes) == 3:
            raise KeyboardInterrupt
        return encode(self, batch)

    monkeypatch.setattr(PackedEncoder, "encode", encode_until_interrupt)
    monkeypatch.setattr(EncoderShape, "count_frames", lambda self, samples: 300)
    with pytest.raises(KeyboardInterrupt):
        extract(label_table, backbone, device="cpu")
    assert extract(label_table, backbone, device="cpu")[0].cached == sum(batch_sizes[:2]) > 0


def test_peak_memory_is_independent_of_clip_length(tmp_path, backbone, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1 << 20)
    peaks = []
    for minutes in (3, 12):
        write_audio(tmp_path / str(minutes) / "a.flac", make_waveform(minutes * 60 * 22_050), 22_050)
        tracemalloc.start()
        extract(tmp_path / str(minutes), backbone)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_cache_contains_no_absolute_path_or_listener(label_table, backbone, cache_directory, tmp_path):
    labels = pl.read_csv(label_table).with_columns(
        path=f"{label_table.parent}/" + pl.col("path"), listener=pl.lit("Ann Other")
    )
    labels.write_csv(label_table)
    extract(label_table, backbone)
    contents = b"".join(snapshot_directory(cache_directory).values())
    assert not any(text.encode() in contents for text in (str(tmp_path.parent), "Ann Other"))


@pytest.mark.parametrize("precision", ["auto", "bf16"])
@pytest.mark.parametrize("is_native", [True, False])
def test_bfloat16_is_selected_only_if_native(label_table, backbone, monkeypatch, is_native, precision):
    monkeypatch.setattr(Workers, "has_bfloat16", is_native)
    (summary,) = extract(label_table, backbone, precision=precision, dry_run=True)
    assert summary.precision == ("bf16" if is_native else "fp32")


@pytest.mark.parametrize(
    "option",
    [
        {"frames": "0"},
        {"frame_layers": "3"},
        {"frame_layers": "2-1"},
        {"part": "0/2"},
        {"device": "cuda:99"},
        {"scale": (5, 1)},
    ],
)
def test_error_names_invalid_option(label_table, backbone, cache_directory, option):
    with pytest.raises(CalmosError, match="--" + next(iter(option)).replace("_", "-")):
        extract(label_table, backbone, **option)
    assert not cache_directory.exists()


def test_backbone_directory_is_matched_by_weights(label_table, backbone, tmp_path):
    extract(label_table, backbone)
    assert open_cache().features("corpus", str(backbone)).feature_set.name == backbone.name
    other_weights = copy_with_scaled_weight(backbone, tmp_path, "encoder.layer_norm.weight", 2)
    with pytest.raises(CalmosError, match="no features from"):
        open_cache().features("corpus", str(other_weights))


def test_features_prefer_single_precision(label_table, backbone):
    extract(label_table, backbone, precision="int8")
    extract(label_table, backbone, precision="fp32", part="1/2")
    assert load_features(backbone).sources == {"int8 means": 12}


def test_failed_run_leaves_corpus_usable(label_table, backbone, tmp_path):
    extract(label_table, backbone)
    corrupt_backbone = shutil.copytree(backbone, tmp_path / backbone.name)
    (corrupt_backbone / "model.safetensors").write_text("truncated")
    with pytest.raises(CalmosError, match="Cannot use"):
        extract(write_corpus(label_table.parent, 14), corrupt_backbone)
    assert len(load_features(backbone).ids) == 12


def test_mfcc_precision_is_always_float32(label_table):
    assert extract(label_table, "mfcc", precision="int8")[0].precision == "fp32"
    assert extract(label_table, "mfcc", precision="fp32")[0].encoded == 0
