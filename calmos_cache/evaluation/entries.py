"""Entries: the records of one method or external predictor, averaged over seeds, and the tables of any entries."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Any, Protocol

import msgspec
import numpy as np
import polars as pl

from calmos_cache.evaluation.metrics import Bootstrap, average_over_seeds
from calmos_cache.evaluation.results import (
    NAME_COLUMNS,
    ORIGIN_COLUMNS,
    RESULT_COLUMNS,
    SCALE_COLUMNS,
    STD_COLUMNS,
    ResultKey,
    ScoredSplit,
    TableRow,
    build_table,
    convert_nan_to_none,
)
from calmos_cache.evaluation.significance import COMPARED_METRICS, run_paired_tests

SUMMARY_COLUMNS = [*NAME_COLUMNS, "layer", "seeds", *RESULT_COLUMNS[RESULT_COLUMNS.index("case") :], *STD_COLUMNS]
_COMPARISON_COLUMNS = (
    "corpus level metric first second difference low high verdict case trained_on p_value p_adjusted target split"
)


class ScoredRecord(Protocol):
    """One run's predictions: a study's record or an external predictor's."""

    @property
    def columns(self) -> TableRow: ...

    @property
    def predictions(self) -> pl.DataFrame: ...

    @property
    def evaluations(self) -> Mapping[ResultKey, ScoredSplit]: ...


@dataclass(frozen=True, eq=False)
class BaseEntry[RecordType: ScoredRecord]:
    """`records` differ only in their seed."""

    records: list[RecordType]

    @property
    def columns(self) -> TableRow:
        return self.records[0].columns

    @property
    def title(self) -> str:
        """The entry's name in comparisons."""
        raise NotImplementedError

    @property
    def method_label(self) -> str:
        """The entry's name without its backbone."""
        raise NotImplementedError

    @cached_property
    def bootstraps(self) -> dict[ResultKey, Bootstrap]:
        return {
            key: average_over_seeds([record.evaluations[key].bootstrap for record in self.records])
            for key in self.records[0].evaluations
        }

    def iterate_summary_rows(self, labels: TableRow) -> Iterator[TableRow]:
        """`labels` are further columns of every row."""
        for key, bootstrap in self.bootstraps.items():
            by_seed = [record.evaluations[key].result for record in self.records]
            note = next((result.note for result in by_seed if result.note), None)
            row = {**self.columns, "title": self.title, "method_label": self.method_label, **labels}
            row |= msgspec.structs.replace(by_seed[0], note=note).to_columns(bootstrap)
            if len(by_seed) > 1:
                deviations = np.sqrt(bootstrap.seed_variance * bootstrap.seed_count)
                row |= zip(STD_COLUMNS, map(convert_nan_to_none, deviations), strict=True)
            yield row


def group_by_key[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def build_results_table(records: Iterable[ScoredRecord]) -> pl.DataFrame:
    rows = [
        {**record.columns, **scored.result.to_columns(scored.bootstrap)}
        for record in records
        for scored in record.evaluations.values()
    ]
    return build_table(rows, RESULT_COLUMNS)


def build_predictions_table(records: Sequence[ScoredRecord]) -> pl.DataFrame:
    run_columns, last_columns = ["backbone", "method", "seed", "case"], ["target", "mapping"]
    runs = build_table([record.columns for record in records], [*run_columns, "layer", "trained_on", *last_columns])
    columns = ["corpus", *run_columns, "split", "id", "system", "mos", "prediction", "layer"]
    columns += [*ORIGIN_COLUMNS, *SCALE_COLUMNS, "unit", "constant_prediction", *last_columns]
    tables = (runs[index].join(record.predictions, how="cross") for index, record in enumerate(records))
    return pl.concat(table.select(columns) for table in tables)


def build_summary_table(rows: Iterable[TableRow]) -> pl.DataFrame:
    """The columns after SUMMARY_COLUMNS are for display only."""
    return build_table(list(rows), [*SUMMARY_COLUMNS, "title", "layer_label", "method_label"])


def build_comparisons_table(rows: Iterable[TableRow]) -> pl.DataFrame:
    return build_table(list(rows), _COMPARISON_COLUMNS.split())


def compare_entries(entries: Sequence[BaseEntry[Any]], keys: Iterable[ResultKey]) -> Iterator[TableRow]:
    """Test every pair of the entries that have a key. They must have the same clips and units, in the same order."""
    for key, metric in product(keys, COMPARED_METRICS):
        pairs = list(combinations([entry for entry in entries if key in entry.bootstraps], 2))
        if not pairs:
            continue
        tests = run_paired_tests([(first.bootstraps[key], second.bootstraps[key]) for first, second in pairs], metric)
        for (first, second), test in zip(pairs, tests, strict=True):
            row = {**first.columns, **dict(zip(("corpus", "split", "level"), key, strict=True))}
            row |= {"first": first.title, "second": second.title}
            yield {**row, **test.to_columns("difference", "first", "second")}
