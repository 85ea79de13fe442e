import shutil

import polars as pl
import pytest

from calmos_cache import CalmosError, extract, open_cache, relabel
from tests.support import make_waveform, write_audio, write_corpus


def extract_mfcc(source, **options):
    return extract(source, "mfcc", frames="none", **options)[0]


def read_clips(name="corpus"):
    return open_cache().load_revision(name).clips


def edit_table(table, **columns):
    pl.read_csv(table).with_columns(**columns).write_csv(table)


def test_relabel_creates_revision_and_retains_ancestor(label_table):
    extract_mfcc(label_table)
    first = open_cache().load_revision("corpus")
    edit_table(label_table, mos=6 - pl.col("mos"))
    assert extract_mfcc(label_table, relabel=True).encoded == 0
    second = open_cache().load_revision("corpus")
    assert second.replaces == (first.id,)
    assert second.clips["mos"].to_list() == (6 - first.clips["mos"]).to_list()
    assert read_clips(f"corpus@{first.id[:8]}").equals(first.clips)


def test_conflicting_heads_are_rejected_until_superseded(label_table, cache_directory, tmp_path):
    extract_mfcc(label_table)
    other_cache = shutil.copytree(cache_directory, tmp_path / "other-cache")
    for cache, mos in {other_cache: 2.0, cache_directory: 3.0}.items():
        edit_table(label_table, mos=mos)
        extract_mfcc(label_table, cache=cache, relabel=True)
    local_id = open_cache().load_revision("corpus").id[:8]
    shutil.copytree(other_cache, cache_directory, dirs_exist_ok=True)
    with pytest.raises(CalmosError, match=f"conflicting.*corpus@{local_id}"):
        read_clips()
    with pytest.raises(CalmosError, match="12 clips with other scores"):
        extract_mfcc(label_table, name=f"corpus@{local_id}")
    extract_mfcc(label_table, name=f"corpus@{local_id}", relabel=True)
    assert set(read_clips()["mos"]) == {3.0}


def test_extract_rejects_other_audio_under_cached_name(label_table, tmp_path):
    extract_mfcc(label_table)
    with pytest.raises(CalmosError, match=r"(?s)12 clips with other audio.*another --name"):
        extract_mfcc(write_corpus(tmp_path / "other" / "corpus", seed=1))


@pytest.mark.parametrize("name", ["../up", ".hidden", "a/b", "a\\b"])
def test_corpus_name_cannot_escape_the_cache(label_table, name):
    with pytest.raises(CalmosError, match="Invalid corpus name"):
        extract_mfcc(label_table, name=name)


@pytest.mark.parametrize(("systems", "split_by"), [(4, "clip"), (20, "system")])
def test_generated_split_is_preserved_by_relabel_extension_and_rename(tmp_path, systems, split_by):
    table = write_corpus(tmp_path / "corpus", 40, systems, has_split=False)
    extract_mfcc(table)
    before = read_clips()
    assert before["split"].value_counts().sort("split")["count"].to_list() == [6, 28, 6]
    write_corpus(tmp_path / "corpus", 60, systems, has_split=False)
    (table.parent / "wav").rename(table.parent / "audio")
    edit_table(table, mos=3.0, path=pl.col("path").str.replace("wav/", "audio/"))
    assert extract_mfcc(table, relabel=True).encoded == 20
    assert read_clips()["split"][:40].equals(before["split"])
    assert open_cache().load_revision("corpus").split_by == split_by
    assert (read_clips().n_unique(["system", "split"]) == systems) == (split_by == "system")


