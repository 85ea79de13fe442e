"""Kernel ridge regression over all layers' standardized means.

The kernel is exp(-bandwidth * d), where d is the mean squared difference of two clips' values. With several
backbones it is the mean of their kernels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from calmos_cache.backbones.products import compute_gram, multiply_transposed
from calmos_cache.common.errors import format_count
from calmos_cache.common.progress import ProgressCallback
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.head import Head
from calmos_cache.models.hyperparameters import (
    MAX_TUNING_CLIPS,
    select_by_cross_validation,
    select_by_marginal_likelihood,
)
from calmos_cache.models.ridge import standardize_columns
from calmos_cache.training.task import FitDetails, FitResult, TrainingTask, merge_held_out_rows

BANDWIDTHS = (0.0625, 0.125, 0.25, 0.5, 1.0)
PENALTIES = np.logspace(-3, 1, 13)
MAX_EXACT_CLIPS = 12_000  # up to here every training clip is a landmark: 1.2 GB for the kernel in float64
LANDMARK_COUNT = 4096  # for more training clips
_BLOCK_VALUES = 1 << 25


class Landmarks(nn.Module):
    """The training clips that one backbone's kernel compares a clip with, standardized: [landmarks, layers * width]."""

    def __init__(self, center: Tensor, gain: Tensor, points: Tensor) -> None:
        super().__init__()
        self.centre, self.gain, self.points = map(nn.Buffer, (center, gain, points))  # the names are stored keys
        self.norms = nn.Buffer(_compute_squared_norms(points), persistent=False)

    def forward(self, means: Tensor) -> Tensor:
        """[clips, layers * width] -> mean squared differences [clips, landmarks]."""
        x = (means - self.centre).mul_(self.gain)
        return self._compute_distances(_compute_squared_norms(x), multiply_transposed(self.points, x).T)

    def compute_pairwise_distances(self) -> Tensor:
        return self._compute_distances(self.norms, compute_gram(self.points))

    def _compute_distances(self, norms: Tensor, products: Tensor) -> Tensor:
        sums = self.norms + norms[:, None]
        return sums.sub_(products, alpha=2).clamp_min_(0).div_(self.points.shape[1])


class KernelRidge(Head):
    def __init__(self, landmarks: Sequence[Landmarks], bandwidth: Tensor, coefficients: Tensor, offset: Tensor) -> None:
        """`coefficients` are float64, since they are large and cancel."""
        super().__init__()
        self.landmarks = nn.ModuleList(landmarks)
        self.bandwidth, self.coefficients, self.offset = map(nn.Buffer, (bandwidth, coefficients, offset))

    @classmethod
    def from_tensors(cls, config: ModelConfig, tensors: dict[str, Tensor]) -> Self:
        landmarks = [
            Landmarks(*(tensors[f"landmarks.{index}.{name}"] for name in ("centre", "gain", "points")))
            for index in range(len(config.backbones))
        ]
        return cls(landmarks, tensors["bandwidth"], tensors["coefficients"], tensors["offset"])

    @classmethod
    def describe_limits(cls, config: ModelConfig) -> list[str]:
        return [
            "**This model contains training data.** Its weights include the mean features of every layer for "
            f"{format_count(config.details.landmark_count or 0, 'training clip')}. Anyone can recover them, and they "
            "can identify speakers. Share it only where the corpus may be shared."
        ]

    def forward(self, *means: Tensor) -> Tensor:
        """Each backbone's [layers, clips, width] -> [1, clips]."""
        pairs = zip(self.landmarks, means, strict=True)
        return self.score_distances(torch.stack([module(x.transpose(0, 1).flatten(1)) for module, x in pairs]))[None]

    def score_distances(self, distances: Tensor) -> Tensor:
        return _compute_kernel(distances, self.bandwidth) @ self.coefficients + self.offset


def _compute_squared_norms(rows: Tensor) -> Tensor:
    return torch.cat([block.square().sum(1) for block in rows.split(64)])


def _compute_kernel(distances: Tensor, bandwidth: Tensor | float) -> Tensor:
    """[backbones, clips, landmarks] -> float64 [clips, landmarks]."""
    return distances.mul(-bandwidth).exp_().mean(0).double()


