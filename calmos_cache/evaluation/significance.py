"""Paired tests between predictors: differences with simultaneous intervals, p-values and verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calmos_cache.evaluation.metrics import SIGNIFICANCE_LEVEL, Bootstrap, PairedDifferences
from calmos_cache.evaluation.results import NO_DIFFERENCE, TableRow, convert_nan_to_none

TEST_DESCRIPTION = (
    f"two-sided paired cluster bootstrap t-test at the {SIGNIFICANCE_LEVEL:.0%} level, with max-T adjustment over "
    "all pairs of methods for each corpus, level and metric"
)
COMPARED_METRICS = ("mse", "srcc")


@dataclass(frozen=True)
class PairedTest:
    """The first predictor's metric minus the second's. What cannot be computed is NaN."""

    metric: str
    difference: float
    low: float
    high: float
    p_value: float
    p_adjusted: float  # at most SIGNIFICANCE_LEVEL exactly if the interval excludes zero

    def to_columns(self, difference_column: str, first: str, second: str) -> TableRow:
        if np.isnan(self.difference) and self.metric == "mse":
            verdict = "on different scales"
        elif np.isnan(self.p_adjusted):
            verdict = "too little data to say"
        elif self.p_adjusted > SIGNIFICANCE_LEVEL:
            verdict = NO_DIFFERENCE
        else:
            verdict = f"{first if (self.difference < 0) == (self.metric == 'mse') else second} is better"
        numbers = {name: getattr(self, name) for name in ("low", "high", "p_value", "p_adjusted")}
        numbers[difference_column] = self.difference
        columns = {name: convert_nan_to_none(value) for name, value in numbers.items()}
        return {**columns, "metric": self.metric, "verdict": verdict}


def run_paired_tests(pairs: Sequence[tuple[Bootstrap, Bootstrap]], metric: str) -> list[PairedTest]:
    """Test one family of `pairs`, whose bootstraps have the same resamples.

    A p-value is the level at which the pair's interval touches zero, so tests and intervals always agree.
    """
    differences = PairedDifferences(pairs, metric)
    p_values = differences.compute_p_values()
    rows = np.column_stack([differences.compute_intervals(), p_values, differences.adjust_p_values(p_values)])
    return [PairedTest(metric, *row) for row in rows.tolist()]
