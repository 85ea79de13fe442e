"""Seeded trials of the paired tests: their rate of false positives, and their power."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from calmos_cache.evaluation.metrics import SIGNIFICANCE_LEVEL, Ratings, average_over_seeds
from calmos_cache.evaluation.significance import COMPARED_METRICS, run_paired_tests

WORSE_ERROR_GAIN = 2  # of the predictor against which power is measured


@dataclass(frozen=True)
class Scenario:
    """A listening test, and predictors that are equally good on new systems and seeds."""

    title: str
    system_count: int
    clip_counts: tuple[int, int] = (8, 8)  # the least and the most for a system
    system_share: float = 0.9  # of the error variance
    odd_system_share: float | None = None  # replaces it for every other predictor; then only clips' MSE is equal
    predictor_count: int = 4
    has_heavy_tails: bool = False
    seed_counts: tuple[int, ...] = (1,)  # repeated over the predictors
    seed_deviations: tuple[float, ...] = (0.0,)  # of the error variance between seeds, as a fraction; likewise

    def run_trial(self, random):
        """Return [levels, metrics, (share of pairs rejected unadjusted, any pair rejected adjusted, detected)]."""
        low, high = self.clip_counts
        systems = np.arange(self.system_count).repeat(random.integers(low, high + 1, self.system_count))
        draw = (lambda size: random.laplace(0, 0.5**0.5, size)) if self.has_heavy_tails else random.standard_normal

        def draw_noise(share):
            return share**0.5 * draw(self.system_count)[systems] + (1 - share) ** 0.5 * draw(len(systems))

        predictable = 3 + 0.7 * draw_noise(0.8)
        ratings = Ratings(predictable + 0.25 * draw_noise(self.system_share), systems.astype(str))

        def draw_predictions(index, gain=1):
            seed_count, deviation = (values[index % len(values)] for values in (self.seed_counts, self.seed_deviations))
            share = self.odd_system_share if index % 2 and self.odd_system_share else self.system_share
            errors = 0.35 * gain * draw_noise(share)
            return [predictable + errors * abs(1 + deviation * random.normal()) ** 0.5 for _ in range(seed_count)]

        predictors = [*map(draw_predictions, range(self.predictor_count)), draw_predictions(1, WORSE_ERROR_GAIN)]
        outcomes = []
        for level in ratings.levels[: 1 if high == 1 or self.odd_system_share else 2]:
            *equals, worse = (
                average_over_seeds([ratings.run_bootstrap(scores, level) for scores in seeds]) for seeds in predictors
            )
            for metric in COMPARED_METRICS:
                tests = run_paired_tests(list(combinations(equals, 2)), metric)
                (power_test,) = run_paired_tests([(equals[0], worse)], metric)
                unadjusted = np.mean([test.p_value <= SIGNIFICANCE_LEVEL for test in tests])
                adjusted = any(test.p_adjusted <= SIGNIFICANCE_LEVEL for test in tests)
                outcomes.append([unadjusted, adjusted, power_test.p_adjusted <= SIGNIFICANCE_LEVEL])
        return np.reshape(outcomes, (-1, len(COMPARED_METRICS), 3))

    def measure_rates(self, trial_count):
        random = np.random.default_rng(0)
        return np.mean([self.run_trial(random) for _ in range(trial_count)], 0)


SCENARIOS = [
    Scenario("10 systems", 10),
    Scenario("10 systems, Laplace errors", 10, has_heavy_tails=True),
    Scenario("10 systems, errors by system against by clip", 10, odd_system_share=0.1),
    Scenario("20 systems of 2 to 20 clips", 20, (2, 20)),
    Scenario("100 systems of 2 clips", 100, (2, 2), system_share=0.5),
    Scenario("30 systems, 12 predictors", 30, (3, 3), predictor_count=12),
    Scenario("12 independent clips", 12, (1, 1)),
    Scenario("2 seeds, unequal variances", 100, (1, 1), seed_counts=(2,), seed_deviations=(0.4, 0.03)),
    Scenario("3 seeds against closed form", 100, (1, 1), seed_counts=(3, 1), seed_deviations=(0.4, 0)),
]
