"""Every mutation of a valid label table gives a corpus or a CalmosError."""

import io
import json
import zipfile
from collections import Counter
from functools import partial

import polars as pl
import pytest

from calmos_cache.corpora.reader import TableOptions, read_corpus
from calmos_cache.store.label_merge import create_revision
from tests.corpora.test_layouts import LAYOUTS
from tests.corpora.test_reading import touch_files, write_workbook
from tests.corpora.test_targets import NISQA_TABLE
from tests.corpora.test_webmushra import CONFIG, RESULTS
from tests.mutations import mutate_bytes, mutate_json, run_mutation_trials

CELLS = [
    "", "NA", "inf", "-1", "1e308", "9" * 30, "{}", "*", "^.*$", "^(", "#line", "#clip", "#rating", "#source", "0", "7",
    "path", "mos", "SIG", "split", "start", "end", "offset", "listener", "dimension", "target", "line", "votes",
    "train", "a.wav", "a.wav#1-", "/", "..", "C:/a.wav", "~/", "x" * 300, "1:00", "a\0b",
]  # fmt: skip
RATINGS = (
    "path,mos,SIG,SIG_std,votes,system,split,listener,start,end,note\n"
    "a.wav,3,4,0.5,5,s,train,p,0,1.5,x\na.wav,2,,1,5,s,train,q,0,1.5,y\nb.wav,5,1,0,5,t,test,p,,,x\n"
)
LONG_TABLE = "path,scale,score,votes,condition\na.wav,SIG,1,5,c\na.wav,mos,2,5,c\nb.wav,SIG,3,5,d\nb.wav,mos,4,5,d\n"
RECORDS = pl.read_csv(RATINGS.encode())


def mutate_cells(data, generator):
    """Replace a header, a cell or a column of comma-separated text, or delete its rows; or else mutate its bytes."""
    rows = [line.split(",") for line in data.decode().splitlines()]
    column, value = generator.randrange(len(rows[0])), generator.choice(CELLS)
    operation = generator.choice([rows[:1], rows[:1], [generator.choice(rows)], rows[1:], "bytes", "truncate"])
    if operation == "bytes":
        return mutate_bytes(data, generator)
    if operation == "truncate":
        rows = rows[: generator.randrange(3)]
    else:
        for row in operation:
            row[column] = value
    return "\n".join(map(",".join, rows)).encode()


def mutate_json_lines(data, generator):
    lines = data.splitlines()
    index = generator.randrange(len(lines))
    lines[index] = mutate_json(lines[index], generator)
    return b"\n".join(lines)


def mutate_parquet(data, generator):
    """Change a column's name or type, or the file's bytes."""
    if generator.random() < 0.6:
        return mutate_bytes(data, generator)
    records, name, buffer = pl.read_parquet(data), generator.choice(RECORDS.columns), io.BytesIO()
    row = pl.int_range(pl.len())
    values = [pl.lit(None), pl.concat_list(row), pl.struct(row), row / 0, *(row.cast(dtype) for dtype in PARQUET_TYPES)]
    records = records.with_columns(generator.choice(values).alias(name))
    if (header := generator.choice(CELLS)) not in records.columns and generator.random() < 0.5:
        records.columns = [header if column == name else column for column in records.columns]
    records.write_parquet(buffer)
    return buffer.getvalue()


PARQUET_TYPES = [pl.Boolean, pl.Binary, pl.Date, pl.Time, pl.Duration, pl.Decimal(10, 2), pl.UInt8]


def mutate_workbook(data, generator):
    """Mutate the archive, or one of its members."""
    if generator.random() < 0.3:
        return mutate_bytes(data, generator)
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer, "w") as archive:
        selected = generator.choice(["sheet1.xml", "sheet1.xml", "sharedStrings.xml", "workbook.xml", "styles.xml"])
        for name in source.namelist():
            content = source.read(name)
            archive.writestr(name, mutate_bytes(content, generator) if name.endswith(selected) else content)
    return buffer.getvalue()


def write_parquet(path):
    RECORDS.write_parquet(path, compression="uncompressed")


def write_records_workbook(path):
    write_workbook(path, scores=[RECORDS.columns, *RECORDS.rows()])


def select_mutator(name):
    mutators = {"jsonl": mutate_json_lines, "json": mutate_json, "parquet": mutate_parquet, "xlsx": mutate_workbook}
    return {**mutators, "yaml": mutate_bytes}.get(name.rpartition(".")[2], mutate_cells)


# Each case has its files, as text or as a function that writes one.
CASES = {
    "wide": {"labels.csv": RATINGS},
    "long": {"labels.csv": LONG_TABLE},
    "json lines": {"labels.jsonl": RECORDS.write_ndjson()},
    "parquet": {"labels.parquet": write_parquet},
    "workbook": {"labels.xlsx": write_records_workbook},
    "webmushra": {"mushra.csv": RESULTS.replace('"a, b"', "a"), "test.yaml": CONFIG},
    "nisqa with targets": {"NISQA_corpus_file.csv": NISQA_TABLE},
    **{name: tables for name, (tables, _) in LAYOUTS.items()},
}


def write_case(directory, case):
    """Write the files of `case`, and return their paths."""
    touch_files(directory, "a.wav", "b.wav", *CASES[case])
    for name, content in CASES[case].items():
        content(directory / name) if callable(content) else (directory / name).write_text(content)
    return [directory / name for name in CASES[case]]


def read_mutation(directory, path, data):
    """Read `directory` with `data` in `path`, and check that the labels can be stored as JSON."""
    path.write_bytes(data)
    has_targets = path.stem == "labels" and sum(data) % 2
    corpus = read_corpus(directory, TableOptions(targets="SIG,mos" if has_targets else None))
    json.dumps(create_revision("corpus", corpus).content.clips, allow_nan=False)


def test_mutated_tables(tmp_path, get_trial_count):
    outcomes = Counter()
    for case in CASES:
        trial_count = get_trial_count(2, 20) if case in LAYOUTS else get_trial_count(15, 150)
        for path in write_case(directory := tmp_path / case, case):
            original = path.read_bytes()
            load = partial(read_mutation, directory, path)
            outcomes += run_mutation_trials(original, select_mutator(path.name), load, trial_count)
            path.write_bytes(original)
    assert min(outcomes["accepted"], outcomes["rejected"]) > outcomes.total() / 10


@pytest.mark.parametrize("header", ["*", "^.*$", "^x$", "#rating", "#line"])
def test_header_is_never_a_pattern_or_an_added_column(tmp_path, header):
    (tmp_path / "labels.csv").write_text(f"path,mos,{header}\na.wav,1,2\na.wav,2,3\na.wav,3,3\nb.wav,3,4\n")
    assert read_corpus(tmp_path).clips["mos"].to_list() == [2, 3]
    assert read_corpus(tmp_path, TableOptions(columns={"mos": header})).clips["mos"].round(1).to_list() == [2.7, 4]
