"""The figures of one case and target. report.html and the PDF files lay out the same panels."""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from calmos_cache.common.charts import Chart
from calmos_cache.common.method_titles import get_method_title
from calmos_cache.common.pages import MAX_SCATTER_POINTS
from calmos_cache.evaluation.results import SCALE_COLUMNS
from calmos_cache.studies.layer_intervals import average_curves
from calmos_cache.studies.records import Record
from calmos_cache.studies.results import Entry, Group, compute_axis_minimum

# From the Okabe-Ito palette. Markers and hatches tell the entries apart in greyscale.
_COLORS = ("#0072b2", "#e69f00", "#000000", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_MARKERS = "os^DvPX<>h"
_HATCHES = ("", "////", "....", "xxxx", "----")
_BAND_ALPHA = 0.16
_MAX_TICK_INTERVALS = 5  # ticks take most of the drawing time


def format_entry_title(entry: Entry) -> str:
    """`Last layer (LL) on wavlm-large`. `Entry.title` is the short form in the CSV files."""
    variant = f", {entry.key.variant}" if entry.key.variant else ""
    return f"{get_method_title(entry.key.method)} on {entry.key.backbone}{variant}"


def list_layer_sweeps(group: Group) -> list[Entry]:
    return [entry for entry in group.entries if entry.records[0].layers]


def select_scatter_clips(group: Group) -> pl.DataFrame:
    """Return the best method's predictions of the test clips, or else of the validation clips."""
    has_test_clips = (group.primary_corpus, "test", "utterance") in group.best_record.evaluations
    return group.best_record.select_clips(group.primary_corpus, "test" if has_test_clips else "val")


def create_charts(group: Group) -> list[Chart]:
    charts = []
    if sweeps := list_layer_sweeps(group):
        charts.append(_create_layer_chart(group, sweeps))
    if weighted := [entry for entry in group.entries if entry.records[0].details.layer_weights]:
        charts.append(_create_weight_chart(weighted))
    return [*charts, _create_scatter_chart(select_scatter_clips(group))]


def _create_layer_chart(group: Group, entries: list[Entry]) -> Chart:
    # A held-out corpus may have another scale, so its MSE cannot share an axis with validation's.
    metrics = ("srcc", "lcc" if group.held_out_corpus else "mse")
    legend: list[tuple[Artist, str]] = [
        (Line2D([], [], color=color, marker=marker, markersize=4), format_entry_title(entry))
        for entry, color, marker in zip(entries, cycle(_COLORS), cycle(_MARKERS))
    ]
    legend.append((Line2D([], [], color="0.3"), "Validation"))
    if (group.primary_corpus, "test", "utterance") in group.best_record.evaluations:
        legend.append(
            (Line2D([], [], color="0.3", linestyle="--"), "Corpus left out" if group.held_out_corpus else "Test")
        )
    if any(row.intervals for entry in entries for row in entry.records[0].layers):
        legend.append((Patch(facecolor="0.3", alpha=_BAND_ALPHA), "95% interval"))
    return Chart("layers", {metric: partial(_draw_layer_curves, group, entries, metric) for metric in metrics}, legend)


def _draw_layer_curves(group: Group, entries: list[Entry], metric: str, axes: Axes) -> None:
    curves = []
    for entry, color, marker in zip(entries, cycle(_COLORS), cycle(_MARKERS)):
        for corpus, split, style, fill in [
            (group.seen_corpus, "val", "-", color),
            (group.primary_corpus, "test", "--", "white"),
        ]:
            curve = average_curves([_read_curve(record, corpus, split, metric) for record in entry.records], metric)
            layers = np.arange(len(curve))
            if np.isfinite(curve[:, 1]).any():
                axes.fill_between(layers, *curve[:, 1:].T, color=color, alpha=_BAND_ALPHA, linewidth=0)
            axes.plot(layers, curve[:, 0], style, color=color, marker=marker, markersize=3, markerfacecolor=fill)
            curves.append(curve)
    _crop_first_layer(axes, curves, -1 if metric == "mse" else 1)
    axes.set(xlabel="Layer", ylabel=f"Utterance {metric.upper()}")
    _limit_ticks(axes, has_integer_x=True)


def _read_curve(record: Record, corpus: str, split: str, metric: str) -> np.ndarray:
    """Return [layers, (estimate, low, high)], with NaN for a missing value."""
    rows = [row for row in record.layers if (row.corpus, row.split, row.level) == (corpus, split, "utterance")]
    curve = np.full((max((row.layer for row in rows), default=-1) + 1, 3), np.nan)
    for row in rows:
        curve[row.layer] = getattr(row, metric), *(row.intervals or {}).get(metric, (None, None))
    return curve


def _crop_first_layer(axes: Axes, curves: list[np.ndarray], sign: int) -> None:
    """Exclude an outlier at layer 0 from the vertical axis, but no other layer's band. `sign` makes higher better."""
    curves = [sign * curve for curve in curves if len(curve)]
    worst = np.nanmin(
        [compute_axis_minimum([curve[:, 0] for curve in curves]), *(v for c in curves for v in c[1:].flat)]
    )
    if any(curve[0, 0] < worst for curve in curves):
        best = np.nanmax(np.concatenate(curves))
        axes.set_ylim(*sorted([sign * worst, sign * (best + (best - worst) / 20)]))


def _create_weight_chart(entries: list[Entry]) -> Chart:
    legend: list[tuple[Artist, str]] = [
        (Patch(facecolor=color, hatch=hatch, hatchcolor="white"), format_entry_title(entry))
        for entry, color, hatch in zip(entries, cycle(_COLORS), cycle(_HATCHES))
    ]
    legend.append((Line2D([], [], color="0.3", linestyle="--"), "Uniform weights"))
    return Chart("layer-weights", {"layer-weights": partial(_draw_layer_weights, entries)}, legend)


def _draw_layer_weights(entries: list[Entry], axes: Axes) -> None:
    bar_width = 0.8 / len(entries)
    for index, (entry, color, hatch) in enumerate(zip(entries, cycle(_COLORS), cycle(_HATCHES))):
        weights = np.mean([record.details.layer_weights or [] for record in entry.records], axis=0)
        positions = np.arange(len(weights)) + (index - (len(entries) - 1) / 2) * bar_width
        axes.bar(positions, weights, bar_width, color=color, hatch=hatch, hatchcolor="white")
        axes.hlines(1 / len(weights), -0.5, len(weights) - 0.5, "0.3", "dashed")
    axes.set(xlabel="Layer", ylabel="Learned weight", ylim=(0, None))
    _limit_ticks(axes, has_integer_x=True)


def _create_scatter_chart(clips: pl.DataFrame) -> Chart:
    levels = {"clips": clips.sample(min(len(clips), MAX_SCATTER_POINTS), seed=0)}
    if not clips["system"].has_nulls():
        levels["systems"] = clips.group_by("system", maintain_order=True).agg(pl.mean("mos", "prediction"))
    scale = clips.select(SCALE_COLUMNS).row(0)
    panels: dict[str, Callable[[Axes], None]] = {
        name: partial(_draw_scatter, points, scale, name) for name, points in levels.items()
    }
    return Chart(
        "predictions", panels, [(Line2D([], [], color="0.4"), "Perfect prediction")], is_square=True, column_height=3.0
    )


def _draw_scatter(points: pl.DataFrame, scale: tuple[float, ...], name: str, axes: Axes) -> None:
    axes.plot(scale, scale, color="0.4")
    axes.plot(points["mos"], points["prediction"], ".", color=_COLORS[0], alpha=0.55, markeredgewidth=0)
    axes.set(xlabel=f"True score of {name}", ylabel="Prediction", aspect="equal")
    _limit_ticks(axes, has_integer_x=False)


def _limit_ticks(axes: Axes, has_integer_x: bool) -> None:
    steps = [1, 2, 5, 10]
    axes.xaxis.set_major_locator(
        MaxNLocator(_MAX_TICK_INTERVALS + 2 * has_integer_x, integer=has_integer_x, steps=steps)
    )
    axes.yaxis.set_major_locator(MaxNLocator(_MAX_TICK_INTERVALS + 1, steps=steps))
