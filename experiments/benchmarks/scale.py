"""Tens of thousands to a million rows. A first call is in a fresh process."""

import jax
import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.pipeline import make_pipeline

import jaxkern as jk
from experiments.benchmarks.datasets import friedman
from experiments.benchmarks.measure import Table, measured, warm
from jaxkern.estimators import KernelRidgeCV


def _features(X):
    return Nystroem(gamma=0.1, n_components=2000, random_state=0).fit(X)


def _ours(X, y, queries, centers):
    return _predictions(
        jk.Ridge(jk.RBF(0.1), 1e-3, True, jk.Nystrom(centers=centers)), X, y, queries
    )[0]


def _peer(X, y, queries, centers):
    return make_pipeline(_features(X), Ridge(1e-3)).fit(X, y).predict(queries)


def _predictions(model, X, y, queries):
    fitted = model.fit(X, y)
    return fitted.predict(queries), fitted.info


def nystrom(library):
    table = Table("method", "rows", "first call s", "warm s", "MB", "test RMSE")
    for name, method, rows in [
        ("`Nystroem` + `Ridge`", _peer, 200_000),
        ("`Nystrom`", _ours, 200_000),
        ("`Nystrom`", _ours, 1_000_000),
    ]:
        X, y = friedman(rows + 5000)
        arguments = X[:rows], y[:rows], X[rows:], _features(X[:rows]).components_
        seconds, peak, found = measured(method, *arguments)
        again = warm(method, *arguments, budget=0)[0] if method is _ours and rows < 1e6 else None
        error = f"{root_mean_squared_error(y[rows:], found):.6f}"
        table.add(name, rows, seconds, again, peak / 1e6, error)


def _preset(X, y):
    return KernelRidgeCV().fit(X, y)


def exact(library):
    """`KernelRidgeCV`, and both exact solvers at its hyperparameters, on up to 36,000 rows."""
    table = Table("set", "method", "s", "MB", "steps", "test RMSE")
    for name, (X, y, X_test, y_test) in library.splits(classes=False, most=36_000, tested=0.1):
        seconds, peak, tuned = measured(_preset, X, y)
        error = root_mean_squared_error(y_test, tuned.predict(X_test))
        table.add(name, "`KernelRidgeCV()`", seconds, peak / 1e6, None, error)
        for solver in (jk.CG(1e-6), jk.Cholesky()):
            model = jk.Ridge(tuned.kernel_, tuned.alpha_, True, solver)
            seconds, peak, (found, info) = measured(_predictions, model, X, y, X_test)
            error, method = root_mean_squared_error(y_test, found), f"`{type(solver).__name__}`"
            table.add(name, method, seconds, peak / 1e6, int(info.steps), error)


def _hold_out_gradient(X, y):
    def loss(model, X, y):
        return ((model.fit(X[5000:], y[5000:]).predict(X[:5000]) - y[:5000]) ** 2).mean()

    with jax.enable_x64(True):
        model = jk.Ridge(jk.RBF(0.02), 0.1, solver=jk.CG(1e-6))
        return np.asarray(jax.jit(jax.grad(loss))(model, X, y).kernel.gamma)


def gradient(library):
    seconds, peak, _ = measured(_hold_out_gradient, *friedman(55_000))
    Table("work", "s", "MB").add("hold-out gradient through `CG`, 50,000 rows", seconds, peak / 1e6)


TABLES = {"nystrom": nystrom, "exact-large": exact, "cg-gradient": gradient}
