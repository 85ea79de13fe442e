import csv
import io
import shutil

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from calmos_cache import CalmosError, extract, open_cache, relabel
from calmos_cache.corpora import limits
from calmos_cache.corpora.reader import TableOptions, read_corpus

CLEAN = "path,mos,system,split\nwav/é.wav,3.5,007,train\nwav/b c.wav,2,010,val\n"
EXPECTED = [("wav/é.wav", 3.5, "007", "train"), ("wav/b c.wav", 2.0, "010", "val")]


def touch_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def read_labels(directory, text, **options):
    (directory / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_corpus(directory / "labels.csv", TableOptions(**options)).clips


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("3.5", "3,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",\n"),
        "Listening test, May\n\n" + CLEAN,
        CLEAN.replace("wav/", ".\\wav\\"),
        CLEAN.replace("split", "Set"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("path,mos,system,split", "Wav_Path,Avg Score,System_ID,SPLIT").replace("val", "Dev"),
        CLEAN.replace("3.5", '"3,5"').rstrip(),
    ],
)
def test_table_dialects(tmp_path, text):
    assert read_labels(tmp_path, text).select("id", "mos", "system", "split").rows() == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("a.wav,3\n", "no header.*'a.wav,3'"),
        ("path,mos\n", "contains no clips"),
        ("path,mos,\na.wav,3,5\n", "more than 2 fields"),
        ('path,mos,note\na.wav,3,"bad\nb.wav,4,x\nc.wav,4,y"\n', "line 2: a quote opens"),
        ("path,mos\na.wav,3,5\n", "more than 2 fields.*line 2"),
        ("path,mos\n\na.wav,4875.0\n", "line 3: the score 4875.0 is outside 1 to 5"),
        ("path,mos\na.wav,nan\nb.wav,good\nc.wav,\n,3", "2: .*'nan' is not.*3: .*'good'.*4: no score.*5: no path"),
        ('path,mos,note\na.wav,3,"two\nlines"\nb.wav,9,\n', "line 4"),
        ("path,mos,split\na.wav,3,holdout\n", "'holdout' is not train, val or test"),
        ("path,mos,system\na.wav,3,x\n./a.wav,3,y\n", "line 3.*'y' here, but 'x' earlier"),
        ("path,mos,system\na.wav,3,x\nb.wav,3,\n", "line 3: no system"),
        ("path,score,rating\na.wav,3,4\n", "score and rating could each be"),
        ('path,mos\n"a.wav,3\nb.wav,4\n', "quote|no score"),
        ("path,mos\né.wav,3\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_invalid_table_is_rejected_with_line_number(tmp_path, text, message):
    with pytest.raises(CalmosError, match=f"(?s){message}"):
        read_labels(tmp_path, text)


def test_ratings_are_averaged_and_listeners_dropped(tmp_path):
    clips = read_labels(tmp_path, "path,mos,listener\na.wav,10,ann\nb.wav,50,ann\na.wav,30,bo\n", scale=(0, 100))
    assert clips.drop("file").rows() == [("a.wav", 20, 200, 2), ("b.wav", 50, None, 1)]


def test_ids_are_never_absolute(tmp_path):
    clips = read_labels(
        tmp_path, f"path,mos\n{tmp_path}/in/a.wav,1\n/data/set/x/a.wav,2\n/data/set/y/a.wav,3\nC:/me/b.wav,4\n"
    )
    assert clips["id"].to_list() == ["in/a.wav", "x/a.wav", "y/a.wav", "b.wav"]


def test_paths_match_across_unicode_forms(tmp_path):
    (tmp_path / "e\u0301.wav").touch()
    assert read_labels(tmp_path, "path,mos\né.wav,3").select("id", "file").row(0) == (
        "é.wav",
        str(tmp_path / "e\u0301.wav"),
    )


def test_file_in_unreadable_directory_is_not_missing(tmp_path, monkeypatch):
    def deny_access(path):
        raise PermissionError(13, "Permission denied", path)

    with monkeypatch.context() as patch:
        patch.setattr("os.scandir", deny_access)
        clips = read_labels(tmp_path, "path,mos\nprivate/a.wav,3")
    assert clips["file"].to_list() == [str(tmp_path / "private/a.wav")]


def test_unlabeled_directory(tmp_path):
    touch_files(tmp_path, "b.WAV", "x/a.flac", "notes.txt", ".hidden.wav", "__MACOSX/b.wav", ".git/c.wav")
    (tmp_path / "x" / "loop").symlink_to(tmp_path)
    assert read_corpus(tmp_path).clips["id"].to_list() == ["b.WAV", "x/a.flac"]


@pytest.fixture
def sets_directory(tmp_path):
    directory = tmp_path / "bvcc" / "DATA" / "sets"
    directory.mkdir(parents=True)
    touch_files(directory.parent, "wav/sys0-utt0.wav", "wav/sys1-utt0.wav", "wav/sys2-utt0.wav")
    for system, (ratings, split) in enumerate({"TRAINSET": "train", "DEVSET": "val", "TESTSET": "test"}.items()):
        clip = f"sys{system}-utt0.wav"
        (directory / ratings).write_text("".join(f"sys{system},{clip},{score},x,{{}}_a\n" for score in (2, 5)))
        (directory / f"{split}_mos_list.txt").write_text(f"{clip},3.5\n")
    return directory


@pytest.mark.parametrize("removed", ["none", "*SET", "*.txt"])
def test_bvcc(sets_directory, removed):
    for path in sets_directory.glob(removed):
        path.unlink()
    expected = [
        (f"DATA/wav/sys{i}-utt0.wav", 3.5, f"sys{i}", split) for i, split in enumerate(["train", "val", "test"])
    ]
    for source in (sets_directory.parent.parent, sets_directory.parent):
        corpus = read_corpus(source)
        assert corpus.name == "bvcc"
        assert corpus.clips.select("id", "mos", "system", "split").rows() == expected


def test_bvcc_rejects_inconsistent_tables(sets_directory):
    (sets_directory / "val_mos_list.txt").write_text("sys1-utt0.wav,4.0\n")
    with pytest.raises(CalmosError, match=r"ratings beside it disagree on .*sys1-utt0"):
        read_corpus(sets_directory.parent)


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".jsonl", ".tsv"])
def test_other_formats(tmp_path, suffix):
    table, path = (
        pl.DataFrame(EXPECTED, ["File Name", "MOS", "system", "split"], orient="row"),
        tmp_path / f"a[1]{suffix}",
    )
    if suffix == ".xlsx":
        write_workbook(path, notes=[["Read me"]], empty=[], scores=[[], ["A title"], table.columns, [], *table.rows()])
    elif suffix == ".tsv":
        table.write_csv(path, separator="\t")
    else:
        nested = table.with_columns(extra=pl.struct("MOS"))
        nested.write_parquet(path) if suffix == ".parquet" else nested.write_ndjson(path)
    assert read_corpus(path).clips.select("id", "mos", "system", "split").rows() == EXPECTED
    path.write_bytes(path.read_bytes()[:15])
    with pytest.raises(CalmosError, match=r"a\[1\]"):
        read_corpus(path)


