"""The main job: tune kernel ridge and an SVM by gradient, beside scikit-learn's grid search."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from sklearn import kernel_ridge, svm
from sklearn.datasets import load_digits, make_friedman1
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from jaxkern.estimators import SVC, GradientSearchCV, KernelRidge, KernelRidgeCV


def timed_fit(search, X, y):
    began = time.perf_counter()
    search.fit(X, y)
    return time.perf_counter() - began


def first_and_second_fit(search, X, y):
    return timed_fit(search, X, y), timed_fit(search, X, y), search


def compare(grid, ours, data, measure):
    """Print a line for each search. Ours start in a new process, with nothing compiled."""
    X, X_test, y, y_test = data

    def report(search, seconds, again=""):
        params = sorted(getattr(search, "best_params_", {}).items())
        found = "  ".join(f"{name.split('__')[-1]} {value:.3g}" for name, value in params)
        times = f"{seconds:8.1f} s {grid_seconds / seconds:7.1f}× {again:>8}"
        quality = measure(y_test, search.predict(X_test))
        print(f"  {type(search).__name__:18}{times} {quality:9.3f}   {found}")

    grid.fit(X[:200], y[:200])  # Starts its workers, which are not counted.
    grid_seconds = timed_fit(grid, X, y)
    print(f"{'':20}first call speed-up    again {measure.__name__:>9}")
    report(grid, grid_seconds)
    for search in ours:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            first, second, fitted = process.submit(first_and_second_fit, search, X, y).result()
        report(fitted, first, f"{second:.1f} s")


def rmse(y, predictions):
    return np.sqrt(np.mean((y - predictions) ** 2))


def accuracy(y, predictions):
    return np.mean(y == predictions)


def ridge():
    X, y = make_friedman1(3000, noise=1.0, random_state=0)
    data = train_test_split(scale(X), y - y.mean(), train_size=1500, random_state=0)
    grid = {"alpha": np.logspace(-6, 1, 8), "gamma": np.logspace(-3, 1, 9)}
    theirs = GridSearchCV(kernel_ridge.KernelRidge(kernel="rbf"), grid, n_jobs=2)
    print("Kernel ridge on Friedman's problem, 1,500 rows")
    compare(
        theirs, [GradientSearchCV(KernelRidge(kernel="rbf"), grid), KernelRidgeCV()], data, rmse
    )


def digits():
    X, y = load_digits(return_X_y=True)
    data = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)
    grid = {"svc__C": np.logspace(-1, 3, 5), "svc__gamma": np.logspace(-4, 0, 5)}
    theirs = GridSearchCV(make_pipeline(StandardScaler(), svm.SVC()), grid, cv=5, n_jobs=2)
    ours = GradientSearchCV(make_pipeline(StandardScaler(), SVC()), grid, cv=5)
    print("An RBF SVM on the digits, 5 folds")
    compare(theirs, [ours], data, accuracy)


if __name__ == "__main__":
    ridge()
    digits()
