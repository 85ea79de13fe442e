"""Dropped clips and superseded revisions in push, pull and rm."""

import re
import shutil
import tracemalloc

import numpy as np
import polars as pl
import pytest

from calmos_cache import CalmosError, extract, open_cache, pull, push
from calmos_cache.store.inventory import list_cache
from calmos_cache.store.removal import plan_removal
from calmos_cache.store.verification import verify
from tests.store.caches import (
    assert_arrays_equal,
    flip_bit,
    invoke_cli,
    list_shard_paths,
    read_cache_contents,
    save_revision,
)
from tests.support import snapshot_directory, write_synthetic_features


def find_digests(root, digests):
    """Return those of `digests` that occur in any file, other than in a revision's `dropped` list."""
    content = re.sub(rb'"dropped":\[.*?\]', b"", b"".join(snapshot_directory(root).values()))
    return {digest for digest in digests if digest.encode() in content}


@pytest.fixture
def first_revision(cache_directory):
    """A revision of 12 clips, of which the current one drops the first 4."""
    write_synthetic_features(cache_directory, clip_count=12)
    return save_revision(cache_directory, lambda clips: clips.slice(4))


@pytest.mark.parametrize("corpus", [None, "corpus"])
def test_push_omits_dropped_clips_unless_history_is_requested(first_revision, cache_directory, tmp_path, corpus):
    second_revision = save_revision(cache_directory, lambda clips: clips.with_columns(mos=2.0))
    push(remote := tmp_path / "remote", corpus=corpus, frames=True)
    assert find_digests(remote, first_revision.digests) == set(first_revision.digests[4:])
    for name in "corpus", f"corpus@{second_revision.id}":
        assert_arrays_equal(read_cache_contents(remote, name), read_cache_contents(cache_directory, name))
    assert list_cache(remote)["notes"] == []
    assert [transfer(remote, corpus=corpus, frames=True).file_count for transfer in (push, pull)] == [0, 0]

    push(remote, corpus=corpus, frames=True, history=True)
    assert_arrays_equal(
        *(read_cache_contents(cache, f"corpus@{first_revision.id}") for cache in (remote, cache_directory))
    )


def test_push_records_dropped_clips_that_the_head_omits(label_table, cache_directory, tmp_path):
    extract(label_table, "mfcc", frames="none")
    first = save_revision(cache_directory, lambda clips: clips.slice(4), records_dropped=False)
    labels_digest = open_cache().load_revision("corpus").labels_digest
    push(remote := tmp_path / "remote")
    assert find_digests(remote, first.digests) == set(first.digests[4:])
    assert push(remote).file_count == 0
    pull(remote, cache=(local_cache := tmp_path / "local_cache"))
    assert {open_cache(cache).load_revision("corpus").labels_digest for cache in (cache_directory, local_cache)} == {
        labels_digest
    }
    with pytest.raises(CalmosError, match="restores 4 dropped clips"):
        extract(label_table, "mfcc", frames="none", cache=local_cache)


def test_recording_dropped_clips_creates_no_conflict_with_newer_remote(cache_directory, tmp_path, caplog):
    write_synthetic_features(cache_directory, clip_count=12)
    first = save_revision(cache_directory, lambda clips: clips.slice(4), records_dropped=False)
    remote = shutil.copytree(cache_directory, tmp_path / "remote", ignore=shutil.ignore_patterns(f"{first.id}.json"))
    save_revision(remote, lambda clips: clips.with_columns(mos=2.0))
    push(remote)
    assert "Pull, then push" in caplog.text
    pull(remote)
    push(remote)
    head = open_cache(remote).load_revision("corpus")
    assert (set(head.clips["mos"]), set(head.dropped_digests)) == ({2.0}, set(first.digests[:4]))


def test_second_drop_uploads_only_the_revision(first_revision, cache_directory, tmp_path):
    push(tmp_path / "remote")
    save_revision(cache_directory, lambda clips: clips.slice(3))
    assert push(tmp_path / "remote").file_count == 1


def test_push_sends_clips_of_unfinished_extract(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, clip_count=12)
    next(cache_directory.glob("corpora/*/*")).unlink()
    push(tmp_path / "remote", frames=True)
    assert snapshot_directory(tmp_path / "remote") == snapshot_directory(cache_directory)


def test_push_repair_restores_subset_shard_and_documents(first_revision, cache_directory, tmp_path):
    push(remote := tmp_path / "remote")
    expected = snapshot_directory(remote)
    flip_bit(list_shard_paths(remote, "means")[0])
    for path in remote.rglob("*.json"):
        flip_bit(path, 20)
    assert "Pushed 3 files" in invoke_cli("push", remote, "--repair").stdout
    assert snapshot_directory(remote) == expected


def test_rm_keeps_clips_until_last_revision_listing_them_is_removed(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    first = save_revision(cache_directory, lambda clips: clips.with_columns(mos=2.0))
    second = save_revision(cache_directory, lambda clips: clips.slice(4))
    expected = read_cache_contents()
    assert "Remove 1 superseded revision" in invoke_cli("rm", "--corpus", f"corpus@{second.id[:8]}", "--yes").stdout
    assert len(read_cache_contents(cache_directory, f"corpus@{first.id}")[1]) == 12
    plan_removal(corpus=f"corpus@{first.id}").carry_out()
    assert find_digests(cache_directory, first.digests) == set(first.digests[4:])
    assert_arrays_equal(read_cache_contents(), expected)


def test_rm_old_revisions_keeps_only_current_labels_and_clips(first_revision, cache_directory):
    save_revision(cache_directory, lambda clips: clips.slice(1))
    expected = read_cache_contents()
    assert "Remove 2 superseded revisions" in invoke_cli("rm", "--corpus", "corpus", "--old-revisions", "--yes").stdout
    assert find_digests(cache_directory, first_revision.digests) == set(first_revision.digests[5:])
    assert_arrays_equal(read_cache_contents(), expected)
    assert not verify().faults
    assert plan_removal(corpus="corpus", old_revisions=True).is_empty


def test_rm_rejects_current_and_unknown_revisions(first_revision):
    for revision_id in open_cache().load_revision("corpus").id, "", "xyz":
        with pytest.raises(CalmosError, match=f"superseded revision; corpus has corpus@{first_revision.id[:8]}"):
            plan_removal(corpus=f"corpus@{revision_id}")
    with pytest.raises(CalmosError, match="requires --corpus"):
        plan_removal(old_revisions=True, frames=True)


def measure_peak_bytes(function, *arguments, **options):
    tracemalloc.start()
    try:
        function(*arguments, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_transfer_memory_is_independent_of_revision_count(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, clip_count=600, has_frames=False)
    push(tmp_path / "warm-up")
    random, peaks = np.random.default_rng(0), []
    for revision_count in 3, 40:
        for _ in range(revision_count):
            save_revision(
                cache_directory, lambda clips: clips.with_columns(mos=pl.Series(random.uniform(1, 5, len(clips))))
            )
        remote, local_cache = tmp_path / f"remote{revision_count}", tmp_path / f"local_cache{revision_count}"
        peaks.append([measure_peak_bytes(push, remote), measure_peak_bytes(pull, remote, cache=local_cache)])
        assert snapshot_directory(local_cache) == snapshot_directory(cache_directory)
    revision_bytes = next(cache_directory.glob("corpora/*/*")).stat().st_size
    assert (np.diff(peaks, axis=0) < 8 * revision_bytes).all()
