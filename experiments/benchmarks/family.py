"""Gaussian processes, kernel PCA, the ridge classifier and the Gram matrix of each kernel."""

import warnings

import jax
import numpy as np
from sklearn import decomposition, gaussian_process
from sklearn.datasets import load_digits
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise
from sklearn.model_selection import GridSearchCV, train_test_split

import jaxkern as jk
from experiments.benchmarks.datasets import Split, friedman
from experiments.benchmarks.measure import Table, best_of_some, fresh, once, warm
from experiments.benchmarks.ridge import gpjax_gradient
from jaxkern import estimators

_marginal_and_gradient = jax.jit(jax.value_and_grad(jk.marginal_loss))


def marginal_gradient(X, y):
    with jax.enable_x64(True):
        model = jk.GaussianProcess(jk.RBF(np.full(X.shape[1], 0.05)), 0.1)
        return jax.block_until_ready(_marginal_and_gradient(model, X, y))


def _table():
    return Table("work", "peer", "ours s", "peer s", "×", "first call s", "check")


def gaussian_processes(library):
    warnings.filterwarnings("ignore", ".*bound")
    table, data = _table(), friedman(4096)
    first, _ = fresh(marginal_gradient, *data)
    seconds, (loss, _) = warm(marginal_gradient, *data)
    peer_seconds, (likelihood, _) = warm(gpjax_gradient, "conjugate_mll", *data)
    times = (seconds, peer_seconds, peer_seconds / seconds, first)
    check = f"{float(loss) / -float(likelihood) - 1:.0e}"
    table.add("likelihood and gradient, 4,096 rows", "GPJax", *times, check)

    kernel = 1.0 * gp.RBF(np.ones(10)) + gp.WhiteKernel()
    ours, peer = (kind.GaussianProcessRegressor(kernel) for kind in (estimators, gaussian_process))
    data, queries = friedman(2000), friedman(20_000)[0]
    first, _ = fresh(ours.fit, *data)
    (seconds, _), (peer_seconds, _) = warm(ours.fit, *data), once(peer.fit, *data)
    gain = ours.log_marginal_likelihood_value_ - peer.log_marginal_likelihood_value_
    times = seconds, peer_seconds, peer_seconds / seconds, first
    table.add("`fit` with tuning, 2,000 rows", "scikit-learn", *times, f"{gain:+.4f}")

    ours.set_params(kernel=peer.kernel_, optimizer=None).fit(*data)
    first, _ = fresh(ours.predict, queries, True)
    (seconds, found), (peer_seconds, expected) = (
        warm(m.predict, queries, True) for m in (ours, peer)
    )
    times = (seconds, peer_seconds, peer_seconds / seconds, first)
    check = f"{np.abs(np.subtract(found, expected)).max():.0e}"
    table.add("mean and deviation, 20,000 queries", "scikit-learn", *times, check)
    with jax.enable_x64(True):
        square = jax.device_put(np.ones((1000, 1000)))  # Where a product runs fastest.
        flops = 40 * warm(lambda: jax.block_until_ready(square @ square))[0]
    table.add("the same", "a product of n² q flops", seconds, flops, flops / seconds, None, None)


def coverage(library):
    """The share of test rows inside 95% intervals, over five splits."""
    table = Table("set", "rows", "covered %")
    by_seed = (library.splits(classes=False, most=2000, seed=seed, raw=True) for seed in range(5))
    for splits in zip(*by_seed, strict=True):
        inside = []
        for _, split in splits:
            X, y, X_test, y_test = split.standardised()
            fitted = jk.tune(jk.GaussianProcess(jk.RBF()), X, y).fitted
            errors = fitted.predict(X_test) - y_test
            inside.append(np.mean(errors**2 <= 1.96**2 * fitted.variance(X_test, noise=True)))
        table.add(splits[0][0], len(y), 100 * float(np.mean(inside)))


