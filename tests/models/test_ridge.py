import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge as LinearRidge

import jaxkern as jk
from tests.oracles import assert_gradient, rbf, ridge_predict, wave

X, y = wave(60)
QUERIES = wave(9, seed=1)[0]
MODEL = jk.Ridge(jk.RBF(0.5), 0.1, fit_intercept=True)


# One tile; several tiles; a float32 factor with refinement; too ill-conditioned for that.
@pytest.mark.parametrize(
    ("n", "alpha"), [(1, 0.1), (60, 0.1), (700, 0.01), (1700, 0.1), (1700, 1e-3)]
)
@pytest.mark.parametrize("intercept", [False, True])
def test_equals_the_normal_equations(n, alpha, intercept):
    X, y = wave(n)
    Y, weight = np.c_[y, 1000 + X[:, 1]], np.random.default_rng(0).uniform(0.5, 2, n)
    weight[5::7] = 0
    fitted = jk.Ridge(jk.RBF(0.5), alpha, intercept).fit(X, Y, weight)
    expected = ridge_predict(X, Y, weight, QUERIES, 0.5, alpha, intercept)
    assert fitted.info.ok
    assert_allclose(fitted.predict(QUERIES), expected, 1e-9)
    assert (fitted.coef[weight == 0] == 0).all()


@pytest.mark.parametrize("intercept", [False, True])
def test_linear_kernel_is_ordinary_ridge(intercept):
    expected = LinearRidge(0.3, fit_intercept=intercept).fit(X + 2, y)
    fitted = jk.Ridge(jk.Linear(), 0.3, intercept).fit(X + 2, y)
    assert_allclose(fitted.predict(QUERIES), expected.predict(QUERIES), 1e-9)
    assert_allclose(fitted.intercept, expected.intercept_, 1e-9)


def test_gradient_through_fit_and_predict(x64):
    weight = np.linspace(0.5, 2, len(X))
    arguments = (MODEL, X, y, weight, QUERIES)
    assert_gradient(lambda a: jnp.sin(a[0].fit(*a[1:4]).predict(a[4])).sum(), arguments)


def test_gradient_of_a_zero_weight(x64):
    weight, nudge = np.r_[0.0, np.ones(59)], np.r_[1e-6, np.zeros(59)]
    slope = jax.grad(lambda w: MODEL.fit(X, y, w).predict(QUERIES).sum())(weight)
    ahead, behind = (
        ridge_predict(X, y, weight + s * nudge, QUERIES, 0.5, 0.1, True) for s in (1, -1)
    )
    assert_allclose(slope[0], (ahead - behind).sum() / 2e-6, 1e-6)


def test_vmap_over_alpha(x64):
    alphas = np.array([0.01, 1.0])
    found = jax.vmap(lambda a: jk.Ridge(jk.RBF(0.5), a).fit(X, y).predict(QUERIES))(alphas)
    for alpha, predictions in zip(alphas, found, strict=True):
        assert_allclose(predictions, ridge_predict(X, y, np.ones(60), QUERIES, 0.5, alpha, False))


def test_alpha_zero_interpolates():
    assert_allclose(jk.Ridge(jk.RBF(3), 0).fit(X, y).predict(X), y, atol=1e-9)


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (jk.Ridge(jk.RBF(), 0), np.vstack([X[:30], X[:30]]), "singular.*Duplicate rows"),
        (jk.Ridge(jk.Sigmoid(2, -1), 0.1), X, r"Sigmoid kernel has eigenvalue -\d"),
        (jk.Ridge(jk.Polynomial(30)), 1e6 * X, "overflow"),
        (jk.Ridge(jk.RBF(0.01), 1e-7), X.astype("f4"), "float32.*use float64"),
    ],
)
def test_failure_raises_directly_and_is_nan_when_traced(model, X, message):
    targets = y.astype(X.dtype)
    with pytest.raises(jk.SolveError, match=message):
        model.fit(X, targets)
    with jax.enable_x64(True):
        fitted = jax.jit(lambda model: model.fit(X, targets))(model)
        assert not fitted.info.ok
        assert np.isnan(fitted.coef).all()
        assert np.isnan(jax.jit(jk.loo_loss)(model, X, targets))
    with pytest.raises(jk.SolveError, match="failed under tracing"):
        fitted.predict(X)


