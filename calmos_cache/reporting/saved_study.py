"""A study's directory -> its `Results`, with no cache, model or user's code."""

from collections import defaultdict
from pathlib import Path

import msgspec
import polars as pl

from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.common.files import parse_bounded_json, require_known_format
from calmos_cache.evaluation.metrics import LEVELS
from calmos_cache.studies.records import Record, read_records
from calmos_cache.studies.results import RUN_FORMAT, PublishedMetrics, Results, RunSettings


class _SavedCell(msgspec.Struct):
    name: str


class _SavedRun(msgspec.Struct):
    """The fields of run.json that the records lack."""

    format: int = 1
    cells: list[_SavedCell] = []
    skipped: list[str] = []
    published: PublishedMetrics | msgspec.UnsetType | None = msgspec.UNSET


def read_results(directory: Path) -> Results:
    """Raise CalmosError if a record is missing or corrupt, since the best method and the tests depend on all."""
    run, records = _read_run(directory / "run.json"), read_records(directory)
    positions = {cell.name: index for index, cell in enumerate(run.cells)}
    expected = {*positions, *(path.stem for path in directory.glob("cells/[!.]*.json"))}  # macOS adds ._ files
    if missing := sorted(expected.difference(record.name for record in records)):
        raise CalmosError(
            f"{directory / 'cells'} has no readable record of {format_truncated_list(missing)}. "
            "Restore the files, or repeat the command that wrote the directory."
        )
    if not records:
        raise CalmosError(f"{directory} has no finished results. Resume the command that wrote it.")
    records.sort(key=lambda record: positions.get(record.name, len(positions)))
    published = _read_published_means(directory / "means.csv") if run.published is msgspec.UNSET else run.published
    return Results(directory, records, _derive_settings(records[-1]), run.skipped, published)


def _read_run(path: Path) -> _SavedRun:
    if not path.exists():  # the run was killed before it wrote its tables
        return _SavedRun()
    try:
        content = parse_bounded_json(path.read_bytes())
        require_known_format(path, content.get("format", 1), RUN_FORMAT)
        return msgspec.convert(content, _SavedRun)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CalmosError(f"{path} is corrupt ({error}). Remove it, and run report again.") from error


def _derive_settings(record: Record) -> RunSettings:
    key = record.key
    return RunSettings(
        key.where, key.unseen, key.folds, key.protocol, key.recipe, record.seed, 1, record.details.device
    )


def _read_published_means(path: Path) -> PublishedMetrics | None:
    """Early versions stored a pipeline's published metrics only in means.csv, without their source."""
    if not path.exists():
        return None
    metrics: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0] * 2 * len(LEVELS)))
    try:
        rows = pl.read_csv(path, infer_schema=False).drop_nulls(["published_mse", "corpora"])
        for row in rows.iter_rows(named=True):
            start, values = 2 * LEVELS.index(row["level"]), (row["published_mse"], row["published_srcc"])
            metrics[row["backbone"]][row["method"]][start : start + 2] = map(float, values)
    except (pl.exceptions.PolarsError, ValueError, TypeError, KeyError) as error:
        raise CalmosError(f"{path} is corrupt. Remove it, and run report again.") from error
    return PublishedMetrics("the pipeline's file", rows["corpora"][0].split("+"), metrics) if len(rows) else None
