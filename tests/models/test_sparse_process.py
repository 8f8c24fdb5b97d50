"""Sparse processes, against Titsias's formulas with dense matrices."""

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import jaxkern as jk
from jaxkern.boundary import float64_scope
from jaxkern.params import hyperparameters, replace
from jaxkern.selection.objectives import Marginal
from tests.oracles import assert_gradient, rbf, wave

pytestmark = pytest.mark.usefixtures("unoptimised")

GAMMA, AMPLITUDE, MEAN = np.array([0.4, 0.1, 0.2]), 1.7, np.array([0.3, -0.2])
X, FIRST = wave(60)
X[7] = X[6]
Y = np.column_stack([FIRST, FIRST**2])
CENTERS, QUERIES = wave(9, seed=1)[0], wave(5, seed=2)[0]
WEIGHT = np.r_[0, np.random.default_rng(0).uniform(0.5, 2, 59)]
ROW_NOISE = np.linspace(0.05, 0.3, 60)


def process(noise=0.2, **options):
    solver = jk.Nystrom(centers=CENTERS, **options)
    return jk.GaussianProcess(jk.RBF(GAMMA), noise, AMPLITUDE, MEAN, solver)


def prior(A, B):
    return AMPLITUDE * rbf(A, B, GAMMA)


def low_rank(A, B):
    own = prior(CENTERS, CENTERS) + 1e-10 * AMPLITUDE * np.eye(9)
    return prior(A, CENTERS) @ np.linalg.solve(own, prior(CENTERS, B))


def dense_bound(noise):
    rows, targets, noise = X[1:], Y[1:], (noise * np.ones(60))[1:] / WEIGHT[1:]
    Q = low_rank(rows, rows)
    density = multivariate_normal(cov=Q + np.diag(noise)).logpdf((targets - MEAN).T)
    return (((AMPLITUDE - np.diag(Q)) / noise).sum() / 2 - density).sum()


def dense_posterior(noise, queries, kept=slice(1, None)):
    rows, noise = X[kept], (noise * np.ones(60))[kept] / WEIGHT[kept]
    cross = low_rank(queries, rows)
    gain = cross @ np.linalg.inv(low_rank(rows, rows) + np.diag(noise))
    return MEAN + gain @ (Y[kept] - MEAN), prior(queries, queries) - gain @ cross.T


def bound(model, X=X, Y=Y, weight=WEIGHT):
    return jk.marginal_loss(model, X, Y, sample_weight=weight)


def host_slopes(model, X, y, weight):
    values = {name: found.value for name, found in hyperparameters(model).items()}
    with float64_scope():
        return values, Marginal.of(model, X, y, weight).evaluate(model, values).slopes()


def assert_host_slopes(model, X, y, weight, rtol=1e-5, atol=0, step=1e-6):
    values, slopes = host_slopes(model, X, y, weight)
    for name, value in values.items():
        move = step * value * np.random.default_rng(0).normal(size=value.shape)
        ahead, behind = (
            bound(replace(model, {name: np.asarray(value + sign * move)}), X, y, weight)
            for sign in (1, -1)
        )
        np.testing.assert_allclose(np.sum(slopes[name] * move), (ahead - behind) / 2, rtol, atol)


@pytest.mark.parametrize("noise", [0.2, ROW_NOISE], ids=["one noise", "row noise"])
def test_the_bound_and_the_posterior_are_titsias(noise):
    model, (mean, covariance) = process(noise), dense_posterior(noise, QUERIES)
    np.testing.assert_allclose(bound(model), dense_bound(noise), 1e-10)
    fitted = model.fit(X, Y, WEIGHT)
    np.testing.assert_allclose(fitted.predict(QUERIES), mean, 1e-9)
    np.testing.assert_allclose(fitted.covariance(QUERIES), covariance, atol=1e-10)
    np.testing.assert_allclose(fitted.variance(QUERIES), np.diag(covariance), 1e-9)
    draws = fitted.sample(QUERIES, 0, 4000)
    np.testing.assert_allclose(np.cov(draws[..., 1].T), covariance, atol=0.1 * covariance.max())


