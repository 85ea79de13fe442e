import json

import polars as pl
import pytest

from calmos_cache import CalmosError, extract, open_cache, pull, push, relabel, verify
from calmos_cache.corpora.reader import TableOptions
from calmos_cache.store.labels import resolve_corpus
from tests.support import make_waveform, write_audio, write_corpus, write_synthetic_features
from tests.targets import add_targets

TARGETS = ("SIG", "BAK", "OVRL")


@pytest.fixture
def wide_table(tmp_path):
    """A table without a split. Clip 1 lacks OVRL, clip 2 lacks BAK, and clip 3 has no score."""
    path = write_corpus(tmp_path / "corpus", has_split=False)
    row, mos = pl.int_range(pl.len()), pl.col("mos")
    scores = {"SIG": (mos + 0.25, [3]), "BAK": (6 - mos, [2, 3]), "OVRL": (mos, [1, 3])}
    columns = {name: pl.when(~row.is_in(missing)).then(values) for name, (values, missing) in scores.items()}
    pl.read_csv(path).with_columns(**columns).drop("mos").write_csv(path)
    return path


def extract_revision(path, **options):
    extract(path, "mfcc", frames="none", **options)
    return get_revision(options.get("name", "corpus").partition("@")[0])


def get_revision(name="corpus"):
    return open_cache().load_revision(name)


def get_scores(revision):
    return {target: revision.select_target(target).clips["mos"].to_list() for target in revision.targets}


def read_scores(path):
    return pl.read_csv(path).select(TARGETS).to_dict(as_series=False)


def test_views_of_a_stored_revision(cache_directory):
    write_synthetic_features(cache_directory, has_frames=False)
    single = open_cache().load_revision("corpus")
    saved = add_targets(cache_directory)
    revision = open_cache().load_revision("corpus")
    assert (revision.id, revision.targets, revision.target) == (saved.id, ("SIG", "BAK", "OVRL"), None)
    assert [json.loads(entry.serialize_document())["format"] for entry in (single, revision)] == [1, 2]
    assert revision.select_target("OVRL").labels_digest == single.labels_digest != revision.labels_digest
    view = revision.select_target("bak")
    assert (view.reference, view.targets, view.target) == (revision.reference, (), "BAK")
    assert view.clips.drop("mos").equals(single.clips.drop("mos"))
    assert view.clips["mos"][2:4].to_list() == [6 - single.clips["mos"][2], None]
    with pytest.raises(CalmosError, match=r"no target 'NOI'. Choose from SIG, BAK, OVRL"):
        revision.select_target("NOI")


def test_extract_stores_every_target_with_one_split(wide_table, tmp_path):
    revision = extract_revision(wide_table, target="SIG,BAK,OVRL")
    assert get_scores(revision) == read_scores(wide_table)
    assert revision.clips["split"].is_null().arg_true().to_list() == [3]
    for options in ({}, {"target": ["ovrl", "sig"]}, {"target": "BAK"}, {"column": {"mos": "SIG"}}):
        assert extract_revision(wide_table, **options).id == revision.id
    assert resolve_corpus(wide_table, open_cache(), TableOptions()).revision.id == revision.id
    assert resolve_corpus(wide_table, open_cache(), TableOptions(columns={"mos": "SIG"})).revision.target == "SIG"
    push(str(tmp_path / "remote"))
    pull(str(tmp_path / "remote"), cache=tmp_path / "copy")
    assert get_scores(open_cache(tmp_path / "copy").load_revision("corpus")) == read_scores(wide_table)
    assert not verify(cache=tmp_path / "copy").faults


def test_adding_targets_retains_the_primary_labels_and_the_split(wide_table):
    single = extract_revision(wide_table, target="BAK")
    assert (single.targets, single.content.format) == ((), 1)
    revision = extract_revision(wide_table, target=TARGETS)
    assert revision.primary_target == "BAK"
    assert get_scores(revision) == read_scores(wide_table)
    has_split = single.clips["split"].is_not_null()
    assert revision.clips["split"].filter(has_split).equals(single.clips["split"].filter(has_split))
    assert revision.clips["split"][2]
    assert extract_revision(wide_table, target="BAK", name=single.reference, relabel=True).content == single.content


def test_only_relabel_changes_a_target(wide_table, tmp_path):
    extract_revision(wide_table, target=TARGETS)
    expected, corrections = read_scores(wide_table), tmp_path / "corrections.csv"
    corrections.write_text("path,SIG\nwav/0.wav,1\n")
    assert "1 clip with other SIG scores" in relabel(corrections, name="corpus", others="keep")
    corrections.write_text("path,mos\nwav/0.wav,2\n")
    assert "1 clip with other OVRL scores" in relabel(corrections, name="corpus", others="keep")
    expected["SIG"][0], expected["OVRL"][0] = 1, 2
    assert get_scores(get_revision()) == expected
    with pytest.raises(CalmosError, match=r"(?s)reverts corrections.*mos:SIG 1.0 -> 4.75.*--target SIG"):
        extract_revision(wide_table, target="SIG")
    with pytest.raises(CalmosError, match="give every target"):
        relabel(wide_table, target="SIG", scale=(0, 10))


def test_changed_audio_inherits_no_target(wide_table):
    extract_revision(wide_table, target=TARGETS)
    write_audio(wide_table.parent / "wav" / "0.wav", make_waveform(5000, seed=99))
    scores = get_scores(extract_revision(wide_table, target="BAK", relabel=True))
    assert [scores[target][0] for target in TARGETS] == [None, 1.5, None]


@pytest.mark.parametrize("header", ["OVR", "SIG"])
def test_single_target_extraction_of_a_layout_persists(tmp_path, header):
    directory = tmp_path / "corpus"
    for clip in range(3):
        write_audio(directory / f"DATA/wav/voicemos2024-track3-p_sys{clip}_1.wav", make_waveform(4000, clip))
    rows = [f"p_sys{clip}_1,{clip + 1},2,{clip + 2}\n" for clip in range(3)]
    (directory / "track3_answer.csv").write_text("systems,SIG,BAK,OVR\n" + "".join(rows))
    single = extract_revision(directory, column={"mos": header})
    assert single.content.format == 1
    column = None if header == "OVR" else {"mos": header}
    assert extract_revision(directory, column=column).id == single.id
    assert resolve_corpus(directory, open_cache(), TableOptions(columns=column)).revision.id == single.id
    assert extract_revision(directory, name="new").targets == ("SIG", "BAK", "OVR")
    revision = extract_revision(directory, target="SIG,BAK,OVR")
    assert revision.select_target(header).clips.equals(single.clips)
    assert revision.primary_target == header
