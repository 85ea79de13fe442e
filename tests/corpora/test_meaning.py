"""Tables whose rows mean more than a path and a score are read correctly, or rejected with the cause."""

import json
import unicodedata

import pytest

from calmos_cache import CalmosError
from calmos_cache.corpora.reader import read_corpus
from tests.corpora.test_reading import read_labels, touch_files, write_workbook


def format_long_table(header, values, listeners=("",)):
    """Three clips. The nth value has the score n + 1."""
    rows = [
        f"{clip}.wav,{index + 1},{value}{listener and ',' + listener}\n"
        for clip in "abc"
        for listener in listeners
        for index, value in enumerate(values)
    ]
    return f"path,mos,{header}\n" + "".join(rows)


@pytest.mark.parametrize(
    ("header", "values", "listeners"),
    [
        ("dimension", ["SIG", "BAK", "OVRL"], [""]),
        ("variable,listener", ["sig", "bak", "ovrl"], ["p", "q"]),
        ("Question", ["Speech signal", "Background", "Overall quality"], [""]),
        ("task,rater", ["cmos", "smos", "MOS"], ["p", "q"]),
    ],
)
def test_long_table_selects_overall_quality(tmp_path, caplog, header, values, listeners):
    text = format_long_table(header, values, listeners)
    assert read_labels(tmp_path, text)["mos"].to_list() == [3, 3, 3]
    assert values[2] in caplog.text
    assert read_labels(tmp_path, text, columns={"dimension": values[0].upper()})["mos"].to_list() == [1, 1, 1]
    assert read_labels(tmp_path, text, columns={"dimension": "none"})["mos"].to_list() == [2, 2, 2]
    with pytest.raises(CalmosError, match="contains the value 'loudness'"):
        read_labels(tmp_path, text, columns={"dimension": "loudness"})


@pytest.mark.parametrize(
    ("header", "values", "listeners"),
    [
        ("aspect", ["naturalness", "similarity"], [""]),
        ("frage", ["Klang", "Rauschen"], [""]),
        ("rating_label,rater", ["Klang", "Rauschen"], ["p", "q"]),
        ("item,listener", ["Q1", "Q2", "Q3"], ["p", "q"]),
        ("item,worker_id", ["1", "2"], ["p", "q"]),
    ],
)
def test_long_table_without_overall_quality_is_rejected(tmp_path, header, values, listeners):
    text = format_long_table(header, values, listeners)
    with pytest.raises(CalmosError, match=f"'{header.split(',')[0]}' .{values[0]}, {values[1]}.*dimension=VALUE"):
        read_labels(tmp_path, text)
    assert read_labels(tmp_path, text, columns={"dimension": values[1]})["mos"].to_list() == [2, 2, 2]


@pytest.mark.parametrize(
    ("header", "values", "listeners"),
    [
        ("rater", ["ann", "bo", "cy"], [""]),
        ("listener,headphones", ["p,open", "q,closed", "r,none"], [""]),
        ("repetition,listener", ["1", "2", "3"], ["p", "q"]),
        ("variable", ["rater1", "rater2", "rater3"], [""]),
    ],
)
def test_repeated_ratings_are_averaged(tmp_path, header, values, listeners):
    assert read_labels(tmp_path, format_long_table(header, values, listeners))["mos"].to_list() == [2, 2, 2]


def test_clip_property_called_scale_is_no_dimension(tmp_path):
    assert read_labels(tmp_path, "path,mos,scale\na.wav,1,0.5\na.wav,3,0.5\nb.wav,4,2\n")["mos"].to_list() == [2, 4]


def test_clips_without_dimension_are_dropped_only_on_request(tmp_path, caplog):
    text = "path,mos,test\na.wav,1,quality\nb.wav,4,similarity\n"
    with pytest.raises(CalmosError, match=r"'test' \(quality, similarity"):
        read_labels(tmp_path, text)
    assert read_labels(tmp_path, text, columns={"dimension": "quality"})["id"].to_list() == ["a.wav"]
    assert "left out 1 clip" in caplog.text


