"""One object of each kind that can be saved. Run this to write a fixture for a new format."""

import sys

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.gaussian_process import kernels
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern import estimators as e
from tests.kernels.zoo import CASES, Cauchy
from tests.oracles import blobs

jk.register(Cauchy)

X, LABELS = blobs(24, 3, d=5)
X, Y, NAMES = abs(X), np.sin(X[:, 0]), np.array(["ant", "bee", "cat"], object)[LABELS]
FRAME = pd.DataFrame(X, columns=list("abcde"))
LIKE = CASES["network"][0]


def subjects():
    kernel = jk.RBF(0.3)
    scaled = make_pipeline(make_column_transformer((StandardScaler(), ["a", "c"])), e.SVC())
    logged = TransformedTargetRegressor(
        e.KernelRidge(kernel="rbf"), func=np.log1p, inverse_func=np.expm1
    )
    models = {
        "ridge": jk.Ridge(kernel, 0.1, True),
        "Nystrom": jk.Ridge(kernel, solver=jk.Nystrom(centers=X[:5])),
        "process": jk.GaussianProcess(kernel),
        "process by CG": jk.GaussianProcess(kernel, solver=jk.CG()),
        "PCA": jk.PCA(kernel, 2),
        "classifier": jk.SVMClassifier(kernel),
        "regressor": jk.SVMRegressor(kernel),
        "one class": jk.OneClass(kernel),
    }
    regressors = [
        e.KernelRidge(kernel=kernel, dtype=np.float32),
        e.KernelRidgeCV(),
        e.SVR(),
        e.OneClassSVM(),
        e.KernelPCA(2, fit_inverse_transform=True, random_state=np.random.RandomState(0)),
        e.GaussianProcessRegressor(kernels.RBF() + kernels.WhiteKernel(), optimizer=None),
    ]
    classifiers = [e.SVC(class_weight={"ant": 2}), e.KernelRidgeClassifier()]
    grid = [{"svc__C": [1, 10]}, {"svc__class_weight": ["balanced"], "svc__C": [1]}]
    return {
        **{name: kernel for name, (kernel, _) in CASES.items()},
        **{f"{name} model": model for name, model in models.items()},
        **{f"{name} fit": model.fit(X, LABELS) for name, model in models.items()},
        **{type(model).__name__: model.fit(FRAME, Y) for model in regressors},
        **{type(model).__name__: model.fit(FRAME, NAMES) for model in classifiers},
        "sparse": e.KernelRidge().fit(sparse.csr_matrix(X), Y),
        "result": jk.tune(models["ridge"], X, Y),
        "search": e.GradientSearchCV(scaled, grid, cv=StratifiedKFold(2)).fit(FRAME, NAMES),
        "search on logs": e.GradientSearchCV(logged).fit(X, Y + 2),
    }


def output(subject):
    if isinstance(subject, jk.Kernel):
        return subject(X)
    if isinstance(subject, jk.TuningResult):
        return np.r_[output(subject.fitted), subject.history[-1]["loss"]]
    if isinstance(subject, jk.Tunable):
        return output(subject.fit(X, LABELS))
    if hasattr(subject, "variance"):
        return np.r_[subject.predict(X), subject.variance(X)]
    rows = FRAME if hasattr(subject, "feature_names_in_") else X
    if isinstance(subject, e.GaussianProcessRegressor):
        return np.array(subject.predict(rows, return_std=True))
    if isinstance(subject, e.KernelPCA):
        return subject.inverse_transform(subject.transform(rows))
    return subject.predict(rows)


def outputs(subjects):
    return {name: output(subject) for name, subject in subjects.items()}


if __name__ == "__main__":
    jk.save(sys.argv[1], (found := subjects(), outputs(found)))
