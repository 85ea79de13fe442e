"""An ensemble's weights, from its members' predictions for held-out clips."""

import numpy as np
import scipy  # its submodules load on first use

# Both won on resplits of four corpora's training and validation clips; see benchmarks/ensemble.py.
_PRIOR_EXPONENT, _PRIOR_CLIP_COUNT = 6, 100
_MIN_WEIGHT_RATIO = 0.02  # to the largest weight; a member below it would only slow scoring down
_CROSS_FIT_FOLDS = 10


def fit_weights(errors: np.ndarray, prior_clip_count: float = _PRIOR_CLIP_COUNT) -> np.ndarray:
    """Return non-negative weights that sum to 1, for the members' `errors` [clips, members].

    They minimize the sum of squared errors, plus `prior_clip_count` times the best member's MSE times the squared
    distance from prior weights, which fall with a power of each member's MSE. The prior decides on few clips, which
    cannot show how the members' errors are correlated.
    """
    clip_count, member_count = errors.shape
    if not errors.any():  # also without clips
        return np.full(member_count, 1 / member_count)
    errors = errors / np.linalg.norm(errors)
    squared_errors = np.square(errors).sum(0).clip(1e-20)
    prior = (squared_errors.min() / squared_errors) ** _PRIOR_EXPONENT
    deviations = np.eye(member_count) - prior[:, None] / prior.sum()  # maps weights that sum to 1 to their deviation
    penalty = prior_clip_count * squared_errors.min() / clip_count
    # The objective is homogeneous, so a penalty on the sum of the weights gives a multiple of the constrained minimum.
    system = np.vstack([errors, np.sqrt(penalty) * deviations, np.ones(member_count)])
    weights, _ = scipy.optimize.nnls(system, np.append(np.zeros(len(system) - 1), 1))
    weights[weights < _MIN_WEIGHT_RATIO * weights.max()] = 0
    return weights / weights.sum()


def cross_fit_weights(errors: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return [clips, members]: each clip's weights, fitted without the clips of its unit."""
    folds, weights = np.unique(units, return_inverse=True)[1] % _CROSS_FIT_FOLDS, np.empty(errors.shape)
    for fold in np.unique(folds):
        weights[folds == fold] = fit_weights(errors[folds != fold])
    return weights
