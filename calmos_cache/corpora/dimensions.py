"""Long tables, with a row for each rating dimension (SIG, BAK, OVRL): one dimension is selected, and none averaged."""

import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.tables import LINE_COLUMN, NO_COLUMN, normalize_header
from calmos_cache.corpora.targets import OVERALL_PATTERN

_MAX_DIMENSIONS = 12
_is_overall = re.compile(OVERALL_PATTERN).fullmatch
_DIMENSION_HEADER = (
    r"dimension|scale|attribute|aspect|metric|criteri|measure(?!d)|axis|(rating|score|test)_?type"
    r"|question(?!naire|_?(no|number|index|order)$)"
)
_DIMENSION_WORDS = {
    "sig", "bak", "ovrl", "ovr", "overall", "mos", "cmos", "smos", "nmos", "dmos", "quality", "naturalness",
    "similarity", "intelligibility", "noisiness", "coloration", "discontinuity", "loudness", "prosody", "signal",
    "background",
}  # fmt: skip
_LISTENER = (
    r"listener|rater|judge|annotator|worker|subject|participant|user|assessor|evaluator|respondent|reviewer"
    r"|panell?ist|expert|tester|voter|(^|_)(pid|uid|uuid)$"
)
# Columns that distinguish repeated ratings of one dimension.
_REPETITION_HEADER = (
    r"repe|trial|session|round|order|block|page|batch|time|date|gender|sex|device|e_?mail"
    r"|^((rating|vote|response|row|first|last)_?)?(id|idx|index|n|no|number|name|rep|run|age|day|lab|vote)$"
)


def select_dimension(
    path: Path, rows: pl.DataFrame, clip: pl.Expr, candidates: Sequence[str], requested: str | None
) -> pl.DataFrame:
    """The rows of the `requested` dimension, else of overall quality.

    `clip` identifies a row's clip. `candidates` are the text columns that have no other use.
    """
    if normalize_header(requested) == NO_COLUMN:
        return rows
    candidates = [name for name in candidates if rows[name].n_unique() <= _MAX_DIMENSIONS or requested]
    if requested:
        matches = [name for name in candidates if normalize_header(requested) in _get_values(rows[name])]
        if not matches:
            raise CalmosError(f"No column of {path} contains the value {requested!r}. Correct --column dimension.")
        matches.sort(key=lambda name: not is_dimension(rows, name, clip))
        selected = _filter_dimension(path, rows, matches[0], normalize_header(requested))
        if unrated_count := rows.select(clip).n_unique() - selected.select(clip).n_unique():
            log.warning("%s: left out %s with no %s row.", path.name, format_count(unrated_count, "clip"), requested)
        rows = selected
    while columns := [name for name in candidates if is_dimension(rows, name, clip)]:
        overall = {name: list(filter(_is_overall, _get_values(rows[name]))) for name in columns}
        column = next((name for name in columns if len(overall[name]) == 1), None)
        if not column:
            raise _create_ambiguity_error(path, rows[columns[0]])
        selected = _filter_dimension(path, rows, column, overall[column][0])
        if selected.select(clip).n_unique() < rows.select(clip).n_unique():  # only the user may leave clips out
            raise _create_ambiguity_error(path, rows[column])
        message = "%s: scores are the rows with %s %s. --column dimension=VALUE selects another, and --target several."
        log.warning(message, path.name, column, selected[column][0])
        rows = selected
    return rows


def reject_crossed_columns(
    path: Path, rows: pl.DataFrame, clip: pl.Expr, candidates: Sequence[str], listener_column: str | None
) -> None:
    """Reject a dimension column of any name or language, by its structure: most clips have each value equally often."""
    listeners = [listener_column] if listener_column else [name for name in candidates if re.search(_LISTENER, name)]
    rows = rows.with_columns(pl.struct(clip, *listeners).rank("dense").alias("#rating"))
    rating_count = rows["#rating"].n_unique()
    if not 1 < rating_count < len(rows):
        return
    for name in candidates:
        value_count = rows[name].n_unique()
        if not 1 < value_count <= _MAX_DIMENSIONS or rows[name].has_nulls() or re.search(_REPETITION_HEADER, name):
            continue
        counts = rows.group_by("#rating", name).len("#count")
        is_crossed = (pl.len() == value_count) & (pl.col("#count").n_unique() == 1)
        crossed_count = counts.group_by("#rating").agg(is_crossed.alias("#crossed"))["#crossed"].sum()
        if crossed_count >= 0.8 * rating_count and not re.search(_LISTENER, rows[name][0].lower()):
            raise _create_ambiguity_error(path, rows[name])


def _get_values(column: pl.Series) -> list[str]:
    return list(dict.fromkeys(map(normalize_header, column.drop_nulls().unique(maintain_order=True))))


def is_dimension(rows: pl.DataFrame, name: str, clip: pl.Expr) -> bool:
    values = _get_values(rows[name])
    if not 1 < len(values) <= _MAX_DIMENSIONS:
        return False
    has_header = re.search(_DIMENSION_HEADER, name)
    word_count = len(_DIMENSION_WORDS.intersection(values))
    if word_count == len(values) or (word_count > 1 and has_header):
        return True
    # A column that is constant within each clip, such as a guidance `scale` or a distortion, describes the clip.
    has_hint = has_header or word_count > 1 or all(_DIMENSION_WORDS & set(key.split("_")) for key in values)
    return bool(has_hint) and _varies_within_clips(rows, name, clip)


def describes_ratings(rows: pl.DataFrame, name: str, clip: pl.Expr) -> bool:
    """Whether the column `name` may be a property of each rating, and not of its clip."""
    has_hint = re.search(_DIMENSION_HEADER, name) or _DIMENSION_WORDS.issuperset(_get_values(rows[name]))
    return bool(has_hint) or _varies_within_clips(rows, name, clip)


def _varies_within_clips(rows: pl.DataFrame, name: str, clip: pl.Expr) -> bool:
    return rows.select((pl.col(name).n_unique().over(clip) > 1).any()).item()


def _filter_dimension(path: Path, rows: pl.DataFrame, column: str, value: str) -> pl.DataFrame:
    for line in rows.filter(pl.col(column).is_null())[LINE_COLUMN].head(1):
        raise CalmosError(f"{path}, line {line}: no {column}. Every row must name its rating dimension.")
    spellings = [text for text in rows[column].unique() if normalize_header(text) == value]
    return rows.filter(pl.col(column).is_in(spellings))


def _create_ambiguity_error(path: Path, column: pl.Series) -> CalmosError:
    values = format_truncated_list(text[:40] for text in column.drop_nulls().unique(maintain_order=True))
    return CalmosError(
        f"{path}: the column {column.name!r} ({values}) appears to name rating dimensions, which cannot be averaged. "
        "Select one with --column dimension=VALUE, or several with --target. If its rows are repeated ratings of one "
        f"dimension, pass --column dimension={NO_COLUMN}."
    )