def test_chime_7_selects_ovrl(tmp_path):
    rows = "C1,a.wav,SIG,4\nC1,a.wav,OVRL,2\nC2,a.wav,OVRL,3\nC2,a.wav,SIG,5\n"
    (tmp_path / "MOS_results_listening_test.csv").write_text("condition,sample,scale,MOS\n" + rows)
    assert read_corpus(tmp_path).clips["mos"].to_list() == [2, 3]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("path,mos,segment\na.wav,1,0\na.wav,5,1\nb.wav,3,0\n", "segment"),
        ("path,mos,channel\na.wav,1,L\na.wav,5,R\n", "channel"),
        ("path,mos,start_sample,end_sample\na.wav,1,8000,16000\n", "start_sample"),
        ("path,mos,offset\na.wav,1,3\n", "offset"),
    ],
)
def test_unreadable_segments_are_rejected(tmp_path, text, column):
    with pytest.raises(CalmosError, match=f"'{column}'.*start=none"):
        read_labels(tmp_path, text)
    assert read_labels(tmp_path, text, columns={"start": "none"})["id"][0] == "a.wav"


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("path,mos,MOS\na.wav,2,4\n", "mos"),
        ("path,score,score.1\na.wav,2,4\n", "score"),
        ("path,mos,system,system\na.wav,2,x,y\n", "system"),
        ("path,mos,start,start\na.wav,2,1,2\n", "start"),
        ("filepath,score,condition,db,score\na.wav,2,c,x,4\n", "score"),
        ("filepath,score,condition,db,db\na.wav,2,c,x,y\n", "db"),
    ],
)
def test_repeated_header_is_rejected(tmp_path, text, header):
    with pytest.raises(CalmosError, match=f"same header, '{header}'"):
        read_labels(tmp_path, text)


def test_repeated_header_in_other_formats_is_rejected(tmp_path):
    write_workbook(tmp_path / "a.xlsx", scores=[["path", "mos", "mos"], ["a.wav", 2, 4]])
    (tmp_path / "a.jsonl").write_text('\n{"path": "a.wav", "mos": 2, "mos": 4}')
    for name, message in {"a.xlsx": "columns 2 and 3", "a.jsonl": "line 2 has the key 'mos' twice"}.items():
        with pytest.raises(CalmosError, match=message):
            read_corpus(tmp_path / name)


def test_identical_or_unused_repeated_columns_are_accepted(tmp_path):
    assert read_labels(tmp_path, "path,mos,note,path,note\na.wav,2,x,a.wav,y\n").drop("file").rows() == [("a.wav", 2)]


def format_systems(names):
    return "path,mos,system\n" + "".join(f"{index}.wav,3,{name}\n" for index, name in enumerate(names))


@pytest.mark.parametrize(
    "names", [("FastVoice", "fastvoice"), ("fast voice", "Fast_Voice"), ("sys_1", "sys1"), ("007", "7"), ("7", "7.0")]
)
def test_system_with_two_spellings_is_rejected(tmp_path, names):
    with pytest.raises(CalmosError, match=f"line 3: '{names[1]}', but '{names[0]}' on line 2"):
        read_labels(tmp_path, format_systems(names))


def test_group_with_two_spellings_is_rejected(tmp_path):
    with pytest.raises(CalmosError, match="'ANN', but 'Ann'"):
        read_labels(tmp_path, "path,mos,speaker\na.wav,3,Ann\nb.wav,3,ANN\n", split_by="speaker")


def test_invisible_differences_are_one_system(tmp_path):
    names = [
        "Voix é",
        unicodedata.normalize("NFD", "Voix é"),
        "Voix\u00a0é",
        "Voix é\u200b",
        "Voix é\0",
        "\x1b[32mVoix é\x1b[0m",
    ]
    assert set(read_labels(tmp_path, format_systems(names))["system"]) == {"Voix é"}


