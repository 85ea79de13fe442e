"""Ridge regression on all layers' standardized, concatenated means.

A random sample of the clips selects the penalty. If it has every clip, its kernel gives the weights directly.
Otherwise it preconditions conjugate gradients over all clips, which need no matrix of clips or values squared.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Self

import numpy as np
import polars as pl
import scipy  # its submodules load on first use, and scoring needs none
import torch
from torch import Tensor, nn

from calmos_cache.backbones.products import compute_gram
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import ProgressCallback
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.head import Head, iterate_means
from calmos_cache.models.hyperparameters import (
    MAX_TUNING_CLIPS,
    Hyperparameters,
    select_by_cross_validation,
    select_by_marginal_likelihood,
)
from calmos_cache.models.ridge import PENALTIES, compute_standardizing_gain
from calmos_cache.store.features import Features
from calmos_cache.training.batches import get_memory_budget
from calmos_cache.training.task import FitDetails, FitResult, TrainingTask, merge_held_out_rows

MIN_LEFT_OUT_SYSTEMS = 10  # with fewer, leaving one out measures extrapolation
_INTERCEPT_VARIANCE = 1e6  # added to a kernel, it leaves the intercept unpenalized
_UNSAMPLED_VARIANCE = 0.1  # the preconditioner's estimate for directions that the sample does not span
_TOLERANCE, _MAX_ITERATIONS = 1e-6, 2000


class AllLayerLinear(Head):
    is_affine = True

    def __init__(self, center: Tensor, weight: Tensor, offset: Tensor) -> None:
        """`center` and `weight` are [layers, width], and `offset` is a scalar."""
        super().__init__()
        self.center, self.weight, self.offset = map(nn.Buffer, (center, weight, offset))

    @classmethod
    def from_tensors(cls, config: ModelConfig, tensors: dict[str, Tensor]) -> Self:
        return cls(tensors["center"], tensors["weight"], tensors["offset"])

    def forward(self, means: Tensor) -> Tensor:
        """[layers, clips, width] -> [1, clips]."""
        return ((means - self.center[:, None]) * self.weight[:, None]).sum((0, 2))[None] + self.offset


class _DesignMatrix:
    """The standardized means of `rows`, in blocks of [clips, values]. Each pass reads them, if they exceed memory."""

    def __init__(self, features: Features, rows: np.ndarray, device: str) -> None:
        self._features, self._rows, self._device = features, rows, device
        is_resident = 4 * len(rows) * features.layers * features.width <= get_memory_budget(torch.device(device))
        blocks = list(self._read_blocks(rows)) if is_resident else []
        total = sum(block.sum(0, dtype=torch.float64) for block in blocks or self._read_blocks(rows))
        self.center = torch.as_tensor(total / len(rows)).float()
        squares = sum((block - self.center).square_().sum(0).double() for block in blocks or self._read_blocks(rows))
        self.gain = compute_standardizing_gain(self.center, torch.as_tensor(squares / len(rows)).sqrt().float())
        self._resident_blocks = list(map(self._standardize_block, blocks))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._resident_blocks or map(self._standardize_block, self._read_blocks(self._rows)))

    def read_rows(self, indices: np.ndarray) -> Tensor:
        return torch.cat(list(map(self._standardize_block, self._read_blocks(self._rows[indices]))))

    def _read_blocks(self, rows: np.ndarray) -> Iterator[Tensor]:
        return (block.flatten(1).to(self._device) for block in iterate_means(self._features, rows))

    def _standardize_block(self, block: Tensor) -> Tensor:
        return block.sub_(self.center).mul_(self.gain)


def fit_all_layer_linear(
    task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    return repeat(fit_linear_targets([task], report_progress)[0], len(seeds))


def fit_linear_targets(tasks: Sequence[TrainingTask], report_progress: ProgressCallback) -> list[FitResult]:
    """The tasks have the same features and training clips. A task with a prior is fitted alone."""
    first = tasks[0]
    (features,) = first.features
    order = features.argsort_by_location(first.train)
    train, scores = first.train[order], [torch.from_numpy(task.train_mos[order]).to(task.device) for task in tasks]
    matrix = _DesignMatrix(features, train, first.device)
    # By position in `first.train`, so that the sample does not depend on the cache's layout.
    indices = np.flatnonzero(np.random.default_rng(0).permutation(len(train))[order] < MAX_TUNING_CLIPS)
    sample = matrix.read_rows(indices)
    value_count = sample.shape[1]
    kernel = compute_gram(sample).double() / value_count
    report_progress(0.4)

    if first.prior_outputs is None:
        groups, sampled = _label_groups(features.clips[train[indices]]), [y[indices] for y in scores]
        selections = select_by_cross_validation([kernel + _INTERCEPT_VARIANCE], sampled, PENALTIES, groups)
    else:
        (y,) = scores
        prior_outputs = torch.from_numpy(first.prior_outputs[order]).to(y)
        selections = [select_by_marginal_likelihood([kernel], y[indices], prior_outputs[indices])]
        scores = [y - prior_outputs * (selections[0].prior_gain or 0)]
    report_progress(0.3)

    factor_kernel = cache(partial(_factor_kernel, kernel))

    def fit_model(y: Tensor, selected: Hyperparameters) -> AllLayerLinear:
        offset, shape = y.mean(), (features.layers, features.width)
        if len(sample) == len(train):
            weight = _solve_dual(sample, factor_kernel(selected.penalty), y - offset)
        else:
            factor = factor_kernel(selected.penalty * len(sample) / len(y) + _UNSAMPLED_VARIANCE)
            weight = _solve_primal(matrix, sample, factor, y - offset, selected.penalty)
        return AllLayerLinear(matrix.center.view(shape), (matrix.gain * weight).view(shape), offset.float()).cpu()

    models = list(map(fit_model, scores, selections))
    held_out_rows, held_out_indices = merge_held_out_rows(tasks)
    blocks = (means.transpose(0, 1) for means in iterate_means(features, held_out_rows))
    by_block = [torch.cat([model(means) for model in models]).numpy() for means in blocks]
    outputs = np.hstack([np.empty((len(models), 0)), *by_block])
    report_progress(0.3)
    details = [FitDetails(penalty=entry.penalty * value_count, prior_gain=entry.prior_gain) for entry in selections]
    return [
        FitResult(model, outputs[index, held_out_indices[index]], details=details[index])
        for index, model in enumerate(models)
    ]


def _label_groups(clips: pl.DataFrame) -> np.ndarray:
    """Clips of one system predict each other, so leaving out single clips would select too small a penalty."""
    systems = clips["system"]
    has_enough_systems = systems.drop_nulls().n_unique() >= MIN_LEFT_OUT_SYSTEMS
    return np.array((systems.fill_null(clips["digest"]) if has_enough_systems else clips["digest"]).to_list())


def _factor_kernel(kernel: Tensor, penalty: float) -> Tensor:
    return torch.linalg.cholesky(kernel + penalty * torch.eye(len(kernel)).to(kernel))


def _solve_dual(x: Tensor, factor: Tensor, y: Tensor) -> Tensor:
    """Return the ridge weights of x [clips, values], from the Cholesky `factor` of its penalized kernel."""
    return torch.cholesky_solve(y.double()[:, None], factor)[:, 0].float() @ x / x.shape[1]


def _solve_primal(matrix: _DesignMatrix, sample: Tensor, factor: Tensor, y: Tensor, penalty: float) -> Tensor:
    """Solve (X'X + penalty * values * I) w = X'y. Each iteration is one pass over `matrix`.

    `factor` is the Cholesky factor of the penalized kernel of `sample`.
    """
    value_count = sample.shape[1]

    def multiply_normal(vector: np.ndarray) -> np.ndarray:
        weight = torch.from_numpy(vector).to(sample)
        product = torch.as_tensor(sum((block @ weight @ block).double() for block in matrix))
        return product.cpu().numpy() + penalty * value_count * vector

    def apply_preconditioner(vector: np.ndarray) -> np.ndarray:
        """The inverse of the sample's normal matrix, up to a factor, by Woodbury's identity."""
        return vector - _solve_dual(sample, factor, sample @ torch.from_numpy(vector).to(sample)).cpu().numpy()

    target, start = y.new_zeros(value_count), 0
    for block in matrix:
        target += y[start : start + len(block)].float() @ block
        start += len(block)
    normal, preconditioner = (
        scipy.sparse.linalg.LinearOperator((value_count, value_count), function, dtype=np.float64)
        for function in (multiply_normal, apply_preconditioner)
    )
    weight, status = scipy.sparse.linalg.cg(
        normal, target.cpu().numpy(), rtol=_TOLERANCE, maxiter=_MAX_ITERATIONS, M=preconditioner
    )
    if status:
        raise CalmosError(f"--method linear did not converge in {_MAX_ITERATIONS} iterations. Pass --method kernel.")
    return torch.from_numpy(weight).to(sample)
