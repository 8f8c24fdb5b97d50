"""Tuning SVMs by gradient, beside a grid."""

import functools

import jax
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.metrics import root_mean_squared_error, zero_one_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from experiments.benchmarks.datasets import Split
from experiments.benchmarks.measure import Table, best_of_some, fresh, once, warm
from experiments.benchmarks.svm import peers
from jaxkern import estimators

GRID = {"svm__C": np.logspace(-1, 3, 5), "svm__gamma": np.logspace(-4, 0, 5)}
GRIDS = {"SVC": GRID, "SVR": GRID | {"svm__epsilon": [0.01, 0.1, 0.3]}}


def _pipeline(machine):
    return Pipeline([("scale", StandardScaler()), ("svm", machine)])


def _ours(name, **options):
    machine = getattr(estimators, name)()
    return estimators.GradientSearchCV(_pipeline(machine), GRIDS[name], cv=5, **options)


def _compare(name, split):
    """Seconds and test error, for the grid on the peer that fits faster at C=10, and for ours."""
    X, y, X_test, y_test = split
    scaled = split.standardised()[:2]
    error = zero_one_loss if name == "SVC" else root_mean_squared_error
    peer = min(peers(name, C=10).values(), key=lambda p: best_of_some(clone(p).fit, *scaled)[0])
    grid_seconds, grid = once(GridSearchCV(_pipeline(peer), GRIDS[name], cv=5, n_jobs=2).fit, X, y)
    seconds, ours = warm(_ours(name).fit, X, y, budget=0)
    return grid_seconds, seconds, *(error(y_test, fit.predict(X_test)) for fit in (grid, ours))


def digits(library):
    X, y = load_digits(return_X_y=True)
    parts = [train_test_split(X, y, stratify=y, random_state=seed) for seed in range(10)]
    grid, ours, *errors = np.mean(
        [_compare("SVC", Split(*p[::2], *p[1::2])) for p in parts], axis=0
    )
    first, _ = fresh(_ours("SVC").fit, *parts[0][::2])
    table = Table("grid s", "ours s", "×", "first call s", "grid accuracy %", "our accuracy %")
    table.add(grid, ours, grid / ours, first, *(f"{100 - 100 * error:.2f}" for error in errors))


def sets(library, name, most, seeds=1):
    """Means over the seeds. Speed is compared from 4,000 rows."""
    table = Table("set", "rows", "grid s", "ours s", "×", "grid error", "our error")
    by_seed = (library.splits(classes=name == "SVC", most=most, seed=seed) for seed in range(seeds))
    for splits in zip(*by_seed, strict=True):
        grid, ours, *errors = np.mean([_compare(name, split) for _, split in splits], axis=0)
        key, rows = splits[0][0], len(splits[0][1].y)
        table.add(key, rows, grid, ours, grid / ours if rows >= 4000 else None, *errors)
    table.add_means()


def relevance(library):
    """Test accuracy with one γ and with one for each feature, with and without noise columns."""
    table, rng = Table("set", "noise columns", "one γ", "`ard=True`"), np.random.default_rng(0)
    for key, (X, y, X_test, y_test) in library.splits(classes=True, most=4000):
        for extra in (0, 20):
            train, test = (np.c_[part, rng.normal(size=(len(part), extra))] for part in (X, X_test))
            fits = (_ours("SVC", ard=ard).fit(train, y) for ard in (False, True))
            table.add(key, extra, *(fit.score(test, y_test) for fit in fits))


def gradient_cost(library):
    """A fit with its predictions, alone and with the gradient for C and a γ for each feature."""
    table = Table("set", "hyperparameters", "fit s", "gradient s", "gradient / fit")
    for key, raw in library.splits(classes=True, least=4000, most=4000):
        X, y, X_test, _ = raw.standardised()
        labels, features = np.unique(y, return_inverse=True)[1], X.shape[1]
        model = jk.SVMClassifier(jk.RBF(np.full(features, 1 / features)), 10)

        def loss(model, X, queries, labels=labels):
            return (model.fit(X, labels).decision_function(queries) ** 2).mean()

        with jax.enable_x64(True):
            fit, both = (
                warm(_finished, jax.jit(function), model, X, X_test[:1000], budget=0.5)[0]
                for function in (loss, jax.value_and_grad(loss))
            )
        table.add(key, features + 1, fit, both - fit, both / fit - 1)


def _finished(function, *arguments):
    return jax.block_until_ready(function(*arguments))


TABLES = {
    "digits-tuning": digits,
    "svc-tuning": functools.partial(sets, name="SVC", most=5000),
    "svc-tuning-splits": functools.partial(sets, name="SVC", most=1000, seeds=20),
    "svc-tuning-large": functools.partial(sets, name="SVC", most=20_000),
    "svr-tuning": functools.partial(sets, name="SVR", most=4000),
    "svc-relevance": relevance,
    "svm-gradient": gradient_cost,
}
