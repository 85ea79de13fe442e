import json
import os
import shutil

import h5py
import numpy as np
import pytest

from calmos_cache import CalmosError, open_cache
from calmos_cache.store.features import Features, NotCachedError
from calmos_cache.store.layout import FeatureSpec, count_sampled_frames, parse_label_precision, select_frame_indices
from calmos_cache.store.lookup import WindowIndex
from calmos_cache.store.shards import Segment, Shard, write_shard
from tests.store.caches import read_cache_contents
from tests.support import write_synthetic_features


def test_read_arbitrary_rows_layers_and_frames(cache_directory):
    states = write_synthetic_features(cache_directory)
    features = open_cache().features("corpus", "synthetic")
    means = np.stack([state.astype(np.float32).mean(1) for state in states])
    np.testing.assert_allclose(features.mean, means, atol=1e-6)
    rows = [140, 3, 3, 77, 0, 6]
    np.testing.assert_array_equal(features.read_means([3, 1], rows), features.mean[rows][:, [3, 1]])
    is_validation = features.clips["split"] == "val"
    np.testing.assert_array_equal(features.read_means(rows=is_validation), features.mean[is_validation.to_numpy()])
    assert features.read_means([-1], []).shape == (0, 1, 16)
    with pytest.raises(CalmosError, match="no layer 4"):
        features.read_means([4])
    reader = features.create_frame_reader([1, 2])
    for clip in list(range(20)) * 2:  # the second reading takes single rows
        np.testing.assert_array_equal(reader.read_clip(clip, np.array([0, 2, 2])), states[clip][1:3, [0, 2, 2]])


