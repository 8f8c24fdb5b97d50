"""Duals too large to be one block, which take rounds on a float32 view."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm

import jaxkern as jk
from tests.oracles import all_duals, assert_gradient, blobs, rbf, violation, wave

X, LABELS = blobs(600)
Y, QUERIES = wave(600)[1], blobs(7, seed=1)[0]


@pytest.mark.parametrize("seed", range(6))
def test_optimal_on_random_problems(seed):
    C, gamma, epsilon, tol = 10 ** np.random.default_rng(seed).uniform(
        [-2, -2, -3, -9], [3, 1, 0, -3]
    )
    kernel, K, signs = jk.RBF(gamma), rbf(X, X, gamma), 2 * LABELS - 1
    for model, y, conditions in [
        (jk.SVMClassifier(kernel, C, tol=tol), signs, (signs, C * (LABELS - 1), C * LABELS)),
        (jk.SVMRegressor(kernel, C, epsilon, tol=tol), Y, (Y, -C, C, epsilon)),
        (jk.OneClass(kernel, epsilon, tol=tol), None, (0, 0, 1)),
    ]:
        fitted = model.fit(X, y)
        a = all_duals(fitted.support, fitted.dual_coef, 600)
        assert violation(K, a, *conditions) <= tol
        assert_allclose(a.sum(), 600 * epsilon * (y is None), atol=1e-9 * C)


def test_endings_and_warm_start():
    with pytest.warns(jk.ConvergenceWarning, match="step limit"):
        assert jk.SVMClassifier(jk.RBF(), max_steps=3).fit(X, LABELS).info.steps == 3
    with pytest.warns(jk.ConvergenceWarning, match="stalled"):
        best = jk.SVMClassifier(jk.RBF(), 10, tol=1e-18).fit(X, LABELS)
    assert best.info.gap < 1e-10
    assert jk.SVMClassifier(jk.RBF(), 10).fit(X, LABELS, warm_start=best).info.steps == 0
    with pytest.raises(jk.SolveError, match="overflow"):
        jk.SVMClassifier(jk.Polynomial(30)).fit(1e6 * X, LABELS)


def test_pairs_of_very_different_sizes():
    labels = np.where(np.arange(600) < 30, 1 + LABELS, 0)
    peer = svm.SVC(gamma=0.5, tol=1e-8, decision_function_shape="ovo").fit(X, labels)
    fitted = jk.SVMClassifier(jk.RBF(0.5), tol=1e-8).fit(X, labels)
    assert_allclose(fitted.decision_function(QUERIES), peer.decision_function(QUERIES), atol=1e-5)


@pytest.mark.parametrize(("gamma", "has_many_free"), [(0.3, False), (10.0, True)])
def test_gradient_with_few_and_with_many_free_variables(gamma, has_many_free, x64):
    model = jk.SVMRegressor(jk.RBF(gamma), 1, 0.01, tol=1e-12)
    assert ((np.abs(model.fit(*wave(1100)).coef) < 1).sum() > 512) == has_many_free
    assert_gradient(_summed_predictions, model, 1e-4, 1e-5)


def _summed_predictions(model):
    return model.fit(*wave(1100)).predict(QUERIES).sum()


def test_labels_that_skip_classes():
    gapped, plain = (jk.SVMClassifier(jk.RBF()).fit(X, step * LABELS) for step in (3, 1))
    assert (gapped.predict(X) == 3 * plain.predict(X)).all()


def test_float32_on_the_host_and_in_a_trace():
    model, rows = jk.SVMRegressor(jk.RBF(0.5)), X.astype("f4")
    expected = svm.SVR(gamma=0.5).fit(X, Y).predict(QUERIES)
    for fit in (model.fit, jax.jit(model.fit)):
        fitted = fit(rows, Y.astype("f4"))
        assert fitted.info.ok and fitted.coef.dtype == np.float32
        assert_allclose(fitted.predict(QUERIES.astype("f4")), expected, atol=5e-3)
