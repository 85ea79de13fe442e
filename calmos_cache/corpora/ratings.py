"""Rows of ratings, as text -> one checked row for each clip."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from calmos_cache.common.errors import CalmosError, format_count, format_error_list, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.names import locate_audio
from calmos_cache.corpora.segments import format_segment_id
from calmos_cache.corpora.spellings import normalize_text, require_one_spelling
from calmos_cache.corpora.splits import SPLITS, drop_split_overlap, parse_split_name
from calmos_cache.corpora.targets import get_score_columns

Scale = tuple[float, float]
RowCheck = tuple[pl.Expr, pl.Expr]  # the error condition, and its message

_CLIP_PROPERTIES = ("system", "split", "language", "kind", "corpus", "group")
_MISSING_SCORES = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none")  # besides an empty cell; only of a target
_MEAN_DIGITS = 10  # of a mean, so that the order of its ratings cannot change it


def parse_number(column: str) -> pl.Expr:
    """Null unless the text is a finite number, with a decimal point or comma."""
    value = pl.col(column).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return pl.when(value.is_finite()).then(value)


def parse_count(column: str) -> pl.Expr:
    return parse_number(column).cast(pl.Int64, strict=False)


def parse_variance(column: str, exponent: int) -> pl.Expr:
    """`exponent` is 2 for a column of standard deviations, and 1 for one of variances."""
    variance = parse_number(column) ** exponent
    return pl.when(variance.is_finite() & (variance >= 0)).then(variance)


def build_number_checks(column: str, noun: str) -> list[RowCheck]:
    return [
        (pl.col(column).is_null(), pl.lit(f"no {noun}")),
        (parse_number(column).is_null(), pl.format(f"the {noun} '{{}}' is not a number", column)),
    ]


def build_score_checks(scale: Scale) -> list[RowCheck]:
    low, high = scale
    message = pl.format(f"the score {{}} is outside {low:g} to {high:g} (for another scale, give --scale)", "mos")
    return [*build_number_checks("mos", "score"), (~parse_number("mos").is_between(low, high), message)]


def validate_rows(rows: pl.DataFrame, checks: Sequence[RowCheck]) -> None:
    """Report every invalid row at once, by its `source` and `line`."""
    if not rows.select(pl.any_horizontal(test for test, _ in checks).any()).item():
        return
    errors = rows.select("source", "line", error=pl.coalesce(pl.when(test).then(text) for test, text in checks))
    messages = errors.drop_nulls().select(pl.format("{}, line {}: {}", "source", "line", "error")).to_series()
    messages = messages.unique(maintain_order=True)  # a line has a row for each of its targets
    raise CalmosError(format_error_list(f"Correct {format_count(len(messages), 'row')}:", messages))


def locate_clips(rows: pl.DataFrame, root: Path, search: bool) -> pl.DataFrame:
    """Add each row's clip `id` and `file`. The columns `start` and `end` remain only if some row is a segment."""
    located = locate_audio(rows["path"].drop_nulls().unique(), root, search)
    rows = rows.join(located, on="path", how="left", maintain_order="left")
    if "start" not in rows.columns:
        return rows
    validate_rows(rows, [(pl.col("segment_error").is_not_null(), pl.col("segment_error"))])
    rows = rows.with_columns(id=format_segment_id()).drop("segment_error")
    if not rows["start"].count():
        return rows.drop("start", "end")
    log.info("%s: its clips are segments of the audio files.", rows["source"][0])
    return rows


