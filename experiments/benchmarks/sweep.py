"""Every public operation beside scikit-learn's, over odd shapes, from the worst ratio up."""

import subprocess
import sys
import tempfile

import numpy as np
from sklearn import decomposition, gaussian_process, kernel_ridge, svm
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.gaussian_process.kernels import RBF
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

import jaxkern as jk
from experiments.benchmarks.measure import Table, best_of_some, fresh, once, resident, warm
from jaxkern import estimators

PEERS = {
    "KernelRidge": kernel_ridge.KernelRidge(kernel="rbf"),
    "SVC": svm.SVC(cache_size=2000),
    "SVR": svm.SVR(cache_size=2000),
    "OneClassSVM": svm.OneClassSVM(cache_size=2000),
    "KernelPCA": decomposition.KernelPCA(5, kernel="rbf"),
    "GaussianProcessRegressor": gaussian_process.GaussianProcessRegressor(
        alpha=0.1, optimizer=None
    ),
}
CORE = {
    "KernelRidge": jk.Ridge,
    "SVC": jk.SVMClassifier,
    "SVR": jk.SVMRegressor,
    "OneClassSVM": jk.OneClass,
    "KernelPCA": lambda kernel: jk.PCA(kernel, 5),
    "GaussianProcessRegressor": lambda kernel: jk.GaussianProcess(kernel, 0.1),
}
# Each is an estimator, rows, features, targets or classes, and a kernel.
CASES = [
    *(
        (name, *shape, 1, "rbf")
        for name in PEERS
        for shape in [(200, 10), (1000, 2), (1500, 2000), (3000, 40)]
    ),
    *((name, 20_000, 10, 1, "rbf") for name in ("SVC", "SVR", "OneClassSVM")),
    *(("KernelRidge", 2000, 20, targets, "rbf") for targets in (30, 1000)),
    *(("SVC", 3000, 20, classes, "rbf") for classes in (10, 100)),
    *(
        (name, 2000, 20, 1, kernel)
        for name in ("KernelRidge", "SVC")
        for kernel in ("linear", "poly")
    ),
    *(("KernelRidge", 2000, 20, 1, kernel) for kernel in ("laplacian", "cosine")),
    ("SVC", 2000, 20, 1, "sigmoid"),
]


def _data(name, rows, features, outputs):
    informative = min(features, 10)
    shape = {"n_informative": informative, "n_redundant": 0, "n_clusters_per_class": 1}
    classes = max(outputs, 2) if name == "SVC" else 2
    X, y = make_classification(rows, features, n_classes=classes, random_state=1, **shape)
    X, rng = scale(X), np.random.default_rng(1)
    targets = np.sin(X @ rng.normal(size=(features, outputs)) / features**0.5).squeeze()
    return X, y if name == "SVC" else targets + 0.1 * rng.normal(size=targets.shape)


def _ours(name, peer):
    skipped = "probability", "cache_size"
    shared = {key: value for key, value in peer.get_params(False).items() if key not in skipped}
    return getattr(estimators, name)(**shared)


def _rows_of(name, rows, features, outputs, kernel):
    """For each operation: its name, the peer's time, and ours first, warm and through the core."""
    (X, y), peer = _data(name, rows, features, outputs), clone(PEERS[name])
    peer.set_params(kernel=RBF((features / 2) ** 0.5) if "Process" in name else kernel)
    ours, core = _ours(name, peer), CORE[name](jk.RBF(1 / features))
    fitted = core.fit(X, y) if kernel == "rbf" else None
    method = "transform" if "PCA" in name else "predict"
    # On the training array itself, NumPy would notice the symmetry and halve the peer's work.
    operations = [("fit", "fit", core, (X, y)), (method, method, fitted, (X[:5000] + 0.01,))]
    operations += [(f"{method} one row", method, fitted, (X[:1],))] * (rows == 200)
    for label, attribute, inner, arguments in operations:
        first, _ = once(getattr(ours, attribute), *arguments)
        seconds, _ = warm(getattr(ours, attribute), *arguments, budget=0.1)
        direct = warm(getattr(inner, attribute), *arguments, budget=0.1)[0] if fitted else None
        yield label, best_of_some(getattr(peer, attribute), *arguments)[0], first, seconds, direct


def sweep(library):
    """A first call here is the first at that shape, in a process that has run others."""
    rows = []
    for name, count, features, outputs, kernel in CASES:
        shape = (
            f"{count:,} × {features:,}"
            + f" → {outputs:,}" * (outputs > 1)
            + f", {kernel}" * (kernel != "rbf")
        )
        for label, peer, first, seconds, direct in _rows_of(name, count, features, outputs, kernel):
            times = (None if t is None else 1000 * t for t in (peer, seconds, direct, first))
            rows.append((f"`{name}` {label}", shape, peer / seconds, *times))
    table = Table("work", "shape", "×", "peer ms", "estimator ms", "core ms", "first call ms")
    for row in sorted(rows, key=lambda row: row[2]):
        table.add(*row)


def _grid(machine, X, y):
    GridSearchCV(machine, {"C": np.logspace(-1, 3, 5), "gamma": np.logspace(-4, 0, 5)}).fit(X, y)


def _import_seconds():
    """What `import jaxkern` adds to `import jax`, and that. With bytecode, as when installed."""
    program = (
        "from time import perf_counter as now\n"
        "a = now(); import jax; b = now(); import jaxkern; print(now() - b, b - a)"
    )
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", program]
        runs = [subprocess.check_output(command).split() for _ in range(6)]
    return np.array(runs[1:], float).min(0)


def overheads(library):
    table, data = Table("work", "ours", "beside"), _data("SVC", 2000, 20, 2)
    table.add("`import jaxkern` after `import jax`, beside that, s", *_import_seconds())
    firsts = (fresh(_grid, machine, *data)[0] for machine in (estimators.SVC(), PEERS["SVC"]))
    table.add("`GridSearchCV` around `SVC`, 2,000 rows, first call, s", *firsts)
    sizes, peaks = np.random.default_rng(0).integers(50, 1000, 1000), []
    for half in np.split(sizes, 2):
        for size in half:
            estimators.KernelRidge(kernel="rbf").fit(data[0][:size], data[1][:size])
        peaks.append(resident() / 1e6)
    table.add("MB after 1,000 fits of random sizes, beside after 500", *peaks[::-1])


def growth(library):
    """Time and peak memory on n rows and on ten times as many, beside the method's own order."""
    table = Table("work", "rows", "s", "s at 10×", "MB", "MB at 10×", "order of time")
    for name, rows, order in [
        ("KernelRidge", 1000, "n³"),
        ("GaussianProcessRegressor", 1000, "n³"),
        ("KernelPCA", 1000, "n²"),
        ("SVC", 5000, "n² to n³"),
        ("SVR", 3000, "n² to n³"),
    ]:
        ours = _ours(name, PEERS[name])
        sets = [_data(name, count, 10, 1) for count in (rows, 10 * rows)]
        seconds = [warm(ours.fit, *data, budget=0.3)[0] for data in sets]
        peaks = [fresh(clone(ours).fit, *data)[1] / 1e6 for data in sets]
        table.add(f"`{name}` fit", rows, *seconds, *peaks, order)


TABLES = {"sweep": sweep, "overheads": overheads, "growth": growth}
