"""A study's directory -> its page, and the inputs of its LaTeX tables and PDF figures."""

from pathlib import Path

from calmos_cache.reporting.means import build_means_files
from calmos_cache.reporting.saved_study import read_results
from calmos_cache.reporting.tables import Case, TableFile
from calmos_cache.studies.cross_corpus import build_means_table
from calmos_cache.studies.figures import create_charts
from calmos_cache.studies.groups import Group
from calmos_cache.studies.report import write_report


def redraw_study(directory: Path) -> tuple[list[Case], list[TableFile]]:
    """Write report.html. Return the cases, and the tables of means over corpora."""
    results = read_results(directory)
    write_report(results)
    means = build_means_table(results.groups, results.published)
    published_source = results.published.source if results.published else None
    return list(map(_create_case, results.groups)), list(build_means_files(means, published_source))


def _create_case(group: Group) -> Case:
    key = group.key
    if group.held_out_corpus:
        training = f"without {group.held_out_corpus}"
    else:
        training = "on " + ", ".join(group.best_record.predictions.filter("seen")["corpus"].unique().sort())
    if key.folds > 1:
        training += f" with {key.folds}-fold cross-validation"
    return Case(
        name=key.case_name,
        target=key.target,
        training=training,
        primary_corpus=group.primary_corpus,
        is_lodo=key.protocol == "lodo",
        summary=group.final_rows,
        comparisons=group.comparisons,
        charts=create_charts(group),
    )
