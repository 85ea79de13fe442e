import errno
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from calmos_cache import CalmosError, extract, open_cache, pull
from calmos_cache.store import shards as shards_module
from calmos_cache.store.files import quarantine_shard
from calmos_cache.store.inventory import list_cache
from calmos_cache.store.removal import plan_removal
from tests.store.caches import (
    assert_arrays_equal,
    deny_listing,
    invoke_cli,
    list_shard_paths,
    measure_directory_size,
    read_cache_contents,
    truncate_file,
)
from tests.support import snapshot_directory, write_corpus, write_synthetic_features


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_rm_frames_retains_other_frames_bit_for_bit(label_table, backbone, cache_directory, tmp_path, dtype):
    extract([label_table, write_corpus(tmp_path / "other", seed=1)], backbone, frame_dtype=dtype)
    features, other = (open_cache().features(name, backbone.name) for name in ("corpus", "other"))
    expected, initial_bytes = list(map(other.frames, other.ids)), measure_directory_size(cache_directory)
    assert (
        plan_removal(corpus="corpus", frames=True).carry_out()
        == initial_bytes - measure_directory_size(cache_directory)
        > 0
    )
    with pytest.raises(CalmosError, match="lacks frames"):
        open_cache().features("corpus", backbone.name).create_frame_reader()
    with pytest.raises(CalmosError, match=r"\.h5 was removed while it was in use"):
        other.frames(other.ids[0])
    other = open_cache().features("other", backbone.name)
    assert all(map(np.array_equal, map(other.frames, other.ids), expected))
    assert len(features.mean) == 12


