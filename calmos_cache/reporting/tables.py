"""What the LaTeX tables show: means and deviations over seeds, with the best and its equals marked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any

import polars as pl

from calmos_cache.common.charts import Chart
from calmos_cache.common.constants import METRICS
from calmos_cache.common.file_names import assign_file_stems
from calmos_cache.evaluation.method_titles import add_method_titles
from calmos_cache.evaluation.results import NO_DIFFERENCE, OVERALL
from calmos_cache.evaluation.significance import COMPARED_METRICS, TEST_DESCRIPTION
from calmos_cache.reporting.latex import Row, Table, escape_breakable, escape_latex, render_heading, render_tables

_TIED_MARK, _UNTESTED_MARK, _UNSEEN_MARK = r"$^\dagger$", r"$^\circ$", r"$^{\mathrm{u}}$"
_MAX_MATRIX_COLUMNS = 4

type Score = dict[str, Any]  # a row of `Case.scores`
type TableFile = tuple[list[str | None], list[Table]]  # the components of its name, and its tables


@dataclass(frozen=True)
class Case:
    """The methods that compete on the same clips: those of one case and target."""

    name: str  # for file names
    target: str | None
    training: str  # follows "trained" in a caption; empty if unknown
    primary_corpus: str  # its tables have no corpus in their file names
    is_lodo: bool
    summary: pl.DataFrame  # the rows to show, from `build_summary_table`
    comparisons: pl.DataFrame
    charts: Sequence[Chart] = ()

    @cached_property
    def scores(self) -> pl.DataFrame:
        return add_method_titles(self.summary)

    @property
    def primary_scores(self) -> pl.DataFrame:
        """One utterance-level row for each method."""
        scores = self.scores.filter(corpus=self.primary_corpus, level="utterance")
        return scores.filter(split=scores["split"][0])

    def format_cells(self, scores: list[Score], metric: str) -> list[str]:
        """Format one column. `scores` have the same corpus and level."""
        best_value = find_best_value(scores, metric)
        best = next((score for score in scores if score[metric] == best_value), {})
        return [
            format_score(score, metric, is_bold=score[metric] == best_value and len(scores) > 1)
            + self._select_mark(score, best, metric)
            for score in scores
        ]

    def _select_mark(self, score: Score, best: Score, metric: str) -> str:
        if metric not in COMPARED_METRICS or score[metric] in (None, best[metric]):
            return ""
        pair = frozenset([score["title"], best["title"]])
        verdict = self._verdicts.get((score["corpus"], score["split"], score["level"], metric, pair), "")
        return _TIED_MARK if verdict == NO_DIFFERENCE else "" if verdict.endswith("is better") else _UNTESTED_MARK

    @cached_property
    def _verdicts(self) -> dict[tuple[object, ...], str]:
        verdicts: dict[tuple[object, ...], str] = {}
        for row in self.comparisons.iter_rows(named=True):
            pair = frozenset([row["first"], row["second"]])
            verdicts[row["corpus"], row.get("split", "test"), row["level"], row["metric"], pair] = row["verdict"]
        return verdicts


def render_table_files(cases: Sequence[Case], other_files: Sequence[TableFile]) -> dict[str, str]:
    """Return LaTeX source by file stem."""
    items = [*(item for case in cases for item in _build_method_tables(case)), *_build_matrices(cases), *other_files]
    stems = assign_file_stems(name for name, _ in items)
    return {stem: render_tables(tables, stem) for stem, (_, tables) in zip(stems, items, strict=True)}


def _build_method_tables(case: Case) -> Iterator[TableFile]:
    for (corpus, split, level), frame in case.scores.group_by("corpus", "split", "level", maintain_order=True):
        if case.is_lodo and corpus != case.primary_corpus:
            continue  # the matrix has it
        scores = sort_by_backbone(frame)
        columns = {format_heading(metric): case.format_cells(scores, metric) for metric in METRICS}
        if any(score["layer_label"] for score in scores):
            columns = {"Layer": [escape_latex(score["layer_label"] or "") for score in scores]} | columns
        has_backbones = frame["backbone"].is_not_null().any()
        rows = [
            Row((score["backbone"] or "Baselines") if has_backbones else "", score["method_title"], cells)
            for score, *cells in zip(scores, *columns.values(), strict=True)
        ]
        counts = " to ".join(f"{count:,}" for count in sorted({min(frame["n"]), max(frame["n"])}))
        subject = "the seen corpora together" if corpus == OVERALL else escape_breakable(corpus)
        split_name = "validation" if split == "val" else split
        caption = (
            f"{level.capitalize()}-level results{describe_target(case.target)} on {subject} ({counts} "
            f"{escape_latex(split_name)} {'clips' if level == 'utterance' else 'systems'})"
            f"{', trained ' + escape_breakable(case.training) if case.training else ''}. "
            f"{_explain_marks(rows, scores, 'column', METRICS)}"
        )
        name = [case.name, case.target, None if corpus == case.primary_corpus else corpus]
        name += [None if split == "test" else split, level]
        yield name, [Table(caption, list(columns), rows, is_wide=_has_several_seeds(scores))]


def _build_matrices(cases: Sequence[Case]) -> Iterator[TableFile]:
    """For each target, level and metric: every case and method on every corpus."""
    for target in dict.fromkeys(case.target for case in cases if case.is_lodo):
        members = [case for case in cases if case.is_lodo and case.target == target]
        tested = pl.concat(case.scores for case in members).filter(split="test")
        for (level,), frame in tested.group_by("level", maintain_order=True):
            corpora = sorted(set(frame["corpus"]), key=lambda corpus: (corpus == OVERALL, corpus))
            for metric in COMPARED_METRICS:
                parts = batched(corpora, _MAX_MATRIX_COLUMNS)
                yield ["lodo", target, level, metric], [_build_matrix(members, part, level, metric) for part in parts]


def _build_matrix(cases: list[Case], corpora: Sequence[str], level: str, metric: str) -> Table:
    rows, all_scores = [], []
    for case in cases:
        frame = case.scores.filter(split="test", level=level)
        all_scores += frame.to_dicts()
        cells = {}
        for corpus in corpora:
            scores = frame.filter(corpus=corpus).to_dicts()
            for score, cell in zip(scores, case.format_cells(scores, metric), strict=True):
                cells[score["title"], corpus] = cell if score["seen"] else cell + _UNSEEN_MARK
        for score in sort_by_backbone(frame.unique("title", keep="first", maintain_order=True)):
            name = " on ".join(filter(None, [score["method_title"], score["backbone"]]))
            row_cells = [cells.get((score["title"], corpus), "") for corpus in corpora]
            rows.append(Row(f"Trained {case.training}", name, row_cells))
    caption = (
        f"Leave-one-dataset-out {level}-level {format_heading(metric)}{describe_target(cases[0].target)}. "
        f"{_UNSEEN_MARK}: the corpus was unseen in training and is scored whole; the others are scored on their test "
        f"splits{', each on its own scale' if metric == 'mse' else ''}. "
        f"{_explain_marks(rows, all_scores, 'column and block', [metric])}"
    )
    return Table(caption, [render_heading(corpus) for corpus in corpora], rows, is_wide=True)


def sort_by_backbone(frame: pl.DataFrame) -> list[Score]:
    return frame.sort("backbone", nulls_last=True, maintain_order=True).to_dicts()


def _explain_marks(rows: list[Row], scores: list[Score], scope: str, metrics: Sequence[str]) -> str:
    sentences = []
    if _has_several_seeds(scores):
        counts = sorted({score["seeds"] for score in scores if (score["seeds"] or 0) > 1})
        sentences.append(
            rf"Values are means $\pm$ standard deviations over {' or '.join(map(str, counts))} seeds, or else "
            "from a single run."
        )
    if any(score["layer_label"] for score in scores):
        sentences.append("Any selection of a layer used validation data.")
    if len({score["title"] for score in scores}) > 1:
        tested = " or ".join(metric.upper() for metric in metrics if metric in COMPARED_METRICS)
        sentences.append(f"Bold: the best value in each {scope}.")
        sentences.append(
            f"{_TIED_MARK}: {tested} not detectably worse than the best ({escape_latex(TEST_DESCRIPTION)})."
        )
    if any(_UNTESTED_MARK in cell for row in rows for cell in row.cells):
        sentences.append(f"{_UNTESTED_MARK}: no test against the best is available.")
    if any(cell.startswith("--") for row in rows for cell in row.cells):
        sentences.append("--: undefined, or on another scale.")
    return " ".join(sentences)


def _has_several_seeds(scores: list[Score]) -> bool:
    return any((score["seeds"] or 0) > 1 for score in scores)


def describe_target(target: str | None) -> str:
    return f" for {escape_breakable(target)}" if target else ""


def find_best_value(scores: list[Score], metric: str) -> float | None:
    values = [score[metric] for score in scores if score.get(metric) is not None]
    return (min if metric == "mse" else max)(values, default=None)


def format_heading(metric: str) -> str:
    return metric.upper() + (r"$\downarrow$" if metric == "mse" else r"$\uparrow$")


def format_score(score: Score, metric: str, is_bold: bool) -> str:
    """Return the metric, with its deviation over seeds if it has one."""
    value, deviation = score.get(metric), score.get(f"{metric}_std")
    cell = rf"\textbf{{{format_number(value)}}}" if is_bold and value is not None else format_number(value)
    return cell if deviation is None else rf"{cell}{{\scriptsize$\,\pm\,${deviation:.3f}}}"


def format_number(value: float | None) -> str:
    return "--" if value is None else f"{value:z.3f}".replace("-", "$-$")
