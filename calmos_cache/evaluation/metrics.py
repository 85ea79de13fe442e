"""MSE, LCC, SRCC and KTAU over clips and over systems, and their bootstrap intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import scipy  # its submodules load on first use, and scoring needs none

from calmos_cache.common.constants import METRICS

LEVELS = ("utterance", "system")
REPLICATE_COUNT = 1000
SIGNIFICANCE_LEVEL = 0.05
DECIMALS = 6  # of the numbers in a table
UNIT_KINDS = "units (systems, --split-by groups or clips)"
MIN_RESAMPLED_UNITS = 10  # fewer give an unreliable variance estimate
_MIN_EFFECTIVE_UNITS = 5
_SKEWNESS_GAIN = 2  # the smallest integer that gives 90% coverage for the mean of ten chi-squared terms
_MIN_LOG_P_VALUE = -35.0  # about 6e-16; smaller p-values are reported as this one
_BISECTION_STEPS = 40
_MAX_POOLED_RATIO = 3  # of two variances over seeds; the largest that keeps the level with two or three seeds
_MAX_BATCH_WEIGHTS = 1 << 25  # uint8 weights; Kendall's tau is faster on large batches
_MIN_BLOCK_SIZE = 64  # of Kendall's tau; with smaller blocks, NumPy's call overhead dominates
_MAX_CACHED_UNITS = 10_000  # their resamples take 10 MB
_MAX_WEIGHTS_PER_CHUNK = 1 << 15  # the other sums are fastest within the CPU's cache


def compute_weighted_metrics(
    targets: np.ndarray, predicted: np.ndarray, weights: np.ndarray, names: Sequence[str] = METRICS
) -> np.ndarray:
    """Return [samples, names], where item i occurs weights[sample, i] times. An undefined correlation is NaN.

    Tied values share their mean rank, and Kendall's tau is tau-b. One sort serves all samples of a bootstrap.
    """
    targets, predicted = np.asarray(targets, np.float64), np.asarray(predicted, np.float64)
    x, y = targets - targets.mean(), predicted - predicted.mean()
    terms = np.stack([np.ones(len(x)), np.square(targets - predicted), x, y, x * x, y * y, x * y])
    x_ties, y_ties = _TieGroups(targets), _TieGroups(predicted)
    joint_ties = _TieGroups(x_ties.indices * len(x) + y_ties.indices) if "ktau" in names else None

    def compute_sums(batch: np.ndarray) -> np.ndarray:
        integers, floats = batch.astype(np.int32), batch.astype(np.float64)  # NumPy accumulates integers much faster
        (x_counts, u), (y_counts, v) = (ties.compute_counts_and_ranks(integers) for ties in (x_ties, y_ties))
        joint_counts = (
            joint_ties.compute_counts_and_ranks(integers)[0] if joint_ties and joint_ties.has_ties else floats
        )
        factors = [
            (x_counts * u, u),
            (y_counts * v, v),
            (floats * u.take(x_ties.indices, 1), v.take(y_ties.indices, 1)),
        ]
        factors += [(counts, counts) for counts in (x_counts, y_counts, joint_counts)]
        return np.vstack([terms @ floats.T, *(np.vecdot(*pair) for pair in factors)])

    step = max(1, _MAX_WEIGHTS_PER_CHUNK // len(x))
    sums = [compute_sums(weights[start : start + step]) for start in range(0, len(weights), step)]
    # sxy is the weighted sum of x * y, and so on; u and v are the ranks of x and y.
    n, squared_error, sx, sy, sxx, syy, sxy, suu, svv, suv, *squared_counts = np.hstack(sums)
    x_untied, y_untied, either_untied = (n * n - np.array(squared_counts)) / 2  # numbers of pairs
    untied = x_untied * y_untied
    ratios = {"lcc": (n * sxy - sx * sy, (n * sxx - sx * sx) * (n * syy - sy * sy)), "srcc": (suv, suu * svv)}
    if "ktau" in names:
        discordant = _count_discordant_pairs(x_ties.indices, y_ties.indices, weights)
        ratios["ktau"] = x_untied + y_untied - either_untied - 2 * discordant, untied
    metrics = {"mse": squared_error / n}
    with np.errstate(divide="ignore", invalid="ignore"):
        for name, (covariance, variance_product) in ratios.items():
            metrics[name] = np.where(untied > 0, (covariance / np.sqrt(variance_product)).clip(-1, 1), np.nan)
    return np.stack([metrics[name] for name in names], axis=1)


class _TieGroups:
    """Groups of equal values, numbered in ascending order. `indices` holds each value's group."""

    def __init__(self, values: np.ndarray) -> None:
        self._order = values.argsort()
        ordered = values[self._order]
        is_group_end = ordered.searchsorted(ordered, "right") == np.arange(1, len(values) + 1)  # NaNs are one group
        (self._group_ends,) = is_group_end.nonzero()
        self.indices = np.empty(len(values), np.intp)
        self.indices[self._order] = is_group_end.cumsum() - is_group_end
        self.has_ties = len(self._group_ends) < len(values)

    def compute_counts_and_ranks(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[samples, items] -> [samples, groups]: each group's weight, and twice its mean rank, centered on zero."""
        counts = weights.take(self._order, 1)
        cumulative = counts.cumsum(1, np.int32)
        if self.has_ties:
            cumulative = cumulative.take(self._group_ends, 1)
            counts = cumulative.copy()
            counts[:, 1:] -= cumulative[:, :-1]
        return counts.astype(np.float64), (2 * cumulative - counts - cumulative[:, -1:]).astype(np.float64)


def _count_discordant_pairs(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each sample, the number of pairs that x and y order oppositely.

    Each order is split into about √n blocks. Pairs within a block are compared individually, and other pairs by
    their block indices. That is O(n^1.5), but in matrix products, which for a bootstrap are much faster than
    NumPy's passes in an O(n log n) count.
    """
    x_order, y_order = np.lexsort((y, x)), np.lexsort((x, y))  # the second key keeps ties from counting
    block_size = max(math.isqrt(len(x)), min(len(x), _MIN_BLOCK_SIZE))
    block_count = math.ceil(len(x) / block_size)
    y_rank = np.argsort(y_order).astype(np.int32)
    x_block, y_block = np.argsort(x_order).astype(np.int32) // block_size, y_rank // block_size
    weights, is_earlier = np.ascontiguousarray(weights.T), np.tri(block_size, dtype=bool)
    block_indices = np.arange(block_count, dtype=np.int32)[:, None]
    # The weight accumulated in y's later blocks. float32 is exact for counts below 16 million.
    later_weight, total = np.zeros((block_count, weights.shape[1]), np.float32), np.zeros(weights.shape[1])

    def find_inversions(keys: np.ndarray) -> np.ndarray:
        return (is_earlier[: len(keys), : len(keys)] & (keys > keys[:, None])).astype(np.float32)

    for start in range(0, len(x), block_size):
        items = x_order[start : start + block_size]
        block = weights[items].astype(np.float32)
        total += (block * (find_inversions(y_rank[items]) @ block + later_weight[y_block[items]])).sum(0, np.float64)
        later_weight += (y_block[items] > block_indices).astype(np.float32) @ block
        items = y_order[start : start + block_size]
        block = weights[items].astype(np.float32)
        total += (block * (find_inversions(x_block[items]) @ block)).sum(0, np.float64)
    return total


def count_effective_units(units: np.ndarray) -> float:
    """Return Kish's effective number of units, which is below their count if their sizes differ."""
    sizes = np.unique(units, return_counts=True)[1].astype(np.float64)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


class Ratings:
    """The true scores of one split. A system's score is the mean of its clips, and systems weigh equally.

    `units` names each clip's independent unit, by default its system. A clip with none is a separate unit.
    With several `corpora`, a correlation is the mean of those within each corpus, weighted by size.
    """

    def __init__(
        self,
        mos: np.ndarray,
        systems: Sequence[str | None],
        units: Sequence[str | None] | None = None,
        corpora: Sequence[str] | None = None,
    ) -> None:
        self.mos = np.asarray(mos, np.float64)
        self.levels = LEVELS[:1] if None in systems else LEVELS
        self._system_indices = np.unique(np.array(systems, str), return_inverse=True)[1]
        self._system_sizes = np.bincount(self._system_indices)
        unit_names = enumerate(systems if units is None else units)
        self.units = np.array([f"/{index}" if name is None else name for index, name in unit_names], str)
        distinct_units, self.unit_indices = np.unique(self.units, return_inverse=True)
        self.unit_count = len(distinct_units)
        if self.unit_count == len(self.mos):  # so that the resamples of clips do not depend on their names
            self.unit_indices = np.arange(self.unit_count)
        self.effective_unit_count = count_effective_units(self.unit_indices)
        self._corpus_indices = np.zeros(len(self.mos), int)
        if corpora is not None and len(set(corpora)) > 1:
            self._corpus_indices = np.unique(corpora, return_inverse=True)[1]

    def aggregate_scores(self, scores: np.ndarray, level: str) -> np.ndarray:
        if level == "utterance":
            return scores
        # Rounding keeps equal means tied, regardless of the summation order.
        return (np.bincount(self._system_indices, scores) / self._system_sizes).round(12)

    def count_items(self, level: str) -> int:
        return len(self.mos if level == "utterance" else self._system_sizes)

    def compute_metrics(self, predicted: np.ndarray, level: str, names: Sequence[str] = METRICS) -> np.ndarray:
        return self._compute_samples(predicted, level, np.ones((1, self.count_items(level))), names)[0]

    def compute_selection_score(self, predicted: np.ndarray, select: str) -> float:
        """Return a metric such as `srcc` or `system-mse`, signed so that higher is better; -inf if undefined."""
        level, _, metric = select.rpartition("-")
        (value,) = self.compute_metrics(predicted, level or "utterance", [metric])
        return -np.inf if np.isnan(value) else float(-value if metric == "mse" else value)

    def explain_undefined(self, predicted: np.ndarray, level: str) -> str | None:
        if self.count_items(level) < 2:
            return f"no correlation: only one {level}"
        for name, scores in {"true scores": self.mos, "predictions": predicted}.items():
            if np.ptp(self.aggregate_scores(scores, level)) == 0:
                return f"no correlation: all {name} are equal"
        if self._corpus_indices.any() and np.isnan(self.compute_metrics(predicted, level, ["lcc"])[0]):
            return "no correlation: it is undefined within every corpus"
        return None

    def run_bootstrap(self, predicted: np.ndarray, level: str) -> "Bootstrap":
        """The resamples depend on the clips alone, so any two methods' replicates are paired."""
        estimate = self.compute_metrics(predicted, level)
        unit_indices = self.unit_indices if level == "utterance" else np.arange(self.count_items(level))
        unit_count, effective_count = int(unit_indices.max()) + 1, count_effective_units(unit_indices)
        if reason := _explain_too_few_units(unit_count, effective_count):
            return Bootstrap(estimate, np.full((REPLICATE_COUNT, len(METRICS)), np.nan), effective_count, reason=reason)
        resamples, step = _get_resamples(unit_count), max(1, _MAX_BATCH_WEIGHTS // len(self.mos))
        batches = np.split(resamples, range(step, REPLICATE_COUNT, step))
        replicates = [self._compute_samples(predicted, level, batch.take(unit_indices, 1)) for batch in batches]
        return Bootstrap(estimate, np.concatenate(replicates), effective_count)

    def compute_standard_errors(self, predicted: np.ndarray, names: Sequence[str], replicate_count: int) -> np.ndarray:
        """Return utterance-level bootstrap standard errors from the first resamples; NaN if there are too few units."""
        if _explain_too_few_units(self.unit_count, self.effective_unit_count):
            return np.full(len(names), np.nan)
        weights = _get_resamples(self.unit_count)[:replicate_count].take(self.unit_indices, 1)
        return self._compute_samples(predicted, "utterance", weights, names).std(0, ddof=1)

    def _compute_samples(
        self, predicted: np.ndarray, level: str, weights: np.ndarray, names: Sequence[str] = METRICS
    ) -> np.ndarray:
        targets, predicted = self.aggregate_scores(self.mos, level), self.aggregate_scores(predicted, level)
        if not self._corpus_indices.any():
            return compute_weighted_metrics(targets, predicted, weights, names)
        corpus_indices = self.aggregate_scores(self._corpus_indices, level)
        sums, totals = np.zeros((2, len(weights), len(names)))
        for corpus_index in np.unique(corpus_indices):
            items = np.flatnonzero(corpus_indices == corpus_index)
            corpus_weights = weights.take(items, 1)
            with np.errstate(invalid="ignore"):  # a resample may omit every clip of the corpus
                metrics = compute_weighted_metrics(targets[items], predicted[items], corpus_weights, names)
            sizes = corpus_weights.sum(1, np.float64, keepdims=True) * ~np.isnan(metrics)
            sums += sizes * np.nan_to_num(metrics)
            totals += sizes
        return sums / np.where(totals > 0, totals, np.nan)


def _explain_too_few_units(unit_count: int, effective_count: float) -> str | None:
    if unit_count < MIN_RESAMPLED_UNITS:
        return f"no interval: it needs {MIN_RESAMPLED_UNITS} independent {UNIT_KINDS}, and there are {unit_count}"
    if effective_count < _MIN_EFFECTIVE_UNITS:
        return f"no interval: a few of the {unit_count} independent {UNIT_KINDS} contain most of the clips"
    return None


def _get_resamples(unit_count: int) -> np.ndarray:
    """Return [REPLICATE_COUNT, units]: how often each replicate draws each unit."""
    draw = _draw_resamples if unit_count <= _MAX_CACHED_UNITS else _draw_resamples.__wrapped__
    return draw(unit_count, REPLICATE_COUNT)


@lru_cache(maxsize=8)
def _draw_resamples(unit_count: int, replicate_count: int) -> np.ndarray:
    random, batch_size = np.random.default_rng(0), max(1, _MAX_WEIGHTS_PER_CHUNK // unit_count)
    counts = np.empty((replicate_count, unit_count), np.uint8)
    for batch in np.split(counts, range(batch_size, replicate_count, batch_size)):
        draws = random.integers(unit_count, size=batch.shape) + unit_count * np.arange(len(batch))[:, None]
        batch[:] = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
    return counts


@dataclass(frozen=True)
class Bootstrap:
    estimate: np.ndarray  # [metrics]
    replicates: np.ndarray  # [REPLICATE_COUNT, metrics]
    effective_unit_count: float
    seed_count: int = 1
    seed_variance: np.ndarray = field(default_factory=lambda: np.zeros(len(METRICS)))  # of the mean over seeds
    reason: str | None = None  # why nothing was resampled

    def compute_intervals(self) -> np.ndarray:
        """Return [metrics, 2] at 95%; NaN where the metric is undefined in over 1% of the resamples."""
        # A bootstrap of few units is too narrow, by the ratio of Student's interval to a normal one.
        unit_count = self.effective_unit_count
        critical_value = _compute_t_quantile(0.025, unit_count - 1) * np.sqrt(unit_count / max(unit_count - 1, 1))
        tail = scipy.special.ndtr(-critical_value)
        bounds = np.full((len(METRICS), 2), np.nan)
        for index, column in enumerate(self.replicates.T):
            if len(replicates := column[~np.isnan(column)]) >= 0.99 * REPLICATE_COUNT:
                bounds[index] = np.quantile(replicates, [tail, 1 - tail])
                if METRICS[index] == "mse":  # percentiles miss the large errors of the units that were not sampled
                    margin = critical_value * replicates.std() * _compute_tail_factors(replicates)[1]
                    bounds[index, 1] = max(bounds[index, 1], self.estimate[index] + margin)
        if self.seed_count == 1:
            return bounds
        seed_margins = _compute_t_quantile(0.025, self.seed_count - 1) * np.sqrt(self.seed_variance)
        bounds = self.estimate[:, None] + [-1, 1] * np.hypot(bounds - self.estimate[:, None], seed_margins[:, None])
        is_mse = np.array(METRICS)[:, None] == "mse"
        return np.where(is_mse, bounds.clip(0), bounds.clip(-1, 1))


def _compute_tail_factors(replicates: np.ndarray) -> np.ndarray:
    """Return the factors of the lower and the upper margin. The one on the side of the longer tail exceeds 1."""
    deviation = replicates.std() if len(replicates) else 0
    skewness = np.mean((replicates - replicates.mean()) ** 3) / deviation**3 if deviation > 1e-12 else 0
    return 1 + _SKEWNESS_GAIN * np.clip([-skewness, skewness], 0, 1)


def _compute_t_quantile(tail: np.ndarray | float, degrees_of_freedom: np.ndarray | float) -> np.ndarray:
    return -scipy.special.stdtrit(np.maximum(degrees_of_freedom, 1), tail)


def average_over_seeds(runs: Sequence[Bootstrap]) -> Bootstrap:
    """Seeds are too few to resample, so their variance is stored separately and added to intervals in quadrature."""
    estimates, replicates = np.stack([run.estimate for run in runs]), np.mean([run.replicates for run in runs], 0)
    variance = estimates.var(0) / max(len(runs) - 1, 1)
    return Bootstrap(estimates.mean(0), replicates, runs[0].effective_unit_count, len(runs), variance, runs[0].reason)


class PairedDifferences:
    """The differences in one metric for a family of pairs. Arrays have the pairs on their last axis."""

    def __init__(self, pairs: Sequence[tuple[Bootstrap, Bootstrap]], metric: str) -> None:
        column = METRICS.index(metric)
        estimates = np.array([a.estimate[column] - b.estimate[column] for a, b in pairs])
        self._estimates = np.where(abs(estimates) < 10.0**-DECIMALS, 0, estimates)  # what the tables show as a tie
        replicates = np.ma.masked_invalid([a.replicates[:, column] - b.replicates[:, column] for a, b in pairs])
        replicates[replicates.count(1) < 0.99 * replicates.shape[1]] = np.ma.masked
        standard_errors = replicates.std(1, keepdims=True)
        self._is_testable = ~np.ma.getmaskarray(standard_errors)[:, 0]
        self._test_count = max(int(self._is_testable.sum()), 1)
        # The null distribution of the family's smallest p-value, from each replicate's largest standardized error.
        max_errors = (abs(replicates - replicates.mean(1, keepdims=True)) / standard_errors).filled(0).max(0)
        self._min_p_values = np.sort(2 * scipy.special.ndtr(-max_errors))

        unit_count = pairs[0][0].effective_unit_count
        # Squared errors have heavy tails, so their variance is less certain: Satterthwaite's rule at kurtosis 5.
        self._clip_degrees = (unit_count - 1) / (2 if metric == "mse" else 1)
        tail_factors = np.array([_compute_tail_factors(row.compressed()) for row in replicates]).T
        correction = unit_count / max(unit_count - 1, 1)
        self._clip_variances = correction * (standard_errors.filled(np.nan)[:, 0] * tail_factors) ** 2  # [2, pairs]
        self._seed_variances = np.array([[side.seed_variance[column] for side in pair] for pair in pairs]).T
        seed_counts = np.array([[side.seed_count for side in pair] for pair in pairs]).T
        self._seed_degrees = _count_seed_degrees(seed_counts, self._seed_variances)

    def compute_intervals(self) -> np.ndarray:
        """Return [pairs, (difference, low, high)], at the p-value that is adjusted to SIGNIFICANCE_LEVEL."""
        rank = int(SIGNIFICANCE_LEVEL * (len(self._min_p_values) + 1)) - 1
        p_value = np.clip(self._min_p_values[rank], SIGNIFICANCE_LEVEL / self._test_count, SIGNIFICANCE_LEVEL)
        lower_margins, upper_margins = self._compute_margins(p_value)
        return np.column_stack([self._estimates, self._estimates - lower_margins, self._estimates + upper_margins])

    def adjust_p_values(self, p_values: np.ndarray) -> np.ndarray:
        """Single-step max-T. Bonferroni's bound resolves the p-values that are too small for the replicates."""
        counts = np.searchsorted(self._min_p_values, p_values, side="right")
        return np.clip((counts + 1) / (len(self._min_p_values) + 1), p_values, self._test_count * p_values)

    def _compute_margins(self, p_values: np.ndarray | float) -> np.ndarray:
        """Return the lower and the upper margins at a level. Their squares add a term for clips and one for seeds."""
        clip_terms = _compute_t_quantile(p_values / 2, self._clip_degrees) ** 2 * self._clip_variances
        seed_terms = _compute_t_quantile(p_values / 2, self._seed_degrees) ** 2 * self._seed_variances
        return np.sqrt(clip_terms + seed_terms.sum(0))

    def compute_p_values(self) -> np.ndarray:
        low, high = np.full(len(self._estimates), _MIN_LOG_P_VALUE), np.zeros(len(self._estimates))
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            lower_margins, upper_margins = self._compute_margins(np.exp(middle))
            excludes_zero = (self._estimates > lower_margins) | (self._estimates < -upper_margins)
            low, high = np.where(excludes_zero, low, middle), np.where(excludes_zero, middle, high)
        return np.where(self._is_testable, np.exp(high), np.nan)


def _count_seed_degrees(seed_counts: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the degrees of freedom of each side's variance over seeds. All shapes are [2, pairs].

    A side has its own (Banerjee's test). They are pooled only for equal seed counts and similar variances, since
    pooled and Welch's degrees of freedom exceed the significance level when few seeds have unequal variances.
    """
    is_pooled = (seed_counts[0] == seed_counts[1]) & (variances.max(0) <= _MAX_POOLED_RATIO * variances.min(0))
    return (seed_counts - 1) * (1 + is_pooled)


def compute_paired_differences(pairs: Sequence[tuple[Bootstrap, Bootstrap]], metric: str) -> np.ndarray:
    """Return [pairs, (difference, low, high)], with simultaneous 95% intervals."""
    return PairedDifferences(pairs, metric).compute_intervals()


def compute_noise_ceiling(mos: np.ndarray, variance: np.ndarray, rating_counts: np.ndarray) -> tuple[float, float]:
    """Return the MSE and LCC of a perfect predictor against `mos`, whose values are means of few ratings."""
    noise, total_variance = float(np.mean(variance / rating_counts)), float(np.var(mos))
    return noise, float(np.sqrt(1 - noise / total_variance)) if noise < total_variance else np.nan
