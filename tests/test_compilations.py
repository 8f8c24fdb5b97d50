"""A first call is mostly compilation, so the number of programs in each has a cap."""

import pytest
from sklearn.base import clone

import jaxkern as jk
from jaxkern import estimators as e
from tests.oracles import blobs, wave

RIDGE = e.KernelRidge(kernel="rbf")


def predicted(model):
    return lambda X, y, labels: clone(model).fit(X, y).predict(X)


def classified(model):
    return lambda X, y, labels: clone(model).fit(X, labels).predict(X)


# The work, and the most programs that it may compile.
FITS = {
    "ridge": (predicted(RIDGE), 3),
    "linear ridge": (predicted(e.KernelRidge()), 0),
    "Nystrom": (predicted(e.KernelRidge(kernel="rbf", solver=jk.Nystrom(100))), 4),
    "CG": (predicted(e.KernelRidge(kernel="rbf", solver=jk.CG(rank=50))), 7),
    "process": (lambda X, y, _: jk.GaussianProcess(jk.RBF()).fit(X, y).variance(X), 2),
    "PCA": (lambda X, *_: e.KernelPCA(2, kernel="rbf").fit(X).transform(X), 3),
    "SVC": (classified(e.SVC()), 5),
    "SVR": (predicted(e.SVR()), 5),
    "ridge search": (predicted(e.GradientSearchCV(RIDGE)), 5),
    "ridge search in folds": (predicted(e.GradientSearchCV(RIDGE, cv=3)), 10),
    "process search": (predicted(e.GaussianProcessRegressor(jk.RBF())), 7),
    "KernelRidgeCV": (predicted(e.KernelRidgeCV()), 14),
    "SVC search": (classified(e.GradientSearchCV(e.SVC())), 17),
}


@pytest.mark.parametrize(("work", "most"), FITS.values(), ids=FITS)
def test_a_first_call_compiles_few_programs_and_another_size_none(work, most, compilations):
    work(*wave(600, 5), blobs(600, 3)[1])
    first = len(compilations)
    assert min(most, 1) <= first <= most, compilations
    work(*wave(600, 5), blobs(600, 3)[1])
    assert len(compilations) == first
    work(*wave(730, 5), blobs(730, 3)[1])
    # The sizes of an SVM search's tiles follow its support vectors, and there are only two.
    assert len(compilations) <= (most if work is FITS["SVC search"][0] else first), compilations
