"""Records -> entries (over seeds) -> groups (by case and target), in which methods are ranked and compared."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from calmos_cache.evaluation.entries import (
    BaseEntry,
    build_comparisons_table,
    build_summary_table,
    compare_entries,
    group_by_key,
)
from calmos_cache.evaluation.external import ExternalEntry
from calmos_cache.evaluation.results import NO_DIFFERENCE, OVERALL, SCORE_COLUMNS, TableRow, build_table
from calmos_cache.studies.options import MIXED
from calmos_cache.studies.records import CellKey, Record
from calmos_cache.training.recipes import Recipe, make_recipe

_FEW_VALIDATION_CLIPS = 100
_TRAINING_OPTIONS = ("epochs", "lr", "batch_size", "patience", "select")


def compute_axis_minimum(curves: list[np.ndarray]) -> float:
    """For curves by layer, where higher is better. An outlier at layer 0 would otherwise flatten the plot."""
    values = [value for curve in curves for value in curve[1:] if not np.isnan(value)]
    return float(min(values) - np.ptp(values) / 2) if len(set(values)) > 2 else -np.inf


@dataclass(frozen=True, eq=False)
class Entry(BaseEntry[Record]):
    """One case, target, backbone and method, over its seeds."""

    @property
    def key(self) -> CellKey:
        return self.records[0].key

    @property
    def columns(self) -> TableRow:
        """`layer` is the requested one, since each case or corpus may select another."""
        return {**self.key.columns, "layer": self.key.recipe.layer}

    @property
    def title(self) -> str:
        """The same in every group."""
        return " ".join(filter(None, (self.key.backbone, self.key.method, self.key.variant)))

    @property
    def method_label(self) -> str:
        return self.key.method + " adapted" * bool(self.key.prior)

    @property
    def options(self) -> str | None:
        """The recipe and the options that override the method's defaults. None unless the method is a network."""
        method, recipe = self.key.recipe_method, self.key.recipe
        if not method or method.is_closed_form:
            return None
        actual, default = recipe.settings, method.adapt_recipe(make_recipe(recipe.name), self.key.protocol).settings
        flags = [f"--{key.replace('_', '-')} {actual[key]}" for key in _TRAINING_OPTIONS if actual[key] != default[key]]
        return " ".join([f"--recipe {recipe.name}", *flags])

    def compute_selection_score(self, select: str) -> float:
        return float(np.mean([record.compute_selection_score(select) for record in self.records]))

    def compute_layer_curve(self, corpus: str, split: str, metric: str) -> pl.DataFrame:
        """Return an utterance-level metric by layer, as a mean over seeds."""
        rows = [row.to_columns() for record in self.records for row in record.layers]
        table = build_table(rows, ["corpus", *SCORE_COLUMNS]).filter(corpus=corpus, split=split, level="utterance")
        return table.group_by("layer").agg(pl.mean(metric)).sort("layer")

    def select_best_record(self, select: str) -> Record:
        """Return the seed with the best validation score."""
        return max(self.records, key=lambda record: record.compute_selection_score(select))

    def build_summary_rows(self, select: str) -> list[TableRow]:
        best = self.select_best_record(select)
        labels: TableRow = {"layer": best.layer, "seeds": len(self.records), "layer_label": best.layer_label}
        return list(self.iterate_summary_rows(labels))


