"""Ridge regression on each layer's standardized means, with its penalty from exact leave-one-out."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from itertools import repeat
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from calmos_cache.backbones.products import compute_gram, multiply_transposed
from calmos_cache.common.progress import ProgressCallback
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.head import Head
from calmos_cache.runtime.devices import partition_cores
from calmos_cache.training.batches import RESIDENT_BYTES
from calmos_cache.training.task import FitDetails, FitResult, TrainingTask, merge_held_out_rows

PENALTIES = np.logspace(-3, 3, 13)  # times the width
_BLOCK_ROWS = 2048


class LinearModel(Head):
    is_affine = True

    def __init__(self, center: Tensor, weight: Tensor, offset: Tensor) -> None:
        super().__init__()
        self.centre, self.weight, self.offset = map(nn.Buffer, (center, weight, offset))  # the names are stored keys

    @classmethod
    def from_tensors(cls, config: ModelConfig, tensors: dict[str, Tensor]) -> Self:
        return cls(tensors["centre"], tensors["weight"], tensors["offset"])

    def forward(self, means: Tensor) -> Tensor:
        """[1, clips, width] -> [1, clips]."""
        return (means - self.centre) @ self.weight + self.offset


def standardize_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """Give each column zero mean and unit variance, in place. Return the means and the gains."""
    center = x.mean(0)
    x -= center
    deviation = (sum(block.square().sum(0) for block in x.split(256)) / len(x)) ** 0.5
    gain = compute_standardizing_gain(center, torch.as_tensor(deviation))
    x *= gain
    return center, gain


def compute_standardizing_gain(center: Tensor, deviation: Tensor) -> Tensor:
    """A column that varies only by rounding error is zeroed, not amplified."""
    return torch.where(deviation > 1e-6 * center.abs().clamp_min(1e-20), 1 / deviation, 0)


def fit_ridge(x: Tensor, scores: Sequence[Tensor]) -> list[tuple[LinearModel, float]]:
    """For each y in `scores`, minimize |y - xw - b|^2 + penalty |w|^2, and return the model and its penalty.

    x [clips, width] is standardized in place.
    """
    center, gain = standardize_columns(x)
    (clip_count, width), centered = x.shape, [y - y.mean() for y in scores]
    if clip_count < 0.7 * width:  # the weights lie in the clips' span, so fewer dimensions give the same fit
        basis, coordinates = torch.linalg.qr(x.T)
        solutions = _solve_ridge(coordinates.T, centered, PENALTIES * width)
        solutions = [(basis @ weight, penalty) for weight, penalty in solutions]
    else:
        solutions = _solve_ridge(x, centered, PENALTIES * width)
    pairs = zip(scores, solutions, strict=True)
    return [(LinearModel(center, gain * weight, y.mean()), penalty) for y, (weight, penalty) in pairs]


def _solve_ridge(x: Tensor, scores: Sequence[Tensor], penalties: np.ndarray) -> list[tuple[Tensor, float]]:
    """For centered x and each centered y, return the weights and the penalty with the lowest leave-one-out error.

    Each y has separate products, so that its rounding does not depend on the others.
    """
    # One eigendecomposition gives every penalty's fit, and every clip's leverage in it.
    values, vectors = torch.linalg.eigh(sum(compute_gram(block.T) for block in x.split(_BLOCK_ROWS)))
    shrinkage = 1 / (values.clamp_min(0) + torch.from_numpy(penalties).to(x)[:, None])  # [penalties, dimensions]
    coefficients = [shrinkage * (y @ x @ vectors) for y in scores]
    errors = x.new_zeros(len(scores), len(penalties))
    for start in range(0, len(x), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        rotated = multiply_transposed(x[rows], vectors.T)
        fitted = [multiply_transposed(rotated, matrix) for matrix in coefficients]
        leverages = multiply_transposed(rotated.square_(), shrinkage) + 1 / len(x)
        for index, y in enumerate(scores):
            errors[index] += ((y[rows, None] - fitted[index]) / (1 - leverages)).square().sum(0)
    pairs = zip(coefficients, errors.nan_to_num(torch.inf).argmin(1).tolist(), strict=True)
    return [(vectors @ matrix[best_index], float(penalties[best_index])) for matrix, best_index in pairs]


def map_layers[Result](
    task: TrainingTask,
    fit_layer: Callable[[int, ProgressCallback], Result],
    report_progress: ProgressCallback,
    layers: Sequence[int] = (),
) -> list[Result]:
    """One layer's fit parallelizes poorly on a CPU, so each core fits separate layers, as far as memory allows."""
    layers, is_cancelled = layers or task.sweep_layers, False

    def advance_layer(amount: float) -> None:
        if is_cancelled:  # otherwise Ctrl-C would wait for the running layers
            raise CancelledError
        report_progress(amount / len(layers))

    if task.device != "cpu" or len(layers) == 1:
        return [fit_layer(layer, advance_layer) for layer in layers]
    (features,) = task.features
    with partition_cores(min(RESIDENT_BYTES // (4 * len(features.ids) * features.width), len(layers))) as threads:
        try:
            return list(threads.map(lambda layer: fit_layer(layer, advance_layer), layers))
        finally:
            is_cancelled = True


def fit_ridge_targets(tasks: Sequence[TrainingTask], report_progress: ProgressCallback) -> list[FitResult]:
    """The tasks have the same features and training clips."""
    first = tasks[0]
    (features,) = first.features
    held_out_rows, held_out_indices = merge_held_out_rows(tasks)
    rows, train_count = np.concatenate([first.train, held_out_rows]), len(first.train)
    scores = [torch.tensor(task.train_mos, dtype=torch.float32, device=task.device) for task in tasks]

    def fit_layer(layer: int, report_progress: ProgressCallback) -> list[FitResult]:
        x = torch.from_numpy(features.read_means([layer], rows)[:, 0]).to(first.device)
        fits = [
            FitResult(model, model(x[train_count:]).cpu().numpy()[indices], layer, FitDetails(penalty=penalty))
            for (model, penalty), indices in zip(fit_ridge(x[:train_count], scores), held_out_indices, strict=True)
        ]
        report_progress(1)
        return fits

    layers = sorted({layer for task in tasks for layer in task.sweep_layers})
    by_layer = dict(zip(layers, map_layers(first, fit_layer, report_progress, layers), strict=True))
    return [
        task.select_best_fit([by_layer[layer][index] for layer in task.sweep_layers])
        for index, task in enumerate(tasks)
    ]


def fit_ridge_layers(
    task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    return repeat(fit_ridge_targets([task], report_progress)[0], len(seeds))
