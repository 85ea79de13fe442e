"""A study's result tables and run.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import msgspec
import polars as pl

from calmos_cache import __version__
from calmos_cache.common.files import write_atomically
from calmos_cache.common.outputs import RESULT_TABLES
from calmos_cache.evaluation.entries import (
    SUMMARY_COLUMNS,
    ScoredRecord,
    build_predictions_table,
    build_results_table,
    group_by_key,
)
from calmos_cache.evaluation.results import NAME_COLUMNS, ORIGIN_COLUMNS, SCORE_COLUMNS, build_table
from calmos_cache.evaluation.table_files import write_table_files
from calmos_cache.studies.cross_corpus import MEANS_COLUMNS, PublishedMetrics, build_gaps_table, build_means_table
from calmos_cache.studies.groups import Entry, Group, compute_axis_minimum
from calmos_cache.studies.records import Record
from calmos_cache.studies.stored_baselines import read_baselines, select_baseline_entries
from calmos_cache.training.recipes import Recipe

__all__ = ["Entry", "Group", "PublishedMetrics", "Results", "RunSettings", "compute_axis_minimum", "group_by_key"]

RUN_FORMAT = 1


class RunSettings(msgspec.Struct, frozen=True):
    """`settings` in run.json, with the recipe's fields inlined."""

    where: list[str]
    unseen: list[str]
    folds: int
    protocol: str
    recipe: Recipe
    seed: int
    seeds: int
    device: str

    def to_json(self) -> Mapping[str, object]:
        training = {name: value for name, value in self.recipe.settings.items() if name != "name"}
        return training | msgspec.structs.asdict(self) | {"recipe": self.recipe.name}


@dataclass(frozen=True, eq=False)
class Results:
    """The return value of `probe`, `finetune` and `run`. Each table is also a CSV file of the same name in `out`."""

    out: Path
    records: list[Record] = field(repr=False)  # each has a table of predictions
    settings: RunSettings  # of the latest run
    skipped: list[str]  # methods that the cache does not support, with the reason
    published: PublishedMetrics | None = None

    @cached_property
    def groups(self) -> list[Group]:
        entries = map(Entry, group_by_key(self.records, lambda record: record.stem))
        by_case = group_by_key(entries, lambda entry: (entry.key.trained_on, entry.key.case, entry.key.target))
        baselines = read_baselines(self.out)
        return [Group(members, select_baseline_entries(baselines, members)) for members in by_case]

    @property
    def _all_records(self) -> list[ScoredRecord]:
        baselines = [record for group in self.groups for entry in group.baselines for record in entry.records]
        return [*self.records, *baselines]

    @cached_property
    def results(self) -> pl.DataFrame:
        """Metrics with 95% intervals: a row for each cell, corpus, split and level."""
        return build_results_table(self._all_records)

    @cached_property
    def layers(self) -> pl.DataFrame:
        """The metrics of every layer, for methods that compare layers."""
        rows = [{**record.columns, **row.to_columns()} for record in self.records for row in record.layers]
        return build_table(rows, [*NAME_COLUMNS, *SCORE_COLUMNS, *ORIGIN_COLUMNS, "target"])

    @cached_property
    def predictions(self) -> pl.DataFrame:
        """A row for each cell and validation or test clip."""
        return build_predictions_table(self._all_records)

    @cached_property
    def summary(self) -> pl.DataFrame:
        """`results`, averaged over seeds."""
        return pl.concat(group.summary for group in self.groups).select(SUMMARY_COLUMNS)

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        """Paired differences between methods with the same clips. `first` is the better on validation data."""
        return pl.concat(group.comparisons for group in self.groups)

    @cached_property
    def gaps(self) -> pl.DataFrame:
        """A corpus's metric when it is held out, minus that in the mixed case, on the mixed case's test clips."""
        return build_gaps_table(self.groups)

    @cached_property
    def means(self) -> pl.DataFrame:
        """Unweighted means of test metrics over corpora under the protocol `each`, if every corpus has the metric."""
        return build_means_table(self.groups, self.published).select(MEANS_COLUMNS)

    @property
    def matched_published(self) -> PublishedMetrics | None:
        """`published`, if `means` has any of its metrics."""
        return self.published if self.means["published_mse"].is_not_null().any() else None

    def write_tables(self) -> None:
        """Write every table as a CSV file in `out`, and run.json."""
        write_table_files(self.out, {name: getattr(self, name) for name in RESULT_TABLES})
        content = {
            "format": RUN_FORMAT,
            "settings": self.settings.to_json(),
            "versions": {"calmos-cache": __version__, **{name: version(name) for name in ("torch", "numpy", "polars")}},
            "skipped": self.skipped,
            "published": msgspec.to_builtins(self.published),
            "cells": [record.description for record in self.records],
        }
        with write_atomically(self.out / "run.json") as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=1))
