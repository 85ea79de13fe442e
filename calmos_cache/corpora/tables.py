"""The one table reader: CSV, TSV, Excel, Parquet or JSON Lines -> text columns, with each row's line."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import polars as pl

from calmos_cache.common.arguments import expand_user
from calmos_cache.common.errors import CalmosError, format_error_list, format_truncated_list
from calmos_cache.corpora import limits
from calmos_cache.corpora.records import read_json_lines, read_parquet

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".parquet", ".jsonl", ".ndjson")
LINE_COLUMN = "#line"
NO_COLUMN = "none"  # as in `--column split=none`: ignore what the table has

_SEPARATORS = ";\t,"
_MAX_HEADER_LINE = 20  # lines; a title may precede the header
_FORMULA_STARTS = r"[=+\-@\t\r']"
_LINE_NUMBERS = (pl.int_range(pl.len()) + 1).alias(LINE_COLUMN)

IsHeader = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # as keys; empty if there is none, and the columns are then called 0, 1 and so on
    rows: pl.DataFrame  # trimmed text, without blank rows, and LINE_COLUMN

    def find_column(self, spellings: Iterable[str]) -> str | None:
        """The column with the first spelling or, failing that, with one of the others. Its cells are checked."""
        preferred, *others = spellings
        headers = dict.fromkeys(self.header)
        names = [preferred] if preferred in headers else [name for name in headers if name in others]
        if len(names) > 1:
            message = f"the columns {' and '.join(names)} could each be {preferred!r}. Select one with --column."
            raise CalmosError(f"{self.path}: {message}")
        if not names:
            return None
        # pandas and polars rename a repeated header when they read it.
        pattern = re.escape(names[0]) + r"(\.\d|_duplicated_\d+)?"
        indices = [index for index, name in enumerate(self.header) if re.fullmatch(pattern, name)]
        column, *repeats = (self.rows.to_series(index) for index in indices)
        if any(repeat.count() and not repeat.equals(column) for repeat in repeats):
            raise CalmosError(
                f"{self.path}: columns {' and '.join(str(index + 1) for index in indices)} have the same header, "
                f"{names[0]!r}, and different values. Rename or remove all but one."
            )
        column = self.rows.to_series(self.header.index(names[0]))
        _require_cell_length(self.path, column, self.rows[LINE_COLUMN])
        return column.name

    @property
    def first_row_text(self) -> str:
        cells = self.header or [cell for row in self.rows.drop(LINE_COLUMN).head(1).rows() for cell in row if cell]
        return ",".join(cells)[:150]


def normalize_header(name: object) -> str:
    return "_".join(str(name or "").strip(' "').lower().replace("-", " ").split())


def read_table(path: Path, is_header: IsHeader) -> Table:
    """The header is the first row that `is_header` accepts."""
    path = expand_user(path)
    suffix = path.suffix.lower()
    if not path.is_file():
        raise CalmosError(f"{path} is not a file. Give a table.")
    limits.require_within_limit(path, path.stat().st_size, limits.MAX_BYTES, "bytes")
    try:
        if suffix in (".xlsx", ".xls"):
            return _read_workbook(path, is_header)
        if suffix == ".parquet":
            return convert_records(path, read_parquet(path))
        if suffix in (".jsonl", ".ndjson"):
            return convert_records(path, read_json_lines(path, _read_text(path).split("\n")))
        return _read_delimited(path, is_header)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, csv.Error, UnicodeEncodeError) as error:
        hint = "Look for a stray quote" if suffix == ".csv" else "Save it again"
        cause = str(error).strip().partition("\n")[0][:150]
        raise CalmosError(f"{path} is not a well-formed table ({cause}). {hint}.") from error


def write_csv(table: pl.DataFrame, path: Path | IO[str]) -> None:
    """An apostrophe keeps a spreadsheet from running text as a formula. The reader removes it."""
    table.with_columns(pl.col(pl.String).str.replace(f"^({_FORMULA_STARTS})", "'${1}")).write_csv(path)


def _require_cell_length(path: Path, column: pl.Series, lines: pl.Series) -> None:
    if column.dtype != pl.String:
        return
    lengths = column.str.len_chars()
    for index in (lengths > limits.MAX_CELL_LENGTH).arg_true().head(1):
        raise CalmosError(
            f"{path}, line {lines[index]}: the cell in column {column.name} has {lengths[index]:,} characters, and "
            f"the limit is {limits.MAX_CELL_LENGTH:,}. Shorten it."
        )


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CalmosError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error


def _read_delimited(path: Path, is_header: IsHeader) -> Table:
    text = _read_text(path)
    skip_count, separator, header, width = _find_header(text[: _MAX_HEADER_LINE * 100_000], is_header)
    limits.require_shape(path, text.count("\n"), width)
    fields = [str(index) for index in range(width + 1)]  # one extra, to detect a surplus field
    body = "".join(text.split("\n", skip_count)[skip_count:])
    data = f"{separator.join(fields)}\n{body}".encode()
    rows = pl.read_csv(data, separator=separator, infer_schema=False, truncate_ragged_lines=True)
    line_counts = 1 + pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))
    rows = rows.with_columns(
        pl.all().str.replace(f"^'({_FORMULA_STARTS})", "${1}"),
        (line_counts.cum_sum() - line_counts + skip_count + 1).alias(LINE_COLUMN),
    )
    # Cells that span lines, and contain as many separators as a row after their first line.
    separator_counts = pl.col(fields).str.extract("(?s)\n(.*)").str.count_matches(separator, literal=True)
    has_unclosed_quote = pl.any_horizontal(separator_counts >= max(width - 1, 1))
    for line in rows.filter(has_unclosed_quote)[LINE_COLUMN].head(1):
        raise CalmosError(f"{path}, line {line}: a quote opens here and spans other rows. Close or remove it.")
    table = _create_table(path, header, rows)
    if long_rows := table.rows.filter(pl.col(fields[-1]).is_not_null())[LINE_COLUMN].to_list():
        heading = f"{path} has rows with more than {width} fields. Quote any value that contains {separator!r}:"
        raise CalmosError(format_error_list(heading, (f"line {line}" for line in long_rows)))
    return Table(path, header, table.rows.drop(fields[-1]))


def _find_header(text: str, is_header: IsHeader) -> tuple[int, str, list[str], int]:
    """The lines to skip, the separator, the header if any, and the number of fields."""
    lines = [line[:100_000].replace("\0", "") for line in islice(io.StringIO(text), _MAX_HEADER_LINE)]
    for line_number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            header = list(map(normalize_header, next(csv.reader([line], delimiter=separator), [])))
            if is_header(header):
                while separator == "," and not header[-1]:  # or a decimal comma could spill into that column
                    header.pop()
                return line_number, separator, header, len(header)
    first = next((line for line in lines if line.strip()), "")
    separator = next((separator for separator in _SEPARATORS if separator in first), ",")
    return 0, separator, [], max(1, *(len(row) for row in csv.reader(["", *lines], delimiter=separator)))


def _read_workbook(path: Path, is_header: IsHeader) -> Table:
    from calmos_cache.corpora.workbooks import read_sheets

    tables, headerless = {}, []
    for name, sheet in read_sheets(path).items():
        rows = sheet.with_columns(_LINE_NUMBERS)
        headerless.append(rows)
        for line_number, row in enumerate(sheet.head(_MAX_HEADER_LINE).rows(), 1):
            if is_header(header := list(map(normalize_header, row))):
                tables[name] = _create_table(path, header, rows[line_number:])
                break
    if len(tables) > 1:
        names = format_truncated_list(tables)
        raise CalmosError(f"{path} has scores on several sheets: {names}. Save one as a separate file.")
    if not headerless:
        raise CalmosError(f"{path} is empty. Pass a table of path,mos.")
    return next(iter(tables.values())) if tables else _create_table(path, [], headerless[0])


def convert_records(path: Path, records: pl.DataFrame) -> Table:
    rows = records.with_columns(_LINE_NUMBERS)
    return _create_table(path, list(map(normalize_header, rows.columns[:-1])), rows)


def _create_table(path: Path, header: list[str], rows: pl.DataFrame) -> Table:
    """`rows` ends with LINE_COLUMN. A column with no name, or a repeated one, is named by its index."""
    names = [str(index) for index in range(rows.width - 1)]
    for index, name in enumerate(header):
        # polars takes `*` and `^...$` for patterns, and `#` begins the names of added columns.
        name = f" {name}" if name.startswith(("*", "^", "#")) else name
        if name and not name.isdecimal() and name not in names:
            names[index] = name
    rows.columns = [*names, LINE_COLUMN]
    rows = rows.with_columns(pl.col(pl.String).str.strip_chars().replace("", None), pl.col(LINE_COLUMN).cast(pl.Int64))
    if not header:  # otherwise `find_column` checks each column that is used
        for name in names:
            _require_cell_length(path, rows[name], rows[LINE_COLUMN])
    return Table(path, header, rows.filter(pl.any_horizontal(pl.lit(False), pl.exclude(LINE_COLUMN).is_not_null())))
