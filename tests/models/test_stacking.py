import numpy as np
import pytest
from scipy import optimize

from calmos_cache.models.stacking import cross_fit_weights, fit_weights


def make_errors(seed, clip_count=60):
    random = np.random.default_rng(seed)
    return random.normal(size=(clip_count, 1)) + random.normal(size=(clip_count, 4)) * [0.3, 0.5, 0.5, 3]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("prior_clip_count", [0, 100])
def test_weights_match_a_constrained_optimizer(seed, prior_clip_count):
    errors = make_errors(seed)
    mse = np.square(errors).mean(0)
    penalty, prior = prior_clip_count * mse.min(), mse**-6 / (mse**-6).sum()
    expected = optimize.minimize(
        lambda weights: np.square(errors @ weights).sum() + penalty * np.square(weights - prior).sum(),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints=optimize.LinearConstraint(np.ones(4), 1, 1),
        tol=1e-12,
    ).x
    expected[expected < 0.02 * expected.max()] = 0
    np.testing.assert_allclose(fit_weights(errors, prior_clip_count), expected / expected.sum(), atol=1e-5)


def test_weights_do_not_depend_on_the_scale():
    np.testing.assert_allclose(fit_weights(25 * make_errors(0)), fit_weights(1e-6 * make_errors(0)), atol=1e-9)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [(np.empty((0, 2)), [0.5, 0.5]), (np.ones((5, 2)), [0.5, 0.5]), (np.array([[0, 1.0], [0, 2]]), [1, 0])],
)
def test_degenerate_errors(errors, expected):
    np.testing.assert_allclose(fit_weights(errors), expected, atol=1e-9)


def test_cross_fitted_weights_ignore_their_own_unit():
    errors, units = make_errors(0), np.arange(60) % 12
    changed = errors + (units == 3)[:, None] * [5, 0, 0, 0]
    before, after = cross_fit_weights(errors, units), cross_fit_weights(changed, units)
    np.testing.assert_array_equal(before[units == 3], after[units == 3])
    assert (after[units != 3, 0] < before[units != 3, 0]).all()
