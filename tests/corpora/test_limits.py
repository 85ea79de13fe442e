import json

import polars as pl
import pytest
import xlsxwriter

from calmos_cache import CalmosError
from calmos_cache.corpora import limits
from calmos_cache.corpora.reader import read_corpus
from tests.corpora.test_reading import write_workbook

SUFFIXES = [".csv", ".parquet", ".jsonl", ".xlsx"]


def write_table(directory, suffix, columns):
    table, path = pl.DataFrame(columns), directory / f"labels{suffix}"
    if suffix == ".xlsx":
        write_workbook(path, scores=[table.columns, *table.rows()])
    else:
        {".csv": table.write_csv, ".parquet": table.write_parquet, ".jsonl": table.write_ndjson}[suffix](path)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_cell_length_limit_applies_to_used_columns(tmp_path, suffix):
    columns = {"path": ["a.wav", "b.wav"], "mos": 3, "system": ["x", "é" * 1000], "transcript": "t" * 5000}
    assert read_corpus(write_table(tmp_path, suffix, columns)).clips["system"][1] == "é" * 1000
    with pytest.raises(CalmosError, match=r"line [23]: the cell in column system has 1,001 characters"):
        read_corpus(write_table(tmp_path, suffix, columns | {"system": ["x", "é" * 1001]}))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_column_limit(tmp_path, suffix):
    columns = {"path": ["a.wav"], "mos": [3]} | {f"c{index}": [1] for index in range(limits.MAX_COLUMNS - 2)}
    assert read_corpus(write_table(tmp_path, suffix, columns)).clips["mos"].to_list() == [3]
    with pytest.raises(CalmosError, match=r"2,001 columns.*2,000"):
        read_corpus(write_table(tmp_path, suffix, columns | {"extra": [1]}))


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_repeated_text_counts_at_its_decoded_size(tmp_path, monkeypatch, suffix):
    path = write_table(tmp_path, suffix, {"path": ["a.wav"] * 1000, "mos": 3, "note": "x" * 5000})
    monkeypatch.setattr(limits, "MAX_BYTES", 1_000_000)
    with pytest.raises(
        CalmosError, match=r"bytes (of text|in its cells .*column note.), and a table may have 1,000,000"
    ):
        read_corpus(path)


def test_json_lines_with_new_keys_on_each_line(tmp_path):
    records = ({"path": "a.wav", "mos": 3, f"key{index}": 1} for index in range(3000))
    (tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(CalmosError, match="2,001 columns"):
        read_corpus(tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_table_is_rejected(tmp_path, suffix):
    with pytest.raises(CalmosError, match=r"contains no clips|has no header"):
        read_corpus(write_table(tmp_path, suffix, pl.DataFrame(schema={"path": pl.String, "mos": pl.Float64})))


def test_json_lines_batches_may_differ_in_keys_and_types(tmp_path):
    lines = ['{"path": "a.wav", "mos": 2}', *[""] * 20_000, '{"path": "b.wav", "mos": [3, 4], "extra": {"x": 1}}']
    (tmp_path / "labels.jsonl").write_text("\n".join(lines))
    assert read_corpus(tmp_path).clips["mos"].to_list() == [2, 3.5]


def test_parquet_batches_keep_every_row_and_list(tmp_path):
    names = [f"{index}.wav" for index in range(1000)]
    clips = read_corpus(write_table(tmp_path, ".parquet", {"path": names, "mos": [[2, 5]] * 1000})).clips
    assert clips.select("id", "mos").rows() == [(name, 3.5) for name in names]


@pytest.mark.parametrize("cell", ["XFD2", "BXX13001"])
def test_stray_workbook_cell_is_named_unless_it_is_only_formatted(tmp_path, cell):
    def write_sheet(value):
        with xlsxwriter.Workbook(tmp_path / "labels.xlsx") as workbook:
            sheet = workbook.add_worksheet()
            sheet.write_column("A1", ["path", "a.wav"])
            sheet.write_column("B1", ["mos", 3])
            sheet.write(cell, value, workbook.add_format({"bold": True}))

    write_sheet(None)
    assert read_corpus(tmp_path).clips["mos"].to_list() == [3]
    write_sheet(" ")
    with pytest.raises(CalmosError, match=f"cell {cell} extends"):
        read_corpus(tmp_path)
