import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import LinAlgWarning
from sklearn import kernel_ridge
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import GridSearchCV

import jaxkern as jk
from jaxkern.estimators import KernelRidge, KernelRidgeCV
from tests.oracles import ridge_predict, rmse, wave

X, y = wave(120)
X_TEST, Y_TEST = wave(500, seed=1)


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"kernel": "rbf"},
        {"kernel": "rbf", "gamma": 0.3, "alpha": [0.01, 2]},
        {"kernel": "poly", "degree": 2, "coef0": 3},
        {"kernel": "poly", "degree": 1.5, "alpha": 5},
        {"kernel": "sigmoid", "gamma": 0.01, "alpha": 5},
        {"kernel": "laplacian"},
        {"kernel": lambda x, z, c: c + (x @ z.T).sum(), "kernel_params": {"c": 2}},
    ],
)
def test_equals_scikit_learn(params, hold):
    train, test, Y = hold(np.abs(X[:40])), hold(np.abs(X_TEST[:10])), np.c_[y, y**2][:40]
    ours, theirs = (
        kind(**params).fit(train, Y, sample_weight=np.linspace(0, 2, 40))
        for kind in (KernelRidge, kernel_ridge.KernelRidge)
    )
    assert_allclose(ours.predict(test), theirs.predict(test), 1e-9)
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, 1e-8)


def test_precomputed_with_intercept():
    model = KernelRidge(0.1, kernel="precomputed", fit_intercept=True).fit(jk.RBF(0.5)(X), y)
    expected = ridge_predict(X, y, np.ones(120), X_TEST, 0.5, 0.1, True)
    assert_allclose(model.predict(jk.RBF(0.5)(X_TEST, X)), expected, 1e-9)


@pytest.mark.parametrize(
    ("kernel", "params", "alpha"),
    [("rbf", {"gamma": 2}, 0), ("sigmoid", {"gamma": 2, "coef0": -1}, 0.1)],
)
def test_unsolvable_system_gets_the_minimum_norm_solution(kernel, params, alpha):
    train = np.vstack([X[:20], X[:20]])
    with pytest.warns(LinAlgWarning, match="least-squares"):
        model = KernelRidge(alpha, kernel=kernel, **params).fit(train, y[:40])
    K = pairwise_kernels(train, metric=kernel, **params)
    expected = np.linalg.pinv(K + alpha * np.eye(40), 1e-12) @ y[:40]
    assert_allclose(model.dual_coef_, expected, 1e-7)
    assert_allclose(model.predict(train), K @ expected, 1e-7)


def test_singular_linear_kernel_is_least_squares():
    weight = np.linspace(1, 2, 120)
    with pytest.warns(LinAlgWarning):
        model = KernelRidge(0, fit_intercept=True).fit(X, y + 5, weight)
    root = np.sqrt(weight)
    line = np.linalg.lstsq(root[:, None] * np.c_[X, np.ones(120)], root * (y + 5))[0]
    assert_allclose(model.predict(X_TEST), X_TEST @ line[:3] + line[3], 1e-9)


def test_overflow_is_an_error():
    with pytest.raises(ValueError, match="overflow"):
        KernelRidge(kernel="poly", degree=30).fit(1e6 * X, y)


def test_float32_input_is_solved_in_float64():
    train, targets = X.astype("f4"), y.astype("f4")
    model = KernelRidge(1e-7, kernel="rbf", gamma=0.01).fit(train, targets)
    expected = ridge_predict(train.astype("f8"), targets, np.ones(120), X_TEST, 0.01, 1e-7, False)
    assert_allclose(model.predict(X_TEST), expected, atol=1e-5)


def test_nested_parameters_in_scikit_learns_grid():
    grid = {"kernel__k2__gamma": [0.01, 0.3], "kernel__k2__nu": [0.5, 2.5]}
    search = GridSearchCV(KernelRidge(0.1, kernel=2.0 * jk.Matern()), grid, cv=2).fit(X, y)
    assert len(set(search.cv_results_["mean_test_score"])) == 4
    assert search.best_estimator_.get_params()["kernel__k2__gamma"] == 0.3
    with pytest.raises(ValueError, match="known ones"):
        KernelRidge(kernel=jk.RBF()).set_params(kernel__width=1)


def test_preset_ignores_units():
    units, Y = np.array([1e-4, 1, 1e5]), np.c_[y, X[:, 1] ** 2]
    plain = KernelRidgeCV().fit(X, Y)
    scaled = KernelRidgeCV().fit(X * units + 7 * units, Y * [1e6, 1] + 1e7)
    found = (scaled.predict(X_TEST * units + 7 * units) - 1e7) / [1e6, 1]
    assert_allclose(found, plain.predict(X_TEST), atol=0.02)


def test_preset_finds_the_useful_features():
    frame = pd.DataFrame(X, columns=["a", "noise", "c"])
    model = KernelRidgeCV().fit(frame, y)
    assert model.kernel_.gamma.argmin() == 1
    assert rmse(model.predict(pd.DataFrame(X_TEST, columns=frame.columns)), Y_TEST) < 0.17
    assert 0.95 < model.best_score_ < 1
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["c", "a", "noise"]])
