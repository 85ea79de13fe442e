"""95% intervals for the layer curves. Every layer needs one, so they use a tenth of the tables' resamples."""

from collections.abc import Sequence

import numpy as np
import scipy

from calmos_cache.evaluation.results import ScoredSplit

CURVE_METRICS = ("mse", "lcc", "srcc")
_REPLICATE_COUNT = 100  # enough for a standard error, but not for percentiles

type LayerIntervals = dict[str, tuple[float, float]]  # by metric; one that has no interval is absent


def compute_layer_intervals(scored: ScoredSplit) -> LayerIntervals:
    """Return utterance-level Student intervals of log MSE and of Fisher's z, mapped back to the metrics."""
    errors = scored.ratings.compute_standard_errors(scored.predicted, CURVE_METRICS, _REPLICATE_COUNT)
    unit_count = max(scored.ratings.effective_unit_count, 2)
    margins = errors * _compute_critical_value(unit_count) * np.sqrt(unit_count / (unit_count - 1))
    intervals = {}
    for metric, margin in zip(CURVE_METRICS, margins, strict=True):
        estimate = np.float64(getattr(scored.result, metric))  # None becomes NaN
        offsets = np.array([-margin, margin])
        with np.errstate(all="ignore"):  # a perfect prediction has no interval
            if metric == "mse":
                bounds = estimate * np.exp(offsets / estimate)
            else:
                bounds = np.tanh(np.arctanh(estimate) + offsets / (1 - estimate**2))
        if np.isfinite(bounds).all():
            low, high = bounds.round(6).tolist()
            intervals[metric] = low, high
    return intervals


def average_curves(curves: Sequence[np.ndarray], metric: str) -> np.ndarray:
    """Average [layers, (estimate, low, high)] over seeds. As in the tables, the seeds' interval adds in quadrature."""
    stacked = np.array(curves)
    estimates, lows, highs = stacked.mean(0).T
    seed_margins = _compute_critical_value(len(curves)) * stacked[..., 0].std(0) / np.sqrt(max(len(curves) - 1, 1))
    lows = estimates - np.hypot(estimates - lows, seed_margins)
    highs = estimates + np.hypot(highs - estimates, seed_margins)
    return np.stack([estimates, lows, highs], axis=1).clip(*((0, np.inf) if metric == "mse" else (-1, 1)))


def _compute_critical_value(sample_size: float) -> float:
    return float(scipy.special.stdtrit(max(sample_size - 1, 1), 0.975))
