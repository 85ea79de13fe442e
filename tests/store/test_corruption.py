import json
import os
import shutil

import numpy as np
import polars as pl
import pytest

from calmos_cache import CalmosError, extract, open_cache, pull, relabel
from calmos_cache.store.feature_sets import find_feature_set, list_feature_sets
from calmos_cache.store.verification import verify
from tests.store.caches import (
    assert_arrays_equal,
    deny_listing,
    flip_bit,
    invoke_cli,
    list_shard_paths,
    read_cache_contents,
    truncate_file,
    write_document,
)
from tests.support import snapshot_directory, write_corpus, write_synthetic_features


def test_corruption_is_reported_or_harmless_and_pull_repairs_it(tmp_path, get_trial_count):
    write_synthetic_features(intact_cache := tmp_path / "intact", clip_count=30)
    expected, error_count = read_cache_contents(intact_cache), 0
    for seed in range(trial_count := get_trial_count(40, 200)):
        cache, random = shutil.copytree(intact_cache, tmp_path / str(seed)), np.random.default_rng(seed)
        path = random.choice(sorted(path for path in cache.rglob("*") if path.is_file()))
        position = random.integers(path.stat().st_size)
        if seed % 4:
            flip_bit(path, position, random.integers(8))
        else:
            path.write_bytes(path.read_bytes()[:position])
        try:
            assert_arrays_equal(read_cache_contents(cache), expected)
        except CalmosError as error:
            assert path.name in str(error)
            error_count += 1
            assert [corrupt_path.stem for corrupt_path in verify(cache).faults] == [path.stem]
            pull(intact_cache, cache=cache, frames=True)
            assert snapshot_directory(cache) == snapshot_directory(intact_cache)
    assert error_count > trial_count / 2


def test_verify_lists_corrupt_files_and_extract_replaces_them(label_table, backbone, cache_directory):
    extract(label_table, backbone)
    before = snapshot_directory(cache_directory)
    assert "no corruption" in invoke_cli("verify").stdout
    corrupt_paths = [
        truncate_file(*list_shard_paths(cache_directory, "means")),
        flip_bit(*list_shard_paths(cache_directory, "frames")),
        *(flip_bit(path, 20) for path in cache_directory.rglob("*.json")),
    ]
    for _ in range(2):  # quarantining a file does not repair the cache
        result = invoke_cli("verify")
        assert (result.exit_code, len(result.stdout.splitlines())) == (1, 4)
        assert all(path.stem in result.stdout for path in corrupt_paths)
    extract(label_table, backbone)
    assert snapshot_directory(cache_directory) == before


@pytest.mark.parametrize(
    ("tier", "corrupt"), [("means", flip_bit), ("means", truncate_file), ("frames", truncate_file)]
)
def test_extract_detects_unread_corruption(label_table, backbone, cache_directory, tier, corrupt):
    extract(label_table, backbone, part="1/2")
    (path,) = list_shard_paths(cache_directory, tier)
    corrupt(path)
    corrupt_snapshot = snapshot_directory(cache_directory)
    extract(label_table, backbone, dry_run=True)
    assert snapshot_directory(cache_directory) == corrupt_snapshot
    assert extract(label_table, backbone)[0].encoded == 12
    assert not path.exists()
    assert not verify().faults


