import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm

import jaxkern as jk
from tests.oracles import all_duals, assert_gradient, blobs, rbf, violation, wave

X, LABELS = blobs(60)
SIGNS = 2.0 * LABELS - 1
QUERIES = blobs(7, seed=1)[0]


def gap_of(fitted, K, signs, bound):
    a = all_duals(fitted.support, fitted.dual_coef, len(signs))
    assert abs(a.sum()) < 1e-9 * np.max(bound)
    return violation(K, a, signs, np.minimum(0, bound * signs), np.maximum(0, bound * signs))


@pytest.mark.parametrize(
    ("n", "C", "gamma", "tol"),
    [(200, 1, 0.5, 1e-3), (200, 10, 0.5, 1e-9), (200, 1e5, 1e-3, 1e-3), (4500, 100, 0.5, 1e-3)],
)
def test_classifier_is_optimal(n, C, gamma, tol):
    X, labels = blobs(n)
    weight, K = np.random.default_rng(0).uniform(0.5, 2, n), rbf(X, X, gamma)
    fitted = jk.SVMClassifier(jk.RBF(gamma), C, tol=tol).fit(X + 1e6, labels, weight)
    assert fitted.info.ok and fitted.info.gap <= tol
    assert (
        gap_of(fitted, rbf(X + 1e6 - 1e6, X + 1e6 - 1e6, gamma), 2 * labels - 1, C * weight) <= tol
    )
    peer = svm.SVC(C=C, gamma=gamma).fit(X, labels, weight)
    a = all_duals(peer.support_, peer.dual_coef_, n)
    assert fitted.dual_objective >= (1 - 1e-6) * (np.abs(a).sum() - a @ K @ a / 2)


@pytest.mark.parametrize("seed", range(8))
def test_regressor_is_optimal_on_random_problems(seed):
    rng = np.random.default_rng(seed)
    X, y = wave(int(rng.integers(130, 256)), seed=seed)
    C, gamma, epsilon = 10 ** rng.uniform([-2, -2, -3], [3, 1, 0])
    fitted = jk.SVMRegressor(jk.RBF(gamma), C, epsilon).fit(X, y + 100)
    a, K = all_duals(fitted.support, fitted.dual_coef, len(y)), rbf(X, X, gamma)
    assert violation(K, a, y, -C, C, epsilon) <= 1e-3 and abs(a.sum()) < 1e-9 * C
    assert_allclose(fitted.dual_objective, y @ a - epsilon * np.abs(a).sum() - a @ K @ a / 2, 1e-4)


class Cauchy(jk.Kernel):
    def pair(self, x, z):
        return 1 / (1 + jnp.sum((x - z) ** 2))


@pytest.mark.parametrize("kernel", [Cauchy(), jk.Matern(0.5) + jk.Linear(), jk.Sigmoid(1, -1)])
def test_any_kernel(kernel):
    assert gap_of(jk.SVMClassifier(kernel, 3).fit(X, SIGNS), kernel(X), SIGNS, 3) <= 1e-3


def test_float32():
    fitted = jk.SVMClassifier(jk.RBF(0.5)).fit(X.astype("f4"), SIGNS)
    assert fitted.coef.dtype == np.float32
    expected = svm.SVC(gamma=0.5).fit(X, SIGNS).decision_function(QUERIES)
    assert_allclose(fitted.decision_function(QUERIES.astype("f4")), expected, atol=5e-3)


@pytest.mark.parametrize("y", [LABELS, SIGNS, LABELS == 1, blobs(60, 3)[1]])
def test_answers_in_the_callers_coding(y):
    model = jk.SVMClassifier(jk.RBF(20.0), 100)
    found = model.fit(X, y).predict(X)
    assert found.dtype.kind == y.dtype.kind
    assert_array_equal(found, y)


