"""What a label table's columns mean: in a custom table, or in a published schema."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import polars as pl

from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list, require_choice
from calmos_cache.common.progress import log
from calmos_cache.corpora.dimensions import reject_crossed_columns, select_dimension
from calmos_cache.corpora.published import FROM_FILE_NAME, PUBLISHED_SCHEMAS, SOURCE_COLUMN, Column, TableSchema
from calmos_cache.corpora.ratings import validate_rows
from calmos_cache.corpora.segments import SEGMENT_COLUMNS, find_segment_columns, parse_segments, reject_unread_segments
from calmos_cache.corpora.splits import SPLIT_NAMES, infer_file_split, parse_split_name
from calmos_cache.corpora.tables import LINE_COLUMN, NO_COLUMN, Table, normalize_header, read_table
from calmos_cache.corpora.target_columns import (
    SCORE_HEADERS,
    TargetRequest,
    find_statistics,
    find_target_columns,
    find_wide_columns,
    list_dimensions,
)
from calmos_cache.corpora.targets import SCORE_COLUMNS, validate_targets
from calmos_cache.corpora.webmushra import resolve_stimuli

_FILE_HEADERS = ("filepath", "file_path", "wav_path", "filename", "file_name", "file", "wav")
# Each column's canonical name comes first, and has precedence over its aliases.
COLUMN_NAMES = {
    "path": ("path", *_FILE_HEADERS, "audio", "audio_filepath"),
    "mos": SCORE_HEADERS,
    "system": ("system", "system_id", "systemid"),
    "split": ("split", "set", "subset", "partition"),
    "listener": ("listener", "listener_id", "listenerid"),
    "language": ("language",),
    "kind": ("kind",),
    "corpus": ("corpus",),
}
# The other names that --column takes. They select what a row rates.
_ROW_OPTIONS = (*SEGMENT_COLUMNS, "dimension")
# Under these headers, train and test may describe a listening test's phases, or a synthesis system's data.
_AMBIGUOUS_SPLIT_HEADER = r"phase|stage|trial|block|session|round|speaker|spk|voice|source"

Spellings = Mapping[str, tuple[str, ...]]  # the headers that each canonical column may have


class Labels(NamedTuple):
    rows: pl.DataFrame  # `source`, `line`, and the canonical columns as text
    schema: TableSchema | None  # None for a custom table
    targets: tuple[str, ...] = ()  # the values of the column `target`, which is null in the rows of any other


def read_labels(
    path: Path, overrides: Mapping[str, str], split_by: str | None, request: TargetRequest | None
) -> Labels:
    """`overrides` maps canonical names to headers. The `split_by` column is returned as `group`.

    Without a `request`, the targets are those of the published schema, unless `overrides` selects one score.
    """
    for name in overrides:
        require_choice("--column's name", name, [*COLUMN_NAMES, *_ROW_OPTIONS])
    row_options = {name: value for name, value in overrides.items() if name in _ROW_OPTIONS}
    ignored = {name for name, value in overrides.items() if normalize_header(value) == NO_COLUMN} - {"path", "mos"}
    overrides = {name: value for name, value in overrides.items() if name not in (*_ROW_OPTIONS, *ignored)}
    spellings = apply_overrides(COLUMN_NAMES, overrides)

    score_headers = [*spellings["mos"], *map(normalize_header, request.names if request else ())]

    def is_header(names: list[str]) -> bool:
        is_custom = all(set(names) & set(headers) for headers in (spellings["path"], score_headers))
        return is_custom or any(schema.matches_header(names) for schema in PUBLISHED_SCHEMAS)

    table = read_table(path, is_header)
    schema, rows = _detect_schema(table)
    selects_score = "mos" in overrides or "dimension" in row_options
    if not request and (selects_score or not (schema and schema.has_dimension_rows)):
        request = TargetRequest(schema.targets if schema and not selects_score else ())
    wide_columns = find_wide_columns(table, request.names) if request and "mos" not in overrides else {}
    if schema:
        # A column that the user added or selected has precedence over the schema's.
        added = {"system", "split", "language", "kind"}.intersection(table.header).difference(schema.fields.split())
        columns = _get_published_columns(schema, path)
        columns |= {name: table.find_column(spellings[name]) for name in [*overrides, *sorted(added)]}
        if isinstance(score := columns["mos"], str) and "variance" in columns and score != schema.columns["mos"]:
            # The schema's statistics describe its default score.
            columns |= {"variance": None, "ratings": None, **find_statistics(table, score)}
        for field in schema.fields.split():
            table.find_column([field])  # rejects a repeated header or an overlong cell
        if schema.stimulus_column:
            rows = resolve_stimuli(table, rows, schema.stimulus_column)
        rows = _filter_scored_rows(schema, path, rows)
    else:
        if request and 0 < len(wide_columns) == len(request.names):
            ignored.add("mos")
        spellings_used = {name: spellings[name] for name in spellings if name not in ignored}
        columns = _find_custom_columns(table, spellings_used, needs_score=not wide_columns)
    require_columns(table, overrides, columns)
    if split_by not in (None, "clip", "system"):
        columns["group"] = table.find_column(spellings.get(normalize_header(split_by), [normalize_header(split_by)]))
    selected = {name: column for name, column in columns.items() if column is not None and name not in ignored}
    rows, targets = _select_ratings(table, rows, schema, selected, row_options, request, wide_columns)
    if schema and schema.has_unique_clips:
        is_repeated = ~pl.col("path").is_first_distinct()
        if targets:
            is_repeated = is_repeated.over("target") & pl.col("target").is_not_null()
        validate_rows(rows, [(is_repeated, pl.format("{} occurs twice (keep the rows of one rating scale)", "path"))])
    return Labels(rows, schema, targets)


def _select_ratings(
    table: Table,
    rows: pl.DataFrame,
    schema: TableSchema | None,
    columns: dict[str, Column],
    options: dict[str, str],
    request: TargetRequest | None,
    wide_columns: dict[str, str],
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Select `columns` from the rows that rate one dimension or the targets, with the segment that each rates.

    Also returns the targets that the table has. Without a `request`, they are all of its rating dimensions.
    """
    segment_columns = find_segment_columns(table, options)
    used_columns = schema.fields.split() if schema else []
    for name, column in (columns | segment_columns).items():
        if isinstance(column, str):
            used_columns.append(column)
            if name != "mos" and rows[column].dtype != pl.String:
                raise _create_list_error(table, column)
    text_columns = [column.name for column in table.rows[:, : len(table.header)] if column.dtype == pl.String]
    candidates = [name for name in text_columns if name not in used_columns]
    path = pl.col(columns["path"]) if isinstance(columns["path"], str) else columns["path"]
    clip = pl.struct(path.alias("#path"), *segment_columns.values()).alias("#clip")

    request = request or TargetRequest(list_dimensions(rows, clip, candidates))
    targets = find_target_columns(table, rows, clip, candidates, request, wide_columns, columns.get("mos"))
    if not targets and "mos" not in columns:
        raise CalmosError(f"{table.path} has no score in the columns {format_truncated_list(wide_columns)}.")
    if targets:
        validate_targets(targets.names)
        candidates = [name for name in candidates if name not in targets.used_columns]
        columns = {name: column for name, column in columns.items() if name not in SCORE_COLUMNS}
    reject_unread_segments(table, rows, clip, candidates, options)
    rows = select_dimension(table.path, rows, clip, candidates, options.get("dimension"))
    if "dimension" not in options and not (schema and "listener" in schema.columns):
        listener = columns.get("listener")
        if targets and targets.dimension_column:
            clip = pl.struct(clip, pl.col(targets.dimension_column).alias("#target")).alias("#clip")
        reject_crossed_columns(table.path, rows, clip, candidates, listener if isinstance(listener, str) else None)
    common = {"source": pl.lit(str(table.path)), "line": LINE_COLUMN, **columns, **segment_columns}
    frames = [_explode_ratings(rows.select(**common, **scores)) for scores in (targets.selections if targets else [{}])]
    rows = pl.concat(frames, how="diagonal")
    return parse_segments(rows, segment_columns), targets.names if targets else ()