@pytest.fixture(scope="module")
def template_cache(get_backbone_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("overlapping")
    table = write_corpus(directory / "corpus")
    pl.read_csv(table).head(6).write_csv(half := table.with_name("half.csv"))
    for source, name in (table, "corpus"), (half, "half"):
        extract(
            source, map(get_backbone_directory, ["wav2vec2-stable", "w2v-bert"]), name=name, cache=directory / "cache"
        )
    return directory / "cache"


@pytest.fixture
def overlapping_corpora(template_cache, cache_directory):
    """The corpus `half` has six of the clips of `corpus`. Both have features from two backbones."""
    shutil.copytree(template_cache, cache_directory)


def count_covered_clips():
    """The clips of each corpus with means and with frames, from w2v-bert and then from wav2vec2-stable."""
    tiers = [tier for entry in list_cache()["feature_sets"] for tier in entry["tiers"]]
    return [[row["covered"] for row in tier["corpora"]] for tier in tiers]


@pytest.mark.parametrize(
    ("options", "expected_counts"),
    [
        ({"corpus": "corpus"}, [[6]] * 4),
        ({"corpus": "half"}, [[12]] * 4),
        ({"corpus": "corpus,half"}, []),
        ({"backbone": "w2v-bert"}, [[12, 6]] * 2),
        ({"frames": True}, [[12, 6]] * 2),
        ({"backbone": "w2v-bert", "frames": True}, [[12, 6]] * 3),
        ({"corpus": "corpus", "frames": True}, [[12, 6], [6, 6]] * 2),
        ({"corpus": "corpus", "backbone": "w2v-bert"}, [[6, 6]] * 2 + [[12, 6]] * 2),
    ],
)
def test_each_option_narrows_the_removal(overlapping_corpora, cache_directory, options, expected_counts):
    initial_bytes, removal = measure_directory_size(cache_directory), plan_removal(**options)
    assert measure_directory_size(cache_directory) == initial_bytes
    assert (
        removal.carry_out()
        == initial_bytes - measure_directory_size(cache_directory)
        == pytest.approx(removal.byte_count, abs=20_000)
    )
    assert count_covered_clips() == expected_counts


def test_rm_prompts_and_retains_shared_clips(overlapping_corpora, cache_directory):
    initial_snapshot, expected = (
        snapshot_directory(cache_directory),
        read_cache_contents(cache_directory, "half", "w2v-bert"),
    )
    for answer in "n\n", "":
        result = invoke_cli("rm", "--corpus", "corpus", answer=answer)
        assert (result.exit_code, snapshot_directory(cache_directory)) == (1, initial_snapshot)
        assert "Keep 6 clips that half uses" in result.stdout
        assert "This frees about" in result.stdout
    assert "Freed" in invoke_cli("rm", "--corpus", "corpus", answer="y\n").stdout
    assert_arrays_equal(read_cache_contents(cache_directory, "half", "w2v-bert"), expected)


def test_rm_rejects_corrupt_revision_of_another_corpus(overlapping_corpora, cache_directory):
    revision_path = truncate_file(next(cache_directory.glob("corpora/half/*")))
    with pytest.raises(CalmosError, match=revision_path.name):
        plan_removal(corpus="corpus")
    plan_removal(corpus="half").carry_out()
    assert not revision_path.parent.exists()


@pytest.mark.parametrize(
    "options",
    [[], ["--corpus", "", "--frames"], ["--backbone", "", "--frames"], ["--corpus", ".."], ["--backbone", "x"]],
)
def test_rm_rejects_missing_or_unknown_name(cache_directory, options):
    write_synthetic_features(cache_directory, clip_count=12)
    initial_snapshot = snapshot_directory(cache_directory)
    assert invoke_cli("rm", "--yes", *options).exit_code == 1
    assert snapshot_directory(cache_directory) == initial_snapshot


def test_rm_and_pull_reject_symlinked_directory(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, clip_count=12)
    write_synthetic_features(tmp_path / "remote", clip_count=15)
    directory = list_shard_paths(cache_directory, "frames")[0].parent
    directory.symlink_to(outside := directory.rename(tmp_path / "outside"))
    initial_snapshot = snapshot_directory(outside)
    for modify_cache in plan_removal(frames=True).carry_out, lambda: pull(tmp_path / "remote", frames=True):
        with pytest.raises(CalmosError, match="is a link"):
            modify_cache()
    assert snapshot_directory(outside) == initial_snapshot


def test_rm_aborts_if_corpus_is_added_after_planning(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    removal = plan_removal(corpus="corpus")
    shutil.copytree(cache_directory / "corpora" / "corpus", cache_directory / "corpora" / "second")
    initial_snapshot = snapshot_directory(cache_directory)
    with pytest.raises(CalmosError, match="changed"):
        removal.carry_out()
    assert snapshot_directory(cache_directory) == initial_snapshot


def test_rm_rejects_unreadable_or_partly_copied_corpus(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    (revision_path,) = shutil.copytree(
        cache_directory / "corpora" / "corpus", cache_directory / "corpora" / "second"
    ).iterdir()
    with deny_listing(revision_path.parent), pytest.raises(CalmosError, match="second cannot be read"):
        plan_removal(corpus="corpus")
    revision_path.rename(revision_path.with_name(f".{revision_path.name}.Xy12Zq"))
    with pytest.raises(CalmosError, match=revision_path.name):
        plan_removal(corpus="corpus")


def test_rm_of_symlinked_corpus_retains_its_target(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    initial_snapshot = snapshot_directory(cache_directory)
    (cache_directory / "corpora" / "alias").symlink_to("corpus")
    assert "alias is a link" in invoke_cli("rm", "--corpus", "alias", "--yes").output
    assert snapshot_directory(cache_directory) == initial_snapshot


def test_rm_removes_quarantined_shards(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    quarantine_shard(list_shard_paths(cache_directory, "frames")[0])
    plan_removal(frames=True).carry_out()
    assert not list(cache_directory.glob("features/*/frames/*"))


def test_rm_on_full_disk_frees_what_fits_and_reports_required_space(cache_directory, monkeypatch):
    write_synthetic_features(cache_directory, width=64)
    revision = open_cache().load_revision("corpus")
    # Of the three shards in each tier, `other` uses one clip of the first and all but one of the second.
    shared_clips = revision.clips[[0, *range(4, 150, 3)]]
    open_cache().load_history("other").save(replace(revision, name="other", clips=shared_clips))
    expected = read_cache_contents(cache_directory, "other")
    write_at_offset = shards_module.write_at_offset

    def write_within_capacity(path, offset, arrays):
        if measure_directory_size(cache_directory) > capacity_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_at_offset(path, offset, arrays)

    monkeypatch.setattr(shards_module, "write_at_offset", write_within_capacity)
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda path: SimpleNamespace(free=max(capacity_bytes - measure_directory_size(cache_directory), 0)),
    )
    # Without the third shards there is nothing to unlink, and only small rewrites fit.
    for tier in "means", "frames":
        next(
            path for path in list_shard_paths(cache_directory, tier) if f"{2:032x}" in shards_module.Shard(path).clips
        ).unlink()
    initial_bytes = measure_directory_size(cache_directory)
    capacity_bytes = initial_bytes
    with pytest.raises(CalmosError, match=r"Freed 0 bytes.* needs about ([\d.]+) kB more to rewrite 4 shards") as error:
        plan_removal(corpus="corpus").carry_out()
    assert_arrays_equal(read_cache_contents(cache_directory, "other"), expected)

    capacity_bytes += 1000 * float(re.search(r"about ([\d.]+) kB", str(error.value))[1])
    assert (
        capacity_bytes - initial_bytes
        < max(path.stat().st_size for path in list_shard_paths(cache_directory, "frames")) / 5
    )
    assert plan_removal(corpus="corpus").carry_out() == initial_bytes - measure_directory_size(cache_directory)
    assert_arrays_equal(read_cache_contents(cache_directory, "other"), expected)
