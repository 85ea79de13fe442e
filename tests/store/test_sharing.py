import os
import shutil
import socket
import stat
import uuid
from dataclasses import replace
from types import SimpleNamespace

import fsspec
import numpy as np
import polars as pl
import pytest

from calmos_cache import CalmosError, extract, open_cache, pull, push
from calmos_cache.store.feature_sets import list_feature_sets
from calmos_cache.store.inventory import list_cache
from calmos_cache.store.remotes import Remote, redact_credentials
from calmos_cache.store.verification import verify
from tests.store.caches import (
    assert_arrays_equal,
    flip_bit,
    invoke_cli,
    list_shard_paths,
    read_cache_contents,
    truncate_file,
)
from tests.support import snapshot_directory, write_corpus, write_synthetic_features


@pytest.fixture(params=["directory", "memory"])
def url(request, tmp_path):
    return str(tmp_path / "remote") if request.param == "directory" else f"memory://{uuid.uuid4().hex}"


def save_scores(cache, mos):
    history = open_cache(cache).load_history("corpus")
    current = history.get_current()
    history.save(replace(current, clips=current.clips.with_columns(mos=mos), replaces=history.known_ids))
    return open_cache(cache).load_revision("corpus").id


def test_transfer_suggests_frames_only_if_source_has_them(cache_directory, tmp_path, url):
    write_synthetic_features(cache_directory, has_frames=False)
    assert invoke_cli("push", url).stdout.endswith("0 already present.\n")
    assert invoke_cli("pull", url, "--cache", tmp_path / "local_cache").stdout.endswith("0 already present.\n")


def test_transfer_defaults_to_means_and_skips_present_files(cache_directory, tmp_path, url):
    write_synthetic_features(cache_directory)
    local_cache = tmp_path / "local_cache"
    assert "Pushed 5 files" in (output := invoke_cli("push", url).stdout)
    assert "Means only" in output
    assert push(url, frames=True).file_count == 3
    assert "Pulled 5 files" in (output := invoke_cli("pull", url, "--cache", local_cache).stdout)
    assert "Means only" in output
    assert not list_shard_paths(local_cache, "frames")
    np.testing.assert_array_equal(
        open_cache(local_cache).features("corpus", "synthetic").mean, read_cache_contents()[1]
    )
    assert pull(url, cache=local_cache, frames=True).file_count == 3
    assert snapshot_directory(local_cache) == snapshot_directory(cache_directory)
    assert [transfer(url, cache=local_cache, frames=True).file_count for transfer in (push, pull)] == [0, 0]


def test_transfer_warns_of_missing_frames(cache_directory, tmp_path, caplog):
    write_synthetic_features(cache_directory, clip_count=12, has_frames=False)
    push(remote := tmp_path / "remote", frames=True)
    assert f"{cache_directory} has no frames" in caplog.text
    pull(remote, cache=tmp_path / "local_cache", frames=True)
    assert f"{remote} has no frames" in caplog.text


def test_transfer_selects_corpus_and_backbone(
    label_table, backbone, get_backbone_directory, cache_directory, tmp_path, url
):
    for source in label_table, write_corpus(tmp_path / "other", seed=1):
        extract(source, [backbone, get_backbone_directory("w2v-bert")])
    push(url, frames=True)
    pull(url, cache=(local_cache := tmp_path / "local_cache"), corpus="other", backbone="w2v-bert", frames=True)
    assert len(snapshot_directory(local_cache)) == 4
    assert_arrays_equal(*(read_cache_contents(cache, "other", "w2v-bert") for cache in (local_cache, cache_directory)))
    for transfer in push, pull:
        for options in {"corpus": "nope"}, {"backbone": "nope"}, {"corpus": ""}:
            with pytest.raises(CalmosError, match=r"has no .* It has"):
                transfer(url, **options)


def test_push_corpus_excludes_other_clips(label_table, backbone, cache_directory, tmp_path):
    extract([label_table, write_corpus(tmp_path / "private", seed=1)], backbone, frame_dtype="int8")
    push(remote := tmp_path / "remote", corpus="corpus", frames=True)
    remote_content = b"".join(snapshot_directory(remote).values())
    assert not any(clip.encode() in remote_content for clip in open_cache().load_revision("private").digests)
    assert_arrays_equal(*(read_cache_contents(cache, backbone=backbone.name) for cache in (remote, cache_directory)))
    assert push(remote, corpus="corpus", frames=True).file_count == 0