def aggregate_ratings(
    rows: pl.DataFrame, root: Path, scale: Scale, is_published: bool, search: bool, targets: Sequence[str] = ()
) -> pl.DataFrame:
    """One row for each rating, or for each clip's mean. A published table may omit some clips' systems.

    `targets`, with the primary one first, are the values of the column `target`. Their scores may be missing.
    """
    if targets:
        is_rated = pl.col("target").is_not_null() & ~pl.col("mos").str.to_lowercase().is_in(_MISSING_SCORES)
        rows = rows.with_columns(mos=pl.when(is_rated).then("mos"))
    properties = [name for name in _CLIP_PROPERTIES if name in rows.columns and rows[name].is_not_null().any()]
    rows = locate_clips(rows, root, search).with_columns(score=parse_number("mos"))
    if "split" in properties:
        splits = {text: parse_split_name(text) or text for text in rows["split"].drop_nulls().unique()}
        rows = rows.with_columns(pl.col("split").replace(splits))
    for name in properties:
        rows = rows.with_columns(normalize_text(name))
        require_one_spelling(rows, name, "value to split by" if name == "group" else name)
    scores = rows["score"]
    if (~scores.is_between(*scale)).sum() > max(10, rows["mos"].count() / 2):
        lowest, highest = scores.drop_nulls().sort()[[0, -1]]
        raise CalmosError(
            f"{rows['source'][0]}: the scores run from {lowest:g} to {highest:g}, mostly outside "
            f"{scale[0]:g} to {scale[1]:g}. Give their scale as --scale LOW HIGH."
        )
    validate_rows(rows, _build_checks(properties, scale, is_published, bool(targets)))
    if "split" in properties:
        rows = _drop_repeated_clips(rows)

    segment_columns = ["start", "end"] if "start" in rows.columns else []
    clips = rows.group_by("id", maintain_order=True).agg(pl.col("file", *segment_columns, *properties).first())
    rating_count = 0
    for target in tuple(targets) or [None]:
        ratings = rows.filter(target=target).drop_nulls("score") if target else rows
        rating_count = max(rating_count, len(ratings))
        columns = get_score_columns(target, next(iter(targets), None))
        statistics = _compute_statistics(ratings, is_published).rename(columns, strict=False)
        clips = clips.join(statistics, on="id", how="left", maintain_order="left")
    if len(clips) < rating_count:
        log.info("%s: averaged %s ratings into %s.", root.name, f"{rating_count:,}", format_count(len(clips), "clip"))
    return clips


def _compute_statistics(ratings: pl.DataFrame, is_published: bool) -> pl.DataFrame:
    """Return each clip's `id` and `mos` for one target, with its `variance` and `ratings` where they are known."""
    has_repeats = ratings["id"].n_unique() < len(ratings)
    given = [name for name in ("variance", "ratings") if name in ratings.columns and ratings[name].count()]
    if given and (is_published or not has_repeats):
        statistics = {name: pl.col(name).first() for name in given}
    elif has_repeats or "listener" in ratings.columns:
        statistics = {"variance": pl.col("score").var().round(_MEAN_DIGITS), "ratings": pl.len()}
    else:
        statistics = {}  # each row is a mean of an unknown number of ratings
    return ratings.group_by("id").agg(mos=pl.col("score").mean().round(_MEAN_DIGITS), **statistics)


def _drop_repeated_clips(rows: pl.DataFrame) -> pl.DataFrame:
    retained = drop_split_overlap(rows, "id")
    if len(retained) < len(rows):
        ids = rows.join(retained, on=["id", "split"], how="anti")["id"].unique(maintain_order=True)
        clips = f"{format_count(len(ids), 'clip')} ({format_truncated_list(ids, 3)})"
        log.warning("Listed in several splits, and used in only one: %s.", clips)
    return retained


def _build_checks(properties: list[str], scale: Scale, is_published: bool, allow_missing: bool) -> list[RowCheck]:
    score_checks = build_score_checks(scale)
    if allow_missing:
        score_checks = [
            (test & pl.col("mos").is_not_null(), pl.col("target") + ": " + text) for test, text in score_checks
        ]
    checks = [
        (pl.col("path").is_null(), pl.lit("no path")),
        *score_checks,
        (pl.col("ambiguous_matches").is_not_null(), pl.format("{} could be {}", "path", "ambiguous_matches")),
    ]
    for name in ("file", *properties):
        column, label = pl.col(name), "value to split by" if name == "group" else name
        if name in ("split", "group") or (name == "system" and not is_published):
            checks.append((column.is_null(), pl.lit(f"no {label}")))
        if name == "split":
            checks.append((~column.is_in(SPLITS), pl.format("the split '{}' is not train, val or test", column)))
            continue
        earlier = column.first().over("id")
        message = pl.format(f"{{}} has the {label} '{{}}' here, but '{{}}' earlier", "path", column, earlier)
        checks.append((column.ne_missing(earlier), message.fill_null(f"the clip has another {label} earlier")))
    return checks
