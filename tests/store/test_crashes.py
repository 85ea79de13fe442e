"""Real processes that are killed, run out of disk space, or share a cache."""

import os
import re
import signal
import time

import numpy as np
import polars as pl
import pytest

from calmos_cache import CalmosError, extract, open_cache, pull
from calmos_cache.common.files import write_atomically
from calmos_cache.store import writer
from calmos_cache.store.maintenance import TEMPORARY_FILE_TTL_SECONDS
from calmos_cache.store.verification import verify
from tests.store.caches import assert_arrays_equal, list_shard_paths, read_cache_contents
from tests.store.processes import CommandProcess
from tests.support import write_corpus, write_synthetic_features

CLIP_COUNT = 40


@pytest.fixture(scope="module")
def label_table(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("audio") / "corpus", CLIP_COUNT)


@pytest.fixture(scope="module")
def backbone(get_backbone_directory):
    return get_backbone_directory("wav2vec2-stable")


@pytest.fixture(scope="module")
def start_extract(label_table, backbone):
    def start_extract(cache, source=label_table, name="corpus", **process_options):
        options = "--backbone", backbone, "--cache", cache, "--name", name, "--device", "cpu", "--precision", "fp32"
        return CommandProcess("extract", source, *options, **process_options)

    return start_extract


@pytest.fixture(scope="module")
def reference_run(start_extract, tmp_path_factory):
    """The cache of an uninterrupted run, and the seconds that the run took."""
    cache = tmp_path_factory.mktemp("reference")
    run, start_time = start_extract(cache, delay_seconds=0.005), time.monotonic()
    run.wait_for_success()
    return cache, time.monotonic() - start_time


@pytest.fixture
def resume_extract(start_extract, reference_run, backbone):
    def resume_extract(cache):
        """Return the number of clips that were already cached."""
        output = start_extract(cache).wait_for_success()
        assert_arrays_equal(
            *(read_cache_contents(directory, backbone=backbone.name) for directory in (cache, reference_run[0]))
        )
        assert not verify(cache).faults
        return int(re.search(r"(\d+) already cached", output)[1])

    return resume_extract


def test_killed_extract_resumes_to_identical_values(
    start_extract, resume_extract, reference_run, tmp_path, get_trial_count
):
    cached_counts = []
    for seed in range(get_trial_count(4, 50)):
        run, random = start_extract(cache := tmp_path / str(seed), delay_seconds=0.005), np.random.default_rng(seed)
        if seed % 2:  # among the writes, however long the model takes to load
            shard_count = random.integers(1, 5)
            while len(list_shard_paths(cache, "means")) < shard_count and run.process.is_alive():
                time.sleep(0.001)
        time.sleep(random.random() * (0.05 if seed % 2 else reference_run[1]))
        run.process.kill()
        run.wait_for_exit()
        cached_counts.append(resume_extract(cache))
    assert any(0 < clips < CLIP_COUNT for clips in cached_counts), cached_counts


def test_kill_loses_at_most_the_shard_interval(start_extract, resume_extract, cache_directory):
    assert writer.SHARD_SECONDS <= 60
    status, _ = start_extract(
        cache_directory, signal_at=(signal.SIGKILL, 30), delay_seconds=0.05, shard_seconds=0.25
    ).wait_for_exit()
    assert status == -signal.SIGKILL
    assert (
        30 - 2 * 5 <= resume_extract(cache_directory) <= 30
    )  # a shard of five clips may be buffered, and one being written


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_sigint_and_sigterm_flush_encoded_clips(start_extract, resume_extract, cache_directory, stop_signal):
    status, output = start_extract(cache_directory, signal_at=(stop_signal, 17), shard_seconds=60).wait_for_exit()
    assert status == 1
    assert "Traceback" not in output
    assert resume_extract(cache_directory) == 17


