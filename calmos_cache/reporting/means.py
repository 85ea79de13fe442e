"""The LaTeX table of means.csv: each method's means over corpora, beside the published ones."""

from collections.abc import Iterator
from itertools import product

import polars as pl

from calmos_cache.evaluation.method_titles import add_method_titles
from calmos_cache.evaluation.metrics import LEVELS
from calmos_cache.evaluation.significance import COMPARED_METRICS
from calmos_cache.reporting.latex import Row, Table, escape_breakable
from calmos_cache.reporting.tables import (
    Score,
    TableFile,
    describe_target,
    find_best_value,
    format_heading,
    format_number,
    format_score,
    sort_by_backbone,
)


def build_means_files(means: pl.DataFrame, published_source: str | None) -> Iterator[TableFile]:
    """Yield a file for each target. `means` is from `build_means_table`."""
    for (target,), frame in add_method_titles(means).group_by("target", maintain_order=True):
        methods = sort_by_backbone(frame.unique("title", keep="first", maintain_order=True))
        has_published = frame["published_mse"].is_not_null().any()
        measured, published = {}, {}
        for level, metric in product(LEVELS, COMPARED_METRICS):
            by_title = {score["title"]: score for score in frame.filter(level=level).to_dicts()}
            if by_title:
                scores = [by_title.get(method["title"], {}) for method in methods]
                heading = f"{level[:3].capitalize()}.~{format_heading(metric)}"
                measured[heading] = _format_column(scores, metric)
                published[rf"\shortstack[l]{{Published\\{heading}}}"] = [
                    format_number(score.get(f"published_{metric}")) for score in scores
                ]
        columns = measured | published if has_published else measured
        rows = [
            Row(method["backbone"] or "Baselines", method["method_title"], cells)
            for method, *cells in zip(methods, *columns.values(), strict=True)
        ]
        caption = _format_caption(frame, published_source if has_published else None)
        yield ["means", target], [Table(caption, list(columns), rows, is_wide=True)]


def _format_column(scores: list[Score], metric: str) -> list[str]:
    best_value = find_best_value(scores, metric) if len(scores) > 1 else None
    return [format_score(score, metric, is_bold=score.get(metric) == best_value) for score in scores]


def _format_caption(frame: pl.DataFrame, published_source: str | None) -> str:
    corpora = escape_breakable(frame["corpora"][0].replace("+", ", "))
    sentences = [
        f"Utterance-level and system-level test results{describe_target(frame['target'][0])}, as unweighted means "
        f"over {corpora}, each with its own models. If their scales differ, MSE is on a scale of 1 to 5."
    ]
    if seed_counts := frame["seeds"].drop_nulls().unique().sort().to_list():
        sentences.append(rf"$\pm$: the standard deviation over {' or '.join(map(str, seed_counts))} seeds.")
    if frame["title"].n_unique() > 1:
        sentences.append("Bold: the best measured value in each column; no significance test is applied to means.")
    if any(frame[metric].has_nulls() for metric in COMPARED_METRICS):
        sentences.append("--: undefined for a corpus, or on another scale.")
    if published_source:
        sentences.append(
            f"Published values are from {escape_breakable(published_source)}, and are comparable only if the "
            "corpora and the training settings are the same."
        )
    return " ".join(sentences)