def test_precision_follows_the_input():
    single = MODEL.fit(X.astype("f4"), y.astype("f4")).predict(QUERIES.astype("f4"))
    double = MODEL.fit(X, y).predict(QUERIES)
    assert isinstance(single, jax.Array) and single.dtype == np.float32
    assert isinstance(double, np.ndarray) and double.dtype == np.float64
    assert_allclose(single, double, atol=1e-4)
    assert not jax.config.jax_enable_x64


def test_jit_of_grad_with_the_flag_off():
    slope = jax.jit(jax.grad(jk.loo_loss))(MODEL, X, y)
    with jax.enable_x64(True):
        assert_allclose(slope.alpha, jax.grad(jk.loo_loss)(MODEL, X, y).alpha, 1e-3)


@pytest.mark.parametrize(
    "hold",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        lambda a: pd.DataFrame(a, dtype="Float64"),
    ],
)
def test_data_as_users_hold_it(hold):
    found = MODEL.fit(hold(X), pd.Series(y)).predict(hold(QUERIES))
    assert_allclose(found, MODEL.fit(X, y).predict(QUERIES), 1e-12)


def test_fit_does_not_alias_its_input():
    scratch = X.copy()
    fitted = MODEL.fit(scratch, y)
    scratch[:] = 0
    assert_array_equal(fitted.predict(QUERIES), MODEL.fit(X, y).predict(QUERIES))


def test_many_queries_pickles_and_threads():
    fitted, queries = MODEL.fit(X, y), wave(20_001, seed=2)[0]
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(pickle.loads(pickle.dumps(fitted)).predict, queries).result()
    assert_allclose(found, ridge_predict(X, y, np.ones(60), queries, 0.5, 0.1, True), 1e-9, 1e-12)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jk.Ridge(jk.RBF(), -1), "alpha must not be negative"),
        (lambda: jk.Ridge(jk.RBF(), np.nan), "alpha must be finite"),
        (lambda: jk.Ridge(jk.RBF(), [1, 2]).fit(X, y), "alpha must be one number"),
        (lambda: MODEL.fit(X * np.nan, y), "X contains NaN"),
        (lambda: MODEL.fit(X, y + np.inf), "y contains NaN or infinity"),
        (lambda: MODEL.fit(X, y, -np.ones(60)), "sample_weight contains a negative"),
        (lambda: MODEL.fit(X, y, np.zeros(60)), "sample_weight is zero"),
        (lambda: MODEL.fit(X[:0], y[:0]), "X has no rows"),
        (lambda: MODEL.fit(X, y[1:]), "y has 59 rows"),
        (lambda: MODEL.fit(X, y).predict(X[:, :2]), "X has 2 features"),
    ],
)
def test_errors_name_the_argument(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_dense_solve_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match=r"2,000,000 rows needs \d+.*solver=CG"):
        jk.Ridge(jk.RBF(), solver=jk.Cholesky()).fit(np.zeros(2_000_000), np.zeros(2_000_000))


def test_import_is_light():
    code = """
import sys, jax, jaxkern
assert not {"sklearn", "matplotlib", "optax"} & set(sys.modules)
assert not jax.config.jax_enable_x64 and not jax.live_arrays()"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("alpha", [1, 1e-9])
def test_many_targets_are_corrected_when_a_probe_says_so(alpha):
    X, y = wave(100)[0], wave(100, 70)[0] * np.logspace(-9, 9, 70)
    fitted = jk.Ridge(jk.RBF(0.3), alpha).fit(X, y)
    residual = (rbf(X, X, 0.3) + alpha * np.eye(100)) @ fitted.coef - y
    assert (np.abs(residual).max(0) < 1e-13 * np.abs(fitted.coef).max(0)).all()
    assert (fitted.info.residual < 1e-11) == (alpha == 1)


def test_wide_data():
    (X, y), Z = wave(100, 400), wave(5, 400, seed=1)[0]
    weight = np.linspace(0, 2, 100)
    found = jk.Ridge(jk.RBF(0.002), 0.1, True).fit(X, y, weight).predict(Z)
    assert_allclose(found, ridge_predict(X, y, weight, Z, 0.002, 0.1, True))