def test_concurrent_writers_and_reader(
    start_extract, reference_run, label_table, backbone, cache_directory, get_trial_count
):
    reference = open_cache(reference_run[0]).features("corpus", backbone.name)
    sources = {}
    for index in range(4):
        sources[f"part{index}"] = label_table.with_name(f"part{index}.csv")
        pl.read_csv(label_table).slice(5 * index, 25).write_csv(sources[f"part{index}"])

    def assert_features_match(cache, name):
        features = open_cache(cache).features(name, backbone.name)
        assert len(features.ids) == 25
        for id, mean in zip(features.ids, features.mean, strict=True):
            np.testing.assert_array_equal(mean, reference.mean[reference.ids.index(id)])
            np.testing.assert_array_equal(features.frames(id), reference.frames(id))

    for trial in range(get_trial_count(1, 3)):
        cache, error_count = cache_directory / str(trial), 0
        runs = [start_extract(cache, sources[name], name, delay_seconds=0.02 * n) for n, name in enumerate(sources, 1)]
        while any(run.process.is_alive() for run in runs):
            for name in sources:
                try:
                    assert_features_match(cache, name)
                except CalmosError:
                    error_count += 1
        assert error_count
        for run, name in zip(runs, sources, strict=True):
            run.wait_for_success()
            assert_features_match(cache, name)
        assert not verify(cache).faults


def test_reader_during_rm_returns_correct_values_or_raises(
    start_extract, label_table, backbone, cache_directory, tmp_path
):
    pl.read_csv(label_table).gather_every(2).write_csv(half := label_table.with_name("half.csv"))
    start_extract(cache_directory).wait_for_success()
    start_extract(cache_directory, half, "half").wait_for_success()
    expected = read_cache_contents(cache_directory, "half", backbone.name)
    run = CommandProcess("rm", "--cache", cache_directory, "--corpus", "corpus", "--yes")
    while run.process.is_alive():
        try:
            assert_arrays_equal(read_cache_contents(cache_directory, "half", backbone.name), expected)
        except CalmosError as error:
            assert "was removed" in str(error)
    assert "Keep 20 clips that half uses" in run.wait_for_success()
    assert_arrays_equal(read_cache_contents(cache_directory, "half", backbone.name), expected)


def assert_disk_full_error(run, root):
    """A limit on the size of a file fails a write midway as a full disk does, and needs no privilege."""
    status, output = run.wait_for_exit()
    assert status == 1
    assert output.splitlines()[-1].startswith(f"Error: Insufficient disk space in {root}")
    assert not list(root.rglob("*.tmp"))
    assert not verify(root).faults


def test_extract_reports_full_disk(start_extract, resume_extract, cache_directory):
    assert_disk_full_error(start_extract(cache_directory, max_file_bytes=30_000, shard_seconds=60), cache_directory)
    resume_extract(cache_directory)


def test_pull_reports_full_disk(cache_directory, tmp_path):
    write_synthetic_features(remote := tmp_path / "remote")
    assert_disk_full_error(
        CommandProcess("pull", remote, "--cache", cache_directory, "--frames", max_file_bytes=60_000), cache_directory
    )
    with pytest.raises(CalmosError, match="lacks frames"):
        read_cache_contents()
    assert pull(remote, frames=True).file_count == 3
    assert_arrays_equal(read_cache_contents(), read_cache_contents(remote))


def test_extract_removes_only_stale_temporary_files(label_table, backbone, cache_directory):
    extract(label_table, backbone)
    (directory,) = cache_directory.glob("features/*/means")
    stale, foreign = directory / f".{'0' * 32}.tmp", directory / ".notes.tmp"
    for path in stale, foreign:
        path.touch()
        os.utime(path, (0, time.time() - TEMPORARY_FILE_TTL_SECONDS - 1))
    with write_atomically(directory / "live") as temporary_path:
        temporary_path.write_text("still being written")
        extract(label_table, backbone)
    assert [path.exists() for path in (stale, foreign, directory / "live")] == [False, True, True]