def _create_list_error(table: Table, column: str) -> CalmosError:
    return CalmosError(f"{table.path}: the column {column!r} contains lists. Give one value in each row.")


def _explode_ratings(rows: pl.DataFrame) -> pl.DataFrame:
    """Give each rating its own row, where `mos` is a list."""
    if rows["mos"].dtype != pl.List:
        return rows
    rows = rows.explode("mos", empty_as_null=True)
    return rows.with_columns(pl.col("mos").cast(pl.String), listener=pl.lit("unknown"))


def apply_overrides(spellings: Spellings, overrides: Mapping[str, str]) -> Spellings:
    """Replace the spellings of each column that --column names."""
    for name in overrides:
        require_choice("--column's name", name, spellings)
    return {**spellings, **{name: (normalize_header(header),) for name, header in overrides.items()}}


def require_columns(table: Table, overrides: Mapping[str, str], columns: Mapping[str, Column | None]) -> None:
    if missing := [header for name, header in overrides.items() if columns.get(name) is None]:
        first_row = table.first_row_text
        raise CalmosError(f"{table.path} has no column {missing[0]!r}; it begins {first_row!r}. Correct --column.")


def _detect_schema(table: Table) -> tuple[TableSchema | None, pl.DataFrame]:
    source = table.path.absolute().as_posix()
    if table.rows.is_empty():
        return None, table.rows
    list_columns = {column.name for column in table.rows if column.dtype != pl.String}
    for schema in PUBLISHED_SCHEMAS:
        may_match = schema.matches_header(table.header) and (schema.stimulus_column or "path" not in table.header)
        if may_match and (names := sorted(schema.text_fields & list_columns)):
            raise _create_list_error(table, names[0])
        if schema.stimulus_column and schema.matches_header(table.header):
            return schema, table.rows
        if "path" in table.header:
            continue
        fields, rows = schema.fields.split(), table.rows.with_columns(pl.lit(source).alias(SOURCE_COLUMN))
        if schema.is_headerless and not table.header and table.rows.width == len(fields) + 1:
            rows.columns = [*fields, LINE_COLUMN, SOURCE_COLUMN]
        elif not schema.matches_header(table.header):
            continue
        if not re.search(schema.table_path_pattern, source):
            continue
        if re.search(schema.clip_path_pattern, rows.head(1).select(schema.columns["path"]).item() or ""):
            return schema, rows
    return None, table.rows


