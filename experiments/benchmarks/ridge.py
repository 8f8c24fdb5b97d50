"""Kernel ridge: tuning, leave-one-out, fitting and predicting."""

import functools

import equinox as eqx
import jax
import numpy as np
from sklearn import kernel_ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV, cross_val_score

import jaxkern as jk
from experiments.benchmarks.datasets import friedman
from experiments.benchmarks.measure import Table, fresh, measured, once, warm
from jaxkern.estimators import GradientSearchCV, KernelRidge, KernelRidgeCV

GRID = {"alpha": np.logspace(-6, 1, 8), "gamma": np.logspace(-3, 1, 9)}


def by_grid(X, y):
    return GridSearchCV(kernel_ridge.KernelRidge(kernel="rbf"), GRID, cv=5, n_jobs=2).fit(X, y)


def by_gradient(X, y):
    return GradientSearchCV(KernelRidge(kernel="rbf"), GRID).fit(X, y)


def by_tune(X, y):
    return jk.tune(jk.Ridge(jk.RBF()), X, y).fitted


def by_preset(X, y):
    return KernelRidgeCV().fit(X, y)


def by_himalaya(X, y):
    from himalaya.kernel_ridge import KernelRidgeCV

    fits = (
        KernelRidgeCV(GRID["alpha"], kernel="rbf", kernel_params={"gamma": gamma}, warn=False)
        for gamma in GRID["gamma"]
    )
    return max((fit.fit(X, y) for fit in fits), key=lambda fit: np.max(fit.cv_scores_))


def by_optuna(X, y):
    import optuna

    def score(trial):
        params = {n: trial.suggest_float(n, v[0], v[-1], log=True) for n, v in GRID.items()}
        model = kernel_ridge.KernelRidge(kernel="rbf", **params)
        return cross_val_score(model, X, y, cv=5, n_jobs=2).mean()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(score, n_trials=30)
    return kernel_ridge.KernelRidge(kernel="rbf", **study.best_params).fit(X, y)


def _tuning(library, rows, methods):
    """Each method's speed-up over the grid, and its test RMSE over the grid's."""
    is_ours = methods is not PEERS
    figures = ("first call ×", "warm ×", "RMSE ratio") if is_ours else ("×", "RMSE ratio")
    table = Table("set", "grid s", *(f"{name} {figure}" for name in methods for figure in figures))
    for name, raw in library.splits(classes=False, least=rows, most=rows):
        split = raw.standardised()
        by_grid(split.X[:50], split.y[:50])  # Starts the workers.
        grid_seconds, grid = once(by_grid, split.X, split.y)
        grid_error = root_mean_squared_error(split.y_test, grid.predict(split.X_test))
        cells = [grid_seconds]
        for method in methods.values():
            X, y, X_test, y_test = raw if method is by_preset else split
            times, model = (
                measured(_calls, 2, method, X, y)[2] if is_ours else _calls(1, method, X, y)
            )
            error = root_mean_squared_error(y_test, model.predict(X_test))
            cells += [*(grid_seconds / seconds for seconds in times), error / grid_error]
        table.add(name, *cells)
    table.add_means()


def _calls(count, method, X, y):
    times, models = zip(*(once(method, X, y) for _ in range(count)), strict=True)
    return times, models[0]


OURS = {"`tune`": by_tune, "`GradientSearchCV`": by_gradient}
PRESET = {"`KernelRidgeCV`": by_preset}
PEERS = {"himalaya": by_himalaya, "Optuna": by_optuna}


_loo_and_gradient = jax.jit(jax.value_and_grad(jk.loo_loss))


def loo_gradient(X, y):
    with jax.enable_x64(True):
        model = jk.Ridge(jk.RBF(np.full(X.shape[1], 0.05)), 0.1)
        return jax.block_until_ready(_loo_and_gradient(model, X, y))


def gpjax_gradient(objective, X, y):
    with jax.enable_x64(True):
        import gpjax as gpx

        kernel = gpx.kernels.RBF(lengthscale=jax.numpy.full(X.shape[1], 10**0.5))
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel)
        model = prior * gpx.likelihoods.Gaussian(obs_stddev=0.1**0.5)
        function = eqx.filter_jit(eqx.filter_value_and_grad(getattr(gpx.objectives, objective)))
        data = gpx.Dataset(jax.numpy.asarray(X), jax.numpy.asarray(y[:, None]))
        return jax.block_until_ready(function(model, data))


def operations(library):
    table = Table("work", "peer", "ours s", "peer s", "×", "first call s", "ours MB", "peer MB")

    def compare(work, peer_name, ours, peer, *arguments):
        (first, our_bytes), (_, peer_bytes) = fresh(ours, *arguments), fresh(peer, *arguments)
        (seconds, _), (peer_seconds, _) = warm(ours, *arguments), warm(peer, *arguments)
        times = seconds, peer_seconds, peer_seconds / seconds, first
        table.add(work, peer_name, *times, our_bytes / 1e6, peer_bytes / 1e6)

    for rows, alpha in [(4000, 1.0), (8000, 1.0), (4000, 1e-5), (8000, 1e-5)]:
        ours, peer = (kind(alpha, kernel="rbf") for kind in (KernelRidge, kernel_ridge.KernelRidge))
        data, work = friedman(rows), f"{rows:,} rows, alpha {alpha:g}"
        compare(f"fit, {work}", "scikit-learn", ours.fit, peer.fit, *data)
        if alpha == 1:
            queries = friedman(30_000)[0]
            np.testing.assert_allclose(ours.predict(queries), peer.predict(queries), atol=1e-9)
            compare(f"predict 30,000, {work}", "scikit-learn", ours.predict, peer.predict, queries)
    work = "leave-one-out and gradient, 4,096 rows"
    compare(
        work,
        "GPJax",
        loo_gradient,
        functools.partial(gpjax_gradient, "conjugate_loocv"),
        *friedman(4096),
    )


TABLES = {
    "ridge-tuning-2000": lambda library: _tuning(library, 2000, OURS | PRESET),
    "ridge-tuning-peers": lambda library: _tuning(library, 2000, PEERS),
    "ridge-tuning-4000": lambda library: _tuning(library, 4000, OURS),
    "ridge-operations": operations,
}
