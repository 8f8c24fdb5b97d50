"""Ill-conditioned systems whose answers can still be computed, against exact arithmetic."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from sklearn.gaussian_process import kernels

import jaxkern as jk
from jaxkern import estimators
from tests.oracles import assert_gradient, rbf, wave

exactly = np.vectorize(Fraction, [object])


def exact_solution(A, b):
    """Gaussian elimination in rational numbers, for a positive definite matrix."""
    rows = np.column_stack([A, b])
    for at in range(len(rows)):
        rows[at] /= rows[at, at]
        others = np.arange(len(rows)) != at
        rows[others] -= np.outer(rows[others, at], rows[at])
    return rows[:, -1]


def exact_line(X, y, Z, alpha=1, intercept=False):
    X, y, Z = map(exactly, (X, y, Z))
    origin, offset = (intercept * part.sum(0) / len(y) for part in (X, y))
    X, ridge = X - origin, exactly(alpha * np.eye(X.shape[1]))
    return np.float64((Z - origin) @ exact_solution(X.T @ X + ridge, X.T @ (y - offset)) + offset)


def large_columns(size, rows=100):
    """A column in this unit, and a second that differs from it by little."""
    X, y = wave(rows, 5)
    X[:, 1] = size * (1 + 0.3 * X[:, 1])
    X[:, 2] += X[:, 1]
    return X, y


@pytest.mark.parametrize("size", [1e3, 1e6, 1.7e9])
@pytest.mark.parametrize("intercept", [False, True])
def test_linear_ridge_with_large_columns(size, intercept):
    X, y = large_columns(size)
    model = estimators.KernelRidge(fit_intercept=intercept).fit(X[:80], y[:80])
    assert_allclose(model.predict(X), exact_line(X[:80], y[:80], X, 1, intercept), atol=1e-5)
    assert_allclose(model.dual_coef_, (y - model.predict(X))[:80], atol=1e-5)

    core = jk.Ridge(jk.Linear(), 1, intercept)
    expected = exact_line(X[1:], y[1:], X[:1], 1, intercept)
    assert_allclose(jk.loo_predict(core, X, y)[:1], expected, atol=1e-5)
    folds = [(np.delete(np.arange(100), rows), rows) for rows in np.arange(100).reshape(10, -1)]
    expected = exact_line(X[10:], y[10:], X[:10], 1, intercept)
    assert_allclose(jk.cv_predict(core, X, y, folds)[:10], expected, atol=1e-5)


def test_linear_ridge_has_derivatives(x64):
    (X, y), weight = wave(40), np.r_[0, np.linspace(0.5, 2, 39)]

    def function(a):
        fitted = a[0].fit(*a[1:])
        return (fitted.predict(X) ** 2 + fitted.coef**2).sum() + jk.loo_loss(*a[:3])

    assert_gradient(function, (jk.Ridge(jk.Linear(), 0.3, True), X, y, weight))
    curve = jax.grad(lambda alpha: jk.loo_loss(jk.Ridge(jk.Linear(), alpha), X, y))
    assert_gradient(curve, np.float64(0.3))


def test_leave_one_out_of_a_row_that_decides_a_slope():
    X, y = wave(100, 5)
    X[0, 1] = 1e9
    found = jk.loo_predict(jk.Ridge(jk.Linear()), X, y)
    assert_allclose(found[0], exact_line(X[1:], y[1:], X[:1]), 1e-6)


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_more_columns_than_rows_and_an_alpha_for_each_target(hold):
    X, y = wave(12, 600)
    X[:, 1], X[:, 40:] = 1.7e9 + X[:, 1], 0
    K, alphas = exactly(X[:, :40]) @ exactly(X[:, :40]).T, [1e20, 1]
    found = estimators.KernelRidge(alphas).fit(hold(X), np.c_[y, y]).predict(hold(X))
    for column, alpha in zip(found.T, alphas, strict=True):
        expected = K @ exact_solution(K + exactly(alpha * np.eye(12)), exactly(y))
        assert_allclose(column, np.float64(expected), atol=1e-8)


@pytest.mark.parametrize("coef0", [0, 2])
def test_polynomial_ridge_on_raw_features(coef0):
    X, y = wave(24)
    X[:, 1] = 3000 + 500 * X[:, 1]
    K = (exactly(X) @ exactly(X).T / 2 + coef0) ** 3
    expected = K[:, :20] @ exact_solution(K[:20, :20] + exactly(np.eye(20)), exactly(y[:20]))
    model = estimators.KernelRidge(kernel="poly", gamma=0.5, coef0=coef0).fit(X[:20], y[:20])
    assert_allclose(model.predict(X), np.float64(expected), 1e-6)


def test_polynomial_leave_one_out_on_raw_features(x64):
    (X, y), model = wave(30, 2), jk.Ridge(jk.Polynomial(2))
    for coef0 in (1.0, 0.0, -0.01):  # Only the first has features with derivatives.
        function = jax.jit(lambda c: jk.loo_loss(jk.Ridge(jk.Polynomial(2, 1.0, c), 5.0), X, y))
        difference = (function(coef0 + 1e-5) - function(coef0 - 1e-5)) / 2e-5
        assert_allclose(jax.grad(function)(coef0), difference, 1e-5)
    X[:, 1] = 1e6 * (1 + 0.3 * X[:, 1])
    K = (exactly(X) @ exactly(X).T + 1) ** 2
    expected = K[0, 1:] @ exact_solution(K[1:, 1:] + exactly(np.eye(29)), exactly(y[1:]))
    assert_allclose(jk.loo_predict(model, X, y)[0], float(expected), 1e-7)


def test_sums_and_products_of_linear_kernels():
    X, y = large_columns(1e8)
    kernel = 4.0 * jk.Linear().on([0, 1, 2]) + jk.Constant(9)
    features = np.c_[2 * X[:, :3], np.full(100, 3)]
    found = jk.Ridge(kernel).fit(X, y).predict(X)
    assert_allclose(found, exact_line(features, y, features), atol=1e-6)


@pytest.mark.parametrize("intercept", [False, True])
def test_dual_coefficients_give_the_predictions(intercept):
    X = 1000 * wave(100)[0]
    model = estimators.KernelRidge(1e-4, fit_intercept=intercept).fit(X, y := X @ [1, 2, 3])
    assert_allclose(X @ X.T @ model.dual_coef_ + model.intercept_, y, atol=1e-6)


@pytest.mark.parametrize("alpha", [0, 1e-12])
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")  # Rounding decides that.
def test_a_timestamp_twice_beside_a_small_column(alpha):
    X, y = wave(100)
    X = X * [1e-3, 1e9, 1] + [0, 1.7e12, 0]
    found = estimators.KernelRidge(alpha).fit(X[:, [0, 1, 1, 2]], y).predict(X[:, [0, 1, 1, 2]])
    assert_allclose(found, exact_line(X, y, X, 0), atol=1e-6)


def test_least_squares_with_a_large_column():
    X, y = large_columns(1e7)
    with pytest.warns(linalg.LinAlgWarning):
        model = estimators.KernelRidge(0).fit(X, y)
    assert_allclose(model.predict(X), exact_line(X, y, X, 0), atol=1e-6)


def test_uncertain_coefficients_still_predict():
    X, y = large_columns(1e6, 500)
    model = jk.Ridge(jk.Warped(jk.Linear(), jax.numpy.positive) + jk.Constant(), 2.0)
    with_ones = np.c_[X, np.ones(500)]
    assert_allclose(model.fit(X, y).predict(X), exact_line(with_ones, y, with_ones, 2), atol=0.02)
    expected = exact_line(with_ones[1:], y[1:], with_ones[:1], 2)
    assert_allclose(jk.loo_predict(model, X, y)[:1], expected, atol=0.02)


def long_double_loss(X, y, gamma, amplitude, noise):
    X, y = np.longdouble(X), np.longdouble(y)
    K = amplitude * np.exp(-gamma * ((X[:, None] - X) ** 2).sum(2)) + noise * np.eye(len(X))
    loss = 0
    while len(y):
        loss += (y[0] ** 2 / K[0, 0] + np.log(2 * np.pi * K[0, 0])) / 2
        K, y = K[1:, 1:] - np.outer(K[1:, 0] / K[0, 0], K[0, 1:]), y[1:] - K[1:, 0] / K[0, 0] * y[0]
    return float(loss)


needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="No oracle.")


@needs_long_double
@pytest.mark.parametrize("rows", [100, 600])
def test_process_with_almost_no_noise(rows):
    X = np.random.default_rng(0).uniform(size=(rows, 1))
    y, model = 30 * np.sin(6 * X[:, 0]), jk.GaussianProcess(jk.RBF(5.0), 1e-10, 1e3)
    assert_allclose(jk.marginal_loss(model, X, y), long_double_loss(X, y, 5, 1e3, 1e-10), 1e-3)
    assert_allclose(model.fit(X, y).predict(X), y, atol=1e-4)
    assert_allclose(jk.loo_predict(model, X, y), y, atol=1e-3)


@needs_long_double
@pytest.mark.parametrize("is_clustered", [False, True])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_likelihood_at_its_own_optimum(is_clustered):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = rng.uniform(size=(10 + 12 * seed, 1))
        if is_clustered:  # As Bayesian optimisation leaves them.
            X[5:] = 0.3 + 10 ** rng.uniform(-7, -2) * X[5:]
        y = 10 ** rng.uniform(0, 3) * (np.sin(6 * X[:, 0]) + X[:, 0])
        model = estimators.GaussianProcessRegressor(1.0 * kernels.RBF()).fit(X, y)
        amplitude, length = np.exp(model.kernel_.theta)
        expected = -long_double_loss(X, y, 0.5 / length**2, amplitude, 1e-10)
        assert_allclose(model.log_marginal_likelihood_value_, expected, 0.03, 1)
        assert_allclose(model.log_marginal_likelihood(model.kernel_.theta), expected, 0.03, 1)


def test_likelihood_with_no_sound_digit_is_refused():
    X = np.array([[0.0], [2e-8]])
    assert np.linalg.cholesky(rbf(X, X, 1))[1, 1] > 0
    with pytest.raises(jk.SolveError):
        jk.marginal_loss(jk.GaussianProcess(jk.RBF(), 0), X, [0.0, 1.0])


@pytest.mark.parametrize("solver", [jk.CG(), jk.Nystrom(20)])
def test_large_columns_with_the_solvers_for_many_rows(solver):
    X, y = large_columns(1.7e9)
    found = jk.Ridge(jk.Linear(), solver=solver).fit(X, y).predict(X)
    assert_allclose(found, exact_line(X, y, X), atol=1e-5)