def test_jit_and_vmap_with_traced_labels(x64):
    X, labels = blobs(60, 3)

    def fit(C, labels):
        fitted = jk.SVMClassifier(jk.RBF(0.5), C, n_classes=3, tol=1e-7).fit(X, labels)
        return fitted.decision_function(QUERIES), fitted.predict(QUERIES), fitted.info.ok

    decision, predicted, ok = jax.jit(jax.vmap(fit, (0, None)))(np.array([0.3, 30]), labels)
    peer = svm.SVC(C=30, gamma=0.5, tol=1e-7, decision_function_shape="ovo").fit(X, labels)
    assert ok.all()
    assert_allclose(decision[1], peer.decision_function(QUERIES), atol=1e-4)
    assert_array_equal(predicted[1], peer.predict(QUERIES))


def test_warm_start():
    X, labels = blobs(500, 3)
    cold = jk.SVMClassifier(jk.RBF(0.5), 10).fit(X, labels)
    assert jk.SVMClassifier(jk.RBF(0.5), 10).fit(X, labels, warm_start=cold).info.steps < 20
    other = jk.SVMClassifier(jk.RBF(0.4), 3)
    warm = other.fit(X[:400], labels[:400], warm_start=cold)
    assert_allclose(warm.dual_objective, other.fit(X[:400], labels[:400]).dual_objective, 1e-5)


def test_equal_rows_with_opposite_labels():
    twice, signs = np.vstack([X[:30], X[:30]]), np.r_[SIGNS[:30], -SIGNS[:30]]
    fitted = jk.SVMClassifier(jk.RBF(), 100).fit(twice, signs)
    assert_allclose(fitted.dual_objective, 6000)


def test_unfinished_solves_warn_with_the_gap():
    with pytest.warns(jk.ConvergenceWarning, match=r"step limit with a gap of \d.*scaling"):
        info = jk.SVMClassifier(jk.RBF(), max_steps=3).fit(X, SIGNS).info
    assert (info.status, info.steps) == (jk.Status.STEP_LIMIT, 3)
    with pytest.warns(jk.ConvergenceWarning, match="stalled"):
        assert jk.SVMClassifier(jk.RBF(), 100, tol=1e-18).fit(X, SIGNS).info.gap < 1e-10


def test_overflow_is_not_convergence(x64):
    model = jk.SVMClassifier(jk.Polynomial(30))
    with pytest.raises(jk.SolveError, match="overflow"):
        model.fit(1e6 * X, SIGNS)
    fitted = jax.jit(lambda model: model.fit(1e6 * X, SIGNS))(model)
    assert fitted.info.status == jk.Status.OVERFLOW and np.isnan(fitted.intercept)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jk.SVMClassifier(jk.RBF(), C=-1), "C must be positive"),
        (lambda: jk.SVMRegressor(jk.RBF(), C=0), "C must be positive"),
        (lambda: jk.OneClass(jk.RBF(), nu=1.5), "nu must be"),
        (lambda: jk.SVMClassifier(jk.RBF()).fit(X, np.ones(60)), "only one class"),
        (lambda: jk.SVMClassifier(jk.RBF()).fit(X, LABELS, LABELS), "only one class"),
        (lambda: jk.SVMClassifier(jk.RBF()).fit(X, SIGNS / 2), "labels 0 to"),
        (lambda: jk.SVMRegressor(jk.RBF()).fit(X, X), "one target"),
        (lambda: jax.jit(jk.SVMClassifier(jk.RBF()).fit)(X, LABELS), "n_classes"),
    ],
)
def test_errors_name_the_cause(action, message):
    with pytest.raises(ValueError, match=message):
        action()


TIGHT = {"tol": 1e-12}
WEIGHT = np.linspace(0.5, 2, 60)


@pytest.mark.parametrize(
    "model",
    [
        jk.SVMClassifier(2.0 * jk.RBF([0.5, 0.2, 0.3]), 2, **TIGHT),
        jk.SVMClassifier(jk.Linear(), 0.5, **TIGHT),
        jk.OneClass(jk.RBF(0.3), 0.3, **TIGHT),
    ],
)
def test_gradient_of_the_decision_function(model, x64):
    labels = blobs(60, 3)[1]

    def function(a):
        return jnp.sin(a[0].fit(a[1], labels, a[2]).decision_function(a[3])).sum()

    assert_gradient(function, (model, X, WEIGHT, QUERIES), 1e-4, step=1e-5)