@pytest.fixture
def shard(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    return next(cache_directory.glob("features/*/means/*.h5"))


@pytest.mark.parametrize("storage_kind", ["link", "soft link", "external", "virtual", "compressed", "huge"])
def test_shard_rejects_non_contiguous_or_external_datasets(shard, tmp_path, storage_kind):
    other = shutil.copy(shard, tmp_path / "other.h5")
    with h5py.File(shard, "r+") as file:
        values = file.pop("values")[()]
        if storage_kind == "link":
            file["values"] = h5py.ExternalLink(other, "values")
        elif storage_kind == "soft link":
            file["outside"], file["values"] = h5py.ExternalLink(other, "values"), h5py.SoftLink("/outside")
        elif storage_kind == "virtual":
            layout = h5py.VirtualLayout(values.shape, "f4")
            layout[:] = h5py.VirtualSource(other, "values", values.shape)
            file.create_virtual_dataset("values", layout)
        elif storage_kind == "external":
            file.create_dataset("values", values.shape, "f4", external=[(other, 0, values.nbytes)])
        elif storage_kind == "compressed":
            file.create_dataset("values", data=values, compression="gzip")
        else:
            del file["segments"]
            file.create_dataset("segments", (10**10,), h5py.File(other)["segments"].dtype)
    with pytest.raises(CalmosError, match=shard.name):
        Shard(shard)


def test_shard_of_another_feature_set_is_rejected(shard, cache_directory):
    write_synthetic_features(cache_directory, "other", clip_count=12, seed=1)
    other_directory = next(
        directory for directory in cache_directory.glob("features/*/means") if directory != shard.parent
    )
    with pytest.raises(CalmosError, match="another directory"):
        Shard(shutil.copy(shard, other_directory / shard.name))


@pytest.mark.parametrize("shape", [(4, 1, 1), (4, 2, 16), (5, 1, 16)])
def test_means_of_wrong_shape_are_rejected(shard, shape):
    clips, spec = Shard(shard).clips, FeatureSpec("means", "fp32", "float32", tuple(range(shape[0])))
    shard.unlink()
    invalid_path = write_shard(shard.parents[1], spec, [Segment(clip, np.ones(shape, np.float32)) for clip in clips])
    with pytest.raises(CalmosError, match=invalid_path.name):
        read_cache_contents()


def test_rewritten_shard_is_verified_again(shard):
    open_shard = Shard(shard)
    values = open_shard.read_segments([0], 0, 4)
    shard.with_suffix(".new").write_bytes(shard.read_bytes().replace(values.tobytes(), bytes(values.nbytes)))
    shard.with_suffix(".new").replace(shard)
    with pytest.raises(CalmosError, match="checksum"):
        open_shard.read_segments([0], 0, 4)


def test_newer_shard_format_requires_upgrade(shard):
    with h5py.File(shard, "r+") as file:
        file.attrs["header"] = np.bytes_(json.dumps({"format": 99}))
    with pytest.raises(CalmosError, match="Upgrade"):
        read_cache_contents()


def test_missing_shard_raises(shard):
    shard.unlink()
    with pytest.raises(CalmosError, match="for 4 of the 12 clips"):
        read_cache_contents()


def test_spec_serves_only_requests_that_are_no_more_exact():
    def create_spec(precision="bf16", dtype="float16", layers=(0, 1), sampled=32):
        return FeatureSpec("frames", precision, dtype, layers, sampled)

    request = create_spec()
    sufficient = [request, create_spec("fp32"), create_spec(layers=(0, 1, 2)), create_spec(sampled=None)]
    insufficient = [create_spec("int8"), create_spec(dtype="int8"), create_spec(layers=(1,))]
    assert all(spec.can_serve(request) for spec in sufficient)
    assert not any(spec.can_serve(request) for spec in insufficient)
    assert not create_spec(sampled=64).can_serve(create_spec())
    assert not create_spec().can_serve(create_spec(sampled=None))


@pytest.fixture
def replace_tier(cache_directory):
    """Replaces a tier with shards of the given spec, clips and constant value."""
    write_synthetic_features(cache_directory, clip_count=12)
    features = open_cache().features("corpus", "synthetic")

    def replace_tier(tier, *contents):
        shutil.rmtree(features.feature_set.directory / tier)
        for precision, dtype, sampled, clips, value in contents:
            values = np.full((4, 1 if tier == "means" else sampled or 8, 16), value, dtype)
            scales = np.ones((4, 16), np.float32) if dtype == "int8" else None
            segments = [Segment(clip, values, scales=scales) for clip in features.revision.digests[clips]]
            write_shard(
                features.feature_set.directory, FeatureSpec(tier, precision, dtype, (0, 1, 2, 3), sampled), segments
            )
        features.feature_set.invalidate_shard_index()
        return features.revision, features.feature_set

    return replace_tier


def test_mixed_exact_shards_take_priority_over_complete_inexact_copy(replace_tier):
    contents = [("fp32", np.s_[:4], 1), ("bf16", np.s_[4:], 2), ("int8", np.s_[:], 3)]
    features = Features(
        *replace_tier("means", *((name, "float32", None, clips, value) for name, clips, value in contents))
    )
    assert features.mean[:, 0, 0].tolist() == [1] * 4 + [2] * 8
    assert features.sources == {"fp32 means": 4, "bf16 means": 8}
    assert list(map(parse_label_precision, features.sources)) == ["fp32", "bf16"]


def test_window_index_returns_only_complete_clips(tmp_path):
    spec = FeatureSpec("frames", "fp32", "float16", (0,))
    values = np.zeros((1, 2, 4), np.float16)
    groups = [[("a", 1, 2), ("b", 0, 2), ("c", 0, 1)], [("c", 0, 1), ("a", 0, 2)]]  # (digest, window, window count)
    segments = [[Segment(digest, values, *window) for digest, *window in group] for group in groups]
    shards = [Shard(write_shard(tmp_path, spec, group)) for group in segments]
    index = WindowIndex(shards, spec, exact_precision=False, digests=None)
    assert [digest in index for digest in "abcd"] == [True, False, True, False]
    assert sorted(index.list_digests()) == ["a", "c"]
    windows, missing_indices = index.find_windows(list("cdabc"))
    assert windows[["shard", "segment"]].tolist() == [(0, 2), (1, 1), (0, 0), (0, 2)]
    assert missing_indices.tolist() == [1, 3]
    request = FeatureSpec("frames", "bf16", "float16", (0,))
    assert "a" in WindowIndex(shards, request, exact_precision=False, digests=None)
    assert "a" not in WindowIndex(shards, request, exact_precision=True, digests=None)


@pytest.mark.parametrize("inexact", [("bf16", "float16"), ("fp32", "int8")])
def test_frame_count_does_not_override_requested_precision(replace_tier, inexact):
    all_frames = (*inexact, None, np.s_[:], 1)
    exact = {"precision": "fp32", "frame_dtype": "float16"}
    arguments = replace_tier("frames", all_frames, ("fp32", "float16", 2, np.s_[:], 2))
    assert Features(*arguments).frames("wav/0.wav")[0, :, 0].tolist() == [1] * 8
    assert Features(*arguments, **exact).frames("wav/0.wav")[0, :, 0].tolist() == [2] * 2
    with pytest.raises(NotCachedError):
        Features(*replace_tier("frames", all_frames), **exact).create_frame_reader()


def test_sampling_selects_distinct_frames():
    assert select_frame_indices(10, 5).tolist() == [1, 3, 5, 7, 9]
    assert select_frame_indices(3, count_sampled_frames(3, 8, 0, 1)).tolist() == [0, 1, 2]
    for sampled in (1, 3, 32):
        for windows in (1, 2, 7, 120):
            assert sum(count_sampled_frames(1000, sampled, window, windows) for window in range(windows)) == sampled


@pytest.mark.parametrize("has_direct_io", [True, False])
def test_large_shard_is_readable_with_h5py(tmp_path, monkeypatch, has_direct_io):
    if not has_direct_io:
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    values = np.random.default_rng(0).normal(size=(3, 4001, 500)).astype(np.float16)
    segments = [Segment(f"{clip:032x}", block) for clip, block in enumerate(np.split(values, [7, 7, 3000], axis=1))]
    path = write_shard(tmp_path, FeatureSpec("frames", "fp32", "float16", (0, 1, 2)), segments)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["values"], values)
    np.testing.assert_array_equal(Shard(path).read_segments([0, 1, 2], 0, 4), values)
