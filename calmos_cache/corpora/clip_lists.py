"""Tables that list clips to be scored, with or without labels."""

from pathlib import Path

import polars as pl

from calmos_cache.corpora.columns import COLUMN_NAMES
from calmos_cache.corpora.ratings import locate_clips, validate_rows
from calmos_cache.corpora.reader import TableOptions, read_corpus
from calmos_cache.corpora.segments import find_segment_columns, parse_segments
from calmos_cache.corpora.tables import LINE_COLUMN, read_table

_ANY_SCALE = TableOptions(scale=(-1e9, 1e9))


def read_clip_list(path: Path) -> pl.DataFrame:
    """One row for each clip, with `id`, `file` and, for segments, `start` and `end`, as in `Corpus.clips`."""
    table = read_table(path, lambda names: not set(names).isdisjoint(COLUMN_NAMES["path"]))
    path_column = table.find_column(COLUMN_NAMES["path"])
    if not path_column or table.find_column(COLUMN_NAMES["mos"]):
        return read_corpus(path, _ANY_SCALE).clips
    segment_columns = find_segment_columns(table, {})
    rows = table.rows.select(source=pl.lit(str(path)), line=LINE_COLUMN, path=path_column, **segment_columns)
    rows = parse_segments(rows.drop_nulls("path"), segment_columns)
    rows = locate_clips(rows, table.path.absolute().parent, search=True)
    message = pl.format("{} could mean {} (give a longer path)", "path", "ambiguous_matches")
    validate_rows(rows, [(pl.col("ambiguous_matches").is_not_null(), message)])
    return rows.unique("id", maintain_order=True).drop("source", "line", "path", "ambiguous_matches")
