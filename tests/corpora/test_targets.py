"""Reading several targets from wide tables, long tables and published layouts."""

import json

import pytest

from calmos_cache import CalmosError
from calmos_cache.corpora.reader import TableOptions, read_corpus
from calmos_cache.corpora.targets import get_score_columns, parse_targets
from tests.corpora.test_layouts import AXES, write_layout

NISQA_TABLE = (
    "filepath_deg,con,votes,mos,noi,col,dis,loud,mos_std,noi_std,col_std,dis_std,loud_std\n"
    "NISQA_TRAIN_SIM/deg/a.wav,,5,1,2,3,4,5,0.5,1,1.5,2,0\n"
)


def read_text(directory, text, targets=None, name="labels.csv", **options):
    (directory / name).write_text(text)
    return read_corpus(directory / name, TableOptions(targets=targets, **options))


def get_statistics(corpus):
    """Return each target's (mos, variance, ratings) for each clip."""
    columns = {target: get_score_columns(target, corpus.primary_target).values() for target in corpus.targets}
    clips = corpus.clips.to_dicts()
    return {target: [tuple(map(clip.get, names)) for clip in clips] for target, names in columns.items()}


def format_json_lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wide.csv", "path,sig,ovrl,bak\na.wav,4,2,1\na.wav,5,NA,1\nb.wav,,3,1\nc.wav,NaN,,1\n"),
        (
            "long.csv",
            "path,q,score\na.wav,SIG,4\na.wav,sig,5\na.wav,OVRL,2\na.wav,OVRL,n/a\nb.wav,OVRL,3\nc.wav,BAK,99\n",
        ),
        (
            "lists.jsonl",
            format_json_lines(
                {"path": "a.wav", "SIG": [4, 5], "OVRL": 2}, {"path": "b.wav", "SIG": [], "OVRL": 3}, {"path": "c.wav"}
            ),
        ),
    ],
)
def test_single_ratings_with_missing_values(tmp_path, name, text):
    corpus = read_text(tmp_path, text, "SIG, OVRL", name)
    assert (corpus.targets, corpus.primary_target) == (("SIG", "OVRL"), "OVRL")
    statistics = get_statistics(corpus)
    assert statistics["SIG"] == [(4.5, 0.5, 2), (None, None, None), (None, None, None)]
    assert [mos for mos, _, _ in statistics["OVRL"]] == [2, 3, None]


@pytest.mark.parametrize(
    "text",
    [
        "path,A,B,A_std,B_variance,votes,B_votes\na.wav,4,2,0.5,2,10,7\nb.wav,1,,inf,,9,\n",
        "path,axis,mos,variance,votes\na.wav,A,4,0.25,10\na.wav,B,2,2,7\nb.wav,A,1,-1,9\n",
    ],
)
def test_means_with_statistics(tmp_path, text):
    corpus = read_text(tmp_path, text, ["A", "B"])
    assert corpus.primary_target == "A"
    assert get_statistics(corpus) == {"A": [(4, 0.25, 10), (1, None, 9)], "B": [(2, 2, 7), (None, None, None)]}


def test_long_table_reports_unread_dimensions(tmp_path, caplog):
    corpus = read_text(tmp_path, "path,q,mos\na.wav,SIG\u200b,4\na.wav,BAK,3\nb.wav,SIG.,2\n", "SIG,BAK")
    assert corpus.clips["mos"].to_list() == [4, None]
    assert "ignored the scores whose q is SIG.." in caplog.text


def test_long_table_with_a_target_called_mos(tmp_path):
    corpus = read_text(tmp_path, "path,dimension,mos\na.wav,noi,4\na.wav,mos,2\n", "noi,mos")
    assert get_statistics(corpus) == {"noi": [(4, None, None)], "mos": [(2, None, None)]}