def test_conflicting_heads_are_both_preserved(cache_directory, tmp_path, url, caplog):
    write_synthetic_features(cache_directory)
    other_cache = shutil.copytree(cache_directory, tmp_path / "other-cache")
    ids = {mos: save_scores(cache, mos) for cache, mos in [(cache_directory, 2.0), (other_cache, 3.0)]}
    for cache in cache_directory, other_cache:
        push(url, cache=cache)
        assert ("1 revision of corpus that this cache has not seen" in caplog.text) == (cache == other_cache)
    caplog.clear()
    for cache in cache_directory, other_cache:
        pull(url, cache=cache)
        with pytest.raises(CalmosError, match="conflicting"):
            read_cache_contents(cache)
        assert all(
            set(open_cache(cache).load_revision(f"corpus@{id}").clips["mos"]) == {mos} for mos, id in ids.items()
        )
    assert "conflicting" in caplog.text
    assert {row["revision"] for row in list_cache()["corpora"]} == set(ids.values())


def test_corrupt_file_is_skipped_and_blocks_no_other(cache_directory, tmp_path):
    write_synthetic_features(intact_cache := tmp_path / "good")
    remote = shutil.copytree(intact_cache, tmp_path / "remote")
    corrupt_paths = flip_bit(list_shard_paths(remote, "means")[0]), truncate_file(list_shard_paths(remote, "frames")[0])
    with pytest.raises(CalmosError, match=f"(?s)2 corrupt.*{corrupt_paths[1]}.*{corrupt_paths[0]}"):
        pull(remote, frames=True)
    assert snapshot_directory(cache_directory).keys() == snapshot_directory(intact_cache).keys() - {
        path.relative_to(remote) for path in corrupt_paths
    }
    with pytest.raises(CalmosError, match=corrupt_paths[0].name):
        push(tmp_path / "elsewhere", cache=remote)
    assert len(list_shard_paths(tmp_path / "elsewhere", "means")) == 2
    assert not (tmp_path / "elsewhere" / "corpora").exists()
    assert push(remote, cache=intact_cache, frames=True).file_count == 2


def test_pull_replaces_unread_corrupt_means(cache_directory, tmp_path):
    write_synthetic_features(cache_directory)
    remote = shutil.copytree(cache_directory, tmp_path / "remote")
    flip_bit(list_shard_paths(cache_directory, "means")[0])
    assert pull(remote).file_count == 1
    assert snapshot_directory(cache_directory) == snapshot_directory(remote)


def test_wrong_remote_description_deletes_no_local_shard(cache_directory, tmp_path):
    write_synthetic_features(cache_directory)
    before, (feature_set,) = snapshot_directory(cache_directory), list_feature_sets(cache_directory)
    replace(feature_set, root=tmp_path / "remote", width=3).write_description()
    pull(tmp_path / "remote", frames=True)
    verify()
    assert before.items() <= snapshot_directory(cache_directory).items()


def test_pull_skips_ancestor_of_corrupt_head(cache_directory, tmp_path):
    write_synthetic_features(remote := tmp_path / "remote")
    head_path = truncate_file(remote / "corpora" / "corpus" / f"{save_scores(remote, 2.0)}.json")
    with pytest.raises(CalmosError, match=head_path.name):
        pull(remote)
    assert not (cache_directory / "corpora").exists()


def test_incomplete_pull_raises_instead_of_serving_old_labels(
    label_table, backbone, cache_directory, tmp_path, monkeypatch
):
    extract(label_table, backbone, cache=(remote := tmp_path / "remote"))
    pull(remote)
    extract(write_corpus(label_table.parent, 14), backbone, cache=remote)
    original_state = snapshot_directory(cache_directory)
    with monkeypatch.context() as patch, pytest.raises(CalmosError, match="100 bytes free"):
        patch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=100))
        pull(remote)
    assert snapshot_directory(cache_directory) == original_state

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Remote, "download_file", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pull(remote)
    with pytest.raises(CalmosError, match="2 of the 14 clips"):
        open_cache().features("corpus", backbone.name)


def test_remote_names_cannot_escape_the_cache(cache_directory, tmp_path):
    write_synthetic_features(source := tmp_path / "source", has_frames=False)
    push(url := f"memory://{uuid.uuid4().hex}", cache=source)
    (revision_path,) = source.glob("corpora/*/*")
    for directory in (
        "corpora/..",
        "corpora/../..",
        "corpora/..\\..",
        "corpora/C:",
        "corpora/a@b",
        "features/..",
        "other",
    ):
        fsspec.filesystem("memory").pipe(f"{url}/{directory}/{revision_path.name}", revision_path.read_bytes())
    pull(url)
    assert snapshot_directory(cache_directory) == snapshot_directory(source)
    assert set(tmp_path.iterdir()) == {cache_directory, source}


