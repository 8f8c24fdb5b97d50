import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import jaxkern as jk
from tests.oracles import assert_gradient, rbf, wave

X, Y = wave(40)
Z = wave(9, seed=1)[0]
WEIGHT = np.linspace(0.5, 2, 40)
MODEL = jk.GaussianProcess(jk.RBF(0.4), noise=0.1, amplitude=2.0, mean=0.3)


def conditioned(X, y, noise, Z):
    """The mean, covariance and negative log likelihood, by the textbook."""
    C, cross = 2 * rbf(X, X, 0.4) + noise * np.eye(len(X)), 2 * rbf(Z, X, 0.4)
    loss = -multivariate_normal(np.full(len(X), 0.3), C).logpdf(y.T).sum()
    covariance = 2 * rbf(Z, Z, 0.4) - cross @ np.linalg.solve(C, cross.T)
    return 0.3 + cross @ np.linalg.solve(C, y - 0.3), covariance, loss


@pytest.mark.parametrize("rows", [40, 600])
@pytest.mark.parametrize("per_row", [False, True])
def test_equals_the_formulas(rows, per_row):
    (X, y), noise = wave(rows), np.linspace(0.05, 0.2, rows) if per_row else 0.1
    y = np.c_[y, y**2] if per_row else y
    model = jk.GaussianProcess(jk.RBF(0.4), noise, 2, 0.3)
    fitted, (mean, covariance, loss) = model.fit(X, y), conditioned(X, y, noise, Z)
    assert_allclose(fitted.predict(Z), mean, atol=1e-10)
    assert_allclose(fitted.covariance(Z), covariance, atol=1e-10)
    assert_allclose(fitted.variance(Z), np.diag(covariance), atol=1e-10)
    assert_allclose(jk.marginal_loss(model, X, y), loss, 1e-11)


def test_weights_divide_the_noise_and_zero_drops_a_row():
    weight = np.r_[0, WEIGHT[1:]]
    _, covariance, loss = conditioned(X[1:], Y[1:], 0.1 / weight[1:], Z)
    assert_allclose(MODEL.fit(X, Y, weight).variance(Z, noise=True), np.diag(covariance) + 0.1)
    assert_allclose(jk.marginal_loss(MODEL, X, Y, sample_weight=weight), loss)


def test_held_out_predictions_with_noise_per_row():
    model = jk.GaussianProcess(jk.RBF(0.4), 0.1 / WEIGHT, 2, 0.3)
    others = ~np.eye(40, dtype=bool)
    expected = [conditioned(X[r], Y[r], 0.1 / WEIGHT[r], X[~r])[0][0] for r in others]
    assert_allclose(jk.loo_predict(model, X, Y), expected)
    assert_allclose(jk.cv_predict(model, X, Y, [(r, ~r) for r in others[:3]])[:3], expected[:3])
    assert (jk.tune(model, X, Y).model.noise == model.noise).all()


def test_gradients(x64):
    X, y = wave(300)
    weight = np.linspace(0.5, 2, 300)
    assert_gradient(lambda a: jk.marginal_loss(*a[:3], sample_weight=a[3]), (MODEL, X, y, weight))

    def uses_posterior(arguments):
        fitted, Z = arguments[0].fit(*arguments[1:3]), arguments[3]
        return (fitted.predict(Z) * fitted.variance(Z)).sum() + jnp.sin(fitted.covariance(Z)).sum()

    assert_gradient(uses_posterior, (MODEL, X[:40], y[:40], Z))


def test_hessian_and_vmap(x64):
    def loss(gamma):
        return jk.marginal_loss(jk.GaussianProcess(jk.RBF(gamma), gamma / 4), X, Y)

    ahead, behind = jax.vmap(jax.grad(loss))(np.array([0.4 + 1e-6, 0.4 - 1e-6]))
    assert_allclose(jax.hessian(loss)(0.4), (ahead - behind) / 2e-6, 1e-6)


