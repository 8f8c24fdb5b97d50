"""Bayesian optimisation: one loop, on our process and on scikit-learn's, and the cost of a row."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special
from sklearn import gaussian_process
from sklearn.gaussian_process import kernels as gp

import jaxkern as jk
from experiments.benchmarks.datasets import friedman
from experiments.benchmarks.measure import Table, measured, warm

FEATURES, FIRST_ROWS, STEPS, CANDIDATES = 6, 5, 100, 2000

_HEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
_WIDTHS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def hartmann(X):
    """Hartmann's function on the unit cube in six dimensions, whose least value is -3.322."""
    return -np.exp(-(_WIDTHS * (X[:, None] - _CENTRES) ** 2).sum(2)) @ _HEIGHTS


def expected_improvement(xp, normal_cdf, mean, deviation, best):
    z = (best - mean) / deviation
    return deviation * (z * normal_cdf(z) + xp.exp(-z * z / 2) / (2 * np.pi) ** 0.5)


class Ours:
    def __init__(self):
        self.model, self.compilations = jk.GaussianProcess(jk.Matern(2.5)), 0
        self._improvement = jax.jit(self._traced_improvement)

    def tune(self, X, y):
        self.fitted = jk.tune(self.model, X, y, ard=True).fitted

    def extend(self, X, y):
        self.fitted = self.fitted.update(X[-1:], y[-1:])

    def improvement(self, candidates, best):
        return np.asarray(self._improvement(self.fitted, candidates, best))

    def _traced_improvement(self, fit, candidates, best):
        self.compilations += 1
        mean, deviation = fit.predict(candidates), fit.variance(candidates, noise=True) ** 0.5
        return expected_improvement(jnp, jax.scipy.special.ndtr, mean, deviation, best)


class Peer:
    """Each search starts afresh, as `tune` does. Between searches it only refits."""

    compilations = 0

    def __init__(self):
        self.kernel = 1.0 * gp.Matern(np.ones(FEATURES), nu=2.5) + gp.WhiteKernel(0.05)

    def tune(self, X, y):
        self._fit(self.kernel, X, y)

    def extend(self, X, y):
        self._fit(self.fitted.kernel_, X, y, optimizer=None)

    def improvement(self, candidates, best):
        mean, deviation = self.fitted.predict(candidates, return_std=True)
        return expected_improvement(np, special.ndtr, mean, deviation, best)

    def _fit(self, kernel, X, y, **options):
        process = gaussian_process.GaussianProcessRegressor
        self.fitted = process(kernel, normalize_y=True, **options).fit(X, y)


class ResumingPeer(Peer):
    """Each search starts where the last one ended, which is quickest, but can leave it stuck."""

    def tune(self, X, y):
        super().tune(X, y)
        self.kernel = self.fitted.kernel_


def minimise(kind, tuning_period, seed):
    """The least value that the loop finds, and how often its acquisition function compiled."""
    warnings.simplefilter("ignore")
    rng, process = np.random.default_rng(seed), kind()
    X = rng.random((FIRST_ROWS, FEATURES))
    y = hartmann(X)
    for step in range(STEPS):
        (process.extend if step % tuning_period else process.tune)(X, y)
        candidates = rng.random((CANDIDATES, FEATURES))
        # Half of them lie near the best row so far.
        candidates[::2] = np.clip(X[y.argmin()] + 0.2 * (candidates[::2] - 0.5), 0, 1)
        chosen = candidates[[process.improvement(candidates, y.min()).argmax()]]
        X, y = np.vstack([X, chosen]), np.append(y, hartmann(chosen))
    return float(y.min()), process.compilations


def optimisation(library):
    """Each loop in a new process, so with all its compilation. Medians of three seeds."""
    table = Table("tuned every", "peer", "ours s", "peer s", "×", "compiled", "least", "peer's")
    for period in (1, 10):
        seconds, least, compilations = _medians(Ours, period)
        for name, kind in [("afresh", Peer), ("resuming", ResumingPeer)]:
            peer_seconds, peer_least, _ = _medians(kind, period)
            times = seconds, peer_seconds, peer_seconds / seconds
            table.add(period, name, *times, int(compilations), least, peer_least)


def _medians(kind, period):
    runs = (measured(minimise, kind, period, seed) for seed in range(3))
    return np.median([(seconds, *result) for seconds, _, result in runs], axis=0).tolist()


def updates(library):
    table = Table("rows", "`update` s", "new fit s", "×", "check")
    model = jk.GaussianProcess(jk.RBF(0.1), noise=0.1)
    for rows in (500, 2000, 6000):
        X, y = friedman(rows + 1)
        seconds, updated = warm(model.fit(X[:-1], y[:-1]).update, X[-1:], y[-1:], budget=0.5)
        fit_seconds, fitted = warm(model.fit, X, y, budget=0.5)
        check = np.abs(updated.predict(X[-99:]) - fitted.predict(X[-99:])).max()
        table.add(rows, seconds, fit_seconds, fit_seconds / seconds, f"{check:.0e}")


TABLES = {"optimisation": optimisation, "update": updates}
