"""A comparison's files: one page with plots, the JSON, and each clip's row."""

from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calmos_cache.common.files import write_atomically
from calmos_cache.common.pages import MAX_SCATTER_POINTS, create_panels, render_svg, use_figure_style, write_page
from calmos_cache.comparison.curves import create_timeline_plot, format_time
from calmos_cache.comparison.listening import Example
from calmos_cache.comparison.results import Comparison
from calmos_cache.comparison.statistics import BETTER, WORSE
from calmos_cache.scoring.output import format_csv

PAGE_NAME = "comparison.html"
_VERDICT_COLORS = {BETTER: "C2", WORSE: "C3"}
_MEASURE_TITLES = {"loudness": "Loudness (LUFS)", "duration": "Duration (s)", "high_band": "Energy above 8 kHz (dB)"}
_MAX_LABEL_LENGTH = 28  # characters; the tables have full names


def write_report(comparison: Comparison, examples: list[Example], output_directory: Path) -> None:
    for name, text in {"comparison.json": comparison.to_json(), "comparison.csv": format_csv(comparison.clips)}.items():
        with write_atomically(output_directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    with use_figure_style():
        figures = {"scores": _plot_scores(comparison), "audio": _plot_audio(comparison)}
    write_page(
        output_directory / PAGE_NAME,
        "comparison/comparison.html.jinja",
        comparison=comparison,
        figures=figures,
        examples=[(example, create_timeline_plot(example, comparison.scale)) for example in examples],
        format_time=format_time,
    )


def _plot_scores(comparison: Comparison) -> str:
    figure, (score_axes, difference_axes) = _create_system_panels(2, comparison)
    for row_index, (system, mean, low, high) in enumerate(comparison.systems["system", "mean", "low", "high"].rows()):
        _plot_strip(score_axes, row_index, np.array(list(comparison.scores[system].values())), comparison)
        _plot_estimate(score_axes, row_index, mean, (low, high), "black")
        if row := comparison.baseline_differences.get(system):
            color = _VERDICT_COLORS.get(row.verdict, "0.4")
            _plot_estimate(difference_axes, row_index, row.difference, (row.low, row.high), color)
    difference_axes.axvline(0, color="0.6", linewidth=0.8)
    score_axes.set(xlabel="Predicted score: clips and mean")
    difference_axes.set(xlabel=f"Difference from {_shorten_label(comparison.names[0])}")
    return render_svg(figure)


def _plot_audio(comparison: Comparison) -> str:
    figure, all_axes = _create_system_panels(len(_MEASURE_TITLES), comparison)
    for axes, (column, title) in zip(all_axes, _MEASURE_TITLES.items(), strict=True):
        for row_index, system in enumerate(comparison.systems["system"]):
            values = comparison.clips.filter(pl.col("system") == system)[column].drop_nulls().to_numpy()
            _plot_strip(axes, row_index, values, comparison)
            axes.plot(np.median(values), row_index, "|", color="black", markersize=14)
        axes.set(xlabel=title)
    return render_svg(figure)


def _plot_strip(axes: Axes, row_index: int, values: np.ndarray, comparison: Comparison) -> None:
    """Plot at most MAX_SCATTER_POINTS quantiles of `values`, which include the extremes."""
    count = min(len(values), MAX_SCATTER_POINTS // len(comparison.names))
    quantiles = np.quantile(values, np.linspace(0, 1, count), method="nearest")
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, count)
    axes.plot(quantiles, row_index + jitter, ".", color="C0", alpha=0.35, markeredgewidth=0)


def _plot_estimate(axes: Axes, row_index: int, value: float, interval: tuple[float | None, ...], color: str) -> None:
    axes.plot(np.array(interval, float), [row_index, row_index], color=color, linewidth=2)
    axes.plot(value, row_index, "o", color=color)


def _create_system_panels(panel_count: int, comparison: Comparison) -> tuple[Figure, list[Axes]]:
    names = list(map(_shorten_label, comparison.systems["system"]))
    figure, all_axes = create_panels(panel_count, 0.9 + 0.4 * len(names))
    for axes in all_axes:
        axes.set(ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names if axes is all_axes[0] else [""] * len(names))
    return figure, all_axes


def _shorten_label(name: str) -> str:
    half_length = _MAX_LABEL_LENGTH // 2
    return name if len(name) <= _MAX_LABEL_LENGTH else f"{name[:half_length]}…{name[-half_length:]}"
