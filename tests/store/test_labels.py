"""Only relabel changes a label, a failed command commits nothing, and arguments resolve identically."""

import os
import shlex
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache import CalmosError, evaluate, extract, finetune, open_cache, probe, relabel
from calmos_cache.cli import main
from calmos_cache.corpora.reader import TableOptions
from calmos_cache.extraction import run as extraction_run
from calmos_cache.store import revisions
from calmos_cache.store.labels import resolve_corpus
from calmos_cache.store.revisions import History
from calmos_cache.studies.study import Study
from tests.support import make_waveform, snapshot_directory, write_audio, write_corpus, write_synthetic_features


def extract_mfcc(source, **options):
    return extract(source, "mfcc", frames="none", **options)[0]


def get_revision(name="corpus"):
    return open_cache().load_revision(name)


def edit_table(table, **columns):
    pl.read_csv(table).with_columns(**columns).write_csv(table)


def write_correction(directory, clip, mos):
    path = directory / "correction.csv"
    path.write_text(f"path,mos\nwav/{clip}.wav,{mos}\n")
    return path


def replace_first_value(column, value):
    return pl.when(pl.int_range(pl.len()) == 0).then(pl.lit(value)).otherwise(column).alias(column)


@pytest.fixture
def cached_table(label_table):
    edit_table(label_table, language=pl.lit("en"), kind=pl.lit("speech"), corpus=pl.lit("main"))
    extract_mfcc(label_table)
    return label_table


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("mos", 2.25),
        ("system", "s9"),
        ("split", "test"),
        ("language", "fr"),
        ("language", None),
        ("kind", "singing"),
        ("corpus", "extra"),
    ],
)
def test_extract_rejects_changed_label_before_encoding(cached_table, cache_directory, column, value):
    rows = pl.read_csv(cached_table).with_columns(replace_first_value(column, value))
    write_audio(cached_table.parent / "wav/new.wav", make_waveform(5_000, 99))
    pl.concat([rows, rows.tail(1).with_columns(path=pl.lit("wav/new.wav"))]).write_csv(cached_table)
    files_before = snapshot_directory(cache_directory)
    with pytest.raises(CalmosError, match=rf"wav/0.wav: {column} \S+ -> {value or 'null'}"):
        extract_mfcc(cached_table)
    assert snapshot_directory(cache_directory) == files_before


@pytest.mark.parametrize("change", ["score", "subset", "audio", "scale", "addition"])
def test_suggested_command_applies_the_table(cached_table, change):
    rows, options = pl.read_csv(cached_table), {"scale": (0, 10)} if change == "scale" else {}
    if change == "audio":
        write_audio(cached_table.parent / "wav/3.wav", make_waveform(5_000, 99))
    elif change == "addition":
        rows = pl.read_csv(write_corpus(cached_table.parent, 14))[1:]
    elif change == "subset":
        rows = rows[:5]
    elif change == "score":
        rows = rows.with_columns(mos=6 - pl.col("mos"))
    rows.write_csv(cached_table)
    with pytest.raises(CalmosError, match="conflicts") as error:
        extract_mfcc(cached_table, **options)
    _, *arguments = shlex.split(str(error.value).splitlines()[-1])
    assert arguments[0] == ("extract" if change in ("audio", "addition") else "relabel")
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    assert get_revision().clips["id", "mos"].rows() == rows["path", "mos"].rows()
    assert extract_mfcc(cached_table, **options).encoded == 0


def test_extension_fills_nulls_and_renames_clips(label_table):
    rows = pl.read_csv(label_table)
    label_table.unlink()
    extract_mfcc(label_table.parent)
    (label_table.parent / "wav").rename(label_table.parent / "audio")
    rows = rows.with_columns(pl.col("path").str.replace("wav/", "audio/"), mos=pl.col("mos") * 20)
    rows.write_csv(label_table)
    extract_mfcc(label_table, scale=(0, 100))
    assert sorted(get_revision().clips["id", "mos", "system", "split"].rows()) == sorted(rows.rows())