def test_samples_have_the_posterior_moments():
    fitted, twice = MODEL.fit(X, Y), np.vstack([Z, Z])
    draws = fitted.sample(twice, jax.random.key(1), 40_000)
    assert_allclose(draws.mean(0), fitted.predict(twice), atol=0.03)
    assert_allclose(np.cov(draws.T), fitted.covariance(twice), atol=0.04)


def test_variance_is_never_negative():
    fitted = jk.GaussianProcess(jk.RBF(0.01), noise=1e-12).fit(X, X[:, 0])
    variance = fitted.variance(np.tile(X, (5000, 1)))
    assert 0 <= variance.min() <= variance.max() < 1e-9


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 1e8), (1e-6, 0)])
def test_tuned_intervals_cover_in_any_units(scale, shift):
    (X, y), (Z, z) = wave(450), wave(2000, seed=1)
    result = jk.tune(jk.GaussianProcess(jk.RBF()), X, scale * y + shift, ard=True)
    errors = result.fitted.predict(Z) - (scale * z + shift)
    assert 0.92 < np.mean(errors**2 < 1.96**2 * result.fitted.variance(Z, noise=True)) < 0.98
    assert_allclose(result.model.noise, (0.1 * scale) ** 2, 0.2)
    assert_allclose(result.loss, jk.marginal_loss(result.model, X, scale * y + shift))


@pytest.mark.parametrize(("rows", "kernel"), [(40, jk.RBF()), (1, jk.RBF()), (40, jk.Linear())])
def test_constant_targets(rows, kernel):
    fitted = jk.tune(jk.GaussianProcess(kernel), X[:rows], np.full(rows, 7e4)).fitted
    assert_allclose(fitted.predict(Z), 7e4)
    assert (fitted.variance(Z, noise=True) < 1).all()


def test_float32():
    single = (part.astype(np.float32) for part in (X, Y, Z))
    found = jax.jit(lambda X, y, Z: MODEL.fit(X, y).variance(Z))(*single)
    assert_allclose(found, MODEL.fit(X, Y).variance(Z), 1e-3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jk.GaussianProcess(jk.RBF(), np.ones(3)).fit(X, Y), "noise has shape"),
        (lambda: jk.GaussianProcess(jk.RBF(), mean=[1, 2]).fit(X, Y), "mean has 2 values"),
        (lambda: jk.GaussianProcess(jk.RBF(), amplitude=0), "amplitude must be positive"),
        (lambda: jk.GaussianProcess(jk.RBF(), WEIGHT).fit(X, Y).variance(Z, True), "row by row"),
        (lambda: jk.marginal_loss(jk.GaussianProcess(jk.Sigmoid(), 0.01), X, Y), "raise noise"),
        (lambda: jk.marginal_loss(jk.Ridge(jk.RBF()), X, Y), "needs a GaussianProcess"),
    ],
)
def test_errors_name_the_cause(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_held_out_tuning_scales_the_error_bars():
    model = jk.tune(jk.GaussianProcess(jk.RBF()), X, Y, cv=4).model
    losses = [
        jk.marginal_loss(
            jk.GaussianProcess(model.kernel, s * model.noise, s * model.amplitude, model.mean), X, Y
        )
        for s in (1, 0.99, 1.01)
    ]
    assert np.argmin(losses) == 0


@pytest.mark.parametrize(("solver", "rows"), [(None, 60), (None, 1700), (jk.CG(), 150)])
def test_a_direct_fit_and_a_traced_one_are_interchangeable(solver, rows, x64):
    (X, y), model = wave(rows), jk.GaussianProcess(jk.RBF(0.5), 0.1, solver=solver)
    direct, traced = model.fit(X, y), jax.jit(model.fit)(X, y)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.shape == b.shape, direct, traced))
    expected = direct.variance(X[:5] + 0.1)
    assert_allclose(traced.variance(X[:5] + 0.1), expected, 1e-6)
    assert_allclose(jax.jit(direct.variance)(X[:5] + 0.1), expected, 1e-6)