@dataclass(frozen=True, eq=False)
class Group:
    """The entries of one case and target, ranked on its validation clips so that a held-out corpus selects nothing."""

    entries: list[Entry]
    # By the `test_clips_digest` of the entries that they are compared with. They have no model, and are not ranked.
    baselines_by_clips: dict[str, list[ExternalEntry]] = field(default_factory=dict)

    @property
    def baselines(self) -> list[ExternalEntry]:
        return [entry for entries in self.baselines_by_clips.values() for entry in entries]

    @property
    def key(self) -> CellKey:
        """For the fields that all entries share."""
        return self.entries[0].key

    @property
    def held_out_corpus(self) -> str | None:
        return None if self.key.case == MIXED else self.key.case

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.case_title, self.key.target)))

    @property
    def case_title(self) -> str:
        if self.held_out_corpus:
            return f"Without {self.held_out_corpus}"
        titles = {"each": self.key.trained_on, "pooled": "All corpora pooled", "lodo": "The mixed case"}
        return titles[self.key.protocol]

    @property
    def seen_corpus(self) -> str:
        return self.entries[0].records[0].seen_corpus

    @property
    def primary_corpus(self) -> str:
        """The corpus of the headline metrics."""
        return self.held_out_corpus or self.seen_corpus

    @cached_property
    def select(self) -> str:
        """The metric that ranks the methods: their `select` if they agree on it."""
        first, *others = {entry.key.recipe.select for entry in self.entries}
        return Recipe.select if others else first

    @cached_property
    def ranked_entries(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: -entry.compute_selection_score(self.select))

    @cached_property
    def best_record(self) -> Record:
        return self.ranked_entries[0].select_best_record(self.select)

    @property
    def selection_warning(self) -> str | None:
        """A warning if there are too few validation clips for a reliable selection."""
        clip_count = self.best_record.evaluations[self.seen_corpus, "val", "utterance"].result.n
        if clip_count >= _FEW_VALIDATION_CLIPS or self.key.folds > 1:
            return None
        can_fold = self.key.protocol == "each" and not self.key.unseen
        remedy = " To validate on every clip, run probe with --folds 5." if can_fold else ""
        return f"With {clip_count} validation clips, the selection of layer and method is unreliable.{remedy}"

    @cached_property
    def summary(self) -> pl.DataFrame:
        rows = [row for entry in self.entries for row in entry.build_summary_rows(self.select)]
        rows += [row for entry in self.baselines for row in entry.build_summary_rows()]
        return build_summary_table(rows)

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        """Paired differences on the same test clips. `first` is the better on validation data; baselines come last."""
        rows: list[TableRow] = []
        for entries in group_by_key(self.ranked_entries, lambda entry: entry.records[0].test_clips_digest):
            baselines = self.baselines_by_clips.get(entries[0].records[0].test_clips_digest, [])
            rows += compare_entries([*entries, *baselines], (key for key in entries[0].bootstraps if key[1] == "test"))
        return build_comparisons_table(rows)

    @property
    def comparisons_with_best(self) -> pl.DataFrame:
        """Of `comparisons`: the best entry against each other one, on the primary corpus's utterances."""
        best_title = self.ranked_entries[0].title
        return self.comparisons.filter(corpus=self.primary_corpus, level="utterance", first=best_title)

    @property
    def undecided_titles(self) -> list[str]:
        """The entries that no metric distinguishes from the best."""
        undecided = self.comparisons_with_best.filter((pl.col("verdict") == NO_DIFFERENCE).all().over("second"))
        return undecided["second"].unique(maintain_order=True).to_list()

    @property
    def baselines_undecided_in_srcc(self) -> list[str]:
        """The baselines that only MSE distinguishes from the best entry. A constant offset can cause that."""
        titles = {entry.title for entry in self.baselines} - set(self.undecided_titles)
        undecided = self.comparisons_with_best.filter(metric="srcc", verdict=NO_DIFFERENCE)
        return [title for title in undecided["second"] if title in titles]

    @property
    def better_on_test(self) -> list[tuple[str, str]]:
        """The title and metric of each entry that is detectably better than the best."""
        return self.comparisons_with_best.filter(verdict="second is better").select("second", "metric").rows()

    @property
    def is_headline(self) -> pl.Expr:
        """Selects the rows of the primary corpus and, unless that is held out, of the unseen ones."""
        return (pl.col("corpus") == self.primary_corpus) | (~pl.col("seen") & (self.held_out_corpus is None))

    @property
    def final_rows(self) -> pl.DataFrame:
        """Of `summary`: each corpus's test rows, or else its validation rows. The primary corpus comes first."""
        has_test_rows = (pl.col("split") == "test").any().over("corpus", "title")
        rows = self.summary.filter((pl.col("split") == "test") == has_test_rows)
        order = pl.col("level") == "system", pl.col("corpus") != self.primary_corpus, ~pl.col("seen")
        return rows.sort(*order, pl.col("corpus") != OVERALL, "corpus", maintain_order=True)

    @property
    def notes(self) -> list[str]:
        notes = list(dict.fromkeys(note for entry in self.entries for note in entry.records[0].notes))
        clips = self.best_record.select_clips(self.seen_corpus, "val")
        if clips["system"].n_unique() < clips["unit"].n_unique() and not clips["system"].has_nulls():
            notes.append("The utterance-level intervals apply to new clips of the same systems.")
        trained = [entry for entry in self.entries if entry.options]
        descriptions = [
            f"{', '.join(dict.fromkeys(entry.key.method for entry in entries))}: {entries[0].options}"
            for entries in group_by_key(trained, lambda entry: entry.options)
        ]
        if len(descriptions) > 1:
            notes.append(f"The methods were trained with different options ({'; '.join(descriptions)}).")
        if any(len(entry.records) == 1 for entry in trained):
            notes.append(
                "With one seed, intervals and verdicts apply to these trained networks only; --seeds 3 compares the "
                "methods."
            )
        return notes
