"""Invariances on random problems. All are small enough to share compiled code."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.oracles import all_duals, blobs, rbf, violation

QUERIES = blobs(8, seed=99)[0]
MODELS = {
    "ridge": jk.Ridge(jk.RBF(), 0.1, fit_intercept=True),
    "Nystrom": jk.Ridge(jk.RBF(), 0.1, solver=jk.Nystrom(centers=QUERIES)),
    "process": jk.GaussianProcess(jk.RBF(), 0.1),
    "PCA": jk.PCA(jk.RBF(), 2),
    "classifier": jk.SVMClassifier(jk.RBF(), 3, tol=1e-10),
    "regressor": jk.SVMRegressor(jk.RBF(), 3, tol=1e-10),
    "one class": jk.OneClass(jk.RBF(), 0.3, tol=1e-10),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
quick = settings(derandomize=True, database=None, deadline=None, max_examples=20)
problems = st.tuples(st.integers(6, 16), st.integers(0, 999), st.floats(0.05, 1))


def outputs(model, gamma, X, y, weight=None, shift=0.0):
    model = dataclasses.replace(model, kernel=jk.RBF(gamma))
    if shift and getattr(model, "solver", None):
        model = dataclasses.replace(model, solver=jk.Nystrom(centers=QUERIES + shift))
    fitted = model.fit(X + shift, y, weight)
    found = getattr(fitted, "decision_function", fitted.predict)(QUERIES + shift)
    return abs(found) if isinstance(model, jk.PCA) else found


@every_model
@quick
@given(problems, st.floats(-1e5, 1e5))
def test_row_order_and_a_shift_do_not_matter(model, problem, shift):
    rows, seed, gamma = problem
    (X, y), order = blobs(rows, seed=seed), np.random.default_rng(seed).permutation(rows)
    found = outputs(model, gamma, X[order], y[order], shift=shift)
    assert_allclose(found, outputs(model, gamma, X, y), atol=1e-6)


@every_model
@quick
@given(problems)
def test_integer_weights_equal_repeated_rows(model, problem):
    rows, seed, gamma = problem
    (X, y), counts = blobs(rows, seed=seed), np.random.default_rng(seed).integers(0, 3, rows)
    counts[[y.argmin(), y.argmax(), *np.argsort(X[:, 0])[:2]]] = 1
    repeated = outputs(model, gamma, X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(outputs(model, gamma, X, y, counts), repeated, atol=1e-6)


@quick
@given(problems, st.floats(0.01, 1000))
def test_svm_is_optimal(problem, C):
    rows, seed, gamma = problem
    X, y = blobs(rows, seed=seed)
    fitted = jk.SVMClassifier(jk.RBF(gamma), C, tol=1e-10).fit(X, y)
    a = all_duals(fitted.support, fitted.dual_coef, rows)
    assert abs(a.sum()) < 1e-9 * C
    assert violation(rbf(X, X, gamma), a, 2 * y - 1, C * (y - 1), C * y) < 1e-9


@jax.jit
@jax.value_and_grad
def losses(gamma, X, y):
    return jk.loo_loss(jk.Ridge(jk.RBF(gamma), 0.1), X, y) + jk.marginal_loss(
        jk.GaussianProcess(jk.RBF(gamma), 0.1), X, y
    )


@quick
@given(problems)
def test_gradient_matches_finite_differences(problem):
    _, seed, gamma = problem
    with jax.enable_x64(True):
        (_, slope), (ahead, _), (behind, _) = (
            losses(gamma + step, *blobs(16, seed=seed)) for step in (0, 1e-6, -1e-6)
        )
        assert_allclose(slope, (ahead - behind) / 2e-6, 1e-6, 1e-7)
