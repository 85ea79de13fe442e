"""Segments: clips that are a time range of an audio file, with ids such as `a.wav#1.5-4`."""

import re
from collections.abc import Mapping, Sequence
from itertools import product

import polars as pl

from calmos_cache.audio.recordings import MAX_SECONDS
from calmos_cache.common.errors import CalmosError
from calmos_cache.corpora.tables import NO_COLUMN, Table, normalize_header

SEGMENT_COLUMNS = ("start", "end", "duration")
_MIN_FILES = 3  # one for each split

_STEMS = {"start": "start|begin|onset", "end": "end|stop", "duration": "duration|dur|length", "offset": "offset"}
_UNIT = r"(?:_?[(\[]?(?:s|secs?|seconds|ms|msec|milliseconds)[)\]]?)?"
_HEADER = r"(?:(?:segment|seg|clip|time|t)_?)?(?:{})(?:_?time(?:stamp)?)?" + _UNIT
_MILLISECONDS = r"(?:_|\(|\[|start|end|time|offset|duration)(?:ms|msec|milliseconds)\W?$"
_DATE = (
    r"(?:19[7-9]|2\d\d)\d-\d\d-\d\d"  # workbooks store a time without a date in 1899 or 1900
    r"|\d+[/.]\d+[/.]\d+|[A-Za-z]{3}.* 2\d{3}\b|\d\d:\d\d.* 2\d{3}$|:\d\d\s?(?i:[ap]m)"
    r"|^1\d{9}(?:\d{3})?(?:\.\d+)?$"  # Unix time, in seconds or milliseconds
)
_SAMPLE_HEADER = r"(start|begin|offset|end|stop)_?(sample|frame)s?|(sample|frame)_?(start|offset|end)"
_BOUND_HEADER = r"(?<!re)start|begin(?!ner)|onset|offset|(^|_)((?<!to_)end|stop|from|t[01]|[tx]min)($|_)"
_SUBDIVISION_HEADER = r"segment|chunk|excerpt|(^|_)seg($|_)|^((audio|mic|wav|stereo)_?)?channel"
_CLOCK = r"^(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)$"
_SUFFIX = r"#(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)?$"


def split_segment_id(clip_id: str) -> tuple[str, str]:
    """Split `clip_id` into its file's id and its segment suffix, which is empty for an entire file."""
    match = re.search(_SUFFIX, clip_id) if "#" in clip_id else None
    return (clip_id[: match.start()], match.group()) if match else (clip_id, "")


def get_recording_key() -> pl.Expr:
    """The unit of a split by clip: the file of a segment, and the `digest` of any other clip.

    Segments of one file share their speaker and channel, and may overlap. With too few files to fill the splits,
    the key is the `digest` throughout.
    """
    file_id = pl.col("id").str.replace(_SUFFIX, "")
    is_segmented = (file_id != pl.col("id")).any().over(file_id)
    return pl.when(is_segmented & (file_id.n_unique() >= _MIN_FILES)).then(file_id).otherwise("digest")


def _may_contain_times(column: pl.Series) -> bool:
    """Rating platforms export the dates when each rating started and ended, under the same headers as segments."""
    return column.dtype == pl.String and column.count() > 0 and not column.str.contains(_DATE).any()


def _has_digits(column: pl.Series) -> bool:
    """A column such as `onset` or `stop` may contain phonemes instead of times."""
    return bool(column.str.contains(r"\d").any())


def find_segment_columns(table: Table, overrides: Mapping[str, str]) -> dict[str, str]:
    """The table's columns for `start`, and for `end` or `duration`. Empty if its clips are entire files."""
    if _is_disabled(overrides):
        return {}

    def find_column(name: str) -> str | None:
        if name in overrides:
            if column := table.find_column([normalize_header(overrides[name])]):
                return column
            raise CalmosError(f"{table.path} has no column {overrides[name]!r}. Correct --column {name}.")
        headers = _find_time_headers(table, _STEMS[name])
        return table.find_column([name] if name in headers else [f"{name} time", *headers])

    start, end = find_column("start"), find_column("end")
    # `offset` is the end beside `onset`, and the start beside a duration, as in NeMo manifests.
    offset = find_column("offset")
    if start and "onset" in start:
        end = end or offset
    has_duration = not end and (start or offset or "duration" in overrides)
    duration = find_column("duration") if has_duration else None
    if offset and not (start or end or duration) and not table.rows[offset].str.contains(r"^0*[.,]?0*$").all():
        raise CalmosError(
            f"{table.path} has the column {offset!r} but no duration or end. If clips start there, pass --column "
            f"start={offset}; to rate entire files, pass --column start={NO_COLUMN}."
        )
    candidates = {"start": start or (offset if offset != end else None), "end": end, "duration": duration}
    columns = {name: column for name, column in candidates.items() if column}
    if any(name in overrides or _has_digits(table.rows[column]) for name, column in columns.items()):
        return columns
    _reject_ambiguous_bounds(table)
    return {}


