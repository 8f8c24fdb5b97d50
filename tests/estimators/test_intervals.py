"""Conformal intervals cover new rows, and follow the size of the error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.estimators import KernelRidgeCV
from tests.oracles import wave


def fitted(X, y, cv=None, **params):
    return KernelRidgeCV(kernel=jk.RBF(), cv=cv).fit(X, y, **params)


def is_covered(model, X, y, coverage=0.9):
    low, high = np.moveaxis(model.predict_interval(X, coverage), -1, 0)
    return (low <= y) & (y <= high)


def uneven(rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (rows, 3))
    return X, np.sin(2 * X[:, 0]) + np.where(X[:, 0] > 0, 0.5, 0.05) * rng.standard_t(4, rows)


@pytest.mark.parametrize("cv", [None, 4])
def test_covers_the_noisy_half_and_the_quiet_one_alike(cv):
    model, (X, y) = fitted(*uneven(600, 0), cv), uneven(4000, 1)
    for coverage in (0.5, 0.9):
        luck = np.sqrt(coverage * (1 - coverage) / 600)
        assert abs(is_covered(model, X, y, coverage).mean() - coverage) < 3 * luck
    widths = np.diff(model.predict_interval(X))[:, 0]
    assert widths[X[:, 0] > 0].mean() > 4 * widths[X[:, 0] < 0].mean()
    for half in (X[:, 0] > 0, X[:, 0] < 0):
        assert 0.83 < is_covered(model, X[half], y[half]).mean() < 0.96


def test_residuals_are_those_of_leave_one_out():
    X, y = wave(150)
    model = fitted(X, y)
    held_out = jk.loo_predict(jk.Ridge(model.kernel_, model.alpha_, True), X, y)
    assert_allclose(np.sort(model.conformal_.errors[:, 0]), np.sort(abs(y - held_out)), 1e-6)


def test_groups_and_copies_do_not_narrow_the_intervals():
    X, y = wave(100, noise=0.4)
    copies, targets, groups = (np.repeat(part, 5, 0) for part in (X, y, np.arange(100)))
    near = copies + 1e-3 * np.random.default_rng(1).normal(size=copies.shape)
    for model in (fitted(near, targets, groups=groups), fitted(copies, targets)):
        assert 0.83 < is_covered(model, *wave(2000, noise=0.4, seed=1)).mean() < 0.97


def test_each_target_has_its_own_width_in_its_own_units_and_is_saved(tmp_path):
    X, y = wave(150)
    model = fitted(X, np.c_[y, 1e6 * y, 0 * y + 3])
    bounds = model.predict_interval(X[:7])
    assert_allclose(bounds[:, 1], 1e6 * bounds[:, 0], 1e-4)
    assert_allclose(bounds[:, 2], 3)
    jk.save(tmp_path / "model.npz", model)
    assert_allclose(jk.load(tmp_path / "model.npz").predict_interval(X[:7]), bounds)


def test_too_few_rows_promise_nothing():
    X, y = wave(8)
    model = fitted(X, y)
    assert np.isinf(model.predict_interval(X)).all()
    assert np.isfinite(model.predict_interval(X, 0.8)).all()
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.predict_interval(X, 90)
