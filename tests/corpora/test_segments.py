import json

import polars as pl
import pytest

from calmos_cache import CalmosError
from calmos_cache.corpora.clip_lists import read_clip_list
from calmos_cache.corpora.names import match_names
from calmos_cache.corpora.reader import read_corpus
from calmos_cache.corpora.segments import get_recording_key
from tests.corpora.test_reading import read_labels, touch_files

EXPECTED = [("a.wav#0-1.5", 0, 1.5, 2), ("a.wav#60.1-70.3", 60.1, 70.3, 4)]


@pytest.mark.parametrize(
    "text",
    [
        "path,mos,start,end\na.wav,2,0,1.5\na.wav,4,60.1,70.3\n",
        "path;mos;Start (s);End (s)\na.wav;2;;1,5\na.wav;3;60,10;70,3\na.wav;5;60,1;70,30\n",
        "path,mos,offset,duration\na.wav,2,0,1.5\na.wav,4,60.1,10.2\n",
        "path,mos,onset,offset\na.wav,2,0,1.5\na.wav,4,60.1,70.3\n",
        "path,mos,start_ms,end_ms\na.wav,2,0,1500\na.wav,4,60100,70300\n",
        "path,mos,StartTime,EndTime,duration\na,2,0:00,0:01.5,1.5\na,4,00:01:00.100,00:01:10.300,10.2\n",
        "path,mos\na.wav#0-1.5,2\na.wav#60.1-70.3,4\n",
    ],
)
def test_each_segment_is_a_clip(tmp_path, text):
    touch_files(tmp_path, "a.wav")
    clips = read_labels(tmp_path, text)
    assert clips.select("id", "start", "end", "mos").rows() == EXPECTED
    assert set(clips["file"]) == {str(tmp_path / "a.wav")}


def test_manifest_mixes_segments_and_entire_files(tmp_path):
    records = [{"offset": 10, "duration": 10}, {"offset": 20}, {}]
    manifest = tmp_path / "manifest.jsonl"
    expected = [("a.wav#10-20", 10, 20), ("a.wav#20-", 20, None), ("a.wav", None, None)]
    for labels in ({"mos": 3}, {}):
        manifest.write_text("".join(json.dumps({"audio_filepath": "a.wav"} | row | labels) + "\n" for row in records))
        assert read_clip_list(manifest).select("id", "start", "end").rows() == expected


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("path,mos,duration\na.wav,3,2.5\n", {}),
        ("path,mos,start,end\na.wav,3,0,\n", {}),
        ("path,mos,start_time,end_time\na.wav,3,2024-05-01 10:00:00,2024-05-01 10:00:09\n", {}),
        ("path,mos,start,end\na.wav,3,1714557600,1714557609\n", {"start": "none"}),
    ],
)
def test_entire_files_have_no_segment_columns(tmp_path, text, column):
    assert read_labels(tmp_path, text, columns=column).drop("file").rows() == [("a.wav", 3)]


def test_column_option_names_segment_columns(tmp_path):
    clips = read_labels(tmp_path, "path,mos,von,bis\na.wav,3,1,2\n", columns={"start": "von", "end": "bis"})
    assert clips["id"].to_list() == ["a.wav#1-2"]


@pytest.mark.parametrize(
    ("times", "message"),
    [("2,1", "end 1.0 is not after its start 2.0"), ("-1,1", "start '-1'"), ("0,soon", "end 'soon'"), ("0,nan", "nan")],
)
def test_invalid_segment_is_rejected_with_its_line(tmp_path, times, message):
    with pytest.raises(CalmosError, match=f"line 2: .*{message}"):
        read_labels(tmp_path, f"path,mos,start,end\na.wav,3,{times}\n")


@pytest.mark.parametrize("text", ['end_ms\na.wav,3,"1,500"', 'end\na.wav,3,"1,500"\nb.wav,3,2.5'])
def test_thousands_separator_is_not_read_as_a_decimal_comma(tmp_path, text):
    with pytest.raises(CalmosError, match=r"line 2: .*'1,500'"):
        read_labels(tmp_path, f"path,mos,{text}")


def test_segment_ids_match_without_directory_or_extension():
    matches = match_names(["a#0-1", "a.wav#1-2", "a.wav#2-3", "a.wav"], ["wav/a.wav#0-1", "wav/a.wav#1-2"])
    assert list(matches.values()) == [["wav/a.wav#0-1"], ["wav/a.wav#1-2"], [], []]


def test_recording_key_groups_the_segments_of_a_file():
    clips = pl.DataFrame({"id": ["a.wav#0-2", "a.wav", "b.wav#1-", "c.wav"], "digest": list("1234")})
    assert clips.select(get_recording_key()).to_series().to_list() == ["a.wav", "a.wav", "b.wav", "4"]
    assert clips.head(3).select(get_recording_key()).to_series().to_list() == ["1", "2", "3"]


def test_tilde_is_expanded_in_source_and_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    touch_files(tmp_path, "study/labels.csv", "audio/a.wav")
    (tmp_path / "study/labels.csv").write_text("path,mos\n~/audio/a.wav,3\n")
    corpus = read_corpus("~/study/labels.csv")
    assert (corpus.name, corpus.clips["file"][0]) == ("study", str(tmp_path / "audio/a.wav"))


@pytest.mark.parametrize(("start", "end"), [("from", "to"), ("from_s", "to_s"), ("tmin", "tmax")])
def test_ambiguous_bounds_are_rejected_with_one_row_per_file(tmp_path, start, end):
    text = f"path,mos,{start},{end}\na.wav,3,1,2.5\nb.wav,4,0,0:02\n"
    with pytest.raises(CalmosError, match=f"--column start={start} --column end={end}"):
        read_labels(tmp_path, text)
    segments = read_labels(tmp_path, text, columns={"start": start, "end": end})
    assert segments["id"].to_list() == ["a.wav#1-2.5", "b.wav#0-2"]
    assert read_labels(tmp_path, text, columns={"start": "none"})["id"].to_list() == ["a.wav", "b.wav"]


def test_speaker_names_under_from_and_to_are_ignored(tmp_path):
    assert read_labels(tmp_path, "path,mos,from,to\na.wav,3,p225,p226\n")["id"].to_list() == ["a.wav"]
