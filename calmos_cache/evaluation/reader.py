"""Files and data frames of predictions -> named sources -> validated rows, matched to the ids of a corpus."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import polars as pl

from calmos_cache.common.arguments import StrPath, expand_user, resolve_path
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log
from calmos_cache.corpora.columns import COLUMN_NAMES, apply_overrides, require_columns
from calmos_cache.corpora.names import match_names, normalize_path
from calmos_cache.corpora.ratings import Scale, build_number_checks, build_score_checks, parse_number, validate_rows
from calmos_cache.corpora.reader import DEFAULT_SCALE
from calmos_cache.corpora.spellings import normalize_text, require_one_spelling
from calmos_cache.corpora.splits import normalize_split
from calmos_cache.corpora.tables import LINE_COLUMN, Table, convert_records, normalize_header, read_table
from calmos_cache.evaluation.results import SCALE_COLUMNS

# A study's predictions.csv has several runs, which differ in these columns.
RUN_COLUMNS = ("backbone", "method", "seed", "case", "layer", "trained_on", "target", "mapping")
_STUDY_COLUMNS = (*RUN_COLUMNS, "seen", *SCALE_COLUMNS, "unit", "constant_prediction")
_HEADER_NAMES = {
    **{name: (name,) for name in ("corpus", "split", *_STUDY_COLUMNS)},
    **{name: COLUMN_NAMES[name] for name in ("path", "mos", "system")},
    "id": ("id", "sample_id"),
    "prediction": ("prediction", "answer", "pred_score", "pred", "predicted", "predicted_mos", "mos_pred"),
}
_TARGET_HEADERS = ("{}_pred", "{}_prediction", "prediction_{}")  # besides the bare name, which may be the truth


@runtime_checkable
class PandasFrame(Protocol):
    """Identifies a pandas data frame without importing pandas."""

    @property
    def index(self) -> Any: ...

    def to_csv(self, *, index: bool) -> str: ...


type Predictions = StrPath | pl.DataFrame | PandasFrame


@dataclass(frozen=True)
class Source:
    """One predictor's file or data frame."""

    name: str
    content: Path | pl.DataFrame
    is_named: bool  # by the user

    @property
    def path(self) -> Path | None:
        return self.content if isinstance(self.content, Path) else None

    @property
    def location(self) -> str:
        """For messages."""
        return str(self.path or f"the data frame {self.name!r}")


def parse_sources(predictions: Predictions | Sequence[Predictions] | Mapping[str, Predictions]) -> list[Source]:
    """An unnamed file is named by its stem, after as many directories as make it distinct."""
    if isinstance(predictions, Mapping):
        pairs: list[tuple[str | None, Any]] = [(str(name).strip(), value) for name, value in predictions.items()]
    else:
        pairs = list(map(_split_name, predictions if isinstance(predictions, list | tuple) else [predictions]))
    contents = [_convert_content(value) for _, value in pairs]
    paths = [
        content
        for (name, _), content in zip(pairs, contents, strict=True)
        if name is None and isinstance(content, Path)
    ]
    sources = []
    for number, ((name, _), content) in enumerate(zip(pairs, contents, strict=True), 1):
        default_name = _get_distinct_name(content, paths) if isinstance(content, Path) else f"predictor {number}"
        sources.append(Source(default_name if name is None else name, content, name is not None))
    for name, count in Counter(source.name for source in sources).items():
        if not name or count > 1:
            raise CalmosError(f"The predictor name {name!r} is empty or repeated. Name each one as NAME=FILE.")
    return sources


def _split_name(value: Any) -> tuple[str | None, Any]:
    if isinstance(value, str) and "=" in value and not expand_user(value).exists():
        name, _, path = value.partition("=")
        return name.strip(), path
    return None, value


def _convert_content(value: object) -> Path | pl.DataFrame:
    return resolve_path(value) if isinstance(value, str | os.PathLike) else convert_data_frame(value)


def convert_data_frame(frame: object) -> pl.DataFrame:
    """Return the scalar columns of a polars or pandas data frame as text. A pandas index may become a column."""
    if isinstance(frame, pl.DataFrame):
        names = [
            name
            for name, dtype in frame.schema.items()
            if not dtype.is_nested() and dtype not in (pl.Binary, pl.Object, pl.Duration)
        ]
        return frame.select(frame[name].cast(pl.String) for name in names)
    if not isinstance(frame, PandasFrame):
        raise CalmosError(f"Expected a path or a polars or pandas data frame, but got {type(frame).__name__}.")
    text = frame.to_csv(index=None not in frame.index.names or frame.index.inferred_type == "string")
    table = pl.read_csv(text.encode(), infer_schema=False, raise_if_empty=False)
    if table.columns[:1] == [""]:  # an unnamed index of text holds the ids only if no other column can
        return table.rename({"": "id"}) if table.width == 2 else table.drop("")
    return table


def _get_distinct_name(path: Path, paths: Sequence[Path]) -> str:
    def list_candidates(candidate_path: Path) -> list[str]:
        *directories, _ = candidate_path.parts[1:] or [""]
        prefixes = ["".join(f"{name}/" for name in directories[start:]) for start in range(len(directories), -1, -1)]
        return [prefix + name for prefix in prefixes for name in (candidate_path.stem, candidate_path.name)]

    others = {name for other in paths if other != path for name in list_candidates(other)}
    return next((name for name in list_candidates(path) if name not in others), str(path))