def test_workbook_errors_name_rows_and_sheets(tmp_path):
    rows = [[], [], ["path", "mos"], ["a.wav", 3], [], ["b.wav", 7]]
    write_workbook(tmp_path / "one.xlsx", first=rows)
    write_workbook(tmp_path / "two.xlsx", first=rows, second=rows)
    for name, message in {"one.xlsx": "line 6: the score 7", "two.xlsx": "several sheets: first, second"}.items():
        with pytest.raises(CalmosError, match=message):
            read_corpus(tmp_path / name)


def test_column_overrides(tmp_path):
    text = "Stimulus,mos,OVR\na.wav,1,4\n"
    assert read_labels(tmp_path, text, columns={"path": "stimulus", "mos": "OVR"}).select("id", "mos").row(0) == (
        "a.wav",
        4,
    )
    with pytest.raises(CalmosError, match="no column 'Model'"):
        read_labels(tmp_path, text, columns={"path": "stimulus", "system": "Model"})


@pytest.mark.parametrize(
    ("written", "files", "expected"),
    [
        (["clean/a.wav", "noisy/a.wav"], ["a.wav"], ["clean/a.wav", "noisy/a.wav"]),
        (["/no-data/x/a.wav", "/no-mnt/y/a.wav"], [], ["[no-data]/a.wav", "[no-mnt]/a.wav"]),
        (["x/a", "x/b"], ["x/a.wav", "x/b.flac"], ["x/a.wav", "x/b.flac"]),
        (["a", "b"], ["deep/er/a.wav"], ["deep/er/a.wav", "deep/er/b.wav"]),
        (["C:\\me\\x\\a.wav", "C:\\me\\y\\a.wav"], ["x/a.wav", "y/a.wav"], ["x/a.wav", "y/a.wav"]),
        (["a.wav", "b.wav"], ["a.wav", "old/b.wav"], ["a.wav", "b.wav"]),  # a name collision is no match
        (["x/a.wav", "y/a.wav"], ["x/a.wav", "y/a.flac"], ["x/a.wav", "y/a.wav"]),
    ],
)
def test_names_resolve_to_files(tmp_path, written, files, expected):
    touch_files(tmp_path, *files)
    clips = read_labels(tmp_path, "path,mos\n" + "".join(f"{name},3\n" for name in written))
    assert clips.select("id", "file").rows() == [(id, str(tmp_path / id) if id in files else None) for id in expected]