def test_reader_does_not_quarantine_copy_in_progress(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    path = list_shard_paths(cache_directory, "means")[0]
    data = path.read_bytes()
    with path.open("wb", buffering=0) as copy:
        copy.write(data[:2500])
        with pytest.raises(CalmosError, match=f"4 of the 12 clips.*partly copied.*{path.name}"):
            read_cache_contents()
        copy.write(data[2500:])
    assert len(read_cache_contents()[1]) == 12


@pytest.mark.parametrize("repair", [lambda remote: verify(), lambda remote: pull(remote, frames=True)])
def test_shard_quarantined_during_copy_is_restored(cache_directory, tmp_path, repair):
    write_synthetic_features(cache_directory, clip_count=12)
    before, path = snapshot_directory(cache_directory), list_shard_paths(cache_directory, "frames")[0]
    remote = shutil.copytree(cache_directory, tmp_path / "remote", ignore=shutil.ignore_patterns("frames"))
    data = path.read_bytes()
    with path.open("wb", buffering=0) as copy:
        copy.write(data[:2500])
        assert list(verify().faults) == [path]
        copy.write(data[2500:])
    repair(remote)
    assert snapshot_directory(cache_directory) == before


@pytest.mark.parametrize("pattern", ["corpora/*", "features/*", "features/*/frames"])
def test_verify_lists_unreadable_directory(cache_directory, pattern):
    write_synthetic_features(cache_directory, clip_count=12)
    with deny_listing(directory := next(cache_directory.glob(pattern))):
        assert verify().faults == {directory: "it cannot be read"}


def test_verify_and_push_reject_non_cache_directory(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, clip_count=12)
    for arguments in ["verify"], ["push", tmp_path / "remote"]:
        result = invoke_cli(*arguments, "--cache", tmp_path)
        assert (result.exit_code, "has no corpus and no features" in result.output) == (1, True)


def test_flipped_format_version_counts_as_corruption(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, clip_count=12)
    remote, path = shutil.copytree(cache_directory, tmp_path / "remote"), list_shard_paths(cache_directory, "means")[0]
    flip_bit(path, path.read_bytes().index(b'"format":1') + 9, bit=1)
    assert list(verify().faults) == [path]
    pull(remote)
    assert snapshot_directory(cache_directory) == snapshot_directory(remote)


def test_verify_reports_missing_files(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    list_shard_paths(cache_directory, "means")[0].unlink()
    assert "only 8 of the 12 clips of corpus" in invoke_cli("verify").stderr
    next(cache_directory.glob("features/*/*.json")).unlink()
    assert "describes it is missing" in invoke_cli("verify").stdout


def test_corrupt_description_blocks_only_its_possible_names(cache_directory):
    for seed, name in enumerate(["synthetic", "other", "other"]):
        write_synthetic_features(cache_directory, name, clip_count=12, seed=seed)
    expected, (first, second, _) = read_cache_contents(), list_feature_sets(cache_directory)
    flip_bit(first.description_path, 20)
    assert_arrays_equal(read_cache_contents(), expected)
    with pytest.raises(CalmosError, match=first.description_path.name):
        find_feature_set(cache_directory, "other")
    assert find_feature_set(cache_directory, second.reference) == second


@pytest.mark.parametrize("change", [{"name": "../up"}, {"width": "16"}, {"identity": {"sample_rate": 8000}}])
def test_malformed_description_is_rejected(cache_directory, change):
    write_synthetic_features(cache_directory, clip_count=12)
    (feature_set,) = list_feature_sets(cache_directory)
    feature_set.description_path.unlink()
    write_document(feature_set.directory, json.loads(feature_set.serialize_description()) | change)
    assert list_feature_sets(cache_directory) == []
    assert list(verify().faults.values()) == ["it does not follow the format"]


def test_malformed_or_newer_revision_is_rejected(cache_directory):
    for name, content, message in [
        ("a", {"format": 1, "clips": 3}, "does not follow the format"),
        ("b", {"format": 3}, "Upgrade"),
    ]:
        write_document(cache_directory / "corpora" / name, content)
        with pytest.raises(CalmosError, match=message):
            open_cache().load_revision(name)


@pytest.fixture
def revision_paths(label_table, backbone, cache_directory):
    """The files of a corpus's first revision, and of its second, in which every score is 2."""
    extract(label_table, backbone)
    (first,) = cache_directory.glob("corpora/*/*.json")
    pl.read_csv(label_table).with_columns(mos=2.0).write_csv(label_table)
    relabel(label_table)
    return first, first.with_stem(open_cache().load_revision("corpus").id)


def test_relabel_rejects_symlinked_directory(revision_paths, label_table, tmp_path):
    directory = revision_paths[0].parent
    directory.symlink_to(outside := directory.rename(tmp_path / "outside"))
    pl.read_csv(label_table).with_columns(mos=3.0).write_csv(label_table)
    with pytest.raises(CalmosError, match="is a link"):
        relabel(label_table)
    assert len(snapshot_directory(outside)) == 2


def read_scores(name="corpus"):
    return set(open_cache().load_revision(name).clips["mos"])


@pytest.mark.parametrize("corrupt", [truncate_file, lambda path: path.rename(path.with_name(f".{path.name}.Xy12Zq"))])
def test_ancestor_never_replaces_corrupt_or_partly_copied_head(revision_paths, label_table, backbone, corrupt):
    first, second = revision_paths
    corrupt(second)
    with pytest.raises(CalmosError, match=second.name):
        read_scores()
    assert len(read_scores(f"corpus@{first.stem[:8]}")) == 4
    with pytest.raises(CalmosError, match=second.name):
        extract(write_corpus(label_table.parent, has_split=False), backbone)
    pl.read_csv(write_corpus(label_table.parent)).with_columns(mos=2.0).write_csv(label_table)
    extract(label_table, backbone)
    assert open_cache().load_revision("corpus").id == second.stem


def test_extract_relabel_supersedes_corrupt_revision(revision_paths, label_table, backbone):
    truncate_file(revision_paths[1])
    with pytest.raises(CalmosError, match=revision_paths[1].name):
        extract(write_corpus(label_table.parent), backbone)
    extract(label_table, backbone, relabel=True)
    assert len(read_scores()) == 4
    assert revision_paths[1].stem in open_cache().load_revision("corpus").replaces
    assert not verify().faults


def test_corrupt_superseded_revision_is_harmless(revision_paths, label_table, backbone):
    os.utime(truncate_file(revision_paths[0]), (0, 0))
    assert read_scores() == {2.0}
    assert list(verify().faults) == [revision_paths[0]]
    extract(label_table, backbone)
    assert not verify().faults
