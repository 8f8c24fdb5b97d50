"""Whether the searches end as well as a grid does, or as SciPy's BFGS does on a likelihood."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.flatten_util
import numpy as np
from scipy.optimize import minimize
from sklearn import kernel_ridge, svm
from sklearn.model_selection import GridSearchCV

import jaxkern as jk
from experiments.benchmarks.measure import Table, once
from experiments.benchmarks.problems import COUNT, problems
from jaxkern import estimators

PEERS = {"KernelRidge": kernel_ridge.KernelRidge, "SVC": svm.SVC, "SVR": svm.SVR}


class Outcome(NamedTuple):
    seconds: float
    score: float
    error: float


def outcome(search, kind, problem, **options):
    X, y, X_test, y_test = problem.split
    search = search(problem.pipeline(kind), problem.grid, cv=5, scoring=problem.scoring, **options)
    with warnings.catch_warnings(action="ignore"):
        seconds, _ = once(search.fit, X, y)
        return Outcome(
            seconds, search.best_score_, problem.test_error(search.score(X_test, y_test))
        )


def by_grid(problem):
    return outcome(GridSearchCV, PEERS[problem.model], problem, n_jobs=2)


def by_gradient(problem):
    return outcome(estimators.GradientSearchCV, getattr(estimators, problem.model), problem)


def against_the_grid(library):
    """Each problem that we lose, then the counts."""
    losses, results = Table("problem", "scorer", "grid score", "our score", "error ratio"), []
    for problem in problems(library):
        theirs, ours = by_grid(problem), by_gradient(problem)
        is_close = ours.score >= theirs.score - 0.01 * abs(theirs.score)
        ratio = (ours.error + 1e-12) / (theirs.error + 1e-12)
        results.append((is_close, ratio, theirs.seconds / ours.seconds))
        if not is_close or ratio > 1.1:
            losses.add(str(problem), problem.scoring, theirs.score, ours.score, ratio)
    print()
    table = Table(
        "problems", "count", "score within 1%", "error 10% worse", "10% better", "error ratio", "×"
    )
    for name, half in [("for design", slice(0, COUNT, 2)), ("held back", slice(1, COUNT, 2))]:
        is_close, ratio, speed = np.array(results[half]).T
        counts = map(int, (is_close.sum(), (ratio > 1.1).sum(), (ratio < 1 / 1.1).sum()))
        table.add(name, len(ratio), *counts, *np.exp(np.log([ratio, speed]).mean(1)))


def process(number):
    """A composite process at a plausible guess, and a series of trend, seasons and noise."""
    rng = np.random.default_rng(number)
    rows, period = rng.integers(150, 700), 10 ** rng.uniform(-1, 2)
    cycles = rng.uniform(6, 40)
    t = np.sort(rng.uniform(0, cycles, rows)) if number % 2 else np.linspace(0, cycles, rows)
    trend = rng.normal() * 20 * (t / cycles) ** rng.uniform(1, 2) + np.sin(rng.uniform(0.3, 1) * t)
    seasons = np.sin(2 * np.pi * t) * (2 + t / cycles) + rng.normal() * np.cos(4 * np.pi * t)
    y = trend + seasons + rng.uniform(0.05, 0.6) * rng.normal(size=rows)
    slow, season = jk.RBF((cycles * period) ** -2), jk.Periodic(1.0, period * rng.normal(1, 0.002))
    kernel = [
        y.var() * slow + 4.0 * slow * season + 0.5 * jk.RationalQuadratic(period),
        y.var() * slow + 4.0 * season + 0.5 * jk.Matern(1.5, period**-2),
        y.var() * jk.Matern(2.5, slow.gamma) + 4.0 * slow * season + 0.1 * jk.RBF(period**-2),
        (cycles * period) ** -2 * jk.Linear() + 4.0 * jk.RBF(0.01 / period**2) * season + slow,
    ][number // 2 % 4]
    return jk.GaussianProcess(kernel, noise=0.1, mean=y.mean()), period * t[:, None], y


def by_bfgs(model, X, y):
    params, rebuild = jk.unconstrain(model)
    with jax.enable_x64(True):
        start, unravel = jax.flatten_util.ravel_pytree(params)

        @jax.jit
        @jax.value_and_grad
        def loss(point):
            return jk.marginal_loss(rebuild(unravel(point)), X, y)

        def finite(point):
            value, gradient = map(np.asarray, loss(point))
            return (value, gradient) if np.isfinite(value) else (1e10, np.zeros_like(point))

        return float(minimize(finite, start, jac=True, method="BFGS").fun)


def against_bfgs(library):
    """Negative log likelihoods from the same start, with the seconds of first calls."""
    table = Table("process", "rows", "BFGS", "`tune`", "nats ahead", "BFGS s", "`tune` s")
    for number in range(20):
        model, X, y = process(number)
        peer_seconds, theirs = once(by_bfgs, model, X, y)
        seconds, ours = once(functools.partial(jk.tune, model), X, y)
        losses = (f"{value:.2f}" for value in (theirs, ours.loss, theirs - ours.loss))
        table.add(number, len(y), *losses, peer_seconds, seconds)


TABLES = {"against-the-grid": against_the_grid, "against-bfgs": against_bfgs}
