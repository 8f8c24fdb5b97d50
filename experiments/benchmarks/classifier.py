"""Classifiers that give probabilities: the Gaussian process, and calibrated kernel ridge."""

import warnings

import numpy as np
from sklearn import gaussian_process
from sklearn.calibration import CalibratedClassifierCV
from sklearn.gaussian_process import kernels
from sklearn.metrics import log_loss

from experiments.benchmarks.measure import Table, fresh, measured, once, warm
from jaxkern import estimators


def _binary_splits(library, rows):
    for name, split in library.splits(classes=True, least=rows, most=rows):
        if len(np.unique(split.y)) == 2:
            yield name, split.standardised()


def fixed_kernel(library):
    """The largest differences from scikit-learn, on 1,000 rows."""
    table = Table("set", "mode", "log likelihood", "test probability")
    for name, (X, y, X_test, _) in _binary_splits(library, 1000):
        ours, peer = (
            kind.GaussianProcessClassifier(25 * kernels.RBF(X.shape[1] ** 0.5), optimizer=None)
            for kind in (estimators, gaussian_process)
        )
        found, expected = (
            (
                model.fit(X, y).latent_mean_and_variance(X)[0],
                model.log_marginal_likelihood_value_,
                model.predict_proba(X_test[:1000]),
            )
            for model in (ours, peer)
        )
        table.add(name, *(f"{abs(a - b).max():.0e}" for a, b in zip(found, expected, strict=True)))


def tuned_likelihood(kind, X, y):
    warnings.filterwarnings("ignore", ".*bound")
    return kind(1.0 * kernels.RBF()).fit(X, y).log_marginal_likelihood_value_


def tuning(library, sizes=(1000, 2000)):
    """`fit` from `1.0 * RBF()`. The peer has a process of its own, free of JAX's threads."""
    columns = "peer s", "first call s", "first call ×", "warm s", "warm ×", "likelihood gain"
    table = Table("set", "rows", *columns)
    ours, peer = estimators.GaussianProcessClassifier, gaussian_process.GaussianProcessClassifier
    for rows in sizes:
        for name, (X, y, *_) in _binary_splits(library, rows):
            peer_seconds, _, expected = measured(tuned_likelihood, peer, X, y)
            first, _ = fresh(tuned_likelihood, ours, X, y)
            seconds, found = warm(tuned_likelihood, ours, X, y, budget=0)
            times = peer_seconds, first, peer_seconds / first, seconds, peer_seconds / seconds
            table.add(name, rows, *times, f"{found - expected:+.0e}")
    table.add_means()


def ridge_probabilities(library):
    """Test log loss on 2,000 rows, beside Platt's scaling of the same model on five folds."""
    table = Table("set", "log loss", "peer's", "fit s", "first predict_proba s", "peer's fit s")
    for name, split in library.splits(classes=True, least=2000, most=2000):
        X, y, X_test, y_test = split.standardised()
        if np.unique(y, return_counts=True)[1].min() < 5 or not np.isin(y_test, y).all():
            continue
        ours = estimators.KernelRidgeClassifier(0.3)
        peer = CalibratedClassifierCV(ours, ensemble=False)
        ours.fit(X, y).predict_proba(X[:1])
        seconds = [
            warm(ours.fit, X, y, budget=0)[0],
            once(ours.predict_proba, X[:1])[0],
            warm(peer.fit, X, y, budget=0)[0],
        ]
        losses = (log_loss(y_test, one.predict_proba(X_test)) for one in (ours, peer))
        table.add(name, *losses, *seconds)


TABLES = {
    "process-classifier": fixed_kernel,
    "process-classifier-tuning": tuning,
    "ridge-probabilities": ridge_probabilities,
}
