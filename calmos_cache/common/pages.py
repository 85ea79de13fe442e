"""Rendering of self-contained HTML pages and their SVG figures."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calmos_cache.common.files import write_atomically

MAX_SCATTER_POINTS = 3000  # limits the file size
_STYLE = {
    "svg.fonttype": "none",  # text stays text, for editing and searching
    "svg.hashsalt": "calmos-cache",  # deterministic element ids
    "text.parse_math": False,  # a $ in a name is literal
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


def render_page(template: str, **values: object) -> str:
    """`template` is a path within this package. It imports page.html.jinja, and all its values are escaped."""
    loader = jinja2.PackageLoader("calmos_cache", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(template).render(values)


def write_page(path: Path, template: str, **values: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(render_page(template, **values), encoding="utf-8")


@contextmanager
def use_figure_style(overrides: Mapping[str, object] | None = None) -> Iterator[None]:
    """Create and render figures in this context, which restores matplotlib's settings on exit."""
    with matplotlib.rc_context({**_STYLE, **(overrides or {})}), warnings.catch_warnings():  # type: ignore[dict-item]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        yield


def create_panels(panel_count: int, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    """Create one row of axes with the width of the page. `height` is in inches."""
    figure = Figure(figsize=(8.4, height), layout="constrained")
    return figure, list(figure.subplots(1, panel_count, squeeze=False)[0])


def render_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return buffer.getvalue()
