import os
import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from calmos_cache import CalmosError, FeatureDataset, collate_frames, open_cache, probe
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.precision import Precision
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier
from calmos_cache.store.revisions import History
from calmos_cache.store.shards import Segment, write_shard
from tests.store.caches import flip_bit, list_shard_paths
from tests.support import write_synthetic_features
from tests.targets import add_targets

ROW = pl.int_range(pl.len())


@pytest.fixture
def states(cache_directory):
    return write_synthetic_features(cache_directory, clip_count=75)


def open_features(**options):
    return open_cache().features("corpus", "synthetic", **options)


def update_clips(**columns):
    revision = open_cache().load_revision("corpus")
    clips = revision.clips.with_columns(**columns)
    History(open_cache().root, "corpus").save(replace(revision, clips=clips, replaces=(revision.id,)))


def assert_batch_equal(batch, expected_clips):
    frames, lengths, _ = batch
    assert (frames.dtype, lengths.dtype) == (torch.float32, torch.int64)
    assert lengths.tolist() == [clip.shape[1] for clip in expected_clips]
    padded = [np.pad(clip, [(0, 0), (0, max(lengths) - clip.shape[1]), (0, 0)]) for clip in expected_clips]
    np.testing.assert_array_equal(frames, np.stack(padded))


@pytest.mark.parametrize(("layers", "indices"), [(None, [0, 1, 2, 3]), (2, [2]), ([-1, 0], [3, 0]), ("1-2", [1, 2])])
def test_items_equal_stored_features_and_scores(states, layers, indices):
    clips = open_features().clips.with_row_index()
    for split in "train", "val", "test":
        means, frames = (FeatureDataset(open_features(), split, tier, layers) for tier in ("means", "frames"))
        expected = clips.filter(split=split)
        assert means.ids == frames.ids == expected["id"].to_list()
        for (mean, score), (clip, _), row in zip(means, frames, expected["index"], strict=True):
            assert mean.dtype == clip.dtype == score.dtype == torch.float32
            np.testing.assert_array_equal(clip, states[row][indices])
            np.testing.assert_allclose(mean, states[row][indices].astype(np.float64).mean(1), atol=1e-6)
            assert score == np.float32(clips["mos"][row])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_persistent_worker_reads_after_parent(states, start_method):
    frames, means = (FeatureDataset(open_features(), "val", tier, [3, 1]) for tier in ("frames", "means"))
    expected = [*frames, *means]
    options = {"multiprocessing_context": start_method, "persistent_workers": True, "timeout": 300}
    loader = DataLoader(frames + means, batch_size=None, num_workers=1, **options)
    for _ in range(2):
        torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("convert_items", [lambda items: items, list], ids=["unread", "list"])
def test_worker_collates_into_shared_memory(states, convert_items):
    def collate(items):
        batch = collate_frames(convert_items(items))
        return batch, batch[0].is_shared()

    dataset = FeatureDataset(open_features(), "all", "frames")
    loader = DataLoader(dataset, 25, collate_fn=collate, num_workers=1, multiprocessing_context="fork", timeout=300)
    for start, (batch, is_shared) in zip(range(0, 75, 25), list(loader), strict=True):
        assert is_shared
        assert_batch_equal(batch, states[start : start + 25])


def test_collation_is_independent_of_item_access(states):
    dataset = FeatureDataset(open_features(), "all", "frames")

    def collate_sorted(items):
        items.sort(key=lambda item: -item[0].shape[1])
        items[0][0].zero_()
        return collate_frames(items[:3])

    rows = [7, 30, 2, 2]
    (batch,) = DataLoader(Subset(dataset, rows), 4, collate_fn=collate_frames)
    assert_batch_equal(batch, [states[row] for row in rows])
    assert torch.equal(batch[2], dataset.scores[rows])
    (batch,) = DataLoader(Subset(dataset, rows), 4, collate_fn=collate_sorted)
    longest, *others = sorted((states[row] for row in rows), key=lambda clip: -clip.shape[1])
    assert_batch_equal(batch, [0 * longest, *others[:2]])
    items = pickle.loads(pickle.dumps(dataset.__getitems__(rows)))
    assert_batch_equal(collate_frames(items), [states[row] for row in rows])


