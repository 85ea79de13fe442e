"""The results of `evaluate` on the terminal."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from calmos_cache.cli.tables import Section, format_estimate, format_number, print_estimates, print_sections
from calmos_cache.cli.terminal import print_paragraph
from calmos_cache.common.constants import METRICS
from calmos_cache.common.errors import format_truncated_list
from calmos_cache.common.method_titles import get_method_title
from calmos_cache.evaluation.report import Evaluation
from calmos_cache.evaluation.significance import TEST_DESCRIPTION

_RUN_COLUMNS = ["trained_on", "case", "backbone", "method", "mapping", "layer", "seed"]
_SPLIT_NAMES = {"test": "test", "val": "validation", "train": "training"}  # in order of preference


def print_evaluation(evaluation: Evaluation, is_comparison: bool) -> None:
    """Only a comparison has the same clips for every predictor, so only it names the highest of several."""
    rows = evaluation.summary if is_comparison else _add_run_titles(evaluation.results)
    comparisons = evaluation.comparisons if is_comparison else rows.clear()
    for (corpus, target), subset in rows.group_by("corpus", "target", maintain_order=True):
        pairs = comparisons.filter(pl.col("target").eq_missing(pl.lit(target, pl.String)), corpus=corpus)
        if len(pairs) or subset["title"].n_unique() == 1:
            _print_answer(subset, pairs)
    print_sections([("", name) for name in ("  Split", "Level", "n", *map(str.upper, METRICS))], _build_sections(rows))
    for (note,), noted in rows.drop_nulls("note").group_by("note", maintain_order=True):
        splits = noted["split"].fill_null("-").unique(maintain_order=True)
        scope = f" ({format_truncated_list(splits)})" if len(splits) < rows["split"].n_unique() else ""
        print_paragraph(f"Note: {note}{scope}.")
    if len(comparisons):
        headings = ["  Level", "Metric", "Difference", "Adj. p", "Verdict"]
        print_sections([("", name) for name in headings], _build_comparison_sections(comparisons))
        print_paragraph(f"The verdicts are from a {TEST_DESCRIPTION}.")


def _add_run_titles(results: pl.DataFrame) -> pl.DataFrame:
    titles = [
        ", ".join(
            get_method_title(value) if name == "method" else f"{name.replace('_', ' ')} {value}"
            for name, value in row.items()
            if value is not None
        )
        for row in results[_RUN_COLUMNS].to_dicts()
    ]
    return results.with_columns(title=pl.Series(titles))


def _print_answer(rows: pl.DataFrame, pairs: pl.DataFrame) -> None:
    """`rows` and `pairs` are those of one corpus and target."""
    splits = (pairs if len(pairs) else rows)["split"].to_list()
    split = next((name for name in _SPLIT_NAMES if name in splits), splits[0])
    rows = rows.filter(pl.col("split").eq_missing(pl.lit(split, pl.String)))
    best = rows.filter(level="utterance").sort("srcc", descending=True, nulls_last=True, maintain_order=True)
    title, clips = best["title"][0], f"{_SPLIT_NAMES[split]} clips" if split in _SPLIT_NAMES else "clips"
    subject = ", ".join(filter(None, [rows["corpus"][0], rows["target"][0]]))
    if len(pairs) and best["srcc"][0] is not None:
        print_paragraph(f"{subject}: {title} has the highest utterance SRCC on the {clips}.")
        print_estimates("Its metrics", rows.filter(title=title))
        pairs = pairs.filter((pl.col("first") == title) | (pl.col("second") == title), level="utterance", metric="srcc")
        undecided = pairs.filter(~pl.col("verdict").str.ends_with("is better")).select("first", "second").rows()
        if rivals := [second if first == title else first for first, second in undecided]:
            print_paragraph(f"  Its SRCC is not detectably higher than that of: {format_truncated_list(rivals)}.")
    else:
        print_paragraph(": ".join(filter(None, [subject, title])))
        print_estimates(f"Metrics on the {clips}", rows.filter(title=title))


def _build_sections(rows: pl.DataFrame) -> list[Section]:
    sections = []
    for labels, section in rows.group_by("corpus", "target", "title", maintain_order=True):
        lines = [
            [f"  {row['split'] or '-'}", row["level"], f"{row['n']:,}"]
            + [format_number(row[metric], decimals=6) for metric in METRICS]
            for row in section.to_dicts()
        ]
        sections.append((", ".join(filter(None, labels)), lines))
    return sections


def _build_comparison_sections(comparisons: pl.DataFrame) -> list[Section]:
    sections = []
    pairs = comparisons.group_by("corpus", "target", "split", "first", "second", maintain_order=True)
    for (*labels, first, second), section in pairs:
        lines = list(map(_format_comparison, section.to_dicts()))
        sections.append((f"{', '.join(filter(None, labels))}: {first} minus {second}", lines))
    return sections


def _format_comparison(row: Mapping[str, Any]) -> list[str]:
    difference, p_value = format_estimate(row, "difference", "", "+"), row["p_adjusted"]
    p_text = "<0.001" if p_value is not None and p_value < 0.001 else format_number(p_value)
    return [f"  {row['level']}", row["metric"].upper(), difference, p_text, row["verdict"]]