def _reject_ambiguous_bounds(table: Table) -> None:
    """Numbers under `from` and `to` may be times, but also the speakers or sample rates of a conversion."""
    starts, ends = (_find_time_headers(table, stems) for stems in ("from|t0|[tx]min", "to|t1|[tx]max"))
    for start, end in product(starts, ends):
        if table.rows.select((_parse_seconds(start, start) < _parse_seconds(end, end)).any()).item():
            raise CalmosError(
                f"{table.path}: the columns {start!r} and {end!r} may select a segment of each file. If so, pass "
                f"--column start={start} --column end={end}. To rate entire files, pass --column start={NO_COLUMN}."
            )


def _find_time_headers(table: Table, stems: str) -> list[str]:
    headers = [header for header in table.header if re.fullmatch(_HEADER.format(stems), header)]
    return [header for header in headers if _may_contain_times(table.rows[header])]


def reject_unread_segments(
    table: Table, rows: pl.DataFrame, clip: pl.Expr, candidates: Sequence[str], overrides: Mapping[str, str]
) -> None:
    """Reject a table whose unused columns, `candidates`, show that its rows rate different segments of a `clip`."""
    if _is_disabled(overrides):
        return
    for name in candidates:
        is_bound = re.search(_BOUND_HEADER, name) and _may_contain_times(rows[name]) and _has_digits(rows[name])
        if not is_bound and not re.search(_SUBDIVISION_HEADER, name):
            continue
        is_sample_index = re.fullmatch(_SAMPLE_HEADER, name) and not find_segment_columns(table, overrides)
        if is_sample_index or rows.select((pl.col(name).n_unique().over(clip) > 1).any()).item():
            raise CalmosError(
                f"{table.path}: the column {name!r} appears to select a segment or channel of each file. Give segments "
                f"as the columns start and end, in seconds. To rate entire files, pass --column start={NO_COLUMN}."
            )


def _is_disabled(overrides: Mapping[str, str]) -> bool:
    return any(normalize_header(overrides.get(name)) == NO_COLUMN for name in SEGMENT_COLUMNS)


def parse_segments(rows: pl.DataFrame, columns: Mapping[str, str]) -> pl.DataFrame:
    """Replace the text columns that `columns` names by `start` and `end` in seconds, and `segment_error`.

    A null `end` is the end of the file, and both are null for an entire file. A `path` may carry a segment suffix.
    """
    if not columns and not rows["path"].str.contains(_SUFFIX).any():
        return rows
    seconds = {name: _parse_seconds(name, header) for name, header in columns.items()}
    errors = []
    for name, header in columns.items():
        is_invalid = pl.col(name).is_not_null() & ~seconds[name].is_between(0, MAX_SECONDS).fill_null(False)
        message = f"{header} '" + pl.col(name) + f"' is not a time from 0 to {MAX_SECONDS:,} seconds"
        errors.append(pl.when(is_invalid).then(message))
    suffix_start, suffix_end = (pl.col("path").str.extract(_SUFFIX, group).cast(pl.Float64) for group in (1, 2))
    start = pl.coalesce(seconds.get("start"), suffix_start, 0.0).round(6)
    end = pl.coalesce(start + seconds["duration"] if "duration" in seconds else seconds.get("end"), suffix_end).round(6)
    errors.append(pl.when(end <= start).then(pl.format("the segment's end {} is not after its start {}", end, start)))
    return rows.with_columns(
        path=pl.col("path").str.replace(_SUFFIX, ""),
        start=pl.when((start > 0) | end.is_not_null()).then(start),
        end=end,
        segment_error=pl.coalesce(errors) + f" (to rate entire files, pass --column start={NO_COLUMN})",
    ).drop("duration", strict=False)


def format_segment_id() -> pl.Expr:
    """The column `id`, with the suffix for `start` and `end`."""
    times = (pl.col(name).cast(pl.Decimal(18, 6), strict=False) for name in ("start", "end"))
    start, end = (time.cast(pl.String).str.replace(r"\.?0+$", "") for time in times)
    return pl.coalesce(pl.format("{}#{}-{}", "id", start, end.fill_null("")), "id")


def _parse_seconds(column: str, header: str) -> pl.Expr:
    """Accepts a number, or [hours:]minutes:seconds."""
    text = pl.col(column).str.replace(",", ".", literal=True)
    hours, minutes, seconds = (text.str.extract(_CLOCK, group).cast(pl.Float64) for group in (1, 2, 3))
    units_per_second = 1000 if re.search(_MILLISECONDS, header) else 1
    # 1,500 is no decimal in milliseconds, nor beside decimal points.
    has_grouping = pl.col(column).str.contains(r"^[1-9]\d{0,2},\d{3}$")
    is_ambiguous = has_grouping & (pl.col(column).str.contains(".", literal=True).any() | (units_per_second > 1))
    number = pl.when(~is_ambiguous).then(text.cast(pl.Float64, strict=False) / units_per_second)
    return pl.coalesce(number, 3600 * hours.fill_null(0) + 60 * minutes + seconds)
