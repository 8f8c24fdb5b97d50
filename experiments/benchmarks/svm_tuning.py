"""Tuning SVMs by gradient, beside a grid."""

import functools

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.metrics import root_mean_squared_error, zero_one_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from experiments.benchmarks.datasets import Split
from experiments.benchmarks.measure import Table, best_of_some, once
from experiments.benchmarks.svm import peers
from jaxkern import estimators

GRID = {"svm__C": np.logspace(-1, 3, 5), "svm__gamma": np.logspace(-4, 0, 5)}
GRIDS = {"SVC": GRID, "SVR": GRID | {"svm__epsilon": [0.01, 0.1, 0.3]}}


def _search(kind, machine, name):
    pipeline = Pipeline([("scale", StandardScaler()), ("svm", machine)])
    return kind(pipeline, GRIDS[name], cv=5, n_jobs=2)


def _compare(name, splits):
    """The grid runs on the peer that is faster at one fit with C=10."""
    table = Table("set", "rows", "grid s", "ours s", "first call s", "×", "grid error", "our error")
    error = zero_one_loss if name == "SVC" else root_mean_squared_error
    for key, split in splits:
        X, y, X_test, y_test = split
        scaled = split.standardised()[:2]
        peer = min(peers(name, C=10).values(), key=lambda p: best_of_some(clone(p).fit, *scaled)[0])
        grid_seconds, grid = once(_search(GridSearchCV, peer, name).fit, X, y)
        search = _search(estimators.GradientSearchCV, getattr(estimators, name)(), name)
        (first, _), (seconds, ours) = once(search.fit, X, y), once(search.fit, X, y)
        errors = (float(error(y_test, model.predict(X_test))) for model in (grid, ours))
        table.add(key, len(y), grid_seconds, seconds, first, grid_seconds / seconds, *errors)
    table.add_means()


def digits(library):
    X, y = load_digits(return_X_y=True)
    parts = (train_test_split(X, y, stratify=y, random_state=seed) for seed in range(10))
    _compare("SVC", ((f"split {i}", Split(*p[::2], *p[1::2])) for i, p in enumerate(parts)))


def sets(library, name):
    _compare(name, library.splits(classes=name == "SVC", most=4000))


TABLES = {
    "digits-tuning": digits,
    "svc-tuning": functools.partial(sets, name="SVC"),
    "svr-tuning": functools.partial(sets, name="SVR"),
}
