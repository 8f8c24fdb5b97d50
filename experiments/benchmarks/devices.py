"""Our own times on the default device, with no peers, so that they finish in a few minutes."""

import numpy as np

import jaxkern as jk
from experiments.benchmarks.datasets import friedman
from experiments.benchmarks.measure import Table, once


def operations(library):
    table, (X, y) = Table("work", "first call s", "warm s"), friedman(100_000)
    kernel, few, more = jk.RBF(0.05), (X[:4000], y[:4000]), (X[:16_000], y[:16_000])
    fitted = jk.Ridge(kernel).fit(*few)
    works = {
        "ridge, 4,000 rows": lambda: jk.Ridge(kernel, 1e-3).fit(*few),
        "predict 100,000 rows": lambda: fitted.predict(X),
        "tune ridge, 4,000 rows": lambda: jk.tune(jk.Ridge(kernel), *few),
        "`CG`, 16,000 rows": lambda: jk.Ridge(kernel, 0.1, solver=jk.CG()).fit(*more),
        "`Nystrom(1000)`, 100,000 rows": lambda: jk.Ridge(kernel, solver=jk.Nystrom(1000)).fit(
            X, y
        ),
        "PCA, 4,000 rows": lambda: jk.PCA(kernel, 20).fit(few[0]),
        "SVM, 16,000 rows": lambda: jk.SVMClassifier(kernel, 10).fit(more[0], np.sign(more[1])),
    }
    for name, work in works.items():
        table.add(name, once(work)[0], once(work)[0])


TABLES = {"device": operations}
