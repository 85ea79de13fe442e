"""Where a table has each target's scores: a column for each (wide), or rows that name their target (long)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.dimensions import describes_ratings, is_dimension
from calmos_cache.corpora.published import Column, list_source_columns
from calmos_cache.corpora.ratings import parse_count, parse_variance
from calmos_cache.corpora.spellings import normalize_text
from calmos_cache.corpora.tables import LINE_COLUMN, Table, normalize_header
from calmos_cache.corpora.targets import find_target

SCORE_HEADERS = ("mos", "score", "avg_score", "rating")
_MAX_TARGET_COUNT = 100  # a column with more distinct values does not name targets
_COUNT_HEADERS = ("votes", "ratings", "num_ratings", "n_ratings")
_DEVIATION_HEADERS = ("std", "sd", "stdev")
_VARIANCE_HEADERS = ("variance", "var")


class TargetRequest(NamedTuple):
    names: tuple[str, ...] = ()
    is_required: bool = False  # otherwise, a table gives those of `names` that it has


class TargetColumns(NamedTuple):
    """Each of `selections` maps `target`, `mos` and perhaps `variance` and `ratings` to the table's columns."""

    names: tuple[str, ...]
    selections: list[dict[str, Column]]
    dimension_column: str | None = None  # of a long table

    @property
    def used_columns(self) -> set[str]:
        return list_source_columns(column for selection in self.selections for column in selection.values())


def find_wide_columns(table: Table, names: Sequence[str]) -> dict[str, str]:
    """Return the column of each of `names` that the header has."""
    return {name: column for name in names if (column := table.find_column([normalize_header(name)]))}


def list_dimensions(rows: pl.DataFrame, clip: pl.Expr, candidates: Sequence[str]) -> tuple[str, ...]:
    """Return the values of the first of `candidates` that names rating dimensions, in their first spellings."""
    column = next((name for name in candidates if is_dimension(rows, name, clip)), None)
    values = rows[column].drop_nulls().unique(maintain_order=True).to_list() if column else []
    return tuple(value for value in values if find_target(value, values) == value)


def find_target_columns(
    table: Table,
    rows: pl.DataFrame,
    clip: pl.Expr,
    candidates: Sequence[str],
    request: TargetRequest,
    wide_columns: Mapping[str, str],
    score_column: Column | None,
) -> TargetColumns | None:
    """Use the form, wide or long, that has more of the requested targets. Return None if neither has any.

    `clip` identifies a row's clip. `candidates` are the text columns that have no other use.
    """
    found = _select_wide_columns(table, rows, wide_columns, request.is_required)
    if isinstance(score_column, str) and len(found.names) < len(request.names):
        is_default_score = table.find_column(SCORE_HEADERS) in (None, score_column)
        candidates = [name for name in candidates if rows[name].n_unique() <= _MAX_TARGET_COUNT]
        for column in sorted(candidates, key=lambda name: not is_dimension(rows, name, clip)):
            values = rows.select(normalize_text(column)).to_series().drop_nulls().unique(maintain_order=True)
            matches = {value: find_target(value, request.names) for value in values}
            names = tuple(name for name in request.names if name in matches.values())
            if len(names) > len(found.names) and (request.is_required or describes_ratings(rows, column, clip)):
                target = normalize_text(column).replace_strict(matches, return_dtype=pl.String)
                statistics = find_statistics(table, score_column, is_default_score)
                found = TargetColumns(names, [{"target": target, "mos": score_column, **statistics}], column)
                unread_values = [value for value, name in matches.items() if not name]
    if request.is_required and (missing := [name for name in request.names if name not in found.names]):
        raise CalmosError(
            f"{table.path} has no scores for the target {format_truncated_list(missing)}; it begins "
            f"{table.first_row_text!r}. --target takes the headers of score columns, or the values of a column that "
            "names each row's rating dimension."
        )
    if found.dimension_column:
        for line in rows.filter(pl.col(found.dimension_column).is_null())[LINE_COLUMN].head(1):
            raise CalmosError(f"{table.path}, line {line}: no {found.dimension_column}. Name each row's target.")
        if unread_values:  # one may be a misspelled target
            message = "%s: ignored the scores whose %s is %s."
            log.warning(message, table.path.name, found.dimension_column, format_truncated_list(unread_values))
    return found if found.names else None


def _select_wide_columns(
    table: Table, rows: pl.DataFrame, columns: Mapping[str, str], is_required: bool
) -> TargetColumns:
    columns = {name: column for name, column in columns.items() if is_required or rows[column].count()}
    selections: list[dict[str, Column]] = [
        {"target": pl.lit(name), "mos": column, **find_statistics(table, column)} for name, column in columns.items()
    ]
    return TargetColumns(tuple(columns), selections)


def find_statistics(table: Table, score_column: str, is_default_score: bool = False) -> dict[str, Column]:
    """Return the `variance` and `ratings` of `score_column`, under headers such as `sig_std` and `sig_votes`.

    A count with no prefix applies to every score column, but a deviation or variance only to the default one.
    """
    count_prefixes = [f"{score_column}_", ""]
    spread_prefixes = count_prefixes if is_default_score else count_prefixes[:1]

    def find_column(prefixes: list[str], suffixes: Sequence[str]) -> str | None:
        columns = (table.find_column([prefix + suffix]) for prefix in prefixes for suffix in suffixes)
        return next((name for name in columns if name and table.rows[name].dtype == pl.String), None)

    statistics: dict[str, Column] = {}
    if count := find_column(count_prefixes, _COUNT_HEADERS):
        statistics["ratings"] = parse_count(count)
    if deviation := find_column(spread_prefixes, _DEVIATION_HEADERS):
        statistics["variance"] = parse_variance(deviation, exponent=2)
    elif variance := find_column(spread_prefixes, _VARIANCE_HEADERS):
        statistics["variance"] = parse_variance(variance, exponent=1)
    return statistics
