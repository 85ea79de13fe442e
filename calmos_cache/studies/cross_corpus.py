"""The tables that span a study's groups: gaps between seen and unseen corpora, and means over corpora."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
import polars as pl

from calmos_cache.common.constants import METRICS
from calmos_cache.evaluation.entries import BaseEntry, group_by_key
from calmos_cache.evaluation.metrics import LEVELS, average_over_seeds
from calmos_cache.evaluation.results import STD_COLUMNS, TableRow, build_table, convert_nan_to_none, get_common_scale
from calmos_cache.evaluation.significance import COMPARED_METRICS, run_paired_tests
from calmos_cache.studies.groups import Entry, Group
from calmos_cache.studies.options import MIXED

MEANS_COLUMNS = ["backbone", "method", "layer", "level", *METRICS, "published_mse", "published_srcc", "corpora"]
MEANS_COLUMNS += ["target", "mapping", "seeds", *STD_COLUMNS]

# MSE and SRCC of clips, then of systems.
type PublishedValues = Annotated[Sequence[float], msgspec.Meta(min_length=4, max_length=4)]


@dataclass(frozen=True)
class PublishedMetrics:
    """A paper's means over corpora, to show beside the measured ones."""

    source: str
    corpora: Sequence[str]
    metrics: Mapping[str, Mapping[str, PublishedValues]]  # by backbone and method


def build_gaps_table(groups: Sequence[Group]) -> pl.DataFrame:
    mixed_entries = (entry for group in groups if group.key.case == MIXED for entry in group.entries)
    mixed = {(entry.key.target, entry.title): entry for entry in mixed_entries}
    rows: list[TableRow] = []
    for group in groups:
        for entry in group.entries:
            if group.held_out_corpus and (counterpart := mixed.get((entry.key.target, entry.title))):
                rows += _compute_gaps(group.held_out_corpus, entry, counterpart)
    columns = "corpus backbone method layer level n metric when_seen when_unseen gap low high verdict target"
    return build_table(rows, columns.split())


def build_means_table(groups: Sequence[Group], published: PublishedMetrics | None) -> pl.DataFrame:
    """The columns after MEANS_COLUMNS are for display only."""
    separate_groups = (group for group in groups if group.key.protocol == "each")
    rows: list[TableRow] = []
    for target_groups in group_by_key(separate_groups, lambda group: group.key.target):
        corpora = {group.key.trained_on for group in target_groups}
        references = published.metrics if published and set(published.corpora) == corpora else {}
        entries: list[BaseEntry[Any]] = [entry for group in target_groups for entry in group.entries]
        entries += [entry for group in target_groups for entry in group.baselines]
        for by_corpus in group_by_key(entries, lambda entry: entry.title):
            first, reference = by_corpus[0], None
            if isinstance(first, Entry) and not first.key.variant:
                reference = references.get(first.key.backbone, {}).get(first.key.method)
            if len(by_corpus) == len(target_groups) > 1:
                rows += _compute_corpus_means(by_corpus, target_groups, reference)
    return build_table(rows, [*MEANS_COLUMNS, "title", "method_label"])


def _compute_gaps(corpus: str, entry: Entry, mixed: Entry) -> Iterator[TableRow]:
    for level in LEVELS:
        key = corpus, "test", level
        scored = mixed.records[0].evaluations.get(key)
        if not scored or not scored.seen:
            continue
        by_seed = [record.evaluate_shared_clips(corpus, mixed.records[0])[key].bootstrap for record in entry.records]
        unseen, seen = average_over_seeds(by_seed), mixed.bootstraps[key]
        for metric in COMPARED_METRICS:
            (test,) = run_paired_tests([(unseen, seen)], metric)
            yield {
                **scored.result.to_columns(),
                **entry.columns,
                "when_seen": convert_nan_to_none(seen.estimate[METRICS.index(metric)]),
                "when_unseen": convert_nan_to_none(unseen.estimate[METRICS.index(metric)]),
                **test.to_columns("gap", "unseen", "seen"),
            }


def _compute_corpus_means(
    entries: list[BaseEntry[Any]], groups: list[Group], published: Sequence[float] | None
) -> Iterator[TableRow]:
    corpora = [group.key.trained_on for group in groups]
    scales = [group.entries[0].records[0].details.scale for group in groups]
    width = np.ptp(get_common_scale(scales))
    gains = [[(width / np.ptp(scale)) ** 2 if metric == "mse" else 1 for metric in METRICS] for scale in scales]
    seeds, *other_seeds = {tuple(record.columns.get("seed") for record in entry.records) for entry in entries}
    labels = {"corpora": "+".join(corpora), "title": entries[0].title, "method_label": entries[0].method_label}
    for index, level in enumerate(LEVELS):
        keys = [(corpus, "test", level) for corpus in corpora]
        if not all(key in entry.bootstraps for entry, key in zip(entries, keys, strict=True)):
            continue
        estimates = [  # for each corpus, [seeds, metrics]
            np.multiply([record.evaluations[key].bootstrap.estimate for record in entry.records], gain)
            for entry, key, gain in zip(entries, keys, gains, strict=True)
        ]
        means = np.mean([by_seed.mean(0) for by_seed in estimates], 0)
        row = {**entries[0].columns, **labels, "level": level}
        row |= zip(METRICS, map(convert_nan_to_none, means), strict=True)
        if len(seeds) > 1 and not other_seeds:
            row["seeds"] = len(seeds)
            row |= zip(STD_COLUMNS, map(convert_nan_to_none, np.mean(estimates, 0).std(0, ddof=1)), strict=True)
        if published:
            row["published_mse"], row["published_srcc"] = published[2 * index : 2 * index + 2]
        yield row
