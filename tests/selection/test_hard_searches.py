"""Landscapes on which a plain descent from one start ends badly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxkern as jk
from jaxkern.estimators import KernelRidgeCV
from jaxkern.kernels.periodogram import likely_period
from jaxkern.params import winsorised
from tests.oracles import rmse, wave

RIDGE = jk.Ridge(jk.RBF(), fit_intercept=True)


def error_of(model, X, y, rows, **options):
    """The test RMSE after tuning on the first rows."""
    return rmse(jk.tune(model, X[:rows], y[:rows], **options).fitted.predict(X[rows:]), y[rows:])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (RIDGE, {}),
        (RIDGE, {"ard": True}),
        (RIDGE, {"cv": 3}),
        (jk.GaussianProcess(jk.RBF(0.01)), {}),
        (jk.SVMRegressor(jk.RBF()), {"cv": 3}),
    ],
)
def test_a_ripple_under_a_trend(model, options):
    rng = np.random.default_rng(1)
    X = rng.uniform(-1, 1, (1400, 2))
    ripple = np.sin(20 * X[:, 0]) * np.sin(14 * X[:, 1])
    y = X[:, 0] - X[:, 1] + 0.6 * ripple + 0.05 * rng.normal(size=1400)
    assert error_of(model, X, y, 900, **options) < 0.2  # The trend alone leaves 0.3.


def test_a_wide_kernel_with_a_tiny_alpha():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (150, 3))
    X[:, 2] = X[:, 1] + 1e-3 * X[:, 2]
    y = 1e3 * (X[:, 2] - X[:, 1]) + 0.3 * np.sin(8 * X[:, 0]) + 0.05 * rng.normal(size=150)
    grid = {"gamma": np.logspace(-3, 2, 6), "alpha": np.logspace(-9, 1, 6)}
    assert jk.tune(RIDGE, X, y).loss <= 1.01 * np.nanmin(jk.loss_surface(RIDGE, X, y, grid))


def seasons(rows=240):
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 20, rows))
    cycle = np.sin(2 * np.pi * t) + 2 * np.cos(4 * np.pi * t)
    return t, 300 + t + 0.03 * t**2 + cycle + 0.2 * rng.normal(size=rows)


def seasonal(period):
    kernel = 100.0 * jk.RBF(1e-3) + 4.0 * jk.RBF(1e-3) * jk.Periodic(1.0, period)
    return jk.GaussianProcess(kernel, noise=0.1, mean=315.0)


def by_bfgs(loss, model):
    params, rebuild = jk.unconstrain(model)
    start, unravel = ravel_pytree(params)
    both = jax.jit(jax.value_and_grad(lambda point: loss(rebuild(unravel(point)))))
    return minimize(both, start, jac=True, method="BFGS").fun


def test_a_composite_process_ends_as_low_as_bfgs_even_from_a_wrong_period(x64):
    t, y = seasons()
    reached = by_bfgs(lambda model: jk.marginal_loss(model, t, y), seasonal(1.0))
    for period in (1.0, 1.1, 7.0):
        assert jk.tune(seasonal(period), t, y).loss < reached + 0.5


def test_the_periodogram_gives_the_fundamental_or_the_peak_that_was_meant():
    t, y = seasons()
    assert likely_period(t[:, None], y, 7.0) == pytest.approx(1, rel=0.01)
    assert likely_period(1.7e9 + 3600 * t[:, None], y, 1700) == pytest.approx(1800, rel=0.01)
    walk = np.random.default_rng(0).normal(size=240).cumsum()
    assert likely_period(t[:, None], walk, 7.0) == 7.0
    assert likely_period(t[:, None], 0 * y, 7.0) == likely_period(0 * t[:, None], y, 7.0) == 7.0


@pytest.mark.parametrize("wild", [[9999], [-1e12, 1e6, 9999]])
@pytest.mark.parametrize("model", [RIDGE, jk.SVMRegressor(jk.RBF())])
def test_wild_cells_set_no_scale(model, wild):
    X, y = wave(650)
    X[: len(wild), 0] = wild
    assert (
        error_of(model, X, y, 150, ard=True) < 0.25
    )  # The signal in that column has a deviation of 0.7.


def test_clipping_leaves_tidy_binary_and_sparse_columns_alone():
    rng = np.random.default_rng(0)
    X = np.c_[rng.uniform(size=300), np.arange(300) < 3, np.zeros(300), np.arange(300) // 298 * 5]
    assert_allclose(winsorised(X), X)
    assert winsorised(np.r_[X[:, 0], 9999]).max() < 2


@pytest.mark.parametrize("unit", [1e-9, 1e5, 1e12])
def test_an_svm_is_tuned_alike_in_any_units_of_y(unit):
    (X, y), model = wave(650), jk.SVMRegressor(jk.RBF())
    scaled, plain = (jk.tune(model, X[:150], factor * y[:150]) for factor in (unit, 1))
    assert_allclose(scaled.loss / unit**2, plain.loss, 0.03)
    assert_allclose(scaled.fitted.predict(X) / unit, plain.fitted.predict(X), atol=0.1)


def wide(rows, features, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows + 500, features)), rng.normal(size=rows + 500)


@pytest.mark.parametrize(("rows", "seed"), [(80, 0), (80, 3), (200, 1)])
def test_wide_noise_shows_no_signal(rows, seed):
    X, y = wide(rows, 400, seed)
    model = KernelRidgeCV(kernel=jk.RBF()).fit(X[:rows], y[:rows])
    assert model.best_score_ < 0.15 and model.score(X[rows:], y[rows:]) > -0.1


@pytest.mark.parametrize(
    ("rows", "signal"),
    [(80, lambda a, b, c: np.sin(2 * a) + b / 2), (200, lambda a, b, c: a * b + c / 2)],
)
def test_a_few_signals_are_found_among_hundreds_of_columns(rows, signal):
    X, noise = wide(rows, 400, 0)
    y = signal(*X[:, [7, 150, 399]].T) + 0.15 * noise
    model = KernelRidgeCV(kernel=jk.RBF()).fit(X[:rows], y[:rows])
    score = model.score(X[rows:], y[rows:])
    assert score > 0.85 and model.best_score_ < score + 0.1


def test_columns_that_have_a_signal_only_together():
    X, noise = wide(200, 40, 0)
    y = X[:, 1] + 0.05 * noise
    X[:, 1] = X[:, 0] + 0.02 * X[:, 1]
    assert error_of(RIDGE, X, y, 200, ard=True) < 0.1


def test_a_prior_gives_the_mode_of_the_posterior(x64):
    (X, y), model = wave(150), jk.GaussianProcess(jk.RBF(0.3), noise=0.1)

    def prior(model):
        return -(jnp.log(model.kernel.gamma / 3) ** 2) * 20

    def posterior(model):
        return jk.marginal_loss(model, X, y) - prior(model)

    result = jk.tune(model, X, y, prior=prior)
    assert_allclose(result.loss, posterior(result.model), 1e-9)
    assert_allclose(result.loss, by_bfgs(posterior, model), atol=0.02)
    with pytest.raises(ValueError, match="one number"):
        jk.tune(model, X, y, prior=prior, ard=True)


def test_the_end_of_a_name_serves_where_it_is_unambiguous():
    X, y = wave(150)
    result = jk.tune(RIDGE, X, y, fixed="alpha", bounds={"gamma": (2, 5)})
    assert result.model.alpha == 1 and result.at_bounds == ["kernel__gamma"]
    assert "kernel__k2__k2__period" not in jk.unconstrain(seasonal(1.0), ["period"])[0]
    # The model's own alpha has the whole name, and so wins over the kernel's.
    assert "kernel__alpha" in jk.unconstrain(jk.Ridge(jk.RationalQuadratic()), ["alpha"])[0]
    with pytest.raises(ValueError, match=r"'gamma' is ambiguous.*kernel__k1__k2__gamma"):
        jk.tune(seasonal(1.0), X, y, fixed=["gamma"])
    with pytest.raises(ValueError, match="both fixed and given bounds"):
        jk.tune(RIDGE, X, y, fixed=["gamma"], bounds={"kernel__gamma": (2, 5)})


def test_the_preset_takes_kernels_and_their_names():
    X, _ = wave(150)
    y = X @ [1, -2, 3]
    assert isinstance(KernelRidgeCV(kernel=[jk.Laplacian(), "linear"]).fit(X, y).kernel_, jk.Linear)
    assert KernelRidgeCV(kernel="linear").fit(X, y).best_score_ > 0.999
    assert KernelRidgeCV(kernel=jk.RBF()).fit(X, y).kernel_.gamma.shape == (3,)
    with pytest.raises(ValueError, match="kernel must be"):
        KernelRidgeCV(kernel="precomputed").fit(X, y)