def fit_kernel_ridge(
    task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    return repeat(fit_kernel_targets([task], report_progress)[0], len(seeds))


def fit_kernel_targets(tasks: Sequence[TrainingTask], report_progress: ProgressCallback) -> list[FitResult]:
    """The tasks have the same features and training clips. A task with a prior is fitted alone."""

    def read_means(rows: np.ndarray) -> Iterator[Tensor]:
        return (torch.from_numpy(f.read_means(rows=rows)).flatten(1).to(first.device) for f in first.features)

    def iterate_distances(rows: np.ndarray) -> Iterator[Tensor]:
        """Yield [backbones, clips, landmarks] for each block of clips."""
        block_size = max(1, _BLOCK_VALUES // max(module.points.shape[1] for module in landmarks))
        for start in range(0, len(rows), block_size):
            block = rows[start : start + block_size]
            yield torch.stack([module(x) for module, x in zip(landmarks, read_means(block), strict=True)])
            report_progress(len(block) / clip_count)

    first, (held_out_rows, held_out_indices) = tasks[0], merge_held_out_rows(tasks)
    clip_count = len(first.train) + len(held_out_rows)
    order = np.random.default_rng(0).permutation(len(first.train))  # so that any prefix is an unbiased sample
    is_exact = len(order) <= max(MAX_EXACT_CLIPS // len(first.features), LANDMARK_COUNT)
    landmark_count = len(order) if is_exact else LANDMARK_COUNT
    if not is_exact:
        remainder = order[landmark_count:]  # only summed over, so read in storage order
        order[landmark_count:] = remainder[first.features[0].argsort_by_location(first.train[remainder])]
    train = first.train[order]
    landmarks = [Landmarks(*standardize_columns(points), points) for points in read_means(train[:landmark_count])]

    distances = torch.stack([module.compute_pairwise_distances() for module in landmarks])
    report_progress(landmark_count / clip_count)
    problems = _select_problems(tasks, order, distances[:, :MAX_TUNING_CLIPS, :MAX_TUNING_CLIPS])
    if is_exact:
        solutions = _solve_exact(distances, problems)
    else:
        solutions = _solve_low_rank(distances, iterate_distances(train[landmark_count:]), problems)
    del distances

    models = [
        KernelRidge(landmarks, torch.tensor(problem.bandwidth), coefficients, problem.offset)
        for problem, coefficients in zip(problems, solutions, strict=True)
    ]
    blocks = iterate_distances(held_out_rows)
    by_block = [torch.stack([model.score_distances(block) for model in models]).cpu().numpy() for block in blocks]
    outputs = np.hstack([np.empty((len(models), 0)), *by_block])
    details = [
        FitDetails(bandwidth=p.bandwidth, penalty=p.penalty, landmark_count=landmark_count, prior_gain=p.prior_gain)
        for p in problems
    ]
    return [
        FitResult(model, outputs[index, held_out_indices[index]], details=details[index])
        for index, model in enumerate(models)
    ]


@dataclass(frozen=True)
class _Problem:
    """One target's regression. `y` is its scores minus `offset` and the prior's term."""

    y: Tensor
    offset: Tensor
    bandwidth: float
    penalty: float
    prior_gain: float | None = None


def _select_problems(tasks: Sequence[TrainingTask], order: np.ndarray, distances: Tensor) -> list[_Problem]:
    """`order` permutes the training clips, and `distances` are among the first of them."""
    kernels, sample = [_compute_kernel(distances, bandwidth) for bandwidth in BANDWIDTHS], slice(distances.shape[1])
    scores = [torch.from_numpy(task.train_mos[order]).to(task.device) for task in tasks]
    if tasks[0].prior_outputs is None:
        selections = select_by_cross_validation(kernels, [y[sample] - y.mean() for y in scores], PENALTIES)
        return [
            _Problem(y - y.mean(), y.mean(), BANDWIDTHS[selected.kernel_index], selected.penalty)
            for y, selected in zip(scores, selections, strict=True)
        ]
    (y,) = scores
    prior_outputs = torch.from_numpy(tasks[0].prior_outputs[order]).to(y)
    selected = select_by_marginal_likelihood(kernels, y[sample], prior_outputs[sample])
    offset, residuals = y.new_tensor(selected.offset), y - prior_outputs * (selected.prior_gain or 0)
    bandwidth = BANDWIDTHS[selected.kernel_index]
    return [_Problem(residuals - offset, offset, bandwidth, selected.penalty, selected.prior_gain)]


def _solve_exact(distances: Tensor, problems: Sequence[_Problem]) -> list[Tensor]:
    """Return each problem's coefficients. Those with the same bandwidth and penalty share a Cholesky factor."""
    solutions = {}
    for bandwidth, penalty in {(problem.bandwidth, problem.penalty) for problem in problems}:
        kernel = _compute_kernel(distances, bandwidth)
        kernel.diagonal().add_(penalty)
        factor = torch.linalg.cholesky(kernel)
        del kernel
        for index, problem in enumerate(problems):
            if (problem.bandwidth, problem.penalty) == (bandwidth, penalty):
                # cholesky_solve would copy the factor.
                rotated = torch.linalg.solve_triangular(factor, problem.y[:, None], upper=False)
                solutions[index] = torch.linalg.solve_triangular(factor.T, rotated, upper=True)[:, 0]
        del factor
    return [solutions[index] for index in range(len(problems))]


def _solve_low_rank(distances: Tensor, other_blocks: Iterator[Tensor], problems: Sequence[_Problem]) -> list[Tensor]:
    """Nyström's method: fit all clips with functions of the landmarks alone. Return each problem's coefficients.

    `distances` are among the landmarks, and `other_blocks` has those of the remaining clips.
    """
    grams: dict[float, Tensor | int] = dict.fromkeys((problem.bandwidth for problem in problems), 0)
    products, start = [problem.y.new_zeros(distances.shape[1]) for problem in problems], 0
    for block in chain([distances], other_blocks):
        for bandwidth in grams:
            kernel = _compute_kernel(block, bandwidth)
            grams[bandwidth] += compute_gram(kernel.T)
            for problem, product in zip(problems, products, strict=True):
                if problem.bandwidth == bandwidth:
                    product.add_(problem.y[start : start + len(kernel)] @ kernel)
        start += block.shape[1]
    solutions = []
    for problem, product in zip(problems, products, strict=True):
        normal = _compute_kernel(distances, problem.bandwidth).mul_(problem.penalty).add_(grams[problem.bandwidth])
        normal.diagonal().mul_(1 + 1e-10)  # two landmarks may be the same clip
        solutions.append(torch.linalg.solve(normal, product))
    return solutions
