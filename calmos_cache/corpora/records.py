"""Parquet and JSON Lines -> a frame of text and list columns. Other nested or binary columns are never read."""

import json
from collections import Counter
from collections.abc import Iterable
from itertools import batched
from pathlib import Path

import polars as pl

from calmos_cache.common.errors import CalmosError
from calmos_cache.corpora import limits

_JSON_BATCH_ROWS = 10_000
_FIRST_PARQUET_BATCH_ROWS = 128


def read_parquet(path: Path) -> pl.DataFrame:
    """A small file can decode to any size, so batches double and the total is checked after each."""
    records = pl.scan_parquet(path, glob=False)
    schema = records.collect_schema()
    limits.require_shape(path, 0, len(schema))
    row_count = records.select(pl.len()).collect().item()
    limits.require_shape(path, row_count, len(schema))
    columns = [expr for name, dtype in schema.items() if (expr := _select_parquet_column(name, dtype)) is not None]
    batches: list[pl.DataFrame] = []
    column_bytes: Counter[str] = Counter()
    offset, batch_rows = 0, _FIRST_PARQUET_BATCH_ROWS
    while offset < row_count or not batches:
        batches.append(records.slice(offset, batch_rows).select(columns).collect())
        offset += batch_rows
        for column in batches[-1]:
            sizes = column.str.len_bytes() if column.dtype == pl.String else column.list.len() * 8
            column_bytes[column.name] += int(sizes.cast(pl.Int64).sum())
        for name, size in column_bytes.most_common(1):
            unit = f"bytes in its cells (about {size // min(offset, row_count or 1):,} a cell in column {name[:100]})"
            limits.require_within_limit(path, column_bytes.total(), limits.MAX_BYTES, unit)
        # Stop soon after the limit, if later rows are like those so far.
        rows_within_limit = offset * limits.MAX_BYTES // max(column_bytes.total(), 1)
        batch_rows = min(offset, rows_within_limit - offset + _FIRST_PARQUET_BATCH_ROWS)
    return pl.concat(batches)


def _select_parquet_column(name: str, dtype: pl.DataType) -> pl.Expr | None:
    column = pl.col(name)
    if isinstance(dtype, pl.List):
        return column if dtype.inner.is_numeric() else None
    if dtype.is_nested() or dtype == pl.Binary:
        return None
    return (column.dt.total_seconds(fractional=True) if dtype == pl.Duration else column).cast(pl.String)


def read_json_lines(path: Path, lines: Iterable[str]) -> pl.DataFrame:
    """One row for each line, blank ones too. Numbers keep their spelling."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_float=str, parse_int=str, parse_constant=str)
    names: dict[str, None] = {}
    batches = []
    for batch in batched(enumerate(lines, 1), _JSON_BATCH_ROWS):
        records = []
        for line_number, line in batch:
            records.append(_parse_record(decoder, line, f"{path}, line {line_number}"))
            names.update(dict.fromkeys(records[-1]))
            limits.require_shape(path, line_number, len(names))
        columns = [_create_column(name, [record.get(name) for record in records]) for name in names]
        batches.append(pl.DataFrame(columns or [pl.Series("", [None] * len(records), pl.String)]))
    list_names = {column.name for batch in batches for column in batch if column.dtype == pl.List}
    as_lists = {name: pl.when(pl.col(name).is_not_null()).then(pl.concat_list(name)) for name in list_names}
    batches = [batch.with_columns(as_lists[name] for name in list_names & {*batch.columns}) for batch in batches]
    return pl.concat(batches, how="diagonal_relaxed")


def _parse_record(decoder: json.JSONDecoder, line: str, location: str) -> dict[str, object]:
    try:
        pairs = decoder.decode(line) if line.strip() else ()
    except (ValueError, RecursionError) as error:
        raise CalmosError(f"{location} is not valid JSON ({error}). Each line must be one JSON object.") from error
    if not isinstance(pairs, tuple):
        raise CalmosError(f"{location} is not a JSON object. Each line must be one.")
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise CalmosError(f"{location} has the key {key[:100]!r} twice. Rename or remove one.")
    return record


def _create_column(name: str, values: list[object]) -> pl.Series:
    if any(isinstance(value, list) for value in values):
        lists = [value if value is None or isinstance(value, list) else [value] for value in values]
        return pl.Series(name, [items and list(map(_format_scalar, items)) for items in lists], pl.List(pl.String))
    return pl.Series(name, list(map(_format_scalar, values)), pl.String)


def _format_scalar(value: object) -> str | None:
    if isinstance(value, str):
        return value
    return json.dumps(value) if isinstance(value, bool) else None