@pytest.mark.parametrize("files", [["a.wav", "a.mp3"], ["x/a.wav", "y/a.wav"]])
def test_ambiguous_name_is_reported_with_other_errors(tmp_path, files):
    touch_files(tmp_path, *files)
    with pytest.raises(CalmosError, match=r"(?s)line 2: a could be .* and .*line 3: the score 0"):
        read_labels(tmp_path, "path,mos\na,3\nb,0\n")


def test_one_table_for_each_split(tmp_path):
    for name, clip in {"Train.csv": "a", "dev.tsv": "b", "test.csv": "c"}.items():
        (tmp_path / name).write_text(f"path,mos\n{clip}.wav,3\n")
    assert read_corpus(tmp_path).clips["split"].to_list() == ["train", "val", "test"]
    (tmp_path / "test.csv").rename(tmp_path / "listening_test.csv")
    with pytest.raises(CalmosError, match="differ in more than the split name"):
        read_corpus(tmp_path)
    (tmp_path / "test_old.csv").write_text("path,mos\n")
    with pytest.raises(CalmosError, match="conflicting label tables"):
        read_corpus(tmp_path)


def test_clip_in_two_splits_keeps_later_label(tmp_path, caplog):
    clips = read_labels(tmp_path, "path,mos,split\na.wav,1,train\nb.wav,2,train\na.wav,5,test\n")
    assert clips.select("id", "mos", "split").rows() == [("b.wav", 2, "train"), ("a.wav", 5, "test")]
    assert "1 clip (a.wav)" in caplog.text


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS"])
def test_table_size_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(CalmosError, match="a table may have 2"):
        read_labels(tmp_path, CLEAN)


@pytest.mark.parametrize("seed", range(60))
def test_random_csv_round_trip(tmp_path, seed):
    random = np.random.default_rng(seed)

    def choose_item(*choices):
        return choices[random.integers(len(choices))]

    def create_text():
        return "".join(choose_item(*'ab07é漢,;"= -') for _ in range(random.integers(6))).strip() + "z"

    clips = [
        (f"{create_text()}{clip}.wav", random.integers(4, 21) / 4, create_text())
        for clip in range(random.integers(1, 9))
    ]
    separator, point, order = choose_item(",", ";", "\t"), choose_item(".", ","), random.permutation(4)
    rows = [[choose_item("path", "Filename"), choose_item("mos", "SCORE"), "system", "remark"]]
    rows += [[path, str(mos).replace(".", point), system, choose_item("", "a\nb")] for path, mos, system in clips]
    written = io.StringIO(newline="")
    written.write(choose_item("", "\ufeff") + choose_item("", "Results\n\n"))
    writer = csv.writer(
        written, delimiter=separator, lineterminator=choose_item("\n", "\r\n"), quoting=choose_item(0, 1)
    )
    for row in rows:
        writer.writerows([[row[column] for column in order]] + [[]] * choose_item(0, 0, 1))
    assert read_labels(tmp_path, written.getvalue()).select("id", "mos", "system").rows() == clips


def test_scale_mismatch_is_one_error(tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("path,mos\n" + "".join(f"{n}.wav,{5 * n}\n" for n in range(1, 21)))
    with pytest.raises(CalmosError, match=r"run from 5 to 100, mostly outside 1 to 5\. Give their scale as --scale"):
        read_corpus(table)


def test_subdirectory_search_requires_needs_audio(tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("path,mos\na.wav,3\n")
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "a.wav").touch()
    assert [read_corpus(table, needs_audio=needs).clips["id"][0] for needs in (True, False)] == ["deep/a.wav", "a.wav"]


def test_relabel_ignores_audio_below_table(label_table, tmp_path):
    extract(label_table, "mfcc", frames="none")
    shutil.copytree(label_table.parent, tmp_path / "copy")
    pl.read_csv(label_table).with_columns(mos=3.0).write_csv(tmp_path / "fixes.csv")
    relabel(tmp_path / "fixes.csv", name="corpus")
    assert set(open_cache().load_revision("corpus").clips["mos"]) == {3}
