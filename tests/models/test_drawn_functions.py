"""`sample_functions`, beside the posterior's own moments and finite differences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.oracles import wave

pytestmark = pytest.mark.usefixtures("unoptimised")

X, Y = wave(30)
QUERIES = np.r_[X[:2], wave(4, seed=1)[0], [[6.0, -5.0, 7.0]]]
MODEL = jk.GaussianProcess(jk.RBF(0.3), noise=0.05, amplitude=4.0, mean=10.0)


class Cauchy(jk.Kernel):
    def pair(self, x, z):
        return 1 / (1 + jnp.sum((x - z) ** 2) / 4)


KERNELS = {
    "stationary": jk.Matern(2.5) * jk.RBF(0.1),
    "finite": jk.Polynomial(2, 0.2) + jk.Linear() * jk.Periodic(period=4.0).on([0]),
    "own": Cauchy(),
}


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_draws_have_the_moments_of_the_posterior(kernel):
    weight = np.arange(30) % 3
    fitted = jk.GaussianProcess(kernel, 0.05, 4.0, 10.0).fit(X, Y, weight)
    draws = fitted.sample_functions(0, 2000)(QUERIES)
    deviation = fitted.variance(QUERIES) ** 0.5
    assert_allclose((draws.mean(0) - fitted.predict(QUERIES)) / deviation, 0, atol=0.1)
    error = np.cov(draws.T) - fitted.covariance(QUERIES)
    assert_allclose(error / np.outer(deviation, deviation), 0, atol=0.2)


@pytest.mark.parametrize("kernel", [jk.RBF(2.0), jk.Matern(2.5, 0.5)], ids=repr)
def test_dense_exact_data_leaves_the_right_small_spread(kernel):
    rows = np.linspace(0, 3, 12 if isinstance(kernel, jk.RBF) else 60)
    fitted, between = jk.GaussianProcess(kernel, 1e-12).fit(rows, np.sin(rows)), rows[4:7] + 0.025
    variance = fitted.variance(between)
    assert variance.max() < 1e-5
    assert_allclose(fitted.sample_functions(1, 2000)(between).var(0), variance, rtol=0.35)


def test_targets_are_independent_and_have_their_own_means():
    model = jk.GaussianProcess(jk.RBF(0.3), 0.05, mean=[0.0, 50.0], solver=jk.CG())
    fitted = model.fit(X, np.c_[Y, 50 - Y])
    draws = fitted.sample_functions(jax.random.PRNGKey(0), 400)(QUERIES)
    assert draws.shape == (400, 7, 2)
    assert_allclose(draws.mean(0), fitted.predict(QUERIES), atol=0.2)
    assert abs(np.corrcoef(draws[:, -1].T)[0, 1]) < 0.2


def test_a_mean_function_is_added():
    fitted = MODEL.fit(X, Y)
    model = dataclasses.replace(MODEL, mean=lambda x: 10 + x[0])
    tilted = model.fit(X, Y + X[:, 0])
    assert_allclose(
        tilted.sample_functions(0)(QUERIES), fitted.sample_functions(0)(QUERIES) + QUERIES[:, 0]
    )


def test_a_key_stands_for_one_differentiable_function():
    fitted, x = MODEL.fit(X, Y), QUERIES[3]
    draw = fitted.sample_functions(3)
    assert draw(QUERIES).shape == (1, 7)
    assert_allclose(draw(QUERIES[2:4]), draw(QUERIES)[:, 2:4])
    assert_array_equal(fitted.sample_functions(jax.random.key(3))(QUERIES), draw(QUERIES))
    assert_allclose(jax.jit(draw)(QUERIES), draw(QUERIES), atol=1e-5)
    traces = []

    @jax.jit
    def slope(draw, x):
        traces.append(1)
        return jax.grad(lambda x: draw(x[None])[0, 0])(x)

    steps = 1e-5 * np.eye(3)
    for one in (draw, fitted.update(QUERIES[4:], Y[:3]).sample_functions(4)):
        assert_allclose(slope(one, x), (one(x + steps) - one(x - steps))[0] / 2e-5, atol=1e-4)
    assert len(traces) == 1


def test_derivative_of_a_draw_in_the_hyperparameters(x64):
    def total(size):
        fitted = jk.GaussianProcess(size * Cauchy(), 0.05, size).fit(X, Y)
        return fitted.sample_functions(3)(QUERIES).sum()

    expected = total(0.5), (total(0.501) - total(0.499)) / 0.002
    assert_allclose(jax.jit(jax.value_and_grad(total))(0.5), expected, rtol=1e-3)


def test_draws_and_features_can_be_saved(tmp_path):
    functions = [MODEL.fit(X, Y).sample_functions(0), jk.random_features(jk.RBF(), 8, 0)]
    jk.save(tmp_path / "functions.npz", functions)
    for loaded, function in zip(jk.load(tmp_path / "functions.npz"), functions, strict=True):
        assert_array_equal(loaded(QUERIES), function(QUERIES))


def test_bad_arguments_are_refused():
    fitted = MODEL.fit(X, Y)
    with pytest.raises(ValueError, match="n_samples"):
        fitted.sample_functions(0, 0)
    with pytest.raises(TypeError, match="key must be"):
        fitted.sample_functions(0.5)
    with pytest.raises(ValueError, match="2 features"):
        fitted.sample_functions(0)(X[:, :2])
