"""report.html: one page that needs no network, with its figures also saved as SVG files."""

from typing import Any

import polars as pl

from calmos_cache.common.charts import CHART_STYLE, PageLayout
from calmos_cache.common.constants import METRICS
from calmos_cache.common.file_names import assign_file_stems
from calmos_cache.common.files import write_atomically
from calmos_cache.common.method_titles import get_method_title
from calmos_cache.common.pages import render_svg, use_figure_style, write_page
from calmos_cache.evaluation.method_titles import add_method_titles
from calmos_cache.evaluation.metrics import compute_noise_ceiling
from calmos_cache.evaluation.results import OVERALL, SCALE_COLUMNS, TableRow
from calmos_cache.evaluation.significance import TEST_DESCRIPTION
from calmos_cache.studies.figures import create_charts, format_entry_title, list_layer_sweeps, select_scatter_clips
from calmos_cache.studies.results import Group, Results
from calmos_cache.training.task import TRAINING_SCALE

_WORST_CLIP_COUNT = 10


def write_report(results: Results) -> None:
    sections, layout = [], PageLayout()
    for group, stem in zip(results.groups, assign_group_stems(results.groups), strict=True):
        with use_figure_style(CHART_STYLE):
            figures = {chart.name: render_svg(layout.draw_chart(chart)) for chart in create_charts(group)}
        for name, svg in figures.items():
            with write_atomically(results.out / "figures" / f"{stem}-{name}.svg") as temporary_path:
                temporary_path.write_text(svg, encoding="utf-8")
        sections.append(_build_section(group) | {"figures": figures})
    cases = [group for group in results.groups if group.key.case]
    gap_tables = results.gaps.partition_by("target", "backbone", "method", "layer")
    write_page(
        results.out / "report.html", "studies/report.html.jinja", sections=sections, metrics=METRICS,
        skipped=results.skipped, cases=list({group.key.case: group for group in cases}.values()),
        matrices=_build_matrices(cases) if cases else [], depths=_build_depth_rows(results.groups),
        gaps=[_group_rows(table, "corpus", "level") for table in gap_tables],
        means=_group_rows(results.means, "target", "backbone", "method", "layer"), paper=results.matched_published,
        get_method_title=get_method_title, test_description=TEST_DESCRIPTION,
    )  # fmt: skip


def assign_group_stems(groups: list[Group]) -> list[str]:
    return assign_file_stems((group.key.case_name, group.key.target) for group in groups)


def _build_section(group: Group) -> dict[str, Any]:
    best, record, rows = group.ranked_entries[0], group.best_record, add_method_titles(group.final_rows)
    clips, titles = select_scatter_clips(group), {entry.title: format_entry_title(entry) for entry in group.entries}
    against_best = group.comparisons_with_best.with_columns(second_title=pl.col("second").replace(titles))
    noise = clips.select("mos", "variance", "ratings").drop_nulls()
    # A matrix already shows the other corpora in the cases that hold one out.
    other_rows = rows.clear() if group.held_out_corpus else rows.filter(pl.col("corpus") != group.primary_corpus)
    absolute_error = (pl.col("prediction") - pl.col("mos")).abs()
    return {
        "group": group,
        "best": best,
        "best_title": titles[best.title],
        "record": record,
        "headline": rows.filter(group.is_headline, title=best.title).to_dicts(),
        "scales": {
            corpus: f" on a scale of {low:g} to {high:g}"
            for corpus, low, high in record.predictions.select("corpus", *SCALE_COLUMNS).unique().rows()
            if (low, high) != TRAINING_SCALE
        },
        "undecided": [titles.get(title, title) for title in group.undecided_titles],
        "beaten_by": [(titles.get(title, title), metric) for title, metric in group.better_on_test],
        "levels": _group_rows(rows.filter(corpus=group.primary_corpus), "level"),
        "others": _group_rows(other_rows, "level"),
        "differences": [row for rows in _group_rows(against_best, "second") for row in rows],
        "ceiling": compute_noise_ceiling(*noise.to_numpy().T) if len(noise) >= 0.9 * len(clips) else None,
        "without_bands": [
            titles[entry.title]
            for entry in list_layer_sweeps(group)
            if any(all(row.intervals is None for row in seed_record.layers) for seed_record in entry.records)
        ],
        "worst": clips.sort(absolute_error, descending=True, maintain_order=True).head(_WORST_CLIP_COUNT).to_dicts(),
    }


def _build_depth_rows(groups: list[Group]) -> list[dict[str, Any]]:
    """For each target and layer sweep, the layer that validation data selected, and the selected seed's scores."""
    rows = []
    for group in groups:
        for entry in list_layer_sweeps(group) if group.key.target else []:
            record = entry.select_best_record(group.select)
            scores = {
                split: record.evaluations.get((corpus, split, "utterance"))
                for corpus, split in [(group.seen_corpus, "val"), (group.primary_corpus, "test")]
            }
            rows.append(
                {"group": group, "method": format_entry_title(entry), "layer": record.layer}
                | {"last_layer": max(row.layer for row in record.layers)}
                | {split: scored.result.srcc if scored else None for split, scored in scores.items()}
            )
    return rows


def _build_matrices(cases: list[Group]) -> list[dict[str, Any]]:
    """For each target, backbone, method and level, the test metrics by corpus and case."""
    tested = pl.concat(add_method_titles(group.summary) for group in cases).filter(split="test")
    matrices = []
    for rows in tested.partition_by("target", "title", "level"):
        order = ~pl.col("seen").any().over("corpus"), pl.col("corpus") == OVERALL, "corpus"
        corpora = rows.sort(order)["corpus"].unique(maintain_order=True).to_list()
        cells = {(row["corpus"], row["case"]): row for row in rows.to_dicts()}
        matrices.append({"row": rows.row(0, named=True), "corpora": corpora, "cells": cells})
    return matrices


def _group_rows(table: pl.DataFrame, *columns: str) -> list[list[TableRow]]:
    return [list(rows.to_dicts()) for rows in table.partition_by(*columns)]