def test_pull_ignores_named_pipe(cache_directory, tmp_path):
    write_synthetic_features(remote := tmp_path / "remote")
    os.mkfifo(remote / "corpora" / "corpus" / f"{'0' * 32}.json")
    pull(remote, frames=True)
    assert_arrays_equal(read_cache_contents(), read_cache_contents(remote))


@pytest.mark.parametrize(
    "url",
    [
        "ftp://ann:hunter2@127.0.0.1:{port}/cache",
        "http://ann:hunter2@127.0.0.1:{port}/cache?token=hunter2",
        "unknown://ann:hunter2@127.0.0.1/cache",
        "ann:hunter2@127.0.0.1:cache",
    ],
)
def test_messages_omit_credentials(cache_directory, url):
    write_synthetic_features(cache_directory, clip_count=12)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for command in "push", "pull", "ls":
            result = invoke_cli(command, url.format(port=unused_socket.getsockname()[1]))
            assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
            assert "hunter2" not in result.output


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://key:a/b@c@bucket/cache", "s3://...@bucket/cache"),
        ("sftp://ann:a?b@host/cache", "sftp://..."),
        ("https://token@host/a@b", "https://...@b"),
        ("s3://bucket/team@2027/cache?signed=1", "s3://bucket/team@2027/cache"),
    ],
)
def test_redact_credentials_removes_password_and_retains_path(url, expected):
    assert redact_credentials(url) == expected


def test_pull_from_missing_remote_creates_no_cache(cache_directory, url):
    with pytest.raises(CalmosError, match="There is no cache at"):
        pull(url)
    assert not cache_directory.exists()


def test_files_respect_the_umask(label_table, backbone, cache_directory, tmp_path):
    umask = os.umask(0o002)
    try:
        extract(label_table, backbone)
        push(tmp_path / "remote", frames=True)
        pull(tmp_path / "remote", cache=tmp_path / "local_cache")
    finally:
        os.umask(umask)
    paths = [path for name in ("cache", "remote", "local_cache") for path in (tmp_path / name).rglob("*")]
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths} == {(True, 0o775), (False, 0o664)}


def test_copied_means_merge_and_reading_writes_nothing(label_table, backbone, cache_directory, tmp_path):
    pl.read_csv(label_table).head(6).write_csv(subset_table := label_table.with_name("subset_table.csv"))
    extract(subset_table, backbone, name="subset_table", precision="fp32")
    extract(label_table, backbone, cache=(other_cache := tmp_path / "other-cache"), precision="fp32")
    shutil.copytree(other_cache, cache_directory, ignore=shutil.ignore_patterns("frames"), dirs_exist_ok=True)
    original_state = {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*")}
    merged, expected = (
        open_cache(cache).features("corpus", backbone.name).mean for cache in (cache_directory, other_cache)
    )
    np.testing.assert_allclose(merged, expected, atol=1e-5)
    assert len(read_cache_contents(cache_directory, "subset_table", backbone.name)[1]) == 6
    assert {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*")} == original_state


def test_push_and_pull_have_distinct_help():
    assert "Upload" in invoke_cli("push", "--help").stdout
    assert "Download" in invoke_cli("pull", "--help").stdout


def test_cache_option_rejects_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_synthetic_features(tmp_path / "remote", clip_count=12)
    for arguments in ["ls"], ["verify"], ["rm", "--frames"], ["push", "remote"], ["pull", "remote"]:
        result = invoke_cli(*arguments, "--cache", "memory://ann:hunter2@team/cache")
        assert (result.exit_code, "not a URL" in result.output, "hunter2" in result.output) == (1, True, False)
    assert list(tmp_path.iterdir()) == [tmp_path / "remote"]


def test_push_and_pull_preserve_training_clip_digests(cache_directory, tmp_path, url):
    write_synthetic_features(cache_directory, clip_count=12)
    pull_options = {"cache": tmp_path / "local_cache", "corpus": "corpus", "backbone": "synthetic"}
    push(url)
    pull(url, **pull_options)
    digests = frozenset(open_cache().load_revision("corpus").digests[:5])
    replace(list_feature_sets(cache_directory)[0], name="tuned", training_clip_digests=digests).write_description()
    push(url, corpus="corpus", backbone="synthetic")
    pull(url, **pull_options)
    for name in "synthetic", "tuned":
        assert (
            open_cache(tmp_path / "local_cache").features("corpus", name).feature_set.training_clip_digests == digests
        )
