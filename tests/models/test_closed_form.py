from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from calmos_cache import open_cache
from calmos_cache.backbones import products
from calmos_cache.models import kernel, linear, ridge
from tests.support import write_synthetic_features


@pytest.mark.parametrize(("clip_count", "width"), [(200, 20), (30, 100), (64, 64), (5000, 8)])
def test_ridge_matches_scikit_learn(clip_count, width):
    random = np.random.default_rng(clip_count)
    x = (
        random.normal(size=(clip_count + 20, width)) @ random.normal(size=(width, width)) * random.uniform(1, 50, width)
        + 90
    )
    x[:, 0] = 0.1  # a constant column
    y = StandardScaler().fit_transform(x) @ random.normal(size=width) / width**0.5 + random.normal(3, 0.7, len(x))
    reference = make_pipeline(StandardScaler(), RidgeCV(ridge.PENALTIES * width)).fit(x[:clip_count], y[:clip_count])
    train_x, train_y = torch.tensor(x[:clip_count]).float(), torch.tensor(y[:clip_count]).float()
    ((model, penalty),) = ridge.fit_ridge(train_x, [train_y])
    assert penalty == pytest.approx(reference[1].alpha_)
    np.testing.assert_allclose(
        model(torch.tensor(x[clip_count:]).float()), reference.predict(x[clip_count:]), atol=2e-3
    )


def test_blockwise_gram_matches_full_product():
    x = torch.randn(11, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(products.compute_gram(x, step=4), x @ x.T)


def fit_kernel(task):
    return next(kernel.fit_kernel_ridge(task, [0], lambda amount: None))


def standardize_means(features, rows):
    x = features.mean.reshape(len(features.ids), -1).astype(np.float64)
    return StandardScaler().fit(x[rows]).transform(x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("backbone_count", [1, 2])
def test_kernel_ridge_matches_scikit_learn(task, cache_directory, backbone_count, device):
    write_synthetic_features(cache_directory, "second", width=5, seed=1)
    task = replace(task, features=[*task.features, open_cache().features("corpus", "second")][:backbone_count])
    result, offset = fit_kernel(replace(task, device=device)), task.train_mos.mean()
    inputs = [standardize_means(features, task.train) for features in task.features]
    gram = np.mean([rbf_kernel(x, x[task.train], gamma=result.details.bandwidth / x.shape[1]) for x in inputs], 0)
    reference = KernelRidge(result.details.penalty, kernel="precomputed").fit(gram[task.train], task.train_mos - offset)
    np.testing.assert_allclose(result.outputs, reference.predict(gram[task.held_out_rows]) + offset, atol=1e-3)


def test_kernel_hyperparameters_minimize_leave_one_out_error(task, monkeypatch):
    monkeypatch.setattr(kernel, "BANDWIDTHS", (0.1, 1.0))
    monkeypatch.setattr(kernel, "PENALTIES", np.array([0.001, 0.1, 3]))
    task = replace(task, train=task.train[:30], train_mos=task.train_mos[:30])
    x, y = standardize_means(task.features[0], task.train)[:30], task.train_mos - task.train_mos.mean()

    def compute_error(settings):
        model = KernelRidge(settings[1], kernel="rbf", gamma=settings[0] / x.shape[1])
        return np.square(cross_val_predict(model, x, y, cv=LeaveOneOut()) - y).sum()

    details = fit_kernel(task).details
    expected = min(((b, p) for b in kernel.BANDWIDTHS for p in kernel.PENALTIES), key=compute_error)
    assert (details.bandwidth, details.penalty) == expected


def test_low_rank_solution_matches_scikit_learn_nystroem(task, monkeypatch):
    for name, value in {"MAX_EXACT_CLIPS": 50, "LANDMARK_COUNT": 40, "_BLOCK_VALUES": 1000}.items():
        monkeypatch.setattr(kernel, name, value)
    result, offset = fit_kernel(task), task.train_mos.mean()
    landmarks = task.train[np.random.default_rng(0).permutation(90)[:40]]
    x = standardize_means(task.features[0], landmarks)
    x = Nystroem(gamma=result.details.bandwidth / x.shape[1], n_components=40).fit(x[landmarks]).transform(x)
    reference = Ridge(result.details.penalty, fit_intercept=False).fit(x[task.train], task.train_mos - offset)
    np.testing.assert_allclose(result.outputs, reference.predict(x[task.held_out_rows]) + offset, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("fit_targets", [ridge.fit_ridge_targets, kernel.fit_kernel_targets, linear.fit_linear_targets])
def test_targets_fitted_together_equal_separate_fits(task, monkeypatch, fit_targets, is_large, device):
    if is_large:  # blockwise ridge, Nyström's method and conjugate gradients
        monkeypatch.setattr(ridge, "_BLOCK_ROWS", 32)
        monkeypatch.setattr(linear, "MAX_TUNING_CLIPS", 50)
        for name, value in {"MAX_EXACT_CLIPS": 50, "LANDMARK_COUNT": 40, "_BLOCK_VALUES": 1000}.items():
            monkeypatch.setattr(kernel, name, value)
    task = replace(task, device=device)
    noise = replace(task, train_mos=np.random.default_rng(0).uniform(1, 5, len(task.train)), test=task.test[::-2])
    tasks = [noise, task, replace(task, train_mos=6 - task.train_mos, fixed_settings={"layer": 1})]
    together = fit_targets(tasks, lambda amount: None)
    assert together[0].details.penalty != together[1].details.penalty
    for target_task, actual in zip(tasks, together, strict=True):
        (expected,) = fit_targets([target_task], lambda amount: None)
        assert (actual.layer, actual.details) == (expected.layer, expected.details)
        torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
        np.testing.assert_allclose(actual.outputs, expected.outputs, atol=1e-5)
