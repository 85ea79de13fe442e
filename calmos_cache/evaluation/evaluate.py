"""The evaluate command: tables of predictions from any source -> metrics with intervals, and paired tests."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import msgspec
import polars as pl

from calmos_cache.common.arguments import StrPath
from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.common.outputs import EVALUATION_FILE, EVALUATION_NAMES, open_output_directory
from calmos_cache.common.progress import log
from calmos_cache.corpora.ratings import Scale
from calmos_cache.corpora.reader import DEFAULT_SCALE, TableOptions, get_corpus_name
from calmos_cache.corpora.tables import write_csv
from calmos_cache.corpora.targets import parse_targets
from calmos_cache.evaluation.entries import group_by_key
from calmos_cache.evaluation.external import LINEAR_MAPPING, ExternalRecord, apply_linear_mapping
from calmos_cache.evaluation.labels import join_runs, select_targets, split_runs
from calmos_cache.evaluation.reader import (
    RUN_COLUMNS,
    Predictions,
    Source,
    convert_data_frame,
    parse_sources,
    read_predictions,
)
from calmos_cache.evaluation.report import Evaluation, write_evaluation
from calmos_cache.evaluation.results import SCALE_COLUMNS
from calmos_cache.evaluation.table_files import write_table_files
from calmos_cache.store.cache import Cache, get_cache_root
from calmos_cache.store.labels import ResolvedCorpus, resolve_corpus

_CLIP_KEY = ("corpus", "split", "id")
_LABEL_COLUMNS = ("system", "unit", "mos", "constant_prediction", *SCALE_COLUMNS)
_MAX_LABEL_DIFFERENCE = 0.006  # between two tables' true scores, one of which may be rounded to two decimals


def evaluate(
    predictions: Predictions | Sequence[Predictions] | Mapping[str, Predictions],
    labels: Predictions | None = None,
    *,
    out: StrPath | None = None,
    cache: StrPath | None = None,
    name: str | None = None,
    scale: Scale | None = None,
    column: Mapping[str, str] | None = None,
    target: str | Iterable[str] | None = None,
    linear_mapping: bool = False,
    allow_partial: bool = False,
) -> pl.DataFrame:
    """Compute MSE, LCC, SRCC and KTAU with 95% intervals, and compare predictors. Predictions are not clipped.

    Args:
        predictions: A file or a polars or pandas data frame of clip ids and predictions; without `labels`, also of
            the true scores. To compare predictors, a list of those, or a mapping from their names.
        labels: A corpus: its table, its directory, its cached name, or a data frame.
        out: A directory for results.csv. For several or named predictors, it also gets predictions.csv,
            summary.csv, comparisons.csv and report.html.
        cache: The cache directory in which `labels` is looked up.
        name: The corpus name of a `labels` table.
        scale: The lowest and highest true score.
        column: Header names by column, such as {"prediction": "utmos"}.
        target: The targets to score. By default, each one that has a column of predictions, or else the primary one.
        linear_mapping: Map each predictor to the true scores with a line fitted to its validation clips.
        allow_partial: Accept a split in which some labelled clips have no prediction. Several predictors are then
            scored on the clips that all of them have.

    Returns:
        The rows of results.csv: one for each run, target, corpus, split and level.

    Raises:
        CalmosError: A table is invalid, ids are ambiguous or unmatched, or `out` cannot be used.
    """
    options = EvaluationOptions(labels, out, cache, name, scale, column, target, linear_mapping, allow_partial)
    return run_evaluation(parse_sources(predictions), options).results


@dataclass(frozen=True)
class EvaluationOptions:
    """`evaluate` documents the fields."""

    labels: Predictions | None
    out: StrPath | None
    cache: StrPath | None
    name: str | None
    scale: Scale | None
    column: Mapping[str, str] | None
    target: str | Iterable[str] | None
    linear_mapping: bool
    allow_partial: bool


def is_comparison(sources: Sequence[Source]) -> bool:
    return len(sources) > 1 or sources[0].is_named


def run_evaluation(sources: Sequence[Source], options: EvaluationOptions) -> Evaluation:
    if not sources:
        raise CalmosError("Pass at least one table of predictions.")
    has_labels, label_columns = options.labels is not None, dict(options.column or {})
    # With --labels, --column applies to them, except for the two columns that only predictions have.
    prediction_names = [name for name in label_columns if not has_labels or name in ("id", "prediction")]
    prediction_columns = {name: label_columns.pop(name) for name in prediction_names}
    targets = parse_targets(options.target)
    table_options = TableOptions(options.scale, label_columns, name=options.name, targets=targets or None)
    resolved = None if options.labels is None else _resolve_labels(options.labels, options.cache, table_options)
    revision = resolved.revision if resolved else None
    scale = revision.scale if revision else options.scale or DEFAULT_SCALE
    known_targets = (revision.targets or targets or tuple(filter(None, [revision.target]))) if revision else ()

    tables = [
        read_predictions(source, prediction_columns, known_targets, options.scale, with_scores=not has_labels)
        for source in sources
    ]
    corpus = revision.name if revision else _infer_corpus(tables, sources[0])
    records: list[ExternalRecord] = []
    for source, table in zip(sources, tables, strict=True):
        rows = select_targets(table, revision, targets)
        runs = join_runs(rows, revision, options.allow_partial) if revision else split_runs(rows)
        source_records = [
            _create_record(clips, notes, corpus, scale, source.name, is_comparison(sources)) for clips, notes in runs
        ]
        records += _name_records(source_records, source.name) if is_comparison(sources) else source_records
    if options.linear_mapping:
        records = list(map(_map_record, records))
    if is_comparison(sources):
        by_target = group_by_key(records, lambda record: record.columns["target"])
        records = [record for group in by_target for record in _align_records(group, options.allow_partial)]
    evaluation = Evaluation(records)
    if len(sources) > 1 and not evaluation.has_pairs:
        log.warning("No two predictors share a target, corpus and split, so none are compared.")
    if options.out:
        input_paths = [source.path for source in sources] + [resolved.table_path if resolved else None]
        _write_outputs(evaluation, options.out, list(filter(None, input_paths)), is_comparison(sources))
    return evaluation


def _resolve_labels(labels: Predictions, cache: StrPath | None, options: TableOptions) -> ResolvedCorpus:
    if isinstance(labels, str | PathLike):
        return resolve_corpus(labels, Cache(get_cache_root(cache)), options, allow_uncached=True)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "labels", "labels.csv")  # a corpus is named after its directory
        path.parent.mkdir()
        write_csv(convert_data_frame(labels), path)
        return _resolve_labels(path, cache, options)


def _infer_corpus(tables: Sequence[pl.DataFrame], first_source: Source) -> str:
    """Return the corpus of the rows that name none. It is the one that other tables name, so that they are paired."""
    names = {name for table in tables if not table["corpus"].has_nulls() for name in table["corpus"].unique()}
    return names.pop() if len(names) == 1 else get_corpus_name(first_source.path or "predictions")


def _create_record(
    clips: pl.DataFrame, notes: list[str], corpus: str, scale: Scale, name: str, is_compared: bool
) -> ExternalRecord:
    columns = clips.select(RUN_COLUMNS).cast({"seed": pl.Int64, "layer": pl.Int64}, strict=False).row(0, named=True)
    clips = clips.with_columns(pl.col("corpus").fill_null(corpus))
    # Without a scale or `seen`, a study's corpora are not pooled.
    if is_compared or not columns["backbone"]:
        clips = clips.with_columns(map(pl.Expr.fill_null, map(pl.col, SCALE_COLUMNS), map(float, scale)))
    if is_compared:
        clips = clips.with_columns(seen=pl.lit(None, pl.Boolean))
    return ExternalRecord(name, columns, clips.select(*_CLIP_KEY, *_LABEL_COLUMNS, "prediction", "seen"), notes)


def _name_records(records: list[ExternalRecord], name: str) -> Iterator[ExternalRecord]:
    """`records` are those of one table. Two of them get the same title only if they differ in seed or target."""

    def format_title(record: ExternalRecord) -> str:
        varying = [key for key in ("trained_on", "case") if len({other.columns[key] for other in records}) > 1]
        return " ".join(str(record.columns[key]) for key in ("backbone", "method", *varying) if record.columns[key])

    for group in group_by_key(records, format_title):
        has_layers = len({(record.columns["seed"], record.columns["target"]) for record in group}) < len(group)
        for record in group:
            title = format_title(record) + f" layer {record.columns['layer']}" * has_layers
            method = f"{name}: {record.columns['method']}" if title else name
            columns = record.columns | {"method": method}
            yield msgspec.structs.replace(record, title=f"{name}: {title}" if title else name, columns=columns)


def _map_record(record: ExternalRecord) -> ExternalRecord:
    """A study's runs are not mapped: its models are calibrated, and its folds are not known here."""
    if record.columns["backbone"] or record.columns["trained_on"]:
        return record
    clips = apply_linear_mapping(record.predictions, record.title)
    return msgspec.structs.replace(record, predictions=clips, columns=record.columns | {"mapping": LINEAR_MAPPING})


