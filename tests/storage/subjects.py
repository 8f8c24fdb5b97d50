"""One object of each kind that can be saved. Run this to write a fixture for a new format.

Release 0.3.0 wrote the fixtures of format 1: one without the variants, and one with `--variants`.
"""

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


@jk.register
class Shrunken(e.KernelRidge):
    def predict(self, X):
        return super().predict(X) / 2


X, LABELS = blobs(24, 3, d=5)
X, Y, NAMES = abs(X), np.sin(X[:, 0]), np.array(["ant", "bee", "cat"], object)[LABELS]
FRAME = pd.DataFrame(X, columns=list("abcde"))
LIKE = CASES["network"][0]


def variants():
    """The other solvers, kinds of kernel and forms of data, each of which stores other fields."""
    kernel, Z = jk.RBF(0.3), np.tile(X, (12, 1)) + np.linspace(0, 1, 288)[:, None]
    wide, low_rank = sparse.csr_array(np.pad(X, ((0, 0), (0, 600)))), jk.Nystrom(8)
    hosted = kernels.Matern(nu=3.3) + kernels.DotProduct() ** 2
    fits = {
        "ridge by CG": jk.Ridge(kernel, solver=jk.CG(rank=8)).fit(X, np.c_[Y, Y**2]),
        "linear ridge": jk.Ridge(jk.Linear(), 0.5, True).fit(FRAME, Y),
        "least squares": jk.Ridge(jk.Sigmoid(2, -1)).fit_least_squares(X, Y),
        "PCA by Nystrom": jk.PCA(kernel, 2, low_rank).fit(X),
        "float32 process": jk.GaussianProcess(kernel).fit(np.float32(X), np.float32(Y)),
        "weighted process": jk.GaussianProcess(kernel, 1 + Y**2, 2, 1).fit(X, Y, LABELS),
        "process of two tiles": jk.GaussianProcess(kernel).fit(Z[:257], Z[:257, 0]),
        "tuned process": jk.tune(jk.GaussianProcess(kernel), X, Y),
        "KernelRidge by Nystrom": e.KernelRidge(kernel="rbf", solver=low_rank).fit(X, Y),
        "KernelRidge with two alphas": e.KernelRidge([2, 1]).fit(X, np.c_[Y, Y**2]),
        "KernelRidge of a user": Shrunken(kernel="rbf").fit(X, Y),
        "KernelPCA by Nystrom": e.KernelPCA(2, kernel="rbf", solver=low_rank).fit(X),
        "linear SVC": e.SVC(kernel="linear").fit(X, LABELS > 0),
        "process on our kernel": e.GaussianProcessRegressor(kernel, alpha=0.1).fit(X, Y),
        "process on a hosted kernel": e.GaussianProcessRegressor(
            hosted, alpha=0.1, optimizer=None, normalize_y=True
        ).fit(X, np.c_[Y, Y**2]),
        "process classifier": jk.GaussianProcessClassifier(kernel, 3).fit(X, LABELS > 0),
        "tuned process classifier": jk.tune(jk.GaussianProcessClassifier(kernel), X, LABELS),
        "two classes on our kernel": e.GaussianProcessClassifier(kernel).fit(FRAME, LABELS > 0),
        "one against the rest": e.GaussianProcessClassifier().fit(FRAME, NAMES, 1 + Y**2),
        "ridge classifier by Nystrom": e.KernelRidgeClassifier(solver=low_rank).fit(X, NAMES),
        "prior": e.GaussianProcessRegressor(),
    }
    for kind in (e.KernelRidge, e.KernelPCA, e.SVC):
        fits[f"wide {kind.__name__}"] = kind(kernel="rbf").fit(wide, LABELS)
        fits[f"precomputed {kind.__name__}"] = kind(kernel="precomputed").fit(kernel(X), LABELS)
    return fits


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
        **variants(),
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
    if isinstance(subject, jk.Expansion) and hasattr(subject, "predict_proba"):
        return subject.predict_proba(X).ravel()
    if hasattr(subject, "variance"):
        return np.r_[subject.predict(X), subject.variance(X)]
    rows = FRAME if hasattr(subject, "feature_names_in_") else X
    if (columns := getattr(subject, "n_features_in_", 5)) > 5:
        is_matrix = subject.kernel == "precomputed"
        rows = (
            jk.RBF(0.3)(X) if is_matrix else sparse.csr_array(np.pad(X, ((0, 0), (0, columns - 5))))
        )
    if isinstance(subject, e.GaussianProcessRegressor):
        return np.array(subject.predict(rows, return_std=True))
    if isinstance(subject, e.GaussianProcessClassifier):
        return subject.predict_proba(rows)
    if isinstance(subject, e.KernelPCA):
        scores = subject.transform(rows)
        return subject.inverse_transform(scores) if subject.fit_inverse_transform else scores
    return subject.predict(rows)


def outputs(subjects):
    return {name: output(subject) for name, subject in subjects.items()}


if __name__ == "__main__":
    found = variants() if "--variants" in sys.argv else subjects()
    jk.save(sys.argv[1], (found, outputs(found)))
