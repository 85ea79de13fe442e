"""Study results and pipeline previews on the terminal."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from calmos_cache.cli.answer import print_answer, print_caveats, print_predict_commands
from calmos_cache.cli.tables import Section, format_number, print_sections, print_table
from calmos_cache.cli.terminal import format_bytes, print_command, print_line, print_paragraph
from calmos_cache.common.method_titles import get_method_title
from calmos_cache.evaluation.results import OVERALL
from calmos_cache.studies.results import Entry, Group, Results, compute_axis_minimum
from calmos_cache.training.recipes import format_selection_score

if TYPE_CHECKING:  # probe must not import the audio libraries
    from calmos_cache.pipelines.runner import Preview

_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_TABLE_METRICS = [(level, metric) for level in ("utterance", "system") for metric in ("srcc", "mse")]
_METRIC_HEADINGS = [("Utterance", "SRCC"), ("", "MSE"), ("System", "SRCC"), ("", "MSE")]


def print_results(results: Results, output_directory: Path, head_references: Mapping[str, str] | None = None) -> None:
    """`output_directory` is `results.out` as the user wrote it, which keeps the printed paths short."""
    for group in results.groups:
        print_answer(group, output_directory)
    print_predict_commands(results, output_directory, head_references or {})
    print_command("write LaTeX tables and PDF figures", "report", output_directory)
    print_line()
    print_caveats(results)
    _print_methods(results)
    print_line()
    _print_layer_curves(results)
    if len(results.gaps):
        print_line(f"Gaps between seen and unseen corpora: {output_directory / 'gaps.csv'}")
    print_line(f"Report: {output_directory / 'report.html'}")


def print_preview(preview: "Preview") -> None:
    rows = []
    for step in preview.steps:
        counts = f"{step.unfinished_count} of {step.cell_count}", f"{step.clip_count:,}"
        sizes = format_bytes(step.mean_bytes), format_bytes(step.frame_bytes)
        rows.append((step.backbone, ",".join(step.methods), *counts, *sizes))
    print_table(["backbone", "methods", "models to train", "clips to encode", "means", "frames"], rows)
    required, free = format_bytes(preview.needed_bytes), format_bytes(preview.free_bytes)
    print_line(f"The cache would grow by at most {required}, and has {free} free. Models in --out are not included.")


def _print_methods(results: Results) -> None:
    selection_metrics = "/".join(dict.fromkeys(group.select.upper() for group in results.groups))
    sections = [section for group in results.groups for section in _build_sections(group, len(results.groups) > 1)]
    print_line("All methods (* is the best on validation data):")
    headings = [("", "  Method"), ("", "Name"), ("", "Layer"), ("Val.", selection_metrics), *_METRIC_HEADINGS]
    print_sections(headings, [*sections, *_build_mean_sections(results)])
    if results.matched_published:
        print_paragraph(f"The published metrics are from {results.matched_published.source}.")


def _build_sections(group: Group, has_other_groups: bool) -> Iterator[Section]:
    """A section for each corpus and backbone. The baselines have no backbone."""
    rows = group.final_rows.filter(~pl.col("seen") | (group.held_out_corpus is None))
    selection_scores = {
        entry.title: format_selection_score(entry.compute_selection_score(group.select), group.select)
        for entry in group.entries
    }
    for (corpus, split, is_seen, backbone), section in rows.group_by(
        "corpus", "split", "seen", "backbone", maintain_order=True
    ):
        corpus_name = "all corpora" if corpus == OVERALL else corpus + " (unseen)" * (not is_seen)
        subject = f"{'test' if split == 'test' else 'validation'} on {corpus_name}"
        prefix = group.key.target if group.key.protocol == "each" and is_seen else group.title * has_other_groups
        title = f"{prefix}: {subject}" if prefix else subject[0].upper() + subject[1:]
        lines = []
        for method_rows in section.partition_by("title"):
            row = method_rows.row(0, named=True)
            marker = "*" if backbone and row["title"] == group.ranked_entries[0].title else " "
            full_name, name = get_method_title(row["method"]), row["method_label"]
            if not backbone:
                full_name, name = name, ""
            labels = [f"{marker} {full_name}", name, row["layer_label"]]
            lines.append([*labels, selection_scores.get(row["title"], ""), *_format_metrics(method_rows)])
        if backbone == group.best_record.key.backbone and section["constant_mse"].is_not_null().any():
            constant = section.filter(title=group.ranked_entries[0].title).select("level", mse="constant_mse")
            lines.append(["  Training mean", "", "", "", *_format_metrics(constant)])
        yield f"{title}, {backbone or 'baselines'}", lines


def _build_mean_sections(results: Results) -> Iterator[Section]:
    for (target, backbone), section in results.means.group_by("target", "backbone", maintain_order=True):
        lines = []
        for (method, layer), rows in section.group_by("method", "layer", maintain_order=True):
            lines.append(
                [
                    f"  {get_method_title(method)}",
                    method if backbone else "",
                    "" if layer is None else str(layer),
                    "",
                    *_format_metrics(rows),
                ]
            )
            if rows["published_mse"].is_not_null().any():
                published = rows.with_columns(mse="published_mse", srcc="published_srcc")
                lines.append(["    as published", "", "", "", *_format_metrics(published)])
        subject = f"Test means over {section['corpora'][0]} (MSE on 1 to 5 if scales differ)"
        yield ", ".join(filter(None, [subject, target, backbone or "baselines"])), lines


def _format_metrics(rows: pl.DataFrame) -> list[str]:
    """`rows` are one method's, at each level."""
    by_level = {row["level"]: row for row in rows.to_dicts()}
    return [format_number(by_level.get(level, {}).get(metric)) for level, metric in _TABLE_METRICS]


def _print_layer_curves(results: Results) -> None:
    """For each group, the curve of its best method that compares layers."""
    rows = []
    for group in results.groups:
        if entry := next((entry for entry in group.ranked_entries if _has_layer_curve(entry)), None):
            label = f"{group.title}, " * (len(results.groups) > 1) + entry.title
            rows.append((label, *_format_sparkline(entry, group.seen_corpus)))
    if rows:
        print_line("Validation SRCC by layer, from layer 0:")
        print_table([], rows)
        if any(group.key.folds > 1 for group in results.groups):
            print_paragraph("A curve pools the folds, so the saved layer (best on average) may differ.")
        print_line()


def _has_layer_curve(entry: Entry) -> bool:
    return any(row.layer for row in entry.records[0].layers)


def _format_sparkline(entry: Entry, corpus: str) -> tuple[str, str]:
    values = entry.compute_layer_curve(corpus, "val", "srcc")["srcc"].to_numpy()
    if np.isnan(values).all():
        return "", "undefined"
    low, high = max(np.nanmin(values), compute_axis_minimum([values])), np.nanmax(values)
    heights = (values - low).clip(0) / ((high - low) or 1) * (len(_SPARKLINE_BARS) - 1)
    bars = "".join(" " if np.isnan(height) else _SPARKLINE_BARS[round(height)] for height in heights)
    return bars, f"{np.nanmin(values):.3f} to {high:.3f}, highest at {np.nanargmax(values)}"
