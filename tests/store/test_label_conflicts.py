"""Conflicting and earlier revisions, --name, and outputs that must survive a command."""

import os
import shlex
from dataclasses import replace

import polars as pl
import pytest

from calmos_cache import CalmosError, evaluate, open_cache, probe, pull, push, relabel
from calmos_cache.common.files import write_atomically
from calmos_cache.common.outputs import open_output_file
from calmos_cache.corpora.reader import TableOptions
from calmos_cache.store.feature_sets import list_feature_sets
from calmos_cache.store.labels import resolve_corpus
from tests.store.caches import invoke_cli, truncate_file
from tests.store.test_labels import edit_table, extract_mfcc, get_revision, write_correction
from tests.support import write_corpus, write_synthetic_features


@pytest.fixture
def corpus_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = write_corpus(tmp_path / "corpus", clip_count=20)
    extract_mfcc(table)
    return table


def test_others_keep_merges_an_extension_with_a_conflicting_removal(corpus_table, tmp_path):
    push("team")
    pl.read_csv(corpus_table).head(18).write_csv("subset.csv")
    relabel("subset.csv", name="corpus", others="drop")
    selected_reference = get_revision().reference
    extract_mfcc(write_corpus(corpus_table.parent, clip_count=24), cache="team")
    pull("team")
    relabel(write_correction(tmp_path, 0, 2), name=selected_reference, others="keep")
    assert get_revision().clips["id"].to_list() == [f"wav/{index}.wav" for index in [*range(18), *range(20, 24)]]


def test_the_printed_command_is_on_its_own_line_and_works(corpus_table):
    edit_table(corpus_table, mos=pl.col("mos") - 0.25)
    output = invoke_cli("extract", corpus_table, "--backbone", "mfcc").output
    assert "\\n" not in output
    assert invoke_cli(*shlex.split(output.splitlines()[-1])[1:]).exit_code == 0
    assert get_revision().clips["mos"][0] == 4.25


def test_name_is_never_ignored(corpus_table):
    edit_table(corpus_table, mos=pl.col("mos") - 0.25)
    extract_mfcc("corpus", name="trial")
    assert resolve_corpus("corpus", open_cache(), TableOptions(name="trial")).revision.id == get_revision("trial").id
    with pytest.raises(CalmosError, match="--name applies only to a table"):
        resolve_corpus("trial", open_cache(), TableOptions(name="corpus"))


def test_evaluate_takes_the_split_of_the_named_corpus(corpus_table):
    clips = pl.read_csv(corpus_table)
    clips.select("path", "mos").write_csv("scores.csv")
    clips.select("path", prediction="mos").write_csv("predictions.csv")
    results = evaluate("predictions.csv", "scores.csv", name="corpus").filter(level="utterance")
    assert dict(results["split", "n"].iter_rows()) == {"train": 12, "val": 4, "test": 4}
    with pytest.raises(CalmosError, match="no corpus"):
        evaluate("predictions.csv", "scores.csv", name="misspelled")


@pytest.mark.parametrize("direction", ["push", "pull"])
def test_features_are_not_copied_without_their_training_clips(tmp_path, direction):
    source, target = tmp_path / "source", tmp_path / "target"
    write_synthetic_features(source, has_frames=False)
    tuned = replace(list_feature_sets(source)[0], training_clip_digests=frozenset([f"{0:032x}"]))
    tuned.write_description()
    truncate_file(tuned.description_path)
    write_synthetic_features(source, backbone="other", has_frames=False, seed=1)
    transfer, url, cache = (push, target, source) if direction == "push" else (pull, source, target)
    with pytest.raises(CalmosError, match=tuned.description_path.name):
        transfer(url, cache=cache)
    assert [entry.name for entry in list_feature_sets(target)] == ["other"]


def test_predict_does_not_replace_the_label_table_of_a_directory(corpus_table, tmp_path):
    probe("corpus", method="ridge", out="results")
    model, expected = next((tmp_path / "results" / "models").iterdir()), corpus_table.read_bytes()
    assert "one of the inputs" in invoke_cli("predict", model, "corpus", "--out", corpus_table).output
    assert corpus_table.read_bytes() == expected


def write_output(path, text):
    with open_output_file(path, "predict") as output_path, write_atomically(output_path) as temporary_path:
        temporary_path.write_text(text)


def test_output_through_a_link_replaces_its_target(tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "target.csv")
    write_output(tmp_path / "link.csv", "scores")
    assert (tmp_path / "link.csv").is_symlink()
    assert (tmp_path / "target.csv").read_text() == "scores"


def test_output_to_a_pipe_is_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_output(pipe, "scores")
        assert reader.read() == "scores"
    assert pipe.is_fifo()
