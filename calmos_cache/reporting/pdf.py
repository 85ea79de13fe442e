"""Vector PDF figures with the width of a paper's column."""

import io
import textwrap
from dataclasses import replace
from functools import partial

import polars as pl
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import FigureCanvasPdf
from matplotlib.font_manager import findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from calmos_cache.common.charts import CHART_STYLE, Chart, create_column_figures
from calmos_cache.common.errors import escape_control_characters
from calmos_cache.common.outputs import REPORT_SIGNATURE
from calmos_cache.common.pages import use_figure_style
from calmos_cache.evaluation.significance import COMPARED_METRICS

_FONT = "DejaVu Sans"  # matplotlib ships it
_PDF_STYLE = {"pdf.fonttype": 42, "font.family": _FONT, "font.size": 8}  # publishers reject the default, Type 3
_MAX_LABEL_LENGTH = 24  # characters in one line of a tick label


def render_pdf_files(chart: Chart, stem: str) -> dict[str, bytes]:
    """Return a PDF document for each panel, by file stem. Equal charts give equal bytes."""
    documents = {}
    chart = replace(chart, legend=[(handle, _replace_missing_glyphs(label)) for handle, label in chart.legend])
    with use_figure_style({**CHART_STYLE, **_PDF_STYLE}):
        for name, figure in create_column_figures(chart):
            buffer = io.BytesIO()
            metadata = {"CreationDate": None, "Creator": REPORT_SIGNATURE}
            FigureCanvasPdf(figure).print_pdf(buffer, metadata=metadata)  # savefig would draw the figure twice
            documents[f"{stem}-{name}"] = buffer.getvalue()
    return documents


def create_interval_chart(scores: pl.DataFrame) -> Chart:
    """Each method's utterance-level estimates and intervals. `scores` has one row of a summary for each method."""
    columns = ["method_title", "backbone"] if scores["backbone"].drop_nulls().n_unique() > 1 else ["method_title"]
    names = [" on ".join(filter(None, row)) for row in scores.select(columns).rows()]
    labels = [textwrap.fill(_replace_missing_glyphs(name), _MAX_LABEL_LENGTH) for name in names]
    row_height = 0.1 + 0.135 * max(label.count("\n") + 1 for label in labels)
    metrics = [metric for metric in COMPARED_METRICS if scores[metric].is_not_null().any()]
    has_intervals = any(scores[f"{metric}_low"].is_not_null().any() for metric in metrics)
    legend_label = "Estimate and 95% interval" if has_intervals else "Estimate (too few units for an interval)"
    return Chart(
        "methods",
        {metric: partial(_draw_intervals, scores, labels, metric) for metric in metrics},
        [(Line2D([], [], color="black", marker="o", markersize=4), legend_label)],
        column_height=0.6 + row_height * len(labels),
    )


def _draw_intervals(scores: pl.DataFrame, labels: list[str], metric: str, axes: Axes) -> None:
    estimates, lows, highs = scores.select(metric, f"{metric}_low", f"{metric}_high").to_numpy().T
    positions = range(len(labels))
    axes.hlines(positions, lows, highs, "black")
    axes.plot(estimates, positions, "o", color="black", markersize=4)
    axes.set_yticks(positions, labels)
    axes.set(xlabel=f"Utterance {metric.upper()}", ylim=(len(labels) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))


def _replace_missing_glyphs(text: str) -> str:
    """Show a character that the embedded font lacks as its code point, so that different names stay different."""
    font = get_font(findfont(_FONT))
    characters = escape_control_characters(text)
    return "".join(item if font.get_char_index(ord(item)) else f"[U+{ord(item):04X}]" for item in characters)
