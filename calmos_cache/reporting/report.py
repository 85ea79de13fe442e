"""The report command: saved results -> report.html, LaTeX tables and PDF figures."""

from dataclasses import dataclass
from pathlib import Path

from calmos_cache.common.archive import replace_files
from calmos_cache.common.arguments import StrPath, resolve_path
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.file_names import assign_file_stems
from calmos_cache.common.outputs import lock_output_directory
from calmos_cache.reporting.evaluation import redraw_evaluation_cases
from calmos_cache.reporting.pdf import create_interval_chart, render_pdf_files
from calmos_cache.reporting.tables import Case, render_table_files


@dataclass(frozen=True)
class ReportFiles:
    """The paths of report.html (`page`), the LaTeX `tables` and the PDF `figures`."""

    page: Path
    tables: list[Path]
    figures: list[Path]


def report(directory: StrPath) -> ReportFiles:
    """Redraw report.html from saved results, and write LaTeX tables and PDF figures. No result changes.

    It needs no cache, model or custom head. A table or PDF file with other content moves to superseded/ first.

    Args:
        directory: The `out` of `probe`, `finetune`, `run` or `evaluate`.

    Returns:
        The paths of the page, of the tables in tables/ and of the figures in figures/.

    Raises:
        CalmosError: `directory` has no results or corrupt ones, or another run is writing to it.
    """
    path = resolve_path(directory)
    is_study = (path / "cells").is_dir() or (path / "run.json").is_file()
    if not is_study and not (path / "results.csv").is_file():
        raise CalmosError(f"{path} has no saved results. Pass the --out directory of probe, finetune, run or evaluate.")
    with lock_output_directory(path):
        if is_study:
            from calmos_cache.reporting.study import redraw_study  # imports torch

            cases, means_files = redraw_study(path)
        else:
            cases, means_files = redraw_evaluation_cases(path), []
        sources = render_table_files(cases, means_files)
        tables = {path / "tables" / f"{stem}.tex": text.encode() for stem, text in sources.items()}
        figures = {path / "figures" / f"{stem}.pdf": content for stem, content in _render_figures(cases).items()}
        replace_files(path, tables | figures)
    return ReportFiles(path / "report.html", list(tables), list(figures))


def _render_figures(cases: list[Case]) -> dict[str, bytes]:
    documents: dict[str, bytes] = {}
    for case, stem in zip(cases, assign_file_stems((case.name, case.target) for case in cases), strict=True):
        for chart in [*case.charts, create_interval_chart(case.primary_scores)]:
            documents |= render_pdf_files(chart, stem)
    return documents
