"""Each choice of size or precision, beside the same work without it. It must gain 20% to stay."""

import functools
from unittest import mock

import numpy as np
from sklearn.datasets import make_blobs, make_friedman1
from sklearn.preprocessing import scale

import jaxkern as jk
from experiments.benchmarks.datasets import friedman
from experiments.benchmarks.measure import Table, measured, once, warm

KERNEL = jk.RBF(0.05)
RIDGE = jk.Ridge(KERNEL, 0.1)
NEVER = 10**18


def fit(model, rows, columns=10, targets=1):
    X, y = map(scale, make_friedman1(rows, max(columns, 5), random_state=0))
    return functools.partial(model.fit, X[:, :columns], np.outer(y, range(1, targets + 1)))


def predict(model, rows, queries, columns=10, targets=1):
    fitted = fit(model, rows, columns, targets)()
    return functools.partial(fitted.predict, np.resize(fitted.centers, (queries, columns)))


def classes(count, rows, columns):
    X, y = make_blobs(rows, columns, centers=count, cluster_std=8, random_state=0)
    return jk.SVMClassifier(jk.RBF(1 / columns)), scale(X), y


def classify(*shape):
    model, X, y = classes(*shape)
    return functools.partial(model.fit(X, y).predict, X)


def nystrom(centers, rows):
    return fit(jk.Ridge(KERNEL, 1e-3, solver=jk.Nystrom(centers)), rows)


def never(*_):
    return False


# The switch and its work: what to replace, with what, and how to set the work up.
WARM = {
    "float32 factor: ridge, 5,000 rows": (
        "solvers.cholesky._suits_float32", never, lambda: fit(RIDGE, 5000),
    ),
    "stored wide matrix: ridge, 5,000 × 1,000": (
        "linalg.regularised.is_slow", never, lambda: fit(jk.Ridge(jk.RBF(1e-3)), 5000, 1000),
    ),
    "one check for all targets: ridge, 2,000 rows, 1,000 targets": (
        "linalg.regularised._MANY_TARGETS", NEVER, lambda: fit(RIDGE, 2000, 10, 1000),
    ),
    "primal: linear ridge, 2,000 rows": (
        "models.ridge.is_narrow", never, lambda: fit(jk.Ridge(jk.Linear()), 2000),
    ),
    "small tiles: leave-one-out, 60 rows": (
        "runtime.hardware._SMALL_TILE", 1,
        lambda: functools.partial(jk.tune, jk.Ridge(jk.RBF()), *friedman(60)),
    ),
    "long blocks: predict 30,000 from 4,000 rows": (
        "runtime.hardware._LONG_PRODUCT", NEVER, lambda: predict(RIDGE, 4000, 30_000),
    ),
    "differences: predict 30,000 × 2": (
        "kernels.distances._FEW_FEATURES", 0, lambda: predict(RIDGE, 2000, 30_000, 2),
    ),
    "sketched gradient: `tune`, 3,000 rows": (
        "selection.problem._SMALLEST_SKETCH", NEVER,
        lambda: functools.partial(jk.tune, RIDGE, *friedman(3000)),
    ),
    "one inverse: 20 folds, 1,500 rows": (
        "models.smoother.FEW_FOLDS", NEVER,
        lambda: functools.partial(jk.cv_loss, RIDGE, *friedman(1500), 20),
    ),
    "float32 steps: `CG`, 12,000 rows": (
        "linalg.iterative._MANY_ROWS", NEVER,
        lambda: fit(jk.Ridge(KERNEL, 0.1, solver=jk.CG(rank=500)), 12_000),
    ),
    "stored cross matrix: `CG`, 6,000 rows": (
        "linalg.preconditioner._MOST_STORED_BYTES", 0,
        lambda: fit(jk.Ridge(jk.RBF(0.2), 0.01, solver=jk.CG()), 6000),
    ),
    "sampled sums: `Nystrom(2000)`, 400,000 rows": (
        "linalg.subspace._EXTRA_PASSES", NEVER, lambda: nystrom(2000, 400_000),
    ),
    "raw sums: `Nystrom(1000)`, 50,000 rows": (
        "linalg.subspace._may_be_quick", never, lambda: nystrom(1000, 50_000),
    ),
    "Lanczos: PCA, 2,000 rows": (
        "linalg.eigen.is_iterative", never, lambda: fit(jk.PCA(KERNEL, 5), 2000),
    ),
    "one class at a time: predict 100 classes": (
        "models.svm.fits._MANY_CLASSES", NEVER, lambda: classify(100, 3000, 20),
    ),
    "stored wide matrix: SVM, 3,000 × 800": (
        "models.svm.base.is_slow", never,
        lambda: functools.partial(jk.SVMClassifier.fit, *classes(10, 3000, 800)),
    ),
    "shared support matrix: `tune`, 10 classes": (
        "qp.pullback._MOST_STORED", 0, lambda: functools.partial(jk.tune, *classes(10, 1000, 20)),
    ),
}  # fmt: skip
FIRST = {
    "prepared rows: first ridge fit, 1,000 rows": (
        "kernels.stationary.host_factors", lambda *_: None, lambda: fit(RIDGE, 1000),
    ),
    "stored small matrix: first ridge fit, 1,000 rows": (
        "linalg.regularised._SLIGHT_BYTES", 0, lambda: fit(RIDGE, 1000),
    ),
    "products from the tile: first predict of 3 targets": (
        "linalg.programs._FEW_VALUES", 0, lambda: predict(RIDGE, 1000, 1000, 10, 3),
    ),
}  # fmt: skip


def _seconds(name, is_on):
    target, replacement, prepare = (WARM | FIRST)[name]
    if not is_on:
        mock.patch(f"jaxkern.{target}", replacement).start()
    return (once(prepare()) if name in FIRST else warm(prepare(), budget=0.6))[0]


def switches(library):
    table = Table("switch", "with s", "without s", "×")
    for name in WARM | FIRST:
        on, off = (measured(_seconds, name, is_on)[2] for is_on in (True, False))
        table.add(name, on, off, off / on)


TABLES = {"switches": switches}