def principal_components(library):
    table = _table()
    for rows in (4000, 10_000):
        X, params = friedman(rows)[0], {"n_components": 20, "kernel": "rbf"}
        ours = estimators.KernelPCA(**params)
        first, (seconds, _) = fresh(ours.fit, X)[0], warm(ours.fit, X)
        peers = {
            solver: warm(decomposition.KernelPCA(eigen_solver=solver, **params).fit, X)
            for solver in ("arpack", "randomized")
        }
        solver = min(peers, key=lambda solver: peers[solver][0])
        check = np.abs(ours.transform(X[:99]) - peers["arpack"][1].transform(X[:99])).max()
        times = seconds, peers[solver][0], peers[solver][0] / seconds, first
        table.add(f"20 components, {rows:,} rows", solver, *times, f"{check:.0e}")


def _tanimoto(X):
    return 1 - pairwise.pairwise_distances(X > 0.5, metric="jaccard")


KERNELS = {
    "`Linear`": (jk.Linear(), pairwise.linear_kernel),
    "`Polynomial`": (jk.Polynomial(3, 0.01), lambda X: pairwise.polynomial_kernel(X, gamma=0.01)),
    "`Sigmoid`": (jk.Sigmoid(0.01), lambda X: pairwise.sigmoid_kernel(X, gamma=0.01)),
    "`Cosine`": (jk.Cosine(), pairwise.cosine_similarity),
    "`Tanimoto`": (lambda X: jk.Tanimoto()(X > 0.5), _tanimoto),
    "`RBF`": (jk.RBF(0.01), lambda X: pairwise.rbf_kernel(X, gamma=0.01)),
    "`Matern(0.5)`": (jk.Matern(0.5, 0.02), gp.Matern(5, nu=0.5)),
    "`Matern(2.5)`": (jk.Matern(2.5, 0.02), gp.Matern(5, nu=2.5)),
    "`RationalQuadratic`": (jk.RationalQuadratic(5), gp.RationalQuadratic(5)),
    "`Periodic`": (jk.Periodic(5), gp.ExpSineSquared(5)),
    "`Laplacian`": (jk.Laplacian(0.01), lambda X: pairwise.laplacian_kernel(X, gamma=0.01)),
    "`Chi2`": (jk.Chi2(0.01), lambda X: pairwise.chi2_kernel(X, gamma=0.01)),
}


def gram_matrices(library):
    table = Table("kernel", "10 features, s", "×", "500 features, s", "×")
    for name, (ours, peer) in KERNELS.items():
        cells = []
        for features in (10, 500):
            X = np.random.default_rng(0).random((4000, features))
            seconds = warm(ours, X, budget=0.6)[0]
            cells += [seconds, best_of_some(peer, X)[0] / seconds]
        table.add(name, *cells)


def ridge_classifier(library):
    """Beside our `SVC`, whose answers are LIBSVM's, on the 5 × 5 grid."""
    table = Table("set", "rows", "grid s", "ours s", "SVC accuracy %", "ridge accuracy %")
    X, y = load_digits(return_X_y=True)
    parts = train_test_split(X, y, stratify=y, random_state=0)
    grid = {"C": np.logspace(-1, 3, 5), "gamma": np.logspace(-4, 0, 5)}
    for name, raw in [
        ("digits", Split(*parts[::2], *parts[1::2])),
        *library.splits(classes=True, most=4000),
    ]:
        X, y, X_test, y_test = raw.standardised()
        grid_seconds, svc = once(GridSearchCV(estimators.SVC(), grid).fit, X, y)
        seconds, ours = warm(
            estimators.GradientSearchCV(estimators.KernelRidgeClassifier()).fit, X, y, budget=0
        )
        accuracies = (100 * model.score(X_test, y_test) for model in (svc, ours))
        table.add(name, len(y), grid_seconds, seconds, *accuracies)


TABLES = {
    "gaussian-process": gaussian_processes,
    "coverage": coverage,
    "pca": principal_components,
    "gram": gram_matrices,
    "ridge-classifier": ridge_classifier,
}
