import pytest

from calmos_cache.evaluation.entries import build_comparisons_table, build_summary_table
from calmos_cache.evaluation.results import NO_DIFFERENCE
from calmos_cache.reporting.tables import Case

KEY = {"corpus": "c", "split": "test", "level": "utterance"}
VALUES = {"best": 0.1, "equal": 0.1, "close": 0.2, "worse": 0.3, "untested": 0.4, "undefined": None}


@pytest.mark.parametrize(("metric", "sign"), [("mse", 1), ("srcc", -1)])
def test_marks_follow_the_verdicts_against_the_best(metric, sign):
    rows = [
        {**KEY, "title": name, "method_label": name, metric: value and sign * value} for name, value in VALUES.items()
    ]
    pairs = [("close", "best", NO_DIFFERENCE), ("best", "worse", "first is better"), ("close", "worse", NO_DIFFERENCE)]
    comparisons = build_comparisons_table(
        {**KEY, "metric": metric, "first": first, "second": second, "verdict": verdict}
        for first, second, verdict in [*pairs, ("best", "untested", "too little data to say")]
    )
    case = Case("c", None, "", "c", False, build_summary_table(rows), comparisons)
    cells = [cell.replace("$-$", "") for cell in case.format_cells(case.scores.to_dicts(), metric)]
    assert cells == [r"\textbf{0.100}", r"\textbf{0.100}", r"0.200$^\dagger$", "0.300", r"0.400$^\circ$", "--"]
