"""Seeded simulations of listening tests with per-system errors. `python -m tests.simulations` prints a table."""

from dataclasses import dataclass

import numpy as np

from calmos_cache.evaluation.metrics import LEVELS, MIN_RESAMPLED_UNITS, Ratings, compute_paired_differences
from calmos_cache.models.uncertainty import fit_prediction_interval
from calmos_cache.training.calibration import adapt_calibration
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import TRAINING_SCALE, TrainingTask, calibrate_outputs


@dataclass(frozen=True)
class Population:
    system_share: float  # of the error variance, which is 0.25
    has_equal_sizes: bool = True
    bias: float = 0.0

    def draw_test(self, random, system_count):
        """Return each clip's system, its true score, and two methods' predictions; the second is more accurate."""
        sizes = np.full(system_count, 8) if self.has_equal_sizes else random.integers(2, 21, system_count)
        systems = np.arange(system_count).repeat(sizes)

        def draw_noise(system_share):
            by_system = random.normal(0, system_share**0.5, system_count)[systems]
            return by_system + random.normal(0, (1 - system_share) ** 0.5, len(systems))

        predictable, error = 3 + 0.6 * draw_noise(0.8), 0.5 * draw_noise(self.system_share)
        second = predictable + 0.5 * error + 0.15 * draw_noise(self.system_share)
        return systems.astype(str), predictable + error, predictable + self.bias, second


POPULATIONS = [Population(0.5), Population(0.9), Population(0.9, has_equal_sizes=False)]


def simulate_confidence_intervals(population, system_count, trial_count, population_size=30_000):
    """Return the coverage [levels, (four metrics, differences in MSE and SRCC)], or None if all are empty."""
    random = np.random.default_rng(0)
    systems, mos, *methods = population.draw_test(random, population_size)
    ratings = Ratings(mos, systems)
    metrics = np.array([[ratings.compute_metrics(predicted, level) for level in LEVELS] for predicted in methods])
    expected = np.hstack([metrics[0], (metrics[0] - metrics[1])[:, [0, 2]]])
    intervals = np.empty((trial_count, *expected.shape, 2))
    for trial in range(trial_count):
        systems, mos, *methods = population.draw_test(random, system_count)
        ratings = Ratings(mos, systems)
        for index, level in enumerate(LEVELS):
            first, second = (ratings.run_bootstrap(predicted, level) for predicted in methods)
            if system_count < MIN_RESAMPLED_UNITS:
                assert first.reason
                assert np.isnan(
                    [*first.compute_intervals()[0], *compute_paired_differences([(first, second)], "mse")[0, 1:]]
                ).all()
                return None
            differences = [compute_paired_differences([(first, second)], metric)[0, 1:] for metric in ("mse", "srcc")]
            intervals[trial, index] = [*first.compute_intervals(), *differences]
    is_covered = (intervals[..., 0] <= expected) & (expected <= intervals[..., 1])
    return is_covered.sum(0) / np.isfinite(intervals[..., 0]).sum(0)


def simulate_models(population, system_count, trial_count, calibration="shrunk"):
    """Return the coverage of the prediction interval (None if always empty), and the ratio of calibrated to raw MSE."""
    random = np.random.default_rng(0)
    _, test_mos, test_outputs, _ = population.draw_test(random, 1000)
    coverages, squared_errors = [], []
    for _ in range(trial_count):
        systems, mos, outputs, _ = population.draw_test(random, system_count)
        rows, ratings = np.arange(len(mos)), Ratings(mos, systems)
        recipe = adapt_calibration(Recipe(calibration=calibration), ratings)
        task = TrainingTask([], rows[:0], mos[:0], rows, ratings, rows[:0], recipe, "cpu")
        errors = calibrate_outputs(test_outputs, task.fit_calibration(outputs), TRAINING_SCALE) - test_mos
        squared_errors.append(np.mean(errors**2))
        interval = fit_prediction_interval([task], [outputs], TRAINING_SCALE)
        assert (interval.radius is None) == bool(interval.reason)
        if interval.radius is not None:
            coverages.append(np.mean(abs(errors) <= interval.radius))
    uncalibrated_mse = np.mean((test_outputs.clip(*TRAINING_SCALE) - test_mos) ** 2)
    return np.mean(coverages) if coverages else None, np.mean(squared_errors) / uncalibrated_mse


def print_table():
    print("systems, population: 95% coverage [utterance, system]; 90% coverage; MSE ratio [shrunk, fitted]")
    for system_count in (3, 5, 8, 10, 20, 100):
        for population in POPULATIONS:
            confidence = simulate_confidence_intervals(population, system_count, 100 if system_count == 100 else 400)
            prediction, shrunk_ratio = simulate_models(population, system_count, 400)
            _, fitted_ratio = simulate_models(population, system_count, 400, "fitted")
            print(
                f"{system_count}, {population}: {None if confidence is None else confidence.round(3).tolist()}; "
                f"{prediction and round(prediction, 3)}; [{shrunk_ratio:.3f}, {fitted_ratio:.3f}]",
                flush=True,
            )


if __name__ == "__main__":
    print_table()