def test_gradient_of_regression(x64):
    arguments = jk.SVMRegressor(jk.RBF(0.3), 2, 0.15, **TIGHT), *wave(60), WEIGHT

    def function(a):
        fitted = a[0].fit(*a[1:])
        return jnp.sin(fitted.predict(QUERIES)).sum() + fitted.dual_objective

    assert_gradient(function, arguments, 1e-4)


def test_second_derivative_and_zero_weight(x64):
    def function(point):
        model = jk.SVMClassifier(jk.RBF(point[0]), 2, **TIGHT)
        weight = jnp.where(jnp.arange(60) < 10, point[1], 1)
        return jnp.sin(model.fit(X, SIGNS, weight).decision_function(QUERIES)).sum()

    both, point = jax.jit(jax.value_and_grad(function)), np.array([0.5, 0.0])
    (value, slope), nudged = both(point), [both(point + step) for step in 1e-7 * np.eye(2)]
    assert_allclose(slope, [(v - value) / 1e-7 for v, _ in nudged], 1e-4)
    curvature = jax.jit(jax.hessian(function))(point)
    assert_allclose(curvature[0, 0], (nudged[0][1] - slope)[0] / 1e-7, 1e-3)


def test_gradients_of_degenerate_solutions(x64):
    def function(C, gamma, X, signs):
        fitted = jk.SVMClassifier(jk.RBF(gamma), C, n_classes=2, **TIGHT).fit(X, signs)
        return jnp.sin(fitted.decision_function(QUERIES)).sum()

    no_free = jk.SVMClassifier(jk.RBF(0.5), 1e-3).fit(X, SIGNS)
    assert (np.abs(no_free.coef) == 1e-3).all()
    assert_allclose(no_free.intercept, svm.SVC(C=1e-3, gamma=0.5).fit(X, SIGNS).intercept_[0], 1e-5)
    both = jax.jit(jax.value_and_grad(function, (0, 1)))
    for C, *data in [(1e-3, X, SIGNS), (5.0, np.tile(X[:30], (2, 1)), np.tile(SIGNS[:30], 2))]:
        value, slopes = both(C, 0.5, *data)
        nudged = both(C + 1e-7, 0.5, *data)[0], both(C, 0.5 + 1e-7, *data)[0]
        assert_allclose(slopes, (np.array(nudged) - value) / 1e-7, 1e-3, 2e-5)


def test_gradient_with_more_free_variables_than_are_factored(monkeypatch, x64):
    monkeypatch.setattr("jaxkern.qp.derivative._MOST_FACTORED", 128)
    X, y = wave(250)
    model = jk.SVMRegressor(jk.RBF(3.0), 10, 0.01, **TIGHT)
    assert (np.abs(model.fit(X, y).coef) < 10).sum() > 128
    assert_gradient(lambda model: model.fit(X, y).predict(QUERIES).sum(), model, 1e-4, 1e-5)


def test_tiny_targets_are_fitted():
    X, y = wave(60)
    small, plain = (jk.SVMRegressor(jk.RBF(), u, u / 10).fit(X, u * y) for u in (1e-5, 1))
    assert_allclose(1e5 * small.predict(QUERIES), plain.predict(QUERIES), atol=5e-3)


def test_invalid_traced_labels_or_weights_fail():
    fit = jax.jit(jk.SVMClassifier(jk.RBF(), n_classes=2).fit)
    assert fit(X, LABELS, WEIGHT).info.ok
    for fitted in (fit(X, LABELS + 1, WEIGHT), fit(X, LABELS, -WEIGHT)):
        assert not fitted.info.ok and np.isnan(fitted.intercept)
