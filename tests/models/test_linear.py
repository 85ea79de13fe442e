from dataclasses import replace
from itertools import product

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, WhiteKernel
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.preprocessing import StandardScaler

from calmos_cache.models import head, hyperparameters, kernel, linear
from calmos_cache.models.methods import METHODS
from tests.models.test_closed_form import standardize_means

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def fit_method(name, task):
    return next(METHODS[name].fit(task, [0], lambda amount: None))


def limit_training_clips(task, clip_count):
    return replace(task, train=task.train[:clip_count], train_mos=task.train_mos[:clip_count])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("clip_count", "sample_size", "memory_budget"),
    [(2, 90, 1e9), (25, 90, 1e9), (90, 90, 0), (90, 20, 1e9), (90, 70, 0)],
)
def test_linear_matches_scikit_learn(task, monkeypatch, clip_count, sample_size, memory_budget, device):
    monkeypatch.setattr(linear, "MAX_TUNING_CLIPS", sample_size)
    monkeypatch.setattr(linear, "get_memory_budget", lambda device: memory_budget)
    monkeypatch.setattr(head, "_BLOCK_VALUES", 64 * 40)
    task = limit_training_clips(task, clip_count)
    result, x = fit_method("linear", replace(task, device=device)), standardize_means(task.features[0], task.train)
    reference = Ridge(result.details.penalty).fit(x[task.train], task.train_mos)
    np.testing.assert_allclose(result.outputs, reference.predict(x[task.held_out_rows]), atol=1e-3)


@pytest.mark.parametrize("system_count", [0, 3, 11])
def test_penalty_minimizes_error_of_left_out_systems_or_clips(task, monkeypatch, system_count):
    monkeypatch.setattr(linear, "PENALTIES", np.logspace(-2, 1, 7))
    task, (features,) = limit_training_clips(task, 30), task.features
    systems = np.arange(150) % 15 % max(system_count, 1)  # of unequal sizes
    features.clips = features.clips.with_columns(system=pl.Series(systems).cast(str) if system_count else None)
    groups = systems[:30] if system_count >= linear.MIN_LEFT_OUT_SYSTEMS else np.arange(30)
    x, y = standardize_means(features, task.train)[:30], task.train_mos

    def compute_error(penalty):
        return np.square(cross_val_predict(Ridge(penalty), x, y, groups=groups, cv=LeaveOneGroupOut()) - y).sum()

    assert fit_method("linear", task).details.penalty == pytest.approx(min(linear.PENALTIES * 64, key=compute_error))


def test_group_errors_select_a_larger_penalty_when_clips_of_a_group_are_near_copies():
    random, groups = np.random.default_rng(0), np.arange(60) // 3
    x = random.normal(size=(20, 200))[groups] + 0.01 * random.normal(size=(60, 200))
    kernels, y = [torch.tensor(x @ x.T / 200)], torch.tensor(random.normal(size=20)[groups])
    by_clip, by_group = (
        hyperparameters.select_by_cross_validation(kernels, [y], linear.PENALTIES, labels)[0].penalty
        for labels in (None, groups)
    )
    assert by_group > 100 * by_clip


def add_prior_outputs(task, clip_count):
    """Return the task with a noisy prior on another scale, and that prior's outputs for every clip."""
    mos = task.features[0].clips["mos"].to_numpy()
    outputs = 20 * (mos + np.random.default_rng(0).normal(0, 0.7, len(mos))) + 7
    return replace(limit_training_clips(task, clip_count), prior_outputs=outputs[:clip_count]), outputs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["linear", "kernel"])
def test_adaptation_matches_scikit_learn_gaussian_process(task, monkeypatch, method, device):
    noise_variances, prior_variances, bandwidths = [0.01, 0.1, 1, 10], [0.01, 0.3, 10], (0.125, 1.0)
    monkeypatch.setattr(hyperparameters, "NOISE_VARIANCES", np.array(noise_variances))
    monkeypatch.setattr(hyperparameters, "PRIOR_VARIANCES", np.array(prior_variances))
    monkeypatch.setattr(kernel, "BANDWIDTHS", bandwidths)
    task, prior_outputs = add_prior_outputs(task, 25)
    x, y = standardize_means(task.features[0], task.train) / 8, task.train_mos
    p = StandardScaler().fit(prior_outputs[:25, None]).transform(prior_outputs[:, None])
    base_kernels = (
        [RBF((2 * bandwidth) ** -0.5) for bandwidth in bandwidths] if method == "kernel" else [DotProduct(0, "fixed")]
    )

    def fit_reference(base_kernel, noise_variance, prior_variance):
        """Return the log posterior of the variances at the best overall variance, and the predictions."""
        covariance = base_kernel(x) + prior_variance * p @ p.T + 1e6  # the constant approximates a flat prior
        values, vectors = np.linalg.eigh(covariance)
        inputs = vectors * values.clip(0) ** 0.5
        unit_kernel = DotProduct(0, "fixed") + WhiteKernel(noise_variance)
        process = GaussianProcessRegressor(unit_kernel, optimizer=None).fit(inputs[:25], y)
        variance = y @ process.alpha_ / 24
        process = GaussianProcessRegressor(unit_kernel, optimizer=None).fit(inputs[:25], y / variance**0.5)
        likelihood = process.log_marginal_likelihood_value_ - 12 * np.log(variance)
        decades = np.log10([noise_variance, prior_variance]) - np.log10(hyperparameters.MEDIAN_VARIANCE)
        return likelihood + stats.norm.logpdf(decades).sum(), process.predict(
            inputs[task.held_out_rows]
        ) * variance**0.5

    references = [fit_reference(*values) for values in product(base_kernels, noise_variances, prior_variances)]
    _, expected = max(references, key=lambda reference: reference[0])
    result = fit_method(method, replace(task, device=device))
    actual = result.outputs + result.details.prior_gain * prior_outputs[task.held_out_rows]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("method", ["linear", "kernel"])
def test_constant_prior_or_scores_give_finite_outputs(task, method):
    task, _ = add_prior_outputs(task, 25)
    result = fit_method(method, replace(task, prior_outputs=np.full(25, 3.0)))
    assert result.details.prior_gain == 0
    assert np.corrcoef(result.outputs[:30], task.val_ratings.mos)[0, 1] > 0.7
    np.testing.assert_allclose(fit_method(method, replace(task, train_mos=np.full(25, 3.0))).outputs, 3, atol=1e-4)
