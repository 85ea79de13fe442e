"""A+M's results depend on neither residency, prefetching nor the stacking of its adapters."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from calmos_cache import open_cache
from calmos_cache.models import pooling
from calmos_cache.store import features as features_module
from calmos_cache.store.features import FrameReader
from calmos_cache.store.shards import Shard
from calmos_cache.training import batches, frame_store, loop
from calmos_cache.training.frame_store import FrameStore
from calmos_cache.training.recipes import Recipe

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]
FRAME_BYTES = 4 * 16 * 2
RECIPE = Recipe(epochs=2, lr=1e-2, batch_size=16, sampled_frames=8)


def fit_head(task, report_progress=lambda amount: None):
    (fit,) = pooling.fit_adapters_and_mean(task, [0], report_progress)
    return fit


def limit_resident_frames(monkeypatch, frame_count):
    monkeypatch.setattr(batches, "get_frame_memory_budget", lambda device: frame_count * FRAME_BYTES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampled", [None, 10])
@pytest.mark.parametrize("resident_frames", [0, 1000, 10**6])
def test_store_returns_stored_frames_at_any_residency(states, monkeypatch, device, sampled, resident_frames):
    monkeypatch.setattr(frame_store, "_UPLOAD_BLOCK_BYTES", 300 * FRAME_BYTES)
    monkeypatch.setattr(features_module, "_RUN_VALUES", 100 * 4 * 16)
    features, random = open_cache().features("corpus", "synthetic"), np.random.default_rng(0)
    reader = FrameReader(features.feature_set, features.create_frame_reader()._windows, (0, 1, 2, 3), sampled)
    counts = [min(state.shape[1], sampled or 99) for state in states]
    states = [x[:, ((np.arange(n) + 0.5) * x.shape[1] / n).astype(int)] for x, n in zip(states, counts, strict=True)]
    store = FrameStore(reader, torch.device(device), random.permutation(150), resident_frames * FRAME_BYTES)
    assert min(resident_frames, sum(counts)) - 40 < len(store.resident) <= resident_frames
    for size in (1, 7, 200):  # with repeated clips
        clips = random.integers(150, size=size)
        expected = np.concatenate([states[clip] for clip in clips], 1)
        np.testing.assert_array_equal(store.read_windows(clips.tolist()).cpu(), expected)
        indices = np.sort([random.integers(counts[clip], size=5) for clip in clips])
        expected = np.concatenate([states[clip][:, row] for clip, row in zip(clips, indices, strict=True)], 1)
        np.testing.assert_array_equal(store.prefetch_samples(clips, indices)().cpu(), expected)


@pytest.mark.parametrize(("free", "total", "expected"), [(139, 140, 111), (20, 24, 8), (6, 6, 2), (5, 80, -11)])
def test_gpu_frame_budget_leaves_a_reserve_of_the_free_memory(monkeypatch, free, total, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free << 30, total << 30))
    assert batches.get_frame_memory_budget(torch.device("cuda:0")) == expected << 30


@pytest.mark.parametrize("device", DEVICES)
def test_training_is_identical_at_any_residency_and_without_prefetching(task, monkeypatch, device):
    task = replace(task, recipe=RECIPE, device=device)
    expected = fit_head(task).outputs
    for resident_frames, prefetch_batches in [(0, 3), (1500, 3), (0, 0)]:
        limit_resident_frames(monkeypatch, resident_frames)
        monkeypatch.setattr(batches.FrameLoader, "prefetch_batches", prefetch_batches)
        np.testing.assert_array_equal(fit_head(task).outputs, expected)


def test_validation_frames_are_read_once_and_adjacent_clips_together(task, states, monkeypatch):
    limit_resident_frames(monkeypatch, sum(states[row].shape[1] for row in task.val))
    segment_counts, read_segments = [], Shard.read_segments

    def count_segments(shard, layers, first, stop):
        segment_counts.append(stop - first)
        return read_segments(shard, layers, first, stop)

    monkeypatch.setattr(Shard, "read_segments", count_segments)
    fit_head(replace(task, recipe=RECIPE, test=task.test[:0]))
    assert segment_counts == [10] * 3  # 30 clips in 3 shards


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampled_frames", [8, None])
def test_stacked_adapters_match_separate_adapters_and_store_the_same_keys(task, monkeypatch, device, sampled_frames):
    monkeypatch.setattr(batches, "CHUNK_FRAMES", 100)  # enough chunks to be recomputed
    task = replace(task, recipe=replace(RECIPE, sampled_frames=sampled_frames))
    expected = fit_head(task)
    monkeypatch.setattr(pooling, "get_adapter_stack_size", lambda task: 3 if device == "cpu" else 4)
    actual = fit_head(replace(task, device=device))
    np.testing.assert_allclose(actual.outputs, expected.outputs, atol=1e-4)
    torch.testing.assert_close(actual.model.cpu().state_dict(), expected.model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stack_sizes", [(1, 1), (1, 4), (4, 1)])
def test_resuming_amid_prefetched_batches_matches_uninterrupted_training(task, monkeypatch, tmp_path, stack_sizes):
    task = replace(task, recipe=RECIPE)
    expected = fit_head(task).outputs
    limit_resident_frames(monkeypatch, 0)
    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(pooling, "get_adapter_stack_size", lambda task, sizes=iter(stack_sizes): next(sizes))  # noqa: B008
    task, amounts = replace(task, state_directory=tmp_path / "state"), []

    def interrupt_ninth_step(amount):
        amounts.append(amount)
        if len(amounts) == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_head(task, interrupt_ninth_step)
    actual = fit_head(task, amounts.append).outputs
    assert amounts[9] == pytest.approx(8 / 12)
    np.testing.assert_allclose(actual, expected, atol=1e-4 if 4 in stack_sizes else 0, rtol=0)
