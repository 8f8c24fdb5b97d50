"""What a script sees: each fit's first call, and a learning curve, in new processes."""

import subprocess
import sys

import numpy as np
from sklearn import kernel_ridge, svm

import jaxkern as jk
from experiments.benchmarks.datasets import friedman
from experiments.benchmarks.measure import Table, measured, once, warm
from jaxkern import estimators as e

MODELS = {
    "`KernelRidge`": e.KernelRidge(kernel="rbf"),
    "`KernelRidge`, Matérn": e.KernelRidge(kernel=jk.Matern(gamma=0.1), fit_intercept=True),
    "`KernelRidge`, linear": e.KernelRidge(),
    "`KernelRidge`, `CG`": e.KernelRidge(kernel="rbf", solver=jk.CG()),
    "`KernelRidge`, `Nystrom`": e.KernelRidge(kernel="rbf", solver=jk.Nystrom(150)),
    "`GaussianProcessRegressor`": e.GaussianProcessRegressor(alpha=0.1, optimizer=None),
    "`KernelPCA`": e.KernelPCA(5, kernel="rbf"),
    "`SVC`": e.SVC(),
    "`SVR`": e.SVR(),
    "`OneClassSVM`": e.OneClassSVM(),
}


def import_seconds():
    program = "import time; t = time.perf_counter(); import jax; print(time.perf_counter() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3))


def fit_and_predict(model, X, y):
    model.fit(X, y > 0 if isinstance(model, e.SVC) else y)
    return (model.transform if isinstance(model, e.KernelPCA) else model.predict)(X[:1000])


def first_and_warm(model, X, y):
    return once(fit_and_predict, model, X, y)[0], warm(fit_and_predict, model, X, y, budget=0.3)[0]


def overheads(library):
    unit, sizes = import_seconds(), (300, 5000)
    print(f"`import jax` takes {unit:.2f} s.\n")
    figures = "first call s", "warm s", "added imports"
    table = Table("fit and predict", *(f"{rows:,} rows: {f}" for rows in sizes for f in figures))
    for name, model in MODELS.items():
        times = [measured(first_and_warm, model, *friedman(rows))[2] for rows in sizes]
        table.add(
            name, *(x for first, again in times for x in (first, again, (first - again) / unit))
        )


def learning_curve(model, X, y):
    for rows in np.linspace(150, len(X), 20).astype(int):
        model.fit(X[:rows], y[:rows]).predict(X[-1000:])


def learning_curves(library):
    X, y = friedman(3000)
    table = Table("20 sizes up to 3,000 rows", "first call s", "scikit-learn s", "×")
    for name, ours, peer, targets in [
        ("`KernelRidge`", e.KernelRidge(kernel="rbf"), kernel_ridge.KernelRidge(kernel="rbf"), y),
        ("`SVC`", e.SVC(), svm.SVC(cache_size=2000), y > 0),
    ]:
        first, theirs = (measured(learning_curve, model, X, targets)[0] for model in (ours, peer))
        table.add(name, first, theirs, theirs / first)


TABLES = {"first-calls": overheads, "learning-curves": learning_curves}
