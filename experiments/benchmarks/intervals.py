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


def _compare(split):
    """For ours and for MAPIE's: the share that is covered, the mean width, and the seconds."""
    X, y, X_test, y_test = split
    found = []
    for find in (ours, by_mapie):
        seconds, bounds = once(find, X, y, X_test)
        low, high = bounds.T
        found.append([np.mean((low <= y_test) & (y_test <= high)), np.mean(high - low), seconds])
    return found


def intervals(library):
    """A set with few test rows gets the mean of four splits."""
    columns = "coverage %", "MAPIE coverage %", "width ratio", "ours s", "MAPIE s", "×"
    table = Table("set", "rows", *columns)
    by_seed = (library.splits(classes=False, most=2000, tested=0.4, seed=n) for n in range(2, 6))
    for named in zip(*by_seed, strict=True):
        (name, first), splits = named[0], [split for _, split in named]
        ours(first.X[:300], first.y[:300], first.X_test)  # Both then use the same programs.
        results = [_compare(split) for split in (splits if len(first.y_test) < 1000 else [first])]
        covered, widths, times = np.mean(results, axis=0).T
        ratios = widths[0] / widths[1], *times, times[1] / times[0]
        table.add(name, len(first.y), *(100 * covered), *ratios)
    table.add_means()


TABLES = {"intervals": intervals}
