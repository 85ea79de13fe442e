"""The regression gate: the checks of one candidate system against the baseline."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy import special, stats

from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.comparison.statistics import TOO_FEW, WORSE, Difference, compute_interval_radius
from calmos_cache.corpora.ratings import Scale

_SIGNIFICANCE_LEVEL = 0.005  # of each check but the mean score's; one-sided
_DEFAULT_CLIP_DROP = 0.25  # of the scale
_CLIP_LIMIT_FACTOR = 2  # one clip's audio may change by this multiple of the limit on the mean change
_MAD_EFFICIENCY = 0.37  # a median absolute deviation of n normal values has about 0.37 n degrees of freedom

# Changes below these floors (dB) do not count. The floor for a rise is above a short resampling filter's images.
_HIGH_BAND_DROP, _HIGH_BAND_RISE = (pl.col("high_band").clip(lower_bound=floor) for floor in (-55, -40))
# A change must show in both: trimming background noise alters only the first, and denoising only the second.
_LOG_DURATIONS = [pl.col(name).clip(lower_bound=0.01).log() for name in ("audible_duration", "speech_duration")]
_GAP_FRACTION = pl.col("gap_duration") / pl.col("audible_duration").clip(lower_bound=0.01)


@dataclass(frozen=True)
class GateLimits:
    """The largest changes from the baseline that pass. Infinity disables a check."""

    margin: float = 0  # drop in the mean score, in points of the scale
    max_clip_drop: float | None = None  # drop in one clip's score, in points; None is a quarter of the scale
    max_loudness_change: float = 6  # LU
    max_high_band_change: float = 10  # dB
    max_duration_change: float = 0.15  # fraction of the longer duration
    max_truncated_increase: float = 0.2  # in the fraction of clips that end at speech level
    max_unfamiliar_increase: float = 0  # in the fraction of unfamiliar clips
    max_distance_ratio: float = 1.4  # of an unfamiliar clip's distance to the baseline's largest
    max_count_drop: float = 0  # fraction of the baseline's clip count, if no name is shared

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not value >= 0:
                raise CalmosError(f"{_format_option(name)} must be a non-negative number; got {value}.")
        if math.isinf(self.margin):
            raise CalmosError("--margin must be finite, in points of the model's scale; got inf.")


@dataclass(frozen=True)
class CandidateGate:
    """`baseline` and `candidate` are the scored rows of `Comparison.clips`; `difference` is of their mean scores."""

    baseline: pl.DataFrame
    candidate: pl.DataFrame
    difference: Difference
    scale: Scale
    limits: GateLimits

    def find_failures(self) -> list[str]:
        return [
            *self._check_mean_score(),
            *self._check_clip_count(),
            *self._check_clip_scores(),
            *self._check_level(pl.col("loudness"), (-1, 1), "loudness", "LU", "max_loudness_change"),
            *self._check_level(_HIGH_BAND_DROP, (-1,), "energy above 8 kHz", "dB", "max_high_band_change"),
            *self._check_level(_HIGH_BAND_RISE, (1,), "energy above 8 kHz", "dB", "max_high_band_change"),
            *self._check_duration(),
            *self._check_gaps(),
            *self._check_truncation(),
        ]

    def find_newly_unfamiliar_clips(self) -> list[str]:
        """Return the newly flagged clips that sampling does not explain: all if too many, else the distant ones."""
        baseline, candidate = self._aligned_clips
        flagged, reference = candidate.filter("unfamiliar"), baseline
        if self._is_paired:
            flagged = flagged.filter(~baseline.filter(candidate["unfamiliar"])["unfamiliar"])
            reference = baseline.filter(~(baseline["unfamiliar"] & candidate["unfamiliar"]))
        if len(flagged) and not self._is_more_frequent("unfamiliar", self.limits.max_unfamiliar_increase):
            max_distance = self.limits.max_distance_ratio * reference["distance"].to_numpy().max()
            flagged = flagged.filter(pl.col("distance") > max_distance)
        return flagged["name"].to_list()

    def _check_mean_score(self) -> Iterator[str]:
        system, against, drop = self.difference.system, self.difference.against, -self.difference.difference
        if self.difference.verdict == WORSE and drop > self.limits.margin:
            yield f"{system} is worse than {against}, by {drop:.3f}."
        elif self.difference.verdict == TOO_FEW:
            yield f"{system} and {against} have {TOO_FEW}."

    def _check_clip_count(self) -> Iterator[str]:
        # Without shared names, only the count shows that clips are missing, and a small sample hides a large drop.
        is_too_small = len(self.candidate) < (1 - self.limits.max_count_drop) * len(self.baseline)
        if is_too_small and set(self.baseline["name"]).isdisjoint(self.candidate["name"]):
            yield (
                f"{self.difference.system} has only {format_count(len(self.candidate), 'clip')} for the "
                f"{len(self.baseline):,} of {self.difference.against}, and no name in common."
            )

    def _check_clip_scores(self) -> Iterator[str]:
        limit = self.limits.max_clip_drop
        if limit is None:
            limit = _DEFAULT_CLIP_DROP * (self.scale[1] - self.scale[0])
        baseline, candidate = self._evaluate_measure(pl.col("prediction"))
        # An unchanged system's gains are as large as its drops, so the largest gain bounds what chance explains.
        largest_gain = (candidate - baseline).max() if self._is_paired else 0
        changes = self._compute_outlier_changes(pl.col("prediction"), max_threshold=limit + max(limit, largest_gain))
        yield from self._describe_clips(changes < -limit, f"whose score dropped by over {limit:g}", "max_clip_drop")

    def _check_level(
        self, measure: pl.Expr, signs: tuple[int, ...], title: str, unit: str, limit_name: str
    ) -> Iterator[str]:
        """`signs` are the directions of change that fail."""
        limit = getattr(self.limits, limit_name)
        clip_limit = _CLIP_LIMIT_FACTOR * limit
        baseline, candidate = self._evaluate_measure(measure)
        mean_change = candidate.mean() - baseline.mean()
        clip_changes = self._compute_outlier_changes(measure, max_threshold=2 * clip_limit)
        for sign in signs:
            if sign * mean_change > limit:
                yield self._describe_mean(title, f"{mean_change:+.1f} {unit}", limit_name)
            description = f"whose {title} {'rose' if sign > 0 else 'dropped'} by over {clip_limit:g} {unit}"
            yield from self._describe_clips(sign * clip_changes > clip_limit, description, limit_name)

    def _check_duration(self) -> Iterator[str]:
        if self.limits.max_duration_change >= 1:
            return
        limit = -math.log1p(-self.limits.max_duration_change)
        mean_change = min(map(self._compute_significant_change, _LOG_DURATIONS), key=abs)
        # On other sentences, neither a longer mean nor one short clip is evidence of a regression.
        if mean_change < -limit or (self._is_paired and mean_change > limit):
            yield self._describe_mean("duration", f"{math.expm1(mean_change):+.0%}", "max_duration_change")
        if self._is_paired:
            changes = np.array([self._compute_outlier_changes(measure) for measure in _LOG_DURATIONS])
            was_truncated, is_truncated = self._evaluate_measure(pl.col("truncated"))
            is_newly_truncated = is_truncated & ~was_truncated & (changes < -limit / _CLIP_LIMIT_FACTOR).all(0)
            yield from self._describe_clips(is_newly_truncated, "cut off during speech", "max_duration_change")
            clip_limit = _CLIP_LIMIT_FACTOR * limit
            description = f"whose duration changed by over {-math.expm1(-clip_limit):.0%}"
            is_changed = (abs(changes) > clip_limit).all(0)
            yield from self._describe_clips(is_changed & ~is_newly_truncated, description, "max_duration_change")

    def _check_gaps(self) -> Iterator[str]:
        """Speech that is replaced by silence inside a clip changes neither duration."""
        if self._is_paired:
            limit = _CLIP_LIMIT_FACTOR * self.limits.max_duration_change
            baseline, candidate = self._evaluate_measure(_GAP_FRACTION)
            description = f"whose longest silent gap grew by over {limit:.0%} of the clip"
            yield from self._describe_clips(candidate - baseline > limit, description, "max_duration_change")

    def _check_truncation(self) -> Iterator[str]:
        if self._is_more_frequent("truncated", self.limits.max_truncated_increase):
            baseline_rate, rate = (flags.mean() for flags in self._evaluate_measure(pl.col("truncated")))
            yield (
                f"{self.difference.system} has {rate:.0%} of its clips cut off during speech, and "
                f"{self.difference.against} {baseline_rate:.0%} (--max-truncated-increase)."
            )

    def _compute_significant_change(self, measure: pl.Expr) -> float:
        """Return the change in the mean of `measure`, or 0 if it is not significant."""
        baseline, candidate = self._evaluate_measure(measure)
        samples = [candidate - baseline] if self._is_paired else [candidate, baseline]
        radius = compute_interval_radius(samples, 2 * _SIGNIFICANCE_LEVEL)
        change = float(candidate.mean() - baseline.mean())
        return change if radius is not None and abs(change) > radius else 0

    def _compute_outlier_changes(self, measure: pl.Expr, max_threshold: float = math.inf) -> np.ndarray:
        """Return each candidate clip's change in `measure` if it is an outlier, else 0.

        A paired change is from the clip of the same name, and an outlier among all changes. An unpaired change is the
        excess over the baseline's range, of an outlier among the baseline's values. A deviation from the median of over
        `max_threshold` is an outlier at any spread.
        """
        baseline, candidate = self._evaluate_measure(measure)
        if self._is_paired:
            changes = values = reference = candidate - baseline
        else:
            changes, values, reference = candidate - candidate.clip(baseline.min(), baseline.max()), candidate, baseline
        quantile = special.stdtrit(_MAD_EFFICIENCY * len(reference), 1 - _SIGNIFICANCE_LEVEL / len(values))
        deviations = values - np.median(reference)
        thresholds = np.full(len(values), quantile * stats.median_abs_deviation(reference, scale="normal"))
        if self._is_paired:
            # An unchanged system's changes are symmetric, so the opposite tail shows how heavy this one is.
            second_lowest, second_highest = np.sort(deviations)[[1, -2]]
            thresholds = np.maximum(thresholds, 2 * np.where(deviations < 0, second_highest, -second_lowest))
        return np.where(abs(deviations) > np.minimum(thresholds, max_threshold), changes, 0)

    def _is_more_frequent(self, column: str, limit: float) -> bool:
        """Return whether the rate of a flag rose significantly, and by over `limit`."""
        baseline, candidate = self._evaluate_measure(pl.col(column))
        if candidate.mean() - baseline.mean() <= limit:
            return False
        if self._is_paired:  # McNemar's exact test
            p_value = stats.binom.sf((candidate & ~baseline).sum() - 1, (candidate ^ baseline).sum(), 0.5)
        else:
            counts = [[flags.sum(), (~flags).sum()] for flags in (candidate, baseline)]
            p_value = stats.fisher_exact(counts, alternative="greater").pvalue
        return bool(p_value < 2 * _SIGNIFICANCE_LEVEL)  # exact tests are conservative

    def _describe_clips(self, is_failed: np.ndarray, description: str, limit_name: str) -> Iterator[str]:
        if len(names := self._aligned_clips[1]["name"].filter(is_failed)):
            count, option = format_count(len(names), "clip"), _format_option(limit_name)
            yield f"{self.difference.system} has {count} {description} ({option}): {format_truncated_list(names)}."

    def _describe_mean(self, title: str, change: str, limit_name: str) -> str:
        system, against = self.difference.system, self.difference.against
        return f"{system} differs from {against} in mean {title} by {change} ({_format_option(limit_name)})."

    def _evaluate_measure(self, measure: pl.Expr) -> list[np.ndarray]:
        return [clips.select(measure).to_series().to_numpy() for clips in self._aligned_clips]

    @property
    def _is_paired(self) -> bool:
        return self.difference.pairs > 0

    @cached_property
    def _aligned_clips(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The baseline's and the candidate's clips; if paired, only the shared names, in the same order."""
        if not self._is_paired:
            return self.baseline, self.candidate
        baseline = self.baseline.join(self.candidate, on="name", how="semi").sort("name")
        return baseline, self.candidate.join(self.baseline, on="name", how="semi").sort("name")


def _format_option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