def test_reordered_rows_and_means_of_cached_ratings_create_no_revision(label_table):
    rows = pl.read_csv(label_table)
    pl.concat([rows.with_columns(mos=pl.col("mos") + offset) for offset in (-0.5, 0.5)]).write_csv(label_table)
    extract_mfcc(label_table)
    revision_id = get_revision().id
    rows.reverse().write_csv(label_table)
    extract_mfcc(label_table)
    assert get_revision().id == revision_id


def test_duplicate_audio_keeps_one_label_per_clip(label_table):
    shutil.copy(label_table.parent / "wav/0.wav", label_table.parent / "wav/1.wav")
    extract_mfcc(label_table)
    pl.read_csv(label_table)[1:].write_csv(label_table)
    with pytest.raises(CalmosError, match=r"wav/0\.wav: removed"):
        extract_mfcc(label_table)


def test_clips_are_removed_only_with_others_drop(cached_table):
    pl.read_csv(cached_table)[1:].write_csv(cached_table)
    with pytest.raises(CalmosError, match="only 11 of the 12 clips"):
        relabel(cached_table)
    for options in ({"relabel": True}, {"others": "drop"}):
        with pytest.raises(CalmosError, match="only 11 of the 12 clips"):
            extract_mfcc(cached_table, **options)
    extract_mfcc(cached_table, relabel=True, others="drop")
    assert len(get_revision().clips) == 11


def test_others_keep_adds_a_table_of_new_clips(cached_table):
    clips_before = get_revision().clips
    pl.read_csv(write_corpus(cached_table.parent, 14))[12:].write_csv(cached_table)
    assert extract_mfcc(cached_table, others="keep").encoded == 2
    assert get_revision().clips[:12].equals(clips_before)
    assert len(open_cache().features("corpus", "mfcc").ids) == 14


def test_dropped_clip_is_recognized_without_its_revision(cached_table, cache_directory):
    first_id, rows = get_revision().id, pl.read_csv(cached_table)
    rows[1:].write_csv(cached_table)
    relabel(cached_table, others="drop")
    (cache_directory / "corpora/corpus" / f"{first_id}.json").unlink()
    rows.write_csv(cached_table)
    with pytest.raises(CalmosError, match=r"restores 1 dropped clip \(wav/0.wav\)"):
        extract_mfcc(cached_table)


def test_stale_table_does_not_refill_a_cleared_label(cached_table):
    rows = pl.read_csv(cached_table)
    rows.with_columns(replace_first_value("language", None)).write_csv(cached_table)
    relabel(cached_table)
    rows.write_csv(cached_table)
    with pytest.raises(CalmosError, match="reverts corrections to 1 clip"):
        extract_mfcc(cached_table)


def test_relabel_of_old_revision_counts_changes_against_current_labels(cached_table, tmp_path):
    old_reference = get_revision().reference
    for clip in range(3):
        relabel(write_correction(tmp_path, clip, 1.25), name="corpus", others="keep")
    current_reference = get_revision().reference
    summary = relabel(write_correction(tmp_path, 7, 1.25), name=old_reference, others="keep")
    assert f"replaces {current_reference}: 4 clips with other scores. This reverts corrections to 3 clips" in summary


def test_relabel_of_old_revision_removes_no_later_clip(cached_table, tmp_path):
    old_reference = get_revision().reference
    extract_mfcc(write_corpus(cached_table.parent, 14))
    expected = get_revision().clips.with_columns(replace_first_value("mos", 1.25))
    relabel(write_correction(tmp_path, 0, 1.25), name=old_reference, others="keep")
    assert get_revision().clips.equals(expected)


@pytest.mark.parametrize("split_by", ["clip", "system"])
def test_default_clip_split_is_not_extended_to_twenty_systems(tmp_path, split_by):
    table = write_corpus(tmp_path / "corpus", 40, system_count=20, has_split=False)
    rows = pl.read_csv(table)
    rows.filter(pl.col("system").is_in(["s0", "s1", "s2", "s3"])).write_csv(table)
    extract_mfcc(table)
    rows.write_csv(table)
    with pytest.raises(CalmosError, match=r"20 systems.*--split-by system"):
        extract_mfcc(table)
    extract_mfcc(table, split_by=split_by, relabel=split_by == "system")
    revision = get_revision()
    assert revision.split_by == split_by
    assert (revision.clips.n_unique(["system", "split"]) == 20) == (split_by == "system")
    assert revision.clips["group"].equals(revision.clips["digest"]) == (split_by == "clip")