def test_a_traced_fit_gives_the_same(x64):
    def moments(model, queries):
        fitted = model.fit(X, Y, WEIGHT)
        return fitted.predict(queries), fitted.variance(queries)

    mean, covariance = dense_posterior(0.2, QUERIES)
    found = jax.jit(moments)(process(), QUERIES)
    np.testing.assert_allclose(found[0], mean, 1e-9)
    np.testing.assert_allclose(found[1], np.diag(covariance), 1e-9)
    fitted = process().fit(X, Y, WEIGHT)
    assert_gradient(lambda queries: fitted.variance(queries).sum(), QUERIES)


def test_with_every_row_as_a_centre_it_is_the_exact_process():
    exact, sparse = (jk.GaussianProcess(jk.Matern(), 0.1, solver=s) for s in (None, jk.Nystrom(99)))
    np.testing.assert_allclose(bound(sparse), bound(exact), 1e-8)
    fits = [model.fit(X, Y, WEIGHT) for model in (sparse, exact)]
    np.testing.assert_allclose(*(fitted.variance(QUERIES) for fitted in fits), 1e-8)


def test_traced_derivatives_in_the_model_and_the_data(x64):
    arguments = process(tune_centers=True), X, Y, WEIGHT
    np.testing.assert_allclose(jax.jit(bound)(*arguments), dense_bound(0.2), 1e-10)
    assert_gradient(lambda arguments: bound(*arguments), arguments)


def test_second_derivatives_under_vmap(x64):
    def loss(gamma):
        model = jk.GaussianProcess(jk.RBF(gamma), 0.2, solver=jk.Nystrom(9))
        return jk.marginal_loss(model, X[:, :1], FIRST)

    gammas, step = np.array([2.0, 5.0]), 1e-3
    expected = [(loss(g + step) - 2 * loss(g) + loss(g - step)) / step**2 for g in gammas]
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.hessian(loss)))(gammas), expected, 1e-3)


@pytest.mark.parametrize("kernel", [jk.RBF(GAMMA), jk.Laplacian() + 0.3 * jk.Linear()])
def test_slopes_on_the_host(kernel):
    solver = jk.Nystrom(centers=CENTERS, tune_centers=True)
    model = jk.GaussianProcess(kernel, 0.2, AMPLITUDE, MEAN, solver)
    assert "solver__centers" in hyperparameters(model)
    assert_host_slopes(model, X, Y, WEIGHT)


def test_slopes_over_many_blocks_with_a_singular_matrix_of_centres(compilations, monkeypatch):
    monkeypatch.setattr("jaxkern.linalg.bound._BLOCKS_PER_BATCH", 3)
    model = jk.GaussianProcess(2 * jk.RBF(0.1), 1e-4, mean=0.5, solver=jk.Nystrom(50))
    rows, y = wave(2500, d=1, noise=0.01)
    # The loss is in the thousands, and its differences are rounded by a few millionths.
    assert_host_slopes(model, rows, y, np.ones(2500), rtol=2e-3, atol=5e-5, step=1e-2)
    compilations.clear()
    host_slopes(model, rows[:1700], y[:1700], np.ones(1700))
    assert not compilations


@pytest.mark.parametrize("noise", [0.2, ROW_NOISE], ids=["one noise", "row noise"])
def test_leave_one_out_equals_refits(noise):
    mean, std = jk.loo_predict(process(noise), X, Y, sample_weight=WEIGHT, return_std=True)
    for row in (1, 7, 59):
        expected, variance = dense_posterior(noise, X[[row]], np.delete(np.arange(60), [0, row]))
        own = (noise * np.ones(60))[row] / WEIGHT[row]
        np.testing.assert_allclose(mean[row], expected[0], 1e-8)
        np.testing.assert_allclose(std[row] ** 2, variance.item() + own, 1e-8)
    if np.ndim(noise):
        plain = jk.loo_predict(process(noise), X, Y, sample_weight=WEIGHT)
        np.testing.assert_allclose(plain, mean, 1e-8)


