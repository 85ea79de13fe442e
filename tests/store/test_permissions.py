"""Caches shared by several users of one group."""

import os
import shutil
import stat
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from calmos_cache import CalmosError, open_cache, pull, push
from calmos_cache.store.feature_sets import find_feature_set, list_feature_sets
from calmos_cache.store.inventory import list_cache
from calmos_cache.store.verification import verify
from tests.store.caches import assert_arrays_equal, invoke_cli, list_shard_paths, read_cache_contents
from tests.support import write_synthetic_features

IS_ROOT = os.geteuid() == 0
USER_ID, GROUP_ID = 54321, 54322


@contextmanager
def use_umask(umask):
    previous_umask = os.umask(umask)
    try:
        yield
    finally:
        os.umask(previous_umask)


@contextmanager
def drop_privileges():
    """Run as an ordinary member of GROUP_ID, since root ignores permission bits."""
    if not IS_ROOT:
        yield
        return
    previous_group_id = os.getegid()
    os.setegid(GROUP_ID)
    os.seteuid(USER_ID)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(previous_group_id)


@pytest.fixture
def directory():
    """Contains `team`, a group-writable cache root. Other users cannot enter `tmp_path`."""
    with tempfile.TemporaryDirectory() as name, use_umask(0o022):
        Path(name).chmod(0o777)
        (team := Path(name, "team")).mkdir()
        os.chown(team, -1, GROUP_ID if IS_ROOT else -1)
        team.chmod(0o770)
        yield Path(name)


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_new_entries_inherit_group_permissions(directory, cache_directory, umask):
    write_synthetic_features(cache_directory, clip_count=12)
    write_synthetic_features(directory / "source", "other", clip_count=12, seed=1)
    team = directory / "team"
    with use_umask(umask):
        push(team, frames=True)
        pull(directory / "source", cache=team, frames=True)
        write_synthetic_features(team, "third", clip_count=12, seed=2)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) for path in team.rglob("*")}
    group_id = team.stat().st_gid
    assert modes == {(True, 0o777 & ~umask | 0o070, group_id), (False, 0o666 & ~umask | 0o060, group_id)}


def test_private_cache_stays_private(cache_directory):
    with use_umask(0o077):
        write_synthetic_features(cache_directory, clip_count=12)
    assert not any(path.stat().st_mode & 0o077 for path in cache_directory.rglob("*"))


def test_second_user_can_push(directory):
    write_synthetic_features(directory / "first", clip_count=12, has_frames=False)
    write_synthetic_features(directory / "second", clip_count=12)
    push(directory / "team", cache=directory / "first")
    with drop_privileges():
        assert push(directory / "team", cache=directory / "second", frames=True).file_count == 3


@pytest.mark.parametrize("dry_run", [False, True])
def test_write_error_names_permissions(directory, dry_run):
    write_synthetic_features(directory / "source", clip_count=12)
    (directory / "team").chmod(0o550)
    with drop_privileges(), pytest.raises(CalmosError, match=r"permission denied.*chmod -R g\+rwX"):
        push(directory / "team", cache=directory / "source", dry_run=dry_run)


@pytest.mark.parametrize(
    "pattern", ["corpora/private/*", "corpora/private", "{set}/*.json", "{set}/means/*", "{set}/means", "{set}"]
)
def test_unreadable_path_is_reported_and_blocks_no_other(directory, pattern):
    write_synthetic_features(team := directory / "team", "other", clip_count=12, seed=1)
    (other_directory,) = team.glob("features/*")
    write_synthetic_features(team, clip_count=12)
    shutil.copytree(team / "corpora/corpus", team / "corpora/private")
    expected = read_cache_contents(team)
    path = next(team.glob(pattern.format(set=other_directory.relative_to(team))))
    path.chmod(0)
    with drop_privileges():
        result = invoke_cli("ls", "--cache", team)
        assert (result.exit_code, str(path) in result.output, "synthetic" in result.stdout) == (0, True, True)
        assert path in verify(team).faults
        with pytest.raises(CalmosError, match=f"{path}: permission denied"):
            pull(team, cache=directory / "laptop", frames=True)
        with pytest.raises(CalmosError, match=f"{path}: permission denied"):
            push(directory / "mirror", cache=team, frames=True)
        pull(team, cache=directory / "selection", corpus="corpus", backbone="synthetic", frames=True)
        for name in "team", "laptop", "mirror", "selection":
            assert_arrays_equal(read_cache_contents(directory / name), expected)
    assert path.exists()


@pytest.mark.parametrize("corrupt", [lambda path: path.chmod(0), lambda path: path.write_bytes(b"")])
def test_unreadable_description_blocks_its_feature_set(directory, corrupt):
    write_synthetic_features(team := directory / "team", clip_count=12)
    digests = frozenset(open_cache(team).load_revision("corpus").digests)
    tuned = replace(find_feature_set(team, "synthetic"), training_clip_digests=digests)
    tuned.write_description()
    corrupt(tuned.description_path)
    with drop_privileges():
        with pytest.raises(CalmosError, match=f"{tuned.description_path}.*training clips"):
            find_feature_set(team, "synthetic")
        assert list_feature_sets(team) == []


def test_unreadable_head_is_not_replaced_by_its_ancestor(directory):
    write_synthetic_features(team := directory / "team", clip_count=12)
    history = open_cache(team).load_history("corpus")
    head = replace(history.get_current(), scale=(0.0, 5.0), replaces=history.known_ids)
    history.save(head)
    (history.directory / f"{head.id}.json").chmod(0)
    with drop_privileges():
        assert head.id in "".join(list_cache(team)["notes"])
        with pytest.raises(CalmosError, match=head.id):
            pull(team, cache=directory / "laptop")
        with pytest.raises(CalmosError, match=head.id):
            push(directory / "mirror", cache=team)
    for name in "laptop", "mirror":
        assert len(list_shard_paths(directory / name, "means")) == 3
        assert not (directory / name / "corpora").exists()