def test_similar_system_names_stay_distinct(tmp_path):
    names = ["snr-2", "snr2", "1_11", "11_1", "1.1", "1.10", "base", "base+", "x_-5", "x_5"]
    assert read_labels(tmp_path, format_systems(names))["system"].to_list() == names


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("subset", ["train-clean-100", "dev-other", "test-clean"]),
        ("split", ["Training set", "DEVSET", "test1"]),
        ("usage", ["train", "valid", "test"]),
    ],
)
def test_split_names(tmp_path, header, names):
    text = f"path,mos,{header}\n" + "".join(f"{index}.wav,3,{name}\n" for index, name in enumerate(names))
    assert read_labels(tmp_path, text)["split"].to_list() == ["train", "val", "test"]
    assert "split" not in read_labels(tmp_path, text, columns={"split": "none"}).columns


@pytest.mark.parametrize("name", ["train_dev", "non-test", "other"])
def test_ambiguous_split_name_is_rejected(tmp_path, name):
    with pytest.raises(CalmosError, match=f"line 3: the split '{name}'"):
        read_labels(tmp_path, f"path,mos,subset\na.wav,3,train-clean\nb.wav,3,{name}\n")


def test_subset_column_without_splits_is_reported(tmp_path, caplog):
    assert "split" not in read_labels(tmp_path, "path,mos,subset\na.wav,3,news\n").columns
    assert "subset (news)" in caplog.text


def test_singmos_pro_keeps_every_list(tmp_path):
    touch_files(tmp_path, "info/score.json")
    clips = {name: {"sys_id": "s", "wav": f"{name}.wav", "score": {"mos": 3}} for name in "abc"}
    (tmp_path / "info/score.json").write_text(json.dumps({"utterance": clips}))
    split_path = tmp_path / "info/split.json"
    split_path.write_text(json.dumps({"all": {"test": ["c"], "valid": ["b"], "train": ["a", "c"]}}))
    assert read_corpus(tmp_path).clips["split"].to_list() == ["train", "val", "test"]
    split_path.write_text(json.dumps({"all": {"train": ["a"], "holdout": ["b"]}}))
    with pytest.raises(CalmosError, match="'holdout'"):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("start_time,end_time", ["1700000000,1700000009", "1700000020,1700000031"]),
        ("started_at", ["1700000000000", "1700000020000"]),
        ("start_time", ["2:00:10 PM", "2:01:30 PM"]),
        ("start_date", ["1 March 2025", "2 March 2025"]),
        ("is_beginner,restarts,played_to_end", ["0,0,0", "1,1,1"]),
        ("listener_from,recruitment_channel", ["US,forum", "UK,mail"]),
        ("question_number,questionnaire,hearing_measured", ["3,A,yes", "7,B,no"]),
    ],
)
def test_attributes_of_ratings_are_ignored(tmp_path, header, values):
    rows = [f"{clip}.wav,{index + 1},u{index},{value}\n" for clip in "abc" for index, value in enumerate(values)]
    assert read_labels(tmp_path, f"path,mos,listener,{header}\n" + "".join(rows))["mos"].to_list() == [1.5] * 3


def test_attributes_of_clips_are_ignored(tmp_path):
    text = "path,mos,distortion,stop\na.wav,1,loudness,p\nb.wav,2,noisiness,t\nc.wav,3,reverb,k\n"
    assert read_labels(tmp_path, text)["mos"].to_list() == [1, 2, 3]


@pytest.mark.parametrize("header", ["t_start,t_end", "time_start,time_end", "start_timestamp,end_timestamp"])
def test_other_headers_of_segments(tmp_path, header):
    assert read_labels(tmp_path, f"path,mos,{header}\na.wav,3,1,2.5\n")["id"].to_list() == ["a.wav#1-2.5"]


def test_training_phase_is_not_assumed_to_be_a_split(tmp_path):
    text = "path,mos,phase\na.wav,3,training\nb.wav,4,test\n"
    with pytest.raises(CalmosError, match="--column split=phase"):
        read_labels(tmp_path, text)
    assert read_labels(tmp_path, text, columns={"split": "phase"})["split"].to_list() == ["train", "test"]