def _align_records(records: list[ExternalRecord], allow_partial: bool) -> Iterator[ExternalRecord]:
    """In each split, give all records that have it the same clips, order, true scores and units."""
    clips = pl.concat(record.predictions.with_columns(index=index) for index, record in enumerate(records))
    mos = pl.col("mos")
    conflicts = clips.filter((mos.max() - mos.min()).over(_CLIP_KEY) > _MAX_LABEL_DIFFERENCE)["id"].unique().sort()
    if len(conflicts):
        raise CalmosError(f"The tables' true scores differ for {format_truncated_list(conflicts, 3)}. Pass --labels.")
    clips = clips.with_columns(
        pl.col(_LABEL_COLUMNS).drop_nulls().first().over(_CLIP_KEY),
        is_shared=pl.len().over(_CLIP_KEY) == pl.col("index").n_unique().over("corpus", "split"),
    )
    for index, record in enumerate(records):
        own_clips = clips.filter(index=index)
        excluded = own_clips.filter(~pl.col("is_shared"))["id"]
        description = f"{format_count(len(excluded), 'clip')} of {record.title} ({format_truncated_list(excluded, 3)})"
        if len(excluded) == len(own_clips):
            raise CalmosError(f"The predictors share none of the {description}. Pass --labels, and the same clips.")
        notes = record.notes
        if len(excluded):
            if not allow_partial:
                raise CalmosError(
                    f"Another predictor lacks {description}. Predict them, or pass --allow-partial to exclude them."
                )
            log.warning("Excluded %s, which another predictor lacks.", description)
            notes = [*notes, f"clips that another predictor lacks: {len(excluded):,}"]
        shared = own_clips.filter("is_shared").select(record.predictions.columns)
        shared = shared.sort("corpus", pl.col("split") == "test", "split", "id")
        yield msgspec.structs.replace(record, predictions=shared, notes=notes)


def _write_outputs(evaluation: Evaluation, out: StrPath, input_paths: list[Path], has_report: bool) -> None:
    with open_output_directory(out, "evaluate", input_paths, EVALUATION_NAMES if has_report else ()) as directory:
        if has_report:
            write_evaluation(evaluation, directory)
        elif (directory / EVALUATION_FILE).exists():
            raise CalmosError(f"{directory} has a comparison, whose results.csv would be lost. Pass another --out.")
        else:
            write_table_files(directory, {"results": evaluation.results})
