"""The main job: tune kernel ridge and an SVM by gradient, beside scikit-learn's grid search."""

import time

import numpy as np
from sklearn import kernel_ridge, svm
from sklearn.datasets import load_digits, make_friedman1
from sklearn.metrics import accuracy_score, root_mean_squared_error
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from jaxkern.estimators import SVC, GradientSearchCV, KernelRidge, KernelRidgeCV


def report(name, search, data, measure):
    """Print one line. The second fit shows the time once everything is compiled."""
    X, X_test, y, y_test = data
    seconds = []
    for _ in range(1 if isinstance(search, GridSearchCV) else 2):
        began = time.perf_counter()
        search.fit(X, y)
        seconds.append(f"{time.perf_counter() - began:.1f} s")
    params = getattr(search, "best_params_", {})
    found = "  ".join(f"{key.split('__')[-1]} {value:.3g}" for key, value in sorted(params.items()))
    quality = measure(y_test, search.predict(X_test))
    print(f"  {name:18}{', then '.join(seconds):22}{quality:<8.3f}{found}")


def ridge():
    X, y = make_friedman1(3000, noise=1.0, random_state=0)
    data = train_test_split(scale(X), y - y.mean(), train_size=1500, random_state=0)
    grid = {"alpha": np.logspace(-6, 1, 8), "gamma": np.logspace(-3, 1, 9)}
    print("Kernel ridge on Friedman's problem, 1,500 rows: time, test RMSE, parameters")
    searches = {
        "GridSearchCV": GridSearchCV(kernel_ridge.KernelRidge(kernel="rbf"), grid, n_jobs=2),
        "GradientSearchCV": GradientSearchCV(KernelRidge(kernel="rbf"), grid),
        "KernelRidgeCV": KernelRidgeCV(),
    }
    for name, search in searches.items():
        report(name, search, data, root_mean_squared_error)


def digits():
    X, y = load_digits(return_X_y=True)
    data = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)
    grid = {"svc__C": np.logspace(-1, 3, 5), "svc__gamma": np.logspace(-4, 0, 5)}
    print("An RBF SVM on the digits, 5 folds: time, test accuracy, parameters")
    for search, machine in [(GridSearchCV, svm.SVC), (GradientSearchCV, SVC)]:
        pipeline = make_pipeline(StandardScaler(), machine(kernel="rbf"))
        report(search.__name__, search(pipeline, grid, cv=5, n_jobs=2), data, accuracy_score)


if __name__ == "__main__":
    ridge()
    digits()
