"""Charts, and their layout as matplotlib figures with the width of report.html or of a paper's column."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calmos_cache.common.errors import escape_control_characters

COLUMN_WIDTH = 3.3  # inches, as are all lengths here
CHART_STYLE = {
    "text.usetex": False,  # a user's matplotlibrc must not pass names to LaTeX
    "lines.linewidth": 1.1,
    "lines.markeredgewidth": 0.7,
    "axes.titley": 1.0,  # automatic placement measures every tick label again
    "legend.borderaxespad": 0,
    "legend.columnspacing": 1.5,
}
_PAGE_WIDTH, _PAGE_AXES_HEIGHT = 8.4, 2.7
_LEFT_MARGIN, _RIGHT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 0.75, 0.1, 0.1, 0.55
_LEGEND_LINE_HEIGHT = 0.19
_PAGE_LINE_LENGTH, _COLUMN_LINE_LENGTH = 110, 44  # characters of a legend
_LEGEND_HANDLE_LENGTH = 9  # characters, with the spacing


@dataclass(frozen=True)
class Chart:
    name: str
    panels: dict[str, Callable[[Axes], None]]  # the function that draws each, by name
    legend: list[tuple[Artist, str]]  # explicit labels, since matplotlib hides an artist's label that begins with _
    is_square: bool = False
    column_height: float = 2.1  # of a panel in a column, without the legend


class PageLayout:
    """Draws a chart's panels in one row. A figure is valid only until the next call.

    Creating axes and ticks, and automatic layout, cost more than drawing. So margins are fixed and figures are reused.
    """

    def __init__(self) -> None:
        self._figures: dict[tuple[str, ...], Figure] = {}

    def draw_chart(self, chart: Chart) -> Figure:
        figure = self._get_empty_figure(chart)
        labels = [_wrap_label(label, _PAGE_LINE_LENGTH) for _, label in chart.legend]
        column_count = _count_legend_columns(labels, _PAGE_LINE_LENGTH)
        line_count = -(-sum(label.count("\n") + 1 for label in labels) // column_count)
        bottom = _BOTTOM_MARGIN + line_count * _LEGEND_LINE_HEIGHT
        height, slot_width = bottom + _PAGE_AXES_HEIGHT + _TOP_MARGIN, _PAGE_WIDTH / len(chart.panels)
        figure.set_size_inches(_PAGE_WIDTH, height)
        for index, (axes, draw_panel) in enumerate(zip(figure.axes, chart.panels.values(), strict=True)):
            left, width = index * slot_width + _LEFT_MARGIN, slot_width - _LEFT_MARGIN - _RIGHT_MARGIN
            axes.set_position((left / _PAGE_WIDTH, bottom / height, width / _PAGE_WIDTH, _PAGE_AXES_HEIGHT / height))
            draw_panel(axes)
            axes.xaxis.set_label_coords(0.5, -0.3 / _PAGE_AXES_HEIGHT)
            axes.yaxis.set_label_coords(-0.5 / (_PAGE_AXES_HEIGHT if chart.is_square else width), 0.5)
        figure.legend([handle for handle, _ in chart.legend], labels, loc="lower center", ncols=column_count)
        return figure

    def _get_empty_figure(self, chart: Chart) -> Figure:
        key = chart.name, *chart.panels
        if key not in self._figures:
            self._figures[key] = Figure()
            self._figures[key].subplots(1, len(chart.panels))
        figure = self._figures[key]
        figure.legends.clear()
        for axes in figure.axes:
            for artist in [*axes.lines, *axes.collections, *axes.patches]:
                artist.remove()
            axes.set_prop_cycle(None)
            axes.relim()
            axes.autoscale()
        return figure


def create_column_figures(chart: Chart) -> Iterator[tuple[str, Figure]]:
    """Yield the name and the figure of each panel, which has its own legend."""
    labels = [_wrap_label(label, _COLUMN_LINE_LENGTH) for _, label in chart.legend]
    legend_height = sum(label.count("\n") + 1 for label in labels) * 0.16
    for name, draw_panel in chart.panels.items():
        figure = Figure(figsize=(COLUMN_WIDTH, chart.column_height + legend_height), layout="constrained")
        draw_panel(figure.subplots())
        figure.legend([handle for handle, _ in chart.legend], labels, loc="outside lower center")
        yield (f"{chart.name}-{name}" if name != chart.name else name), figure


def _wrap_label(label: str, line_length: int) -> str:
    return textwrap.fill(escape_control_characters(label), line_length)


def _count_legend_columns(labels: list[str], line_length: int) -> int:
    """Return the most columns that fit `line_length`, if every one is as wide as the longest label."""
    return max(1, line_length // (max(map(len, labels)) + _LEGEND_HANDLE_LENGTH))