@pytest.mark.parametrize(
    ("text", "targets", "message"),
    [
        ("path,SIG,BAK\na.wav,1,2\n", None, "--target"),
        ("path,SIG,BAK\na.wav,1,2\n", "SIG,NOI", "no scores for the target NOI"),
        ("path,SIG,BAK\na.wav,1,7\n", "SIG,BAK", "line 2: BAK: the score 7 is outside"),
        ("path,SIG,BAK\na.wav,good,2\n", "SIG,BAK", "line 2: SIG: the score 'good' is not a number"),
        ("path,SIG,BAK\na.wav,1,NA\n", "SIG,BAK", "every score of the target BAK is missing"),
        ("path,SIG,BAK\n,1,2\n", "SIG,BAK", "Correct 1 row"),
        ("path,q,mos\na.wav,SIG,1\na.wav,BAK,2\na.wav,,3\n", "SIG,BAK", "line 4: no q"),
    ],
)
def test_invalid_tables(tmp_path, text, targets, message):
    with pytest.raises(CalmosError, match=message):
        read_text(tmp_path, text, targets)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        *((names, "duplicates") for names in ("SIG,SIG", "SIG,sig", "a b,A_b")),
        *(([name], "portable") for name in ("", "..", "../x", "a/b", "a:b", "=1", "x.", "NUL", "a\nb", "x" * 61)),
        *((names, "predict writes") for names in ("SIG,Path", "prediction,SIG", "SIG_low,sig")),
    ],
)
def test_invalid_names(targets, message):
    with pytest.raises(CalmosError, match=message):
        parse_targets(targets)


def test_valid_names():
    names = ("mos", "Overall quality", "P.835-sig", "音質", "गुणवत्ता", "pitch_high")
    assert parse_targets(",".join(names)) == names


def test_published_layouts_have_all_their_targets(tmp_path):
    nisqa = read_text(tmp_path, NISQA_TABLE, name="NISQA_corpus_file.csv")
    expected = {"mos": (1, 0.25), "noi": (2, 1), "dis": (4, 4), "col": (3, 2.25), "loud": (5, 0)}
    assert get_statistics(nisqa) == {target: [(*values, 5)] for target, values in expected.items()}
    rows = "condition,sample,scale,MOS\nC1,a.wav,SIG,4\nC1,a.wav,OVRL,2\nref,a.wav,SIG,5\n"
    chime = read_text(tmp_path, rows, name="MOS_results_listening_test.csv")
    assert get_statistics(chime) == {"SIG": [(4, None, None)], "OVRL": [(2, None, None)]}
    for layout, targets, primary_target in [
        ("voicemos 2024 track 3", "SIG,BAK,OVR", "OVR"),
        ("audiomos 2025 track 2", AXES, "Production_Quality"),
    ]:
        write_layout(tmp_path / layout, layout)
        corpus = read_corpus(tmp_path / layout)
        assert (",".join(corpus.targets), corpus.primary_target) == (targets, primary_target)
    assert get_statistics(corpus)["Content_Usefulness"] == [(1, None, 1), (8.5, 4.5, 2)]
    assert read_corpus(tmp_path / layout, TableOptions(columns={"mos": "Content_Enjoyment"})).targets == ()


@pytest.mark.parametrize(
    ("name", "text", "column", "expected"),
    [
        ("NISQA_corpus_file.csv", NISQA_TABLE, "noi", (2, 1, 5)),
        ("NISQA_corpus_file.csv", NISQA_TABLE, "MOS", (1, 0.25, 5)),
        ("NISQA_corpus_file.csv", NISQA_TABLE.replace("noi_std", "other"), "noi", (2, None, 5)),
        ("pstn_train.csv", "filename,MOS,std,95%CI,votes,own,own_votes\na.wav,3,0.5,1,5,4,9\n", "own", (4, None, 9)),
    ],
)
def test_selected_score_has_its_own_statistics(tmp_path, name, text, column, expected):
    (clip,) = read_text(tmp_path, text, name=name, columns={"mos": column}).clips.to_dicts()
    assert tuple(map(clip.get, ["mos", "variance", "ratings"])) == expected


def test_long_table_ignores_the_deviation_of_another_score(tmp_path):
    corpus = read_text(tmp_path, "path,q,score,std,own\na.wav,A,4,1,3\na.wav,B,2,1,5\n", "A,B", columns={"mos": "own"})
    assert get_statistics(corpus) == {"A": [(3, None, None)], "B": [(5, None, None)]}