def read_predictions(
    source: Source, overrides: Mapping[str, str], targets: Sequence[str], scale: Scale | None, with_scores: bool
) -> pl.DataFrame:
    """Return a row for each prediction, with its `source` and `line`. `target` is null unless the table names it.

    Args:
        source: The table.
        overrides: Header names by column.
        targets: The names that a column of predictions may have.
        scale: That of the true scores, unless a study states its own.
        with_scores: Whether the table must contain the true scores.
    """
    header_names = apply_overrides(_HEADER_NAMES, overrides)
    keys = {target: normalize_header(target) for target in targets}
    score_headers = {*header_names["prediction"], *header_names["mos"], *keys.values(), normalize_header(source.name)}
    score_headers |= {pattern.format(key) for pattern in _TARGET_HEADERS for key in keys.values()}

    def is_header(names: list[str]) -> bool:
        has_id = set(names) & {*header_names["path"], *header_names["id"]}
        return bool(has_id and (score_headers.intersection(names) or len(list(filter(None, names))) == 2))

    if isinstance(source.content, Path):
        table = read_table(source.content, is_header)
    else:
        table = convert_records(Path(source.location), source.content)
    columns = {name: table.find_column(names) for name, names in header_names.items()}
    filled_columns = [column.name for column in table.rows.drop(LINE_COLUMN) if column.count()]
    if not table.header and len(filled_columns) == 2:  # a challenge's answer.txt
        columns["id"], columns["prediction"] = filled_columns
    require_columns(table, overrides, columns)
    # In an external table, `method` may mean the system, and `target` the true score.
    if not {"corpus", "backbone", "method", "seed", "case"} <= set(table.header):
        columns |= {name: None for name in _STUDY_COLUMNS if name not in overrides}
    by_target = {} if "prediction" in overrides else _find_target_columns(table, keys, bool(columns["prediction"]))
    if not (columns["prediction"] or by_target):
        columns["prediction"] = _find_unnamed_column(table, columns, source.name, with_scores)
    columns["id"] = columns["id"] if "id" in overrides else columns["path"] or columns["id"]
    if not (columns["id"] and (columns["prediction"] or by_target) and len(table.rows)):
        raise CalmosError(
            f"{source.location} has no rows of id and prediction; it begins {table.first_row_text!r}. Use those "
            "headers or, for evaluate, specify the columns with --column id=NAME --column prediction=NAME."
        )
    if with_scores and (not columns["mos"] or by_target):
        raise CalmosError(f"{source.location} has no true scores. Specify the corpus with --labels.")
    text = {name: pl.col(header) if header else pl.lit(None, pl.String) for name, header in columns.items()}
    variants = [text | {"prediction": pl.col(header), "target": pl.lit(name)} for name, header in by_target.items()]
    origin = {"source": pl.lit(source.location), "line": pl.col(LINE_COLUMN)}
    rows = pl.concat(table.rows.select(**origin, **variant) for variant in variants or [text])
    return _parse_rows(rows, scale, with_scores)


def _find_target_columns(table: Table, keys: Mapping[str, str], has_prediction: bool) -> dict[str, str]:
    """Return the columns by target. Beside a column of predictions, one with a target's bare name is its truth."""
    marked = {name: table.find_column(pattern.format(key) for pattern in _TARGET_HEADERS) for name, key in keys.items()}
    if not (has_prediction or any(marked.values())):
        marked = {name: table.find_column([key]) for name, key in keys.items()}
    return {name: column for name, column in marked.items() if column}


def _find_unnamed_column(table: Table, columns: Mapping[str, str | None], name: str, with_scores: bool) -> str | None:
    """Return the column with the predictor's name, or a lone column of scores. Beside others, that may be the truth."""
    unknown = [header for header in table.header if header and header not in columns.values()]
    if normalize_header(name) in unknown:
        return table.find_column([normalize_header(name)])
    if with_scores or (unknown and len(list(filter(None, table.header))) > 2):
        return None
    if not unknown:
        return columns["mos"]
    log.info("%s: its predictions are the column %r.", table.path, unknown[0])
    return table.find_column(unknown)


def _parse_rows(rows: pl.DataFrame, scale: Scale | None, with_scores: bool) -> pl.DataFrame:
    rows = rows.with_columns(normalize_text("system"), seen=pl.col("seen").str.to_lowercase() == "true")
    for corpus_rows in rows.partition_by("corpus"):
        require_one_spelling(corpus_rows, "system", "system")
    checks = [(pl.col("id").is_null(), pl.lit("no id")), *build_number_checks("prediction", "prediction")]
    rows = rows.with_columns(map(parse_number, [*SCALE_COLUMNS, "constant_prediction"]))
    for stated_scale, scale_rows in rows.group_by(SCALE_COLUMNS, maintain_order=True):
        limits = scale or (DEFAULT_SCALE if None in stated_scale else stated_scale)
        validate_rows(scale_rows, checks + (build_score_checks(limits) if with_scores else []))
    split = normalize_split().fill_null("test")
    return rows.with_columns(prediction=parse_number("prediction"), mos=parse_number("mos"), split=split)


def match_ids(rows: pl.DataFrame, ids: Iterable[str]) -> pl.DataFrame:
    """Replace `id` by the one of `ids` that it denotes, or by null, and keep it as `original_id`."""
    names = [normalize_path(name) for name in rows["id"]]
    ids_by_name = match_names(names, ids)
    matches = pl.Series([ids_by_name[name] for name in names], dtype=pl.List(pl.String))
    rows = rows.with_columns(original_id="id", id=matches.list.first(), matches=matches)
    ambiguity = pl.format("{} could be {}", "original_id", pl.col("matches").list.head(3).list.join(" and "))
    validate_rows(rows, [(pl.col("matches").list.len() > 1, ambiguity)])
    return rows


def reject_repeated_predictions(rows: pl.DataFrame, key_columns: Sequence[str]) -> None:
    is_repeated = pl.struct("id", *key_columns).is_first_distinct().not_()
    validate_rows(rows, [(is_repeated, pl.format("{} has an earlier prediction (remove one)", "id"))])
