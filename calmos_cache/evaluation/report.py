"""The comparison of several predictors: its tables, and the files in evaluate's --out."""

from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from calmos_cache.common.constants import METRICS
from calmos_cache.common.outputs import EVALUATION_FILE, EVALUATION_TABLES
from calmos_cache.evaluation.entries import (
    SUMMARY_COLUMNS,
    build_comparisons_table,
    build_predictions_table,
    build_results_table,
    build_summary_table,
    compare_entries,
    group_by_key,
)
from calmos_cache.evaluation.external import ExternalEntry, ExternalRecord, read_document, write_document
from calmos_cache.evaluation.results import SCALE_COLUMNS, ResultKey, TableRow
from calmos_cache.evaluation.significance import TEST_DESCRIPTION
from calmos_cache.evaluation.table_files import write_table_files

_PANELS_PER_ROW = 3
_SPLIT_PREFERENCE = ("test", "val", "train")


class Evaluation(msgspec.Struct, dict=True):
    """Records that have the same clips and units in each split that they share. This is evaluation.json."""

    records: list[ExternalRecord]

    @cached_property
    def groups(self) -> list[list[ExternalEntry]]:
        """The entries of each target."""
        by_target = group_by_key(self.records, lambda record: record.columns["target"])
        return [list(map(ExternalEntry, group_by_key(records, lambda record: record.title))) for records in by_target]

    @property
    def has_pairs(self) -> bool:
        """Whether any two entries share a target, corpus and split."""
        entries = [entry for group in self.groups for entry in group]
        keys = [(entry.columns["target"], key) for entry in entries for key in entry.records[0].evaluations]
        return len(set(keys)) < len(keys)

    @cached_property
    def results(self) -> pl.DataFrame:
        return build_results_table(self.records)

    @cached_property
    def predictions(self) -> pl.DataFrame:
        return build_predictions_table(self.records)

    @cached_property
    def summary(self) -> pl.DataFrame:
        return build_summary_table(
            row for group in self.groups for entry in group for row in entry.build_summary_rows()
        )

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        """`first` is the predictor that was passed earlier."""
        rows = (row for group in self.groups for row in compare_entries(group, _select_final_keys(group)))
        return build_comparisons_table({**row, "case": None, "trained_on": None} for row in rows)


def _select_final_keys(entries: list[ExternalEntry]) -> list[ResultKey]:
    """Return the keys of each corpus's test split or, if the entries do not share it, of the next that they do."""
    keys = [key for entry in entries for key in entry.bootstraps]

    def get_preference(key: ResultKey) -> tuple[bool, int]:
        return keys.count(key) < 2, (*_SPLIT_PREFERENCE, key[1]).index(key[1])

    splits = {group[0][0]: min(group, key=get_preference)[1] for group in group_by_key(keys, lambda key: key[0])}
    return [key for key in dict.fromkeys(keys) if key[1] == splits[key[0]]]


def write_evaluation(evaluation: Evaluation, directory: Path) -> None:
    """The caller holds the lock of `directory`."""
    tables = {name: getattr(evaluation, name) for name in EVALUATION_TABLES}
    tables["summary"] = evaluation.summary.select(SUMMARY_COLUMNS)
    write_document(directory / EVALUATION_FILE, evaluation)  # first, since it marks the other files as evaluate's
    write_table_files(directory, tables)
    _write_page(evaluation, directory)


def redraw_evaluation(directory: Path) -> Evaluation:
    """Write report.html again from evaluation.json. The caller holds the lock of `directory`."""
    evaluation = read_document(directory / EVALUATION_FILE, Evaluation)
    _write_page(evaluation, directory)
    return evaluation


def _write_page(evaluation: Evaluation, directory: Path) -> None:
    from calmos_cache.common.pages import write_page

    sections = [
        _build_section(evaluation, entries, corpus, split)
        for entries in evaluation.groups
        for corpus, split, level in _select_final_keys(entries)
        if level == "utterance"
    ]
    template = "evaluation/report.html.jinja"
    write_page(directory / "report.html", template, sections=sections, metrics=METRICS, test=TEST_DESCRIPTION)


def _build_section(evaluation: Evaluation, entries: list[ExternalEntry], corpus: str, split: str) -> dict[str, Any]:
    target = entries[0].columns["target"]
    is_shown = (
        pl.col("target").eq_missing(pl.lit(target, pl.String)),
        pl.col("corpus") == corpus,
        pl.col("split") == split,
    )
    levels: list[tuple[list[TableRow], list[list[TableRow]]]] = []
    for (level,), rows in evaluation.summary.filter(*is_shown).group_by("level", maintain_order=True):
        pairs = evaluation.comparisons.filter(*is_shown, level=level).partition_by("first", "second")
        levels.append((list(rows.to_dicts()), [list(pair.to_dicts()) for pair in pairs]))
    shown = [entry for entry in entries if (corpus, split, "utterance") in entry.bootstraps]
    figures = [_draw_scatter(batch, corpus, split) for batch in batched(shown, _PANELS_PER_ROW, strict=False)]
    return {"corpus": corpus, "split": split, "target": target, "levels": levels, "figures": figures}


def _draw_scatter(entries: tuple[ExternalEntry, ...], corpus: str, split: str) -> str:
    from calmos_cache.common.pages import MAX_SCATTER_POINTS, create_panels, render_svg, use_figure_style

    with use_figure_style():
        figure, panels = create_panels(_PANELS_PER_ROW, 2.9)
        for axes in panels[len(entries) :]:
            axes.set_axis_off()
        for axes, entry in zip(panels, entries, strict=False):
            record = entry.records[0]
            clips = record.predictions.filter(corpus=corpus, split=split)
            clips = clips.sample(min(len(clips), MAX_SCATTER_POINTS // _PANELS_PER_ROW), seed=0)
            if corpus not in record.scale_mismatches:
                scale = clips.select(SCALE_COLUMNS).row(0)
                axes.plot(scale, scale, color="0.6", linewidth=0.8)
            axes.plot(clips["mos"], clips["prediction"], ".", alpha=0.5, markeredgewidth=0)
            axes.set(xlabel="True score", ylabel="Prediction", title=entry.title[-40:])
        return render_svg(figure)
