import os
import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from matplotlib.patches import Patch

from calmos_cache import open_cache, probe
from calmos_cache.common.charts import Chart, PageLayout
from calmos_cache.common.pages import render_svg, use_figure_style
from calmos_cache.studies import report
from calmos_cache.studies.results import compute_axis_minimum
from tests.studies.support import relabel_corpus
from tests.support import write_synthetic_features
from tests.targets import add_targets

CHROMIUM = shutil.which("chromium")
DISABLED_FEATURES = "gpu quic background-networking component-update sync"


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_browser_shows_best_method_first_and_escapes_markup(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, "<i>x&y")
    relabel_corpus(id='<img src=x onerror="document.body.remove()">' + pl.col("id"))
    probe("corpus", out=tmp_path / "out", method="ridge,ws", epochs=1)
    flags = ["--headless", "--no-first-run", *(f"--disable-{feature}" for feature in DISABLED_FEATURES.split())]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *flags, "--dump-dom", (tmp_path / "out" / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert page.index("<b>ridge</b> on <b>&lt;i&gt;x&amp;y</b>") < page.index("<b>layer 2</b>") < page.index("<svg")
    assert page.count("<svg") == 3
    assert page.count("&lt;img src=x") == 10
    assert "<img" not in page
    assert "<i>" not in page


def test_layer_weights_start_at_zero_and_bold_is_explained(cache_directory, tmp_path, monkeypatch):
    write_synthetic_features(cache_directory)
    axes = []
    monkeypatch.setattr(report, "render_svg", lambda figure: axes.extend(figure.axes) or render_svg(figure))
    results = probe("corpus", out=tmp_path / "out", method="ws", epochs=1)
    (weight_axes,) = (panel for panel in axes if panel.get_ylabel() == "Learned weight")
    assert weight_axes.get_ylim()[0] == 0
    assert [bar.get_height() for bar in weight_axes.patches] == results.records[0].details.layer_weights
    assert "Bold is the best method on validation data" in (tmp_path / "out" / "report.html").read_text()


def test_axis_minimum_excludes_only_outlying_first_layer():
    assert compute_axis_minimum([np.array([0.2, 0.8, np.nan, 0.9, 0.85])]) == pytest.approx(0.75)
    assert compute_axis_minimum([np.array([0.2, 0.8]), np.array([])]) == -np.inf


def test_page_shows_best_depth_full_names_and_p_values_for_each_target(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, "_$x$")
    first_layer = open_cache().features("corpus", "_$x$").mean[:, 0, 0]
    add_targets(cache_directory, {"SIG": (3 + 3 * np.asarray(first_layer)).clip(1, 5)})
    probe("corpus", out=tmp_path / "out", method="ridge,kernel")
    page = (tmp_path / "out" / "report.html").read_text()
    assert re.findall(r"<td>corpus, ([^<]+)<td><b>(\d)</b>", page) == [("SIG", "0"), ("OVRL", "2")]
    assert page.count(">Best-layer ridge on _$x$</text>") == page.count(">95% interval</text>") == 2
    assert page.count("<th>Adjusted p") == 2
    assert len(list(tmp_path.glob("out/figures/*.svg"))) == 4


def test_reused_figure_equals_a_new_one():
    def draw_svg(layout, values, limits=None):
        def draw_panel(axes):
            axes.fill_between([0, 1], values, 1.5 * values)
            axes.set(**{"ylim": limits} if limits else {})

        with use_figure_style():
            return render_svg(layout.draw_chart(Chart("a", {"a": draw_panel}, [(Patch(), str(values))])))

    layout, values = PageLayout(), np.array([0.1, 0.2])
    draw_svg(layout, 100 * values, (50, 500))
    assert draw_svg(layout, values) == draw_svg(PageLayout(), values)
