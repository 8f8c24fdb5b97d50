"""Conformal intervals, beside MAPIE's CV+ around the same model."""

import numpy as np

from experiments.benchmarks.measure import Table, once
from jaxkern.estimators import KernelRidgeCV


def ours(X, y, queries):
    return KernelRidgeCV().fit(X, y).predict_interval(queries)


def by_mapie(X, y, queries):
    from mapie.regression import CrossConformalRegressor

    model = CrossConformalRegressor(KernelRidgeCV(), 0.9, method="plus", random_state=0)
    return model.fit_conformalize(X, y).predict_interval(queries)[1][..., 0]


def intervals(library):
    columns = "coverage %", "MAPIE coverage %", "width ratio", "ours s", "MAPIE s", "×"
    table = Table("set", "rows", "tested", *columns)
    for name, (X, y, X_test, y_test) in library.splits(classes=False, most=1000, tested=0.4):
        ours(X[:300], y[:300], X_test)  # Both then use the same compiled programs.
        times, bounds = zip(*(once(find, X, y, X_test) for find in (ours, by_mapie)), strict=True)
        covered = [
            100 * np.mean((low <= y_test) & (y_test <= high))
            for low, high in np.swapaxes(bounds, 1, 2)
        ]
        widths = np.diff(bounds).mean((1, 2))
        table.add(
            name, len(y), len(y_test), *covered, widths[0] / widths[1], *times, times[1] / times[0]
        )
    table.add_means()


TABLES = {"intervals": intervals}
