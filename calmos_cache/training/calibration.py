"""The gain and offset that map a model's outputs to the validation scores."""

from dataclasses import replace

import numpy as np
import scipy  # its submodules load on first use, and scoring needs none

from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.training.recipes import Recipe

MIN_ASYMPTOTIC_UNITS = 12  # with fewer, the sandwich estimator understates the variance
_MIN_UNSHRUNK_UNITS = 70  # fitting two parameters adds up to 2 / units to the MSE, which is 3% here
_MIN_STRETCH_UNITS = 5
_JACKKNIFE_QUANTILE = 0.99


def adapt_calibration(recipe: Recipe, validation: Ratings | None) -> Recipe:
    """Replace the least-squares calibration by the shrunk one if `validation` has too few units for it."""
    if recipe.calibration == "fitted" and validation and validation.effective_unit_count < _MIN_UNSHRUNK_UNITS:
        return replace(recipe, calibration="shrunk")
    return recipe


def fit_calibration(outputs: np.ndarray, validation: Ratings, *, shrink: bool) -> tuple[float, float]:
    """Return the least-squares gain and offset. The gain is positive, so it never reverses the order.

    `shrink` removes a correction that the variation between the independent units could explain.
    """
    mean_output = outputs.mean()
    errors, centered = validation.mos - outputs, outputs - mean_output
    # Two orthogonal corrections, a shift and a stretch about the mean, each a weighted sum of the errors.
    weights = np.stack([np.full(len(errors), 1 / len(errors)), centered / (centered @ centered or np.inf)])
    corrections = weights @ errors
    if shrink:
        if validation.effective_unit_count >= MIN_ASYMPTOTIC_UNITS:
            residuals = errors - corrections[0] - corrections[1] * centered
            thresholds = _compute_sandwich_thresholds(weights * residuals, validation)
        else:
            thresholds = _compute_jackknife_thresholds(centered, errors, validation)
        corrections = corrections * (1 - thresholds / np.square(corrections).clip(1e-30)).clip(0)
    shift, stretch = corrections
    stretch = stretch if stretch > -1 and len(errors) > 2 else 0
    return float(1 + stretch), float(shift - stretch * mean_output)


def _compute_sandwich_thresholds(terms: np.ndarray, validation: Ratings) -> np.ndarray:
    """Return the square of two cluster-robust standard errors, for each row sum of `terms` [2, clips]."""
    unit_count = validation.unit_count
    unit_sums = np.stack([np.bincount(validation.unit_indices, row) for row in terms])
    return 4 * np.square(unit_sums).sum(1) * unit_count / (unit_count - 2)


def _compute_jackknife_thresholds(centered: np.ndarray, errors: np.ndarray, validation: Ratings) -> np.ndarray:
    """Return the squared Student margins of the shift and the stretch, from fits that each omit one unit."""
    unit_count, effective_count = validation.unit_count, validation.effective_unit_count
    if unit_count < 2:
        return np.full(2, np.inf)
    terms = np.ones(len(errors)), centered, errors, centered * centered, centered * errors
    clip_counts, *sums = (term.sum() - np.bincount(validation.unit_indices, term) for term in terms)
    mean_output, mean_error, mean_square, mean_product = np.array(sums) / clip_counts
    variances = mean_square - mean_output**2
    fits_stretch = bool(effective_count >= _MIN_STRETCH_UNITS and variances.min() > 1e-12)
    stretches = (mean_product - mean_output * mean_error) / variances if fits_stretch else np.zeros(unit_count)
    shifts = mean_error - stretches * mean_output
    critical_value = scipy.special.stdtrit(max(effective_count - 1 - fits_stretch, 1), _JACKKNIFE_QUANTILE)
    jackknife_variances = (unit_count - 1) * np.array([shifts.var(), stretches.var() if fits_stretch else np.inf])
    return critical_value**2 * jackknife_variances
