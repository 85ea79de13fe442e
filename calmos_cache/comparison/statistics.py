"""Systems' mean scores and their differences, with Student's t intervals over clips."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from calmos_cache.corpora.ratings import Scale
from calmos_cache.evaluation.results import NO_DIFFERENCE

SIGNIFICANCE_LEVEL = 0.05  # the probability of finding any difference among equal systems
BETTER, WORSE, TOO_FEW = "better", "worse", "too few clips to tell"
_ROUNDING_TOLERANCE = 0.0005  # of the scale; a paired test would otherwise detect floating-point error

Scores = Mapping[str, float]  # by clip name


class RankedSystem(NamedTuple):
    rank: int
    system: str
    clips: int
    mean: float
    low: float | None
    high: float | None


class Difference(NamedTuple):
    """The mean score of `system` minus that of `against`. `pairs` is 0 if they are unpaired."""

    system: str
    against: str
    pairs: int
    difference: float
    low: float | None
    high: float | None
    verdict: str


def find_shared_names(*systems: Scores) -> list[str]:
    """Return the names common to all systems if they are at least two and half of the smallest system's, else []."""
    names = sorted(set.intersection(*map(set, systems)))
    return names if len(names) >= max(2, min(map(len, systems)) / 2) else []


def restrict_to_shared_names(*systems: Scores) -> list[Scores]:
    """Keep a system from gaining by omitting difficult sentences. Unpaired systems are returned unchanged."""
    names = find_shared_names(*systems)
    return [{name: scores[name] for name in names or scores} for scores in systems]


def rank_systems(systems: Mapping[str, Scores], scale: Scale) -> list[RankedSystem]:
    """Return the best first. Each interval has 95% coverage individually."""
    samples = {system: _convert_to_array(scores) for system, scores in systems.items()}
    means = {system: float(sample.mean()) for system, sample in samples.items()}
    rows = []
    for system, mean in sorted(means.items(), key=lambda item: -item[1]):
        radius = compute_interval_radius([samples[system]], SIGNIFICANCE_LEVEL)
        low, high = (None, None) if radius is None else (max(mean - radius, scale[0]), min(mean + radius, scale[1]))
        rank = 1 + sum(other_mean > mean for other_mean in means.values())
        rows.append(RankedSystem(rank, system, len(samples[system]), mean, low, high))
    return rows


def compute_interval_radius(samples: list[np.ndarray], significance_level: float) -> float | None:
    """Return the half-width of the interval of one sample's mean, or of the difference of two means.

    The degrees of freedom are the smaller sample's: Welch's estimate can exceed `significance_level`.
    """
    if not (degrees_of_freedom := min(map(len, samples)) - 1):
        return None
    variance = sum(sample.var(ddof=1) / len(sample) for sample in samples)
    return float(special.stdtrit(degrees_of_freedom, 1 - significance_level / 2) * np.sqrt(variance))


def compare_pairs(systems: Mapping[str, Scores], pairs: list[tuple[str, str]], scale: Scale) -> list[Difference]:
    """Each pair is (against, system). The intervals are simultaneous over `pairs`."""
    rows = []
    for against, system in pairs:
        pair_count = len(find_shared_names(systems[system], systems[against]))
        scores, reference_scores = map(_convert_to_array, restrict_to_shared_names(systems[system], systems[against]))
        difference = float(scores.mean() - reference_scores.mean())
        samples = [scores - reference_scores] if pair_count else [scores, reference_scores]
        radius = compute_interval_radius(samples, SIGNIFICANCE_LEVEL / len(pairs))  # Bonferroni correction
        low, high, verdict = None, None, TOO_FEW
        if radius is not None:
            radius += _ROUNDING_TOLERANCE * (scale[1] - scale[0])
            low, high = difference - radius, difference + radius
            verdict = BETTER if low > 0 else WORSE if high < 0 else NO_DIFFERENCE
        rows.append(Difference(system, against, pair_count, difference, low, high, verdict))
    return rows


def _convert_to_array(scores: Scores) -> np.ndarray:
    return np.fromiter(scores.values(), np.float64)