def _get_published_columns(schema: TableSchema, path: Path) -> dict[str, Column | None]:
    split = infer_file_split(path) if schema.split == FROM_FILE_NAME else schema.split
    metadata = {"language": schema.language, "kind": schema.kind, "split": split}
    constants = {name: pl.lit(value) if isinstance(value, str) else value for name, value in metadata.items()}
    return {**constants, **schema.columns}


def _filter_scored_rows(schema: TableSchema, path: Path, rows: pl.DataFrame) -> pl.DataFrame:
    scored = rows if schema.row_filter is None else rows.filter(schema.row_filter.fill_null(True))
    if dropped_count := len(rows) - len(scored):
        log.info("%s: left out %s that %s does not score.", path.name, format_count(dropped_count, "row"), schema.title)
    return scored


def _find_custom_columns(table: Table, spellings: Spellings, needs_score: bool) -> dict[str, Column | None]:
    columns = {name: table.find_column(names) for name, names in spellings.items()}
    if not columns["path"] or (needs_score and not columns["mos"]):
        path, mos = spellings["path"][0], spellings.get("mos", ["mos"])[0]
        raise CalmosError(
            f"{table.path} has no header with the columns {path} and {mos}; it begins {table.first_row_text!r}. "
            "Name its columns path,mos[,system,split], or pass --column path=NAME --column mos=NAME. For several "
            "score columns, such as SIG, BAK and OVRL, pass their headers as --target."
        )
    if "split" in spellings and columns["split"] != spellings["split"][0]:
        columns["split"] = _find_split_column(table, columns["split"])
    return dict(columns)


def _find_split_column(table: Table, alias: str | None) -> str | None:
    """A column called `set` may have another meaning, and the split may be under any other header."""
    alias_values = table.rows[alias].drop_nulls().unique(maintain_order=True).to_list() if alias else []
    if any(isinstance(value, str) and parse_split_name(value) for value in alias_values):
        return alias
    for column in table.rows.drop(LINE_COLUMN):
        if column.dtype != pl.String or column.is_empty() or (column[0] or "").lower() not in SPLIT_NAMES:
            continue
        splits = {SPLIT_NAMES.get(text.lower()) for text in column.drop_nulls().unique()}
        if len(splits) > 1 and None not in splits:
            if "val" not in splits and re.search(_AMBIGUOUS_SPLIT_HEADER, column.name):
                raise CalmosError(
                    f"{table.path}: the column {column.name!r} has train and test, but may not be the corpus's "
                    f"split. Pass --column split={column.name} to use it, or --column split={NO_COLUMN}."
                )
            log.info("%s: splits are from the column %s.", table.path.name, column.name)
            return column.name
    if alias_values:
        examples = format_truncated_list(alias_values, 3)
        log.warning("%s: ignored the column %s (%s), which names no train, val or test.", table.path, alias, examples)
    return None
