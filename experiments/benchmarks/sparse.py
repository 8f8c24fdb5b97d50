"""Sparse Gaussian processes: the bound beside GPJax's, a million rows, and coverage."""

import functools

import equinox as eqx
import jax
import numpy as np
from sklearn.metrics import root_mean_squared_error

import jaxkern as jk
from experiments.benchmarks.datasets import friedman
from experiments.benchmarks.measure import Table, measured, warm
from jaxkern.params import hyperparameters
from jaxkern.selection.objectives import Marginal

_CENTERS, _GAMMA, _NOISE = 500, 0.05, 0.1
_loss_and_gradient = jax.jit(jax.value_and_grad(jk.marginal_loss))


def _model(X):
    solver = jk.Nystrom(centers=X[:_CENTERS], tune_centers=True)
    return jk.GaussianProcess(jk.RBF(np.full(X.shape[1], _GAMMA)), _NOISE, solver=solver)


def _traced(X, y):
    with jax.enable_x64(True):
        loss, slopes = _loss_and_gradient(_model(X), X, y)
        return float(loss), np.asarray(slopes.kernel.gamma), np.asarray(slopes.solver.centers)


def _direct(X, y):
    """One step of `tune`."""
    model = _model(X)
    values = {name: found.value for name, found in hyperparameters(model).items()}
    with jax.enable_x64(True):
        found = Marginal.of(model, X, y, np.ones(len(X))).evaluate(model, values)
        slopes = found.slopes()
    return found.loss, slopes["kernel__gamma"], slopes["solver__centers"]


@functools.cache
def _peer_gradient():
    import gpjax as gpx

    def loss(free, X, y):
        gamma, amplitude, noise, centers = free
        kernel = gpx.kernels.RBF(lengthscale=(2 * gamma) ** -0.5, variance=amplitude)
        prior = gpx.gps.Prior(kernel=kernel, mean_function=gpx.mean_functions.Zero(), jitter=1e-10)
        model = prior * gpx.likelihoods.Gaussian(obs_stddev=noise**0.5)
        family = gpx.variational_families.CollapsedVariationalGaussian(model, centers)
        return -gpx.objectives.collapsed_elbo(family, gpx.Dataset(X, y[:, None]))

    return eqx.filter_jit(jax.value_and_grad(loss))


def _peer(X, y):
    with jax.enable_x64(True):
        free = np.full(X.shape[1], _GAMMA), np.array(1.0), np.array(_NOISE), X[:_CENTERS]
        loss, slopes = _peer_gradient()(free, X, y)
        return float(loss), np.asarray(slopes[0]), np.asarray(slopes[-1])


def bound(library):
    """The value, and its gradient in every hyperparameter and centre, on 50,000 rows."""
    table = Table("method", "first call s", "warm s", "×", "MB", "value", "gradient")
    data, peer = friedman(50_000), None
    for name, method in [("GPJax", _peer), ("under `jit`", _traced), ("in `tune`", _direct)]:
        first, peak, found = measured(method, *data)
        seconds, _ = warm(method, *data, budget=3)
        peer_seconds, expected = peer = peer or (seconds, found)
        value, *slopes = (
            np.abs(ours - theirs).max() / np.abs(theirs).max()
            for ours, theirs in zip(found, expected, strict=True)
        )
        differences = f"{value:.0e}", f"{max(slopes):.0e}"
        table.add(name, first, seconds, peer_seconds / seconds, peak / 1e6, *differences)


def _tuned(X, y, X_test, y_test, solver):
    """The test error, and the share of test rows inside 95% intervals."""
    fitted = jk.tune(jk.GaussianProcess(jk.RBF(), solver=solver), X, y).fitted
    mean, variance = fitted.predict(X_test), fitted.variance(X_test, noise=True)
    inside = np.mean((mean - y_test) ** 2 <= 1.96**2 * variance)
    return root_mean_squared_error(y_test, mean), 100 * float(inside)


def million(library):
    table, rows = Table("rows", "centres", "s", "MB", "test RMSE", "covered %"), 1_000_000
    X, y = friedman(rows + 20_000)
    split = X[:rows], y[:rows], X[rows:], y[rows:]
    seconds, peak, found = measured(_tuned, *split, jk.Nystrom(_CENTERS))
    table.add(rows, _CENTERS, seconds, peak / 1e6, *found)


def coverage(library):
    """With a centre for every four rows, up to 500. A small set gives the mean of five splits."""
    table = Table("set", "rows", "centres", "test RMSE", "covered %")
    for splits in zip(*(library.splits(classes=False, seed=s) for s in range(5)), strict=True):
        name, rows = splits[0][0], len(splits[0][1].y)
        solver = jk.Nystrom(min(_CENTERS, rows // 4))
        taken = splits if rows < 2000 else splits[:1]
        found = [_tuned(*split.standardised(), solver) for _, split in taken]
        table.add(name, rows, solver.n_centers, *np.mean(found, 0).tolist())


TABLES = {"sparse-bound": bound, "sparse-million": million, "sparse-coverage": coverage}