@pytest.mark.parametrize("command", [extract_mfcc, relabel])
def test_group_column_is_filled_in_a_revision_that_lacks_it(tmp_path, cache_directory, command):
    table = write_corpus(tmp_path / "corpus", 20, has_split=False)
    edit_table(table, speaker=pl.int_range(pl.len()) % 5)
    extract_mfcc(table, split_by="speaker", cache=tmp_path / "other")
    revision = open_cache(tmp_path / "other").load_revision("corpus")
    assert revision.clips["group"].to_list() == list("01234") * 4
    History(cache_directory, "corpus").save(
        replace(revision, clips=revision.clips.with_columns(group=pl.lit(None, pl.String)))
    )
    assert b"group" not in next(cache_directory.glob("corpora/corpus/*")).read_bytes()
    command(table)
    assert get_revision().clips.equals(revision.clips)


def test_failed_extract_commits_no_revision(cached_table):
    revision_id = get_revision().id
    write_corpus(cached_table.parent, 14)
    (cached_table.parent / "wav/2.wav").write_text("not audio")
    with pytest.raises(CalmosError, match=r"(?s)no labels were committed.*wav/2.wav"):
        extract_mfcc(cached_table)
    with pytest.raises(CalmosError, match=r"wav/2.wav: digest \w+ -> null"):
        extract_mfcc(cached_table, skip_missing=True)
    assert get_revision().id == revision_id
    assert extract_mfcc(cached_table, skip_missing=True, relabel=True).encoded == 0
    assert len(open_cache().features("corpus", "mfcc").ids) == 13


def test_failed_finetune_commits_no_revision(cached_table, backbone, tmp_path, monkeypatch):
    def fail_training(study, plan, workers):
        raise CalmosError("Training failed.")

    monkeypatch.setattr(Study, "run_plan", fail_training)
    revision_id = get_revision().id
    with pytest.raises(CalmosError, match="Training failed"):
        finetune(write_corpus(cached_table.parent, 14), backbone, out=tmp_path / "out")
    assert get_revision().id == revision_id


def test_finetune_rejects_mixed_scales(label_table, backbone, tmp_path):
    other_table = write_corpus(tmp_path / "mushra", seed=1)
    edit_table(other_table, mos=pl.col("mos") * 20)
    with pytest.raises(CalmosError, match="lie within 1 to 5"):
        finetune([label_table, other_table], backbone, scale=(0, 100), out=tmp_path / "out")


def test_relabel_during_extract_stays_current(cached_table, tmp_path, monkeypatch):
    run_plan = extraction_run.run_plan

    def relabel_and_encode(plan, workers):
        relabel(write_correction(tmp_path, 0, 1.25), name="corpus", others="keep")
        return run_plan(plan, workers)

    monkeypatch.setattr(extraction_run, "run_plan", relabel_and_encode)
    with pytest.raises(CalmosError, match="Another command updated"):
        extract_mfcc(write_corpus(cached_table.parent, 14))
    assert get_revision().clips["mos"][0] == 1.25


def test_unreadable_head_is_never_superseded(cached_table, tmp_path, monkeypatch):
    relabel(write_correction(tmp_path, 0, 1.25), name="corpus", others="keep")
    head_id, read_bytes = get_revision().id, Path.read_bytes

    def deny_head(path):
        if path.stem == head_id:
            raise PermissionError(13, "Permission denied", str(path))
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", deny_head)
        with pytest.raises(CalmosError, match=f"(?i)(?=.*permission).*{head_id}"):
            extract_mfcc(cached_table, relabel=True)
    assert get_revision().id == head_id