def test_split_by_column_persists(tmp_path):
    for count, options in [(20, {"split_by": "Speaker"}), (30, {})]:
        table = write_corpus(tmp_path / "corpus", count, has_split=False)
        edit_table(table, speaker=pl.int_range(pl.len()) % 5)
        extract_mfcc(table, **options)
        assert read_clips()["split"].to_list() == read_clips()["split"][:5].to_list() * (count // 5)
    with pytest.raises(CalmosError, match=r"(?s)clips with other splits.*relabel .* --split-by system"):
        extract_mfcc(table, split_by="system")
    with pytest.raises(CalmosError, match="needs a room column"):
        extract_mfcc(table, split_by="room", name="again")


def test_omitted_columns_are_inherited(label_table):
    edit_table(label_table, mos=pl.col("mos") * 20)
    extract_mfcc(label_table, scale=(0, 100))
    before = read_clips().sort("id")
    pl.read_csv(label_table).select("path", "mos").write_csv(label_table)
    extract_mfcc(label_table)
    assert read_clips().sort("id").equals(before)
    label_table.unlink()
    extract_mfcc(label_table.parent)
    assert read_clips().sort("id").equals(before)
    assert open_cache().load_revision("corpus").scale == (0, 100)


def test_restored_clip_retains_its_split(label_table):
    extract_mfcc(label_table)
    before, rows = read_clips(), pl.read_csv(label_table).drop("split")
    rows.filter(before["split"] != "test").write_csv(label_table)
    assert "4 clips removed" in relabel(label_table, others="drop")
    rows.write_csv(label_table)
    with pytest.raises(CalmosError, match="restores 4 dropped clips"):
        extract_mfcc(label_table)
    extract_mfcc(label_table, relabel=True)
    assert read_clips().equals(before)


def test_changed_audio_inherits_no_score(label_table):
    extract_mfcc(label_table)
    label_table.unlink()
    write_audio(label_table.parent / "wav" / "3.wav", make_waveform(5_000, 99))
    extract_mfcc(label_table.parent, relabel=True)
    assert read_clips().filter(pl.col("mos").is_null())["id"].to_list() == ["wav/3.wav"]


def test_missing_ancestor_creates_no_conflict(label_table, cache_directory):
    ids = []
    for mos in (1.0, 2.0, 3.0):
        edit_table(label_table, mos=mos)
        extract_mfcc(label_table, relabel=True)
        ids.append(open_cache().load_revision("corpus").id)
    (cache_directory / "corpora" / "corpus" / f"{ids[1]}.json").unlink()
    assert set(read_clips()["mos"]) == {3.0}


def test_partial_table_requires_name_and_others(label_table, tmp_path):
    rows = pl.read_csv(label_table)
    pl.concat([rows, rows.with_columns(mos=3.0)]).write_csv(label_table)
    extract_mfcc(label_table)
    before = read_clips()
    (corrections_path := tmp_path / "fix.csv").write_text("path,mos\nwav/7.wav,1.25\nwav/2.wav,5\n")
    with pytest.raises(CalmosError, match=r"It has corpus\. Give its corpus as --name"):
        relabel(corrections_path)
    with pytest.raises(CalmosError, match="only 2 of the 12 clips"):
        relabel(corrections_path, name="corpus")
    with pytest.raises(CalmosError, match="another scale"):
        relabel(corrections_path, name="corpus", others="keep", scale=(0, 10))
    first = open_cache().load_revision("corpus").id
    assert "10 clips removed" in relabel(corrections_path, name="corpus", others="drop")
    assert ": 10 clips added. This restores 10" in relabel(corrections_path, name=f"corpus@{first}", others="keep")
    for row, mos in {7: 1.25, 2: 5.0}.items():
        before[row, "mos"], before[row, "variance"], before[row, "ratings"] = mos, None, None
    assert read_clips().equals(before)


def test_stale_table_reverts_correction_only_with_relabel(label_table, tmp_path):
    extract_mfcc(label_table)
    (corrections_path := tmp_path / "fix.csv").write_text("path,mos\nwav/0.wav,1.25\n")
    relabel(corrections_path, name="corpus", others="keep")
    corrected = open_cache().load_revision("corpus").id[:8]
    with pytest.raises(CalmosError, match=rf"corpus@{corrected}: .*reverts corrections to 1 clip \(wav/0.wav\)"):
        extract_mfcc(write_corpus(label_table.parent, 14))
    assert extract_mfcc(label_table, name="other").encoded == 2
    assert read_clips()["mos"][0] == 1.25
    extract_mfcc(label_table, relabel=True)
    assert (len(read_clips()), read_clips()["mos"][0]) == (14, 4.5)


@pytest.mark.parametrize(("column", "value"), [("system", "s1"), ("split", "test")])
def test_stale_table_does_not_revert_system_or_split(label_table, tmp_path, column, value):
    extract_mfcc(label_table)
    (corrections_path := tmp_path / "fix.csv").write_text(f"path,mos,{column}\nwav/0.wav,4.5,{value}\n")
    relabel(corrections_path, name="corpus", others="keep")
    with pytest.raises(CalmosError, match=f"wav/0.wav: {column} {value} -> "):
        extract_mfcc(label_table)


def test_relabel_applies_more_ratings_and_new_splits(label_table):
    rows = pl.read_csv(label_table)
    for shift, scores in {0: (3, 3), 4: (3, 3, 4), 11: (3, 3, 4, 2)}.items():
        splits = rows["split"].gather([(clip + shift) % 12 for clip in range(12)])
        pl.concat(rows.with_columns(splits, mos=score) for score in scores).write_csv(label_table)
        extract_mfcc(label_table, relabel=True)
    assert read_clips().select("mos", "ratings").unique().rows() == [(3, 4)]
    assert read_clips()["split"].equals(splits)


def test_repeating_generated_split_does_not_make_it_given(tmp_path):
    extract_mfcc(write_corpus(tmp_path / "corpus", has_split=False))
    before = read_clips()["split"]
    (corrections_path := tmp_path / "fix.csv").write_text(f"path,mos,split\nwav/0.wav,1.25,{before[0]}\n")
    relabel(corrections_path, name="corpus", others="keep")
    assert (open_cache().load_revision("corpus").split_by, read_clips()["mos"][0]) == ("clip", 1.25)
    assert read_clips()["split"].equals(before)


def test_relabel_needs_no_audio_and_summarizes_changes(label_table):
    extract_mfcc(label_table)
    shutil.rmtree(label_table.parent / "wav")
    assert "already has these labels" in relabel(label_table)
    edit_table(label_table, path=pl.col("path").str.extract(r"(\d+)"), mos=pl.col("mos").replace({4.5: 5.0}))
    assert relabel(label_table).endswith(": 3 clips with other scores.")
    assert read_clips().select("id", "mos").row(0) == ("wav/0.wav", 5)
    edit_table(label_table, path=pl.col("path").replace({3: 99}))
    with pytest.raises(CalmosError, match=r"1 clip with no single match.*: 99"):
        relabel(label_table)
