"""A score's uncertainty: a conformal interval, and a clip's distance from the training clips."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from calmos_cache.corpora.ratings import Scale
from calmos_cache.evaluation.metrics import UNIT_KINDS, Ratings, count_effective_units
from calmos_cache.models.config import PredictionInterval
from calmos_cache.models.ridge import standardize_columns
from calmos_cache.training.task import TRAINING_SCALE, FitResult, TrainingTask, calibrate_outputs

COVERAGE = 90  # percent
MIN_EXCHANGEABLE_UNITS = 30  # from here, treating their clips as independent costs under 3 points of coverage
_MIN_UNITS = math.ceil(COVERAGE / (100 - COVERAGE))
_CROSS_FIT_FOLDS = 10
_MAX_TRAINING_CLIPS, _MAX_VALIDATION_CLIPS = 256, 128  # a fine-tuned backbone has to encode them
# The outlier threshold as a multiple of the 99th percentile of distances. benchmarks/uncertainty.py measures it.
_THRESHOLD_FACTOR = 1.4


def fit_prediction_interval(
    tasks: Sequence[TrainingTask], outputs: Sequence[np.ndarray], scale: Scale
) -> PredictionInterval:
    """Use the validation clips of every fold."""
    residuals = np.concatenate(list(map(cross_fit_residuals, tasks, outputs)))
    units = np.array([unit for task in tasks if task.val_ratings for unit in task.val_ratings.units], str)
    return fit_residual_interval(residuals * np.ptp(scale) / np.ptp(TRAINING_SCALE), units)


def fit_residual_interval(residuals: np.ndarray, units: np.ndarray) -> PredictionInterval:
    """`residuals` are held-out predictions minus scores, on the model's scale. `units` names each clip's unit."""
    unit_count = len(set(units))
    radius = compute_conformal_radius(residuals, units)
    reason = None
    if unit_count < _MIN_UNITS:
        reason = f"a {COVERAGE}% interval needs {_MIN_UNITS} independent {UNIT_KINDS}, and validation has {unit_count}"
    elif radius is None:
        reason = f"a few of the {unit_count} independent {UNIT_KINDS} contain most of the validation clips"
    return PredictionInterval(COVERAGE / 100, radius, len(residuals), unit_count, reason)


def cross_fit_residuals(task: TrainingTask, outputs: np.ndarray) -> np.ndarray:
    """Return each validation clip's error on TRAINING_SCALE, under a calibration fitted without its unit."""
    if task.val_ratings is None:
        return np.empty(0)
    mos, outputs = task.val_ratings.mos, outputs[: len(task.val)]
    folds, residuals = task.val_ratings.unit_indices % _CROSS_FIT_FOLDS, np.empty(len(mos))
    for excluded in (folds == fold for fold in np.unique(folds)):
        included = ~excluded
        ratings = Ratings(mos[included], task.val_ratings.units[included].tolist()) if included.any() else None
        calibration = replace(task, val=task.val[included], val_ratings=ratings).fit_calibration(outputs[included])
        residuals[excluded] = calibrate_outputs(outputs[excluded], calibration, TRAINING_SCALE) - mos[excluded]
    return residuals


def compute_conformal_radius(residuals: np.ndarray, units: np.ndarray) -> float | None:
    """Return the bound on the error of COVERAGE% of the clips of new units, or None if the units are too few."""
    if len(set(units)) < _MIN_UNITS:
        return None
    errors, clip_count = abs(residuals), len(residuals)
    rank = math.ceil((clip_count + _estimate_design_effect(errors, units)) * COVERAGE / 100 - 1e-9)
    return float(np.sort(errors)[rank - 1]) if rank <= clip_count else None


def _estimate_design_effect(errors: np.ndarray, units: np.ndarray) -> float:
    """Return how many clips count as one observation: from 1 if they are independent to the size of a unit."""
    effective_count = count_effective_units(units)
    if effective_count >= MIN_EXCHANGEABLE_UNITS:
        return 1
    centered_ranks = errors.argsort(kind="stable").argsort() - (len(errors) - 1) / 2
    unit_sums = np.bincount(np.unique(units, return_inverse=True)[1], centered_ranks)
    variance_ratio = np.square(unit_sums).sum() / np.square(centered_ranks).sum()
    return float(np.clip(variance_ratio * effective_count / (effective_count - 1), 1, len(errors) / effective_count))


@dataclass(frozen=True)
class OutlierDetector:
    """Sets the `unfamiliar` flag. A clip's distance is the root mean square of its z-scores among training means."""

    first_layer: Tensor  # the field names are stored keys
    centre: Tensor  # [values]: each backbone's layers from `first_layer` on, concatenated
    gain: Tensor

    def validate_shapes(self, shapes: Sequence[tuple[int, int]]) -> None:
        """Raise ValueError unless it takes means of `shapes`, each backbone's layer count and width."""
        first_layer = int(self.first_layer)
        value_count = sum((layer_count - first_layer) * width for layer_count, width in shapes)
        has_layer = all(0 <= first_layer < layer_count for layer_count, _ in shapes)
        if not has_layer or any(
            x.shape != (value_count,) or x.dtype != torch.float32 for x in (self.centre, self.gain)
        ):
            raise ValueError(f"its tensors do not match its backbones' layers and widths, {shapes}")

    def compute_distance(self, means: Sequence[np.ndarray]) -> np.ndarray:
        """Each backbone's [..., layers, width], up to the deepest that is read -> [...]. Above 1 is an outlier."""
        first_layer = int(self.first_layer)
        values = np.concatenate([x[..., first_layer:, :].reshape(*x.shape[:-2], -1) for x in means], -1)
        z_scores = (values - self.centre.numpy()) * self.gain.numpy()
        return np.sqrt(np.square(z_scores, dtype=np.float64).mean(-1))


def fit_outlier_detector(task: TrainingTask, fit: FitResult) -> OutlierDetector:
    """Use every layer up to the deepest that the model reads, since predicting computes those anyway."""
    random = np.random.default_rng(0)
    train = random.permutation(task.train)[:_MAX_TRAINING_CLIPS]
    val = random.permutation(task.val)[:_MAX_VALIDATION_CLIPS]
    rows = np.concatenate([train, val])
    if fit.tuned_backbone:
        first_layer, means = fit.layer, [fit.tuned_backbone.compute_means(rows)]
    else:
        layers = None if fit.layer is None else range(fit.layer + 1)
        first_layer, means = 0, [features.read_means(layers, rows) for features in task.features]
    values = torch.cat([torch.from_numpy(array).flatten(1) for array in means], 1).float()
    center, gain = standardize_columns(values[: len(train)])  # in place
    z_scores = values[: len(train)], (values[len(train) :] - center) * gain
    # Both splits underestimate when small: training clips are closer to their center, and validation misses the tail.
    limit = max(split.square().mean(1).sqrt().quantile(0.99) for split in z_scores if len(split))
    return OutlierDetector(torch.tensor(first_layer), center, gain / (_THRESHOLD_FACTOR * limit).clamp_min(1e-6))
