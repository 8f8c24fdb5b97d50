"""With JAX's x64 flag off, float64 fits and data stay right under `jit`, `vmap` and `grad`."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.oracles import blobs, rbf, ridge_predict, wave

X, Y = wave(60)
QUERIES = wave(9, seed=1)[0].astype(np.float32)
# The terms of this fit are over a billion times their sum.
FRAGILE = jk.Ridge(jk.RBF(0.01), 1e-9)
TIMES = 1.7e9 + np.arange(60.0)[:, None] ** 1.2
SIGNAL = np.sin((TIMES[:, 0] - 1.7e9) / 20)
MODELS = {
    "ridge": lambda kernel: jk.Ridge(kernel, 1e-6, fit_intercept=True),
    "CG": lambda kernel: jk.Ridge(kernel, 1e-3, solver=jk.CG()),
    "Nystrom": lambda kernel: jk.Ridge(kernel, 1e-3, solver=jk.Nystrom(10)),
    "process": lambda kernel: jk.GaussianProcess(kernel, 1e-6),
    "PCA": lambda kernel: jk.PCA(kernel, 2),
    "SVM": lambda kernel: jk.SVMRegressor(kernel, 10, 0.01, tol=1e-9),
}


def reference(Z, gamma=0.01):
    return ridge_predict(X, Y, np.ones(60), np.float64(Z), gamma, 1e-9, False)


def test_a_fit_that_is_closed_over_or_passed():
    fitted = FRAGILE.fit(X, Y)
    for found in (
        jax.jit(fitted.predict)(QUERIES),
        eqx.filter_jit(fitted.predict)(QUERIES),
        jax.vmap(lambda x: fitted.predict(x[None])[0])(QUERIES),
        jax.jit(lambda fit, Z: fit.predict(Z))(pickle.loads(pickle.dumps(fitted)), QUERIES),
    ):
        assert found.dtype == np.float32
        assert_allclose(found, reference(QUERIES), atol=1e-4)
    assert not jax.config.jax_enable_x64


def test_derivatives_in_the_query():
    fitted, x = FRAGILE.fit(X, Y), np.float64(QUERIES[0])
    terms, offsets = fitted.coef * rbf(x[None], X, 0.01)[0], -0.02 * (x - X)

    def predict(x):
        return fitted.predict(x[None])[0]

    for derivative in (jax.grad, jax.jacfwd, lambda f: jax.jit(jax.grad(f))):
        assert_allclose(derivative(predict)(x), terms @ offsets, 1e-4)
    curvature = offsets.T * terms @ offsets - 0.02 * terms.sum() * np.eye(3)
    assert_allclose(jax.jit(jax.hessian(predict))(x), curvature, 1e-4, 1e-5)


def test_derivative_through_a_fit_and_its_prediction():
    def total(gamma):
        return jk.Ridge(jk.RBF(gamma), 1e-9).fit(X, Y).predict(QUERIES).sum()

    def in_a_loop(gamma):
        return jax.lax.map(total, gamma[None])[0]

    expected = (reference(QUERIES, 0.01001) - reference(QUERIES, 0.00999)).sum() / 2e-5
    for function in (total, in_a_loop):
        assert_allclose(jax.jit(jax.grad(function))(0.01), expected, 2e-3)


def test_eager_gradients_compile_once(caplog):
    fitted = FRAGILE.fit(X, Y)
    slope = jax.grad(lambda x: fitted.predict(x[None])[0])
    slope(QUERIES[0])
    with jax.log_compiles():
        slope(QUERIES[1])
    assert not [text for text in caplog.messages if text.startswith("Compiling")]


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_timestamps_that_a_function_closes_over(build):
    def predictions(gamma):
        return build(jk.RBF(gamma)).fit(TIMES, SIGNAL).predict(TIMES[::7] + 1)

    gamma, step = 2.0**-10, 1e-7
    value, slope = jax.jit(lambda gamma: jax.jvp(predictions, (gamma,), (gamma,)))(gamma)
    assert_allclose(value, predictions(gamma), atol=1e-5)
    difference = (predictions(gamma + step) - predictions(gamma - step)) / (2 * step)
    assert_allclose(slope, gamma * difference, 1e-3, 1e-4)


def test_a_fit_that_a_jitted_function_returns(tmp_path):
    fitted = jax.jit(lambda model: model.fit(TIMES, SIGNAL))(jk.Ridge(jk.RBF(2.0**-10), 2.0**-30))
    jk.save(tmp_path / "fit.npz", fitted)
    for fit in (fitted, pickle.loads(pickle.dumps(fitted)), jk.load(tmp_path / "fit.npz")):
        assert_allclose(fit.predict(TIMES), SIGNAL, atol=1e-4)


def test_error_bars_of_a_tuned_and_saved_process(tmp_path):
    fitted = jk.tune(jk.GaussianProcess(jk.RBF()), X[:, :1], np.sin(X[:, 0])).fitted
    jk.save(tmp_path / "fit.npz", fitted)
    Z = QUERIES[:, :1]
    expected = fitted.variance(Z)
    assert expected.min() < 1e-8
    fresh, used = jk.load(tmp_path / "fit.npz"), jk.load(tmp_path / "fit.npz")
    assert_allclose(used.variance(Z), expected, 0.05)
    for fit in (fitted, fresh, used):
        assert_allclose(jax.jit(fit.variance)(Z), expected, 0.05)
        assert_allclose(jax.jit(lambda fit: fit.variance(Z))(fit), expected, 0.05)


@pytest.mark.parametrize("loss", [jk.loo_loss, jk.marginal_loss, jk.cv_loss])
def test_losses_on_timestamps(loss):
    model, gradient = jk.GaussianProcess(jk.RBF(2.0**-10), 2.0**-20), jax.grad(loss)
    found = jax.jit(lambda model: gradient(model, TIMES, SIGNAL))(model)
    with jax.enable_x64(True):
        expected = gradient(model, TIMES - 1.7e9, SIGNAL)
    assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), 1e-4, 1e-9)


def test_labels_and_a_kernel_that_closes_over_a_tracer():
    X, labels = blobs(60, 3)
    fitted = jk.SVMClassifier(jk.RBF()).fit(X + 1.7e9, labels)
    assert_array_equal(jax.jit(lambda: fitted.predict(X + 1.7e9))(), fitted.predict(X + 1.7e9))

    def total(scale):
        return jk.Warped(jk.RBF(), lambda x: scale * x)(TIMES[:5]).sum()

    squares = (TIMES[:5] - TIMES[:5].T) ** 2
    assert_allclose(jax.grad(total)(0.5), -(squares * np.exp(-squares / 4)).sum(), 1e-5)


def test_a_changed_fit_is_not_overruled_by_its_digits():
    fitted = jk.Ridge(jk.RBF(), 0.1).fit(X, Y)
    doubled = eqx.tree_at(lambda fit: fit.coef, fitted, 2 * fitted.coef)
    found = jax.jit(lambda fit: fit.predict(QUERIES))(doubled)
    assert_allclose(found, 2 * fitted.predict(QUERIES), atol=1e-5)
    slopes = eqx.filter_jit(eqx.filter_grad(lambda fit: fit.predict(QUERIES).sum()))(fitted)
    assert_allclose(slopes.coef, rbf(QUERIES, X, 1).sum(0), atol=1e-6)


def test_float32_data_stays_in_float32():
    model, single = jk.Ridge(jk.RBF(), 0.1), (jnp.float32(X), jnp.float32(Y))
    assert "f64" not in jax.jit(lambda: model.fit(*single).predict(QUERIES)).lower().as_text()