def test_cached_name_takes_precedence_and_warns_of_an_edited_table(cached_table, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    assert resolve_corpus("corpus", open_cache(), TableOptions()).revision.id == get_revision().id
    assert not caplog.messages
    edit_table(cached_table, mos=2.0, other=3.0)
    assert resolve_corpus("corpus", open_cache(), TableOptions()).revision.id == get_revision().id
    assert "the table in the directory corpus/ differs: 12 clips with other scores" in caplog.text
    assert set(resolve_corpus("corpus/", open_cache(), TableOptions()).revision.clips["mos"]) == {2.0}
    with pytest.raises(CalmosError, match="--column applies only to a table"):
        resolve_corpus("corpus", open_cache(), TableOptions(columns={"mos": "other"}))


@pytest.mark.parametrize("argument", ["corpus", "corpus/", "corpus/labels.csv"])
def test_evaluate_uses_the_cached_split(tmp_path, monkeypatch, argument):
    monkeypatch.chdir(tmp_path)
    table = write_corpus(tmp_path / "corpus", 40, has_split=False)
    extract_mfcc(table)
    pl.read_csv(table).select("path", prediction="mos").write_csv("predictions.csv")
    results = evaluate("predictions.csv", argument).filter(level="utterance")
    assert dict(results["split", "n"].rows()) == {"train": 28, "val": 6, "test": 6}


def test_table_beside_other_audio_is_not_joined_to_the_cache(tmp_path):
    extract_mfcc(write_corpus(tmp_path / "corpus", has_split=False))
    other_table = write_corpus(tmp_path / "other/corpus", seed=1, has_split=False)
    with pytest.raises(CalmosError, match=r"audio beside .* differs .* for 12 clips"):
        probe(other_table, out=tmp_path / "out", method="ridge")
    with pytest.raises(CalmosError, match=r"audio beside .* differs .* for 12 clips"):
        relabel(other_table)
    clips = resolve_corpus(other_table, open_cache(), TableOptions(), allow_uncached=True).revision.clips
    assert (clips["mos"].count(), clips["split"].count()) == (12, 0)


def test_segments_of_one_file_are_relabeled_separately(tmp_path):
    write_audio(tmp_path / "corpus/long.wav", make_waveform(48_000))
    table = tmp_path / "corpus/labels.csv"
    table.write_text("path,start,end,mos\nlong.wav,0,1,2\nlong.wav,1,2,3\nlong.wav,2,3,4\n")
    assert extract_mfcc(table).encoded == 3
    table.write_text("path,start,end,mos\nlong.wav,1,2,5\n")
    assert relabel(table, others="keep").endswith(": 1 clip with other scores.")
    assert get_revision().clips["mos"].to_list() == [2, 5, 4]


def test_generated_split_keeps_the_segments_of_a_file_together(tmp_path):
    table = write_corpus(tmp_path / "corpus", has_split=False)
    rows = pl.read_csv(table)
    pl.concat(rows.with_columns(start=start, end=start + 0.15) for start in (0.0, 0.05, 0.1)).write_csv(table)
    extract_mfcc(table)
    clips = get_revision().clips.with_columns(file=pl.col("id").str.split("#").list.first())
    assert (len(clips), clips["split"].n_unique(), clips.n_unique(["file", "split"])) == (36, 3, 12)


def test_relabel_bounds_the_revisions_in_memory(cache_directory, tmp_path, monkeypatch):
    write_synthetic_features(cache_directory, has_frames=False)
    history = History(cache_directory, "corpus")
    revision = history.get_current()
    for index in range(30):
        clips = revision.clips.with_columns(replace_first_value("mos", 2 + index / 100))
        revision = replace(revision, clips=clips, replaces=(*revision.replaces, revision.id))
        history.save(revision)
    for age, revision_id in enumerate(
        [*revision.replaces, revision.id]
    ):  # the head has the oldest mtime, as after pull
        os.utime(history.directory / f"{revision_id}.json", (1e9 - age, 1e9 - age))
    parse_revision, live_revisions, live_counts = revisions.parse_revision, weakref.WeakSet(), []

    def parse_and_count(path, data):
        revision = parse_revision(path, data)
        live_revisions.add(revision)
        live_counts.append(len(live_revisions))
        return revision

    monkeypatch.setattr(revisions, "parse_revision", parse_and_count)
    assert "reverts" in relabel(write_correction(tmp_path, 0, 2), name="corpus", others="keep")
    assert len(live_counts) > 30
    assert max(live_counts) <= 5
