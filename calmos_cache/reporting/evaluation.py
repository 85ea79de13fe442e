"""The directory of evaluate -> its page, and the inputs of its LaTeX tables and PDF figures."""

from pathlib import Path

import polars as pl

from calmos_cache.common.archive import replace_files
from calmos_cache.common.constants import METRICS
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.outputs import EVALUATION_FILE, REPORT_SIGNATURE
from calmos_cache.common.pages import render_page
from calmos_cache.evaluation.entries import build_comparisons_table, build_summary_table
from calmos_cache.evaluation.method_titles import add_method_titles
from calmos_cache.evaluation.report import redraw_evaluation
from calmos_cache.reporting.tables import Case

_REQUIRED_COLUMNS = ["corpus", "split", "level", "n"]
_RUN_LABELS = {"trained_on": "trained on", "case": "case", "seed": "seed", "layer": "layer"}


def redraw_evaluation_cases(directory: Path) -> list[Case]:
    if (directory / EVALUATION_FILE).is_file():
        evaluation = redraw_evaluation(directory)
        summary, comparisons = evaluation.summary, evaluation.comparisons
        # For a study's predictions, only the title has the file's name and the case.
        label = pl.when(pl.col("backbone").is_null()).then("method_label").otherwise("title")
        summary = summary.with_columns(method_label=label, backbone=pl.lit(None, pl.String))
    else:  # for one predictor, evaluate saves only the metrics
        summary, comparisons = _read_summary(directory / "results.csv"), build_comparisons_table([])
        scores = add_method_titles(summary).to_dicts()
        page = render_page("reporting/results.html.jinja", rows=scores, metrics=METRICS, signature=REPORT_SIGNATURE)
        replace_files(directory, {directory / "report.html": page.encode()})
    cases = []
    for (target,), rows in summary.group_by("target", maintain_order=True):
        has_shared_test = pl.col("title").filter(pl.col("split") == "test").n_unique() == pl.col("title").n_unique()
        final_rows = rows.filter((pl.col("split") == "test") | ~has_shared_test.over("corpus"))
        pairs = comparisons.filter(pl.col("target").eq_missing(pl.lit(target, pl.String)))
        corpus = final_rows["corpus"][0]
        cases.append(Case(corpus, target, "", corpus, is_lodo=False, summary=final_rows, comparisons=pairs))
    return cases


def _read_summary(path: Path) -> pl.DataFrame:
    """Return a summary with a row for each of the file's. Without predictions, runs cannot be pooled or tested."""
    schema = build_summary_table([]).schema
    try:
        table = pl.read_csv(path, infer_schema=False).select(pl.all().str.strip_prefix("'"))  # see `write_csv`
        table = table.cast({name: schema[name] for name in table.columns if name in schema and name != "seen"})
        is_valid = len(table.drop_nulls(_REQUIRED_COLUMNS).select("recipe", "srcc_low", *METRICS)) == len(table) > 0
    except pl.exceptions.PolarsError:
        is_valid = False
    if not is_valid or table["recipe"].is_not_null().any():
        raise CalmosError(
            f"{path} is corrupt, or evaluate did not write it. Pass the whole --out directory of probe, finetune, run "
            "or evaluate."
        )
    rows = []
    varying = [name for name in _RUN_LABELS if name in table.columns and table[name].n_unique() > 1]
    for row in table.to_dicts():
        variant = ", ".join(f"{_RUN_LABELS[name]} {row[name]}" for name in varying if row[name] is not None)
        title = " ".join(filter(None, (row.get("backbone"), row.get("method") or "Predictions", variant)))
        rows.append(row | {"title": title, "method_label": title, "seen": None})
    return build_summary_table(rows)
