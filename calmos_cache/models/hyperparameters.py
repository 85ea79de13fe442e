"""Select the kernel and the penalty of a kernel regression. Kernels are float64 [clips, clips], with a diagonal near 1.

One eigendecomposition of a kernel gives its fit for every penalty.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from calmos_cache.models.ridge import standardize_columns

MAX_TUNING_CLIPS = 2000  # each eigendecomposition is cubic in this
# Of the Gaussian process, relative to the kernel's variance.
NOISE_VARIANCES = np.logspace(-3, 3, 25)
PRIOR_VARIANCES = np.logspace(-4, 4, 17)
# A few clips barely determine them, so each has a log-normal hyperprior: this median, and a deviation of one decade.
MEDIAN_VARIANCE = 0.3


@dataclass(frozen=True)
class Hyperparameters:
    """The kernel regression fits the scores minus `offset + prior_gain * prior_outputs`."""

    kernel_index: int
    penalty: float
    offset: float = 0
    prior_gain: float | None = None


def select_by_cross_validation(
    kernels: Iterable[Tensor], scores: Sequence[Tensor], penalties: np.ndarray, groups: np.ndarray | None = None
) -> list[Hyperparameters]:
    """For each of `scores`, minimize the exact squared error of leaving out each clip.

    With a label per clip in `groups`, each group is left out instead.
    """
    errors = []  # each is [penalties, targets]
    for kernel in kernels:
        vectors, inverses = _decompose_kernel(kernel, penalties)
        # [clips, penalties, targets]
        coefficients = torch.stack([vectors @ (inverses * (y @ vectors)[:, None]) for y in scores], 2)
        if groups is None:
            errors.append((coefficients / (vectors.square() @ inverses)[..., None]).square().sum(0))
        else:
            errors.append(_compute_group_errors(vectors, inverses, coefficients, groups))
    best = (divmod(index, len(penalties)) for index in torch.cat(errors).argmin(0).tolist())
    return [Hyperparameters(kernel_index, float(penalties[column])) for kernel_index, column in best]


def _compute_group_errors(vectors: Tensor, inverses: Tensor, coefficients: Tensor, groups: np.ndarray) -> Tensor:
    """A left-out group's residuals solve its diagonal block of the inverse kernel against its coefficients."""
    _, indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, errors = np.argsort(indices, kind="stable"), inverses.new_zeros(coefficients.shape[1:])
    for size in np.unique(sizes):  # groups of one size are a batch
        rows = torch.from_numpy(order[sizes[indices[order]] == size].reshape(-1, size))
        basis = vectors[rows]
        for column, inverse in enumerate(inverses.T):
            residuals = torch.linalg.solve((basis * inverse) @ basis.mT, coefficients[rows, column])
            errors[column] += residuals.square().sum((0, 1))
    return errors


def select_by_marginal_likelihood(kernels: Iterable[Tensor], y: Tensor, prior_outputs: Tensor) -> Hyperparameters:
    """Fit a Gaussian process with covariance s * (kernel + prior_variance * p p' + penalty * I).

    p is the standardized `prior_outputs`. The mean is a constant with a flat prior, and s has a closed form. The
    result has the posterior means of that constant and of p's coefficient, in the units of `prior_outputs`.
    """
    p = prior_outputs[:, None].to(y, copy=True)
    center, gain = standardize_columns(p)
    columns = torch.cat([torch.ones_like(p), p, y[:, None]], 1)
    variances = torch.from_numpy(PRIOR_VARIANCES).to(y)
    decades = np.log10(NOISE_VARIANCES / MEDIAN_VARIANCE), np.log10(PRIOR_VARIANCES / MEDIAN_VARIANCE)
    hyperprior_loss = torch.from_numpy(np.add.outer(*map(np.square, decades))).to(y)
    losses, solutions = [], []  # a loss is -2 times the log posterior, up to a constant
    for kernel in kernels:
        vectors, inverses = _decompose_kernel(kernel, NOISE_VARIANCES)
        rotated = vectors.T @ columns
        products = torch.einsum("ni,nj,np->pij", rotated, rotated, inverses)[:, None]  # [penalties, 1, 3, 3]
        precisions = products[..., :2, :2].repeat(1, len(variances), 1, 1)
        precisions[..., 1, 1] += 1 / variances
        solution = torch.linalg.solve(precisions, products[..., :2, 2:])[..., 0]  # [penalties, variances, 2]
        squared_error = products[..., 2, 2] - (solution * products[..., 2, :2]).sum(-1)
        log_determinant = precisions.logdet() + variances.log() - inverses.log().sum(0)[:, None]
        losses.append((len(y) - 1) * squared_error.clamp_min(1e-30).log() + log_determinant + hyperprior_loss)
        solutions.append(solution)
    all_losses = torch.stack(losses)
    kernel_index, row, column = map(int, np.unravel_index(int(all_losses.argmin()), all_losses.shape))
    constant, coefficient = solutions[kernel_index][row, column]
    prior_gain = coefficient * gain
    offset = constant - prior_gain * center
    return Hyperparameters(kernel_index, float(NOISE_VARIANCES[row]), float(offset), float(prior_gain))


def _decompose_kernel(kernel: Tensor, penalties: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the eigenvectors, and the eigenvalues [clips, penalties] of the inverse of kernel + penalty * I."""
    values, vectors = torch.linalg.eigh(kernel)
    return vectors, 1 / (values.clamp_min(0)[:, None] + torch.from_numpy(penalties).to(kernel))
