"""push and pull with dry_run, against the real transfers."""

import itertools
import shutil
import uuid

import pytest

from calmos_cache import CalmosError, extract, pull, push
from calmos_cache.common import digest_cache
from calmos_cache.store.files import quarantine_shard
from tests.store.caches import (
    assert_dry_run_matches,
    assert_remote_planning_matches,
    flip_bit,
    invoke_cli,
    list_shard_paths,
    save_revision,
    save_subset_corpus,
    snapshot_tree,
    truncate_file,
)
from tests.support import snapshot_directory, write_synthetic_features


@pytest.fixture
def source(cache_directory):
    """Two backbones, two overlapping corpora, and dropped clips that the head does not record."""
    write_synthetic_features(cache_directory, clip_count=12)
    write_synthetic_features(cache_directory, "other", clip_count=12, seed=1)
    save_subset_corpus(cache_directory, "part", 4, 2)
    save_revision(cache_directory, lambda clips: clips.slice(4), records_dropped=False)
    return cache_directory


@pytest.mark.parametrize(("transfer", "history"), [(push, False), (push, True), (pull, None)])
@pytest.mark.parametrize("is_incremental", [False, True])
def test_dry_run_lists_the_files_that_arrive(source, tmp_path, transfer, history, is_incremental):
    filters = itertools.product(["part", None], ["other", None], [False, True])
    for index, (corpus, backbone, frames) in enumerate(filters):
        destination = tmp_path / f"destination{0 if is_incremental else index}"
        options = {"corpus": corpus, "backbone": backbone, "frames": frames}
        options |= {"history": history} if transfer is push else {"cache": destination}
        previous_files = snapshot_directory(destination)
        planned = assert_dry_run_matches(transfer, destination if transfer is push else source, tmp_path, **options)
        new_files = {path: data for path, data in snapshot_directory(destination).items() if path not in previous_files}
        assert planned.file_sizes == {path.as_posix(): len(data) for path, data in new_files.items()}
        assert (planned.file_count, planned.byte_count) == (len(new_files), sum(map(len, new_files.values())))


def test_dry_run_and_ls_on_generic_file_system(cache_directory, tmp_path):
    assert_remote_planning_matches(f"memory://{uuid.uuid4().hex}", cache_directory, tmp_path)


def test_dry_run_matches_with_conflicting_revisions(source, tmp_path):
    remote = shutil.copytree(source, tmp_path / "remote")
    save_revision(source, lambda clips: clips.with_columns(mos=2.0))
    save_revision(remote, lambda clips: clips.with_columns(mos=3.0))
    assert [assert_dry_run_matches(transfer, remote, tmp_path).file_count for transfer in (push, pull)] == [1, 1]


@pytest.mark.parametrize("transfer", [push, pull])
def test_dry_run_plans_repairs_without_making_them(cache_directory, tmp_path, transfer):
    write_synthetic_features(cache_directory, clip_count=12)
    remote = shutil.copytree(cache_directory, tmp_path / "remote")
    corrupt_path, intact_path, _ = list_shard_paths(remote if transfer is push else cache_directory, "means")
    flip_bit(corrupt_path)
    quarantine_shard(intact_path)
    planned = assert_dry_run_matches(transfer, remote, tmp_path, **({"repair": True} if transfer is push else {}))
    assert [path.rpartition("/")[2] for path in planned.file_sizes] == [corrupt_path.name]


@pytest.mark.parametrize(
    ("transfer", "corrupt", "options"),
    [
        (push, lambda source, _: flip_bit(list_shard_paths(source, "frames")[0]), {"frames": True}),
        (pull, lambda source, _: truncate_file(list_shard_paths(source, "means")[0]), {}),
        (pull, lambda source, _: truncate_file(next(source.glob("corpora/part/*"))), {}),
        *itertools.product([push, pull], [lambda _, destination: destination.touch()], [{}]),
        *itertools.product([push, pull], [lambda *_: None], [{"corpus": "absent"}, {"backbone": "absent"}]),
    ],
)
def test_dry_run_raises_the_real_error(source, tmp_path, transfer, corrupt, options):
    corrupt(source, destination := tmp_path / "destination")
    url, cache = (destination, source) if transfer is push else (source, destination)
    original_state = snapshot_tree(tmp_path)
    with pytest.raises(CalmosError) as planned:
        transfer(url, cache=cache, dry_run=True, **options)
    assert snapshot_tree(tmp_path) == original_state
    with pytest.raises(CalmosError) as actual:
        transfer(url, cache=cache, **options)
    assert str(planned.value).endswith(str(actual.value))


def test_dry_run_writes_no_digest_cache(label_table, backbone, cache_directory, tmp_path, monkeypatch):
    extract(label_table, backbone, frames="none")
    monkeypatch.setenv("CALMOS_MEMO_DIR", str(tmp_path / "digests"))
    monkeypatch.setattr(digest_cache, "MIN_TOTAL_BYTES", 0)
    monkeypatch.setattr(digest_cache, "MIN_FILE_AGE_SECONDS", -1)
    weights = [shutil.copytree(backbone, tmp_path / name) for name in ("first", "second", "third")]
    push(tmp_path / "remote", backbone=weights[0], dry_run=True)
    pull(cache_directory, cache=tmp_path / "copy", backbone=weights[1], dry_run=True)
    assert not (tmp_path / "digests").exists()
    push(tmp_path / "remote", backbone=weights[2])
    assert (tmp_path / "digests").exists()


def test_dry_run_prints_the_summary_of_the_real_command(source, tmp_path):
    for command, *arguments in ["push", tmp_path / "remote"], ["pull", source, "--cache", tmp_path / "copy"]:
        summary, *directories = invoke_cli(command, *arguments, "--dry-run").stdout.splitlines()
        actual = invoke_cli(command, *arguments).stdout.strip()
        assert summary == f"Would {command} {actual.partition(' ')[2]}"
        assert sum(int(line.split()[1]) for line in directories) == int(actual.split()[1])