@pytest.mark.parametrize("tier", ["means", "frames"])
def test_in_place_edits_do_not_reach_dataset(states, tier):
    dataset = FeatureDataset(open_features(), tier=tier)
    expected = [tensor.clone() for tensor in dataset[0]]
    for values in *dataset[0], dataset.scores, dataset.rows:
        values += 1
    torch.testing.assert_close(dataset[0], expected, rtol=0, atol=0)


def test_retained_views_survive_later_batches(states):
    loader, views = DataLoader(FeatureDataset(open_features(), "all", "frames"), 5, collate_fn=collate_frames), {}
    for index, batch in enumerate(loader):
        assert_batch_equal(batch, states[5 * index : 5 * index + 5])
        if index % 3 == 0:
            views[5 * index] = batch[0][0, :, : batch[1][0]].numpy()
        else:
            batch[0].fill_(np.nan)
    for row, view in views.items():
        np.testing.assert_array_equal(view, states[row])


def test_sampled_int8_frames_of_several_windows(cache_directory):
    write_synthetic_features(cache_directory, clip_count=6, has_frames=False)
    features, random, expected = open_features(), np.random.default_rng(0), []
    spec = FeatureSpec(Tier.FRAMES, Precision.FP32, Dtype.INT8, (1, 3), sampled=8)
    for digest, window_count in zip(features.clips["digest"], [1, 2, 4, 1, 2, 1], strict=True):
        values = random.integers(-127, 128, (window_count, 2, 8 // window_count, 16), np.int8)
        scales = random.random((window_count, 2, 16), np.float32)
        for window in range(window_count):
            segment = Segment(digest, values[window], window, window_count, scales[window])
            write_shard(features.feature_set.directory, spec, [segment])
        expected.append(np.concatenate(values * scales[:, :, None], axis=1))
    dataset = pickle.loads(pickle.dumps(FeatureDataset(open_features(), "all", "frames")))
    assert dataset.layers == (1, 3)
    assert_batch_equal(next(iter(DataLoader(dataset, 6, collate_fn=collate_frames))), expected)


@pytest.mark.parametrize("tier", ["means", "frames"])
def test_pickle_is_small_and_no_file_stays_open(cache_directory, tier):
    write_synthetic_features(cache_directory, layer_count=49)
    dataset = FeatureDataset(open_features(), tier=tier)
    descriptor_count, expected = len(os.listdir("/dev/fd")), list(dataset)  # noqa: PTH208
    data = pickle.dumps(dataset)
    assert len(data) < 150 * 128
    torch.testing.assert_close(list(pickle.loads(data)), expected, rtol=0, atol=0)
    assert len(os.listdir("/dev/fd")) <= descriptor_count  # noqa: PTH208


@pytest.mark.parametrize("tier", ["means", "frames"])
def test_corruption_after_first_epoch_is_detected(states, cache_directory, tier):
    dataset = FeatureDataset(open_features(), "all", tier)
    assert len(list(dataset)) == 75
    path = flip_bit(list_shard_paths(cache_directory, tier)[0])
    with pytest.raises(CalmosError, match=path.name):
        list(dataset)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("collate", [collate_frames, lambda items: items])
def test_worker_reports_corruption(states, cache_directory, collate):
    dataset = FeatureDataset(open_features(), "all", "frames")
    flip_bit(list_shard_paths(cache_directory, "frames")[0])
    with pytest.raises(CalmosError, match="checksums"):
        list(DataLoader(dataset, 75, collate_fn=collate, num_workers=1, multiprocessing_context="fork", timeout=300))


@pytest.mark.parametrize("has_validation", [True, False])
def test_splits_equal_those_of_probe(states, tmp_path, has_validation):
    # Clip 0 (train) has the audio of clip 45 (test), and clip 1 (train) has nearly the features of clip 46 (test).
    feature_set = open_features().feature_set
    copy = Segment("f" * 32, open_features().mean[46][:, None] + np.float32(1e-4))
    write_shard(feature_set.directory, FeatureSpec.for_means(Precision.FP32, 4), [copy])
    feature_set.add_clip_usage(ClipUsage(frozenset([f"{47:032x}"]))).write_description()
    update_clips(
        digest=pl.col("digest").replace({f"{0:032x}": f"{45:032x}", f"{1:032x}": copy.clip}),
        split=pl.col("split").replace({} if has_validation else {"val": "train"}),
    )
    predictions = probe("corpus", "synthetic", method="ridge", out=tmp_path / "run").predictions
    ids = {split: set(FeatureDataset(open_features(), split).ids) for split in ("train", "val", "test")}
    for split in "val", "test":
        assert ids[split] == set(predictions.filter(split=split)["id"])
    excluded_ids = {"wav/0.wav", "wav/1.wav", "wav/47.wav"}
    assert ids["train"] == set(open_features().ids) - ids["val"] - ids["test"] - excluded_ids
    assert excluded_ids.isdisjoint(ids["val"] | ids["test"])


def test_unlabeled_and_unusable_clips(states, caplog):
    update_clips(
        mos=pl.when(ROW != 2, pl.col("split") != "test").then("mos"),
        skipped=pl.when(ROW == 0).then(pl.lit("silent")),
        duration=pl.when(ROW == 1).then(0.001).otherwise("duration"),
    )
    features = open_features(skip_missing=True)
    dataset = FeatureDataset(features, tier="frames")
    assert (dataset.ids[0], len(dataset)) == ("wav/3.wav", 42)
    np.testing.assert_array_equal(dataset[0][0], states[3])
    assert "omits 1 clip of corpus (wav/2.wav)" in caplog.text
    np.testing.assert_allclose(FeatureDataset(features, "all").scores, features.clips["mos"], rtol=1e-6)
    with pytest.raises(CalmosError, match="no clip with a score in split='test'"):
        FeatureDataset(features, "test")


def test_target_selects_scores(states, cache_directory):
    add_targets(cache_directory)
    features = open_features()
    clips = {name: open_features(target=name).clips.filter(split="train") for name in features.targets}
    expected = clips["BAK"].drop_nulls("mos")
    for dataset in FeatureDataset(features, target="bak"), FeatureDataset(open_features(target="BAK"), target="BAK"):
        assert dataset.ids == expected["id"].to_list() != clips["SIG"]["id"].to_list()
        np.testing.assert_allclose(dataset.scores, expected["mos"], rtol=1e-6)
    ((_, scores),) = DataLoader(FeatureDataset(features, target=["BAK", "SIG"]), 75)
    np.testing.assert_allclose(scores.T, [clips["BAK"]["mos"].to_numpy(), clips["SIG"]["mos"].to_numpy()], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "corpus"}, "features cannot be a str"),
        ({"split": "trian"}, "split cannot be 'trian'"),
        ({"split": ["train"]}, "split cannot be"),
        ({"tier": "mean"}, "tier cannot be 'mean'"),
        ({"tier": "frames"}, "lacks frames"),
        ({"layers": [4]}, "no layer 4"),
        *(({"layers": layers}, "layers cannot be") for layers in ([], [1.5], True, "x", [[1]])),
        ({"target": "SIG"}, "no target 'SIG'"),
        *(({"target": target}, "target cannot be") for target in ([], 1, [None])),
    ],
)
def test_invalid_argument_is_rejected(cache_directory, options, message):
    write_synthetic_features(cache_directory, clip_count=6, has_frames=False)
    with pytest.raises(CalmosError, match=message):
        FeatureDataset(**{"features": open_features()} | options)


def test_collate_frames_rejects_means(states):
    with pytest.raises(CalmosError, match='tier="frames"'):
        collate_frames([FeatureDataset(open_features())[0]])