def test_folds_equal_refits():
    train, test = np.arange(1, 40), np.arange(40, 60)
    found = jk.cv_predict(process(ROW_NOISE), X, Y, [(train, test)], sample_weight=WEIGHT)
    np.testing.assert_allclose(found[test], dense_posterior(ROW_NOISE, X[test], train)[0], 1e-8)


def test_an_update_equals_a_new_fit(x64):
    start = process(ROW_NOISE[:50]).fit(X[:50], Y[:50], WEIGHT[:50])
    mean, covariance = dense_posterior(ROW_NOISE, QUERIES)

    def updated(fitted):
        fitted = fitted.update(X[50:59], Y[50:59], WEIGHT[50:59], ROW_NOISE[50:59])
        return fitted.update(X[59:], Y[59:], WEIGHT[59:], ROW_NOISE[59:])

    for fitted in updated(start), jax.jit(updated)(start):
        np.testing.assert_allclose(fitted.predict(QUERIES), mean, 1e-9)
        np.testing.assert_allclose(fitted.covariance(QUERIES), covariance, atol=1e-10)


def test_drawn_functions_have_the_posterior_moments():
    mean, covariance = dense_posterior(0.2, QUERIES)
    draws = process().fit(X, Y, WEIGHT).sample_functions(0, 2000)(QUERIES)
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.1 * covariance.max() ** 0.5)
    np.testing.assert_allclose(np.cov(draws[..., 1].T), covariance, atol=0.15 * covariance.max())


def test_the_parts_of_a_sum_are_the_exact_ones_if_all_rows_are_centres():
    kernel = jk.Matern() + jk.Linear()
    fits = [jk.GaussianProcess(kernel, 0.1, solver=s).fit(X, Y) for s in (None, jk.Nystrom(60))]
    for method in ("predict", "variance"):
        parts = (getattr(fitted, method)(QUERIES, kernel=jk.Linear()) for fitted in fits)
        np.testing.assert_allclose(*parts, 1e-6)


def test_a_fit_keeps_its_digits_as_the_argument_of_a_float32_trace():
    fitted = process().fit(X, Y, WEIGHT)
    found = jax.jit(lambda fitted, queries: fitted.variance(queries))(fitted, QUERIES)
    np.testing.assert_allclose(found, fitted.variance(QUERIES), 1e-5)


def covered(fitted, X, y):
    return np.mean((fitted.predict(X) - y) ** 2 <= 1.96**2 * fitted.variance(X, noise=True))


def test_intervals_from_a_subsample_cover_on_all_rows():
    rows, y = wave(9000, d=2)
    rows, y = 1e4 + 1e3 * rows, 1e6 * (5 + y)
    model = jk.GaussianProcess(jk.RBF(), solver=jk.Nystrom(50))
    result = jk.tune(model, rows[:6000], y[:6000], max_rows=1000)
    assert result.rows == 1000
    assert 0.93 < covered(result.fitted, rows[6000:], y[6000:]) < 0.97


def test_float32_is_close():
    single = [part.astype(np.float32) for part in (X, Y, WEIGHT)]
    loss, fitted = bound(process(), *single), process().fit(*single)
    variance = fitted.variance(QUERIES.astype(np.float32))
    assert loss.dtype == variance.dtype == np.float32
    np.testing.assert_allclose(loss, dense_bound(0.2), 1e-3)
    np.testing.assert_allclose(variance, np.diag(dense_posterior(0.2, QUERIES)[1]), 1e-3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: process(0), "noise of a sparse process must be positive"),
        (lambda: process(tune_centers="yes"), "tune_centers must be True or False"),
        (lambda: process().fit(X[:, :2], Y), "centers has 3 features"),
        (lambda: bound(process(1e-30)), "not finite|ill-conditioned"),
        (lambda: process().fit(X, Y).cholesky_factor(), "sparse"),
        (lambda: jk.GaussianProcess(jk.RBF(), solver="sparse"), "solver must be"),
    ],
)
def test_errors_name_their_cause(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()
