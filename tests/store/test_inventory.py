import json
import os
import re
import shutil
import uuid

import polars as pl
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from rich.filesize import decimal

from calmos_cache import extract, push
from calmos_cache.store.inventory import list_cache
from tests.store.caches import (
    invoke_cli,
    list_shard_paths,
    measure_directory_size,
    save_revision,
    save_subset_corpus,
    truncate_file,
)
from tests.support import run_command, write_synthetic_features
from tests.targets import add_targets


def test_ls_lists_corpora_and_tiers_without_importing_torch(cache_directory):
    write_synthetic_features(cache_directory)
    list_shard_paths(cache_directory, "frames")[0].unlink()
    result = run_command("ls", "--json", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
    inventory = json.loads(result.stdout)
    assert [(row["name"], row["clips"], row["hours"]) for row in inventory["corpora"]] == [("corpus", 150, 150 / 3600)]
    for tier, covered in zip(inventory["feature_sets"][0]["tiers"], (150, 100), strict=True):
        assert tier["corpora"] == [{"name": "corpus", "covered": covered, "clips": 150, "hours": covered / 3600}]
        assert tier["bytes"] == sum(path.stat().st_size for path in list_shard_paths(cache_directory, tier["tier"]))
    assert inventory["notes"] == []
    output = invoke_cli("ls").stdout
    assert re.search(r"corpus +\w{8} +150 +150 +0.04 +1 to 5 +90/30/30 +given", output)
    assert re.search(r"4 × 16 +fp32 frames \(all, layers 0-3, float16\) +[\d.]+ kB +corpus +100 of 150 +0.03", output)


@pytest.mark.parametrize(
    ("corrupt", "note"),
    [
        (
            lambda cache_directory: list_shard_paths(cache_directory, "means")[0].unlink(),
            "only 100 of the 150 clips of corpus",
        ),
        (
            lambda cache_directory: [path.unlink() for path in list_shard_paths(cache_directory, "means")],
            "corpus has no features",
        ),
        (
            lambda cache_directory: next(cache_directory.glob("corpora/*/*")).unlink(),
            "No corpus here lists 150 cached clips",
        ),
        (
            lambda cache_directory: truncate_file(next(cache_directory.glob("corpora/*/*"))),
            "corrupt or only partly copied",
        ),
    ],
)
def test_ls_reports_incomplete_copy(cache_directory, corrupt, note):
    write_synthetic_features(cache_directory)
    corrupt(cache_directory)
    assert note in invoke_cli("ls").stdout


def test_clips_cached_for_another_corpus_are_not_reported_as_incomplete(label_table, backbone, get_backbone_directory):
    pl.read_csv(label_table).head(6).write_csv(half := label_table.with_name("half.csv"))
    extract(half, backbone, name="half")
    extract(label_table, get_backbone_directory("w2v-bert"))
    assert list_cache()["notes"] == []


def test_sizes_count_shared_clips_for_each_corpus_and_once_in_total(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    save_subset_corpus(cache_directory, "part", 0, 3)  # one of the four clips of each shard
    (cache_directory / "notes.txt").write_bytes(bytes(5000))
    inventory = list_cache()
    whole, part = inventory["corpora"]
    (description_path,) = cache_directory.glob("features/*/*.json")
    assert inventory["bytes"] == measure_directory_size(cache_directory)
    assert inventory["other_bytes"] == 5000 + description_path.stat().st_size
    assert whole["label_bytes"] == measure_directory_size(cache_directory / "corpora/corpus")
    assert whole["bytes"] + part["label_bytes"] + inventory["other_bytes"] == inventory["bytes"]
    mean_bytes = measure_directory_size(description_path.parent / "means")
    assert part["feature_sets"][0]["tiers"]["fp32 means"] == round(mean_bytes / 4)
    assert part["shared_bytes"] == whole["shared_bytes"] == part["bytes"] - part["label_bytes"]
    assert inventory["shared_bytes"] == pytest.approx(part["shared_bytes"], abs=1)
    output = invoke_cli("ls").stdout
    assert output.startswith(f"Total: {decimal(inventory['bytes'])} in {cache_directory}\n")
    assert re.search(rf"part .* given +{decimal(part['bytes'])}", output)
    assert "several corpora share" in output


def test_two_names_of_one_feature_set_count_once(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    expected = list_cache()["corpora"]
    write_synthetic_features(cache_directory, "synthetic-copy", clip_count=12)
    assert list_cache()["corpora"] == expected


def test_empty_cache_has_no_size(cache_directory):
    cache_directory.mkdir()
    assert invoke_cli("ls").stdout.startswith("Total: 0 bytes")


def test_ls_accepts_directory_or_file_url(cache_directory, tmp_path):
    write_synthetic_features(remote := tmp_path / "remote", clip_count=12)
    for url in remote, remote.as_uri():
        assert json.loads(invoke_cli("ls", url, "--json").stdout) == json.loads(json.dumps(list_cache(remote)))
    assert invoke_cli("ls", remote, "--cache", remote).exit_code == 2
    assert "There is no cache at memory://absent" in invoke_cli("ls", "memory://absent").output
    assert not cache_directory.exists()


def test_remote_ls_reads_only_heads_and_indexes(cache_directory, monkeypatch):
    write_synthetic_features(cache_directory, width=1024)
    for mos in 2.0, 3.0:
        save_revision(cache_directory, lambda clips, mos=mos: clips.with_columns(mos=mos))
    push(url := f"memory://{uuid.uuid4().hex}", frames=True)
    read_sizes, read_file = [], MemoryFileSystem.cat_file

    def record_read(*arguments, **options):
        read_sizes.append(len(data := read_file(*arguments, **options)))
        return data

    monkeypatch.setattr(MemoryFileSystem, "cat_file", record_read)
    inventory = list_cache(url)
    assert inventory == list_cache() | {"location": url}
    assert len(read_sizes) == 9  # the description, six shards, the head, and the larger first revision
    assert sum(read_sizes) < inventory["bytes"] / 40


def test_remote_ls_reports_conflicts_and_corrupt_files(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, clip_count=12)
    url = f"memory://{uuid.uuid4().hex}"
    for cache, mos in (shutil.copytree(cache_directory, tmp_path / "other"), 2.0), (cache_directory, 3.0):
        save_revision(cache, lambda clips, mos=mos: clips.with_columns(mos=mos))
        push(url, cache=cache)
    shard_url = f"{url}/{list_shard_paths(cache_directory, 'means')[0].relative_to(cache_directory)}"
    MemoryFileSystem().pipe(shard_url, b"corrupt")
    inventory = list_cache(url)
    assert [entry["name"][:7] for entry in inventory["corpora"]] == ["corpus@"] * 2
    assert inventory["shared_bytes"] == 0
    assert all(text in " ".join(inventory["notes"]) for text in ("conflicting", shard_url, "only 8 of the 12"))


def test_ls_shows_targets(cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    save_subset_corpus(cache_directory, "single", 0, 3)
    assert "Targets" not in invoke_cli("ls").stdout
    add_targets(cache_directory)
    assert [entry["targets"] for entry in list_cache()["corpora"]] == [["SIG", "BAK", "OVRL"], []]
    assert "SIG, BAK, OVRL" in invoke_cli("ls").stdout
