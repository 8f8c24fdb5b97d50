"""A first call is mostly compilation, so the number of programs in each has a cap."""

import pytest

import jaxkern as jk
from jaxkern import estimators as e
from tests.oracles import blobs, wave

X, Y = wave(450, 5)
LABELS = blobs(450, 3)[1]
RIDGE = e.KernelRidge(kernel="rbf")

# The work, and the most programs that it may compile.
FITS = {
    "ridge": (lambda: RIDGE.fit(X, Y).predict(X), 2),
    "linear ridge": (lambda: e.KernelRidge().fit(X, Y).predict(X), 2),
    "Nystrom": (lambda: jk.Ridge(jk.RBF(), solver=jk.Nystrom(20)).fit(X, Y).predict(X), 15),
    "CG": (lambda: jk.Ridge(jk.RBF(), solver=jk.CG()).fit(X, Y).predict(X), 100),
    "process": (lambda: jk.GaussianProcess(jk.RBF()).fit(X, Y).variance(X), 2),
    "PCA": (lambda: e.KernelPCA(2, kernel="rbf").fit(X).transform(X), 2),
    "SVC": (lambda: e.SVC().fit(X, LABELS).predict(X), 2),
    "SVR": (lambda: e.SVR().fit(X, Y).predict(X), 2),
    "ridge search": (lambda: e.GradientSearchCV(RIDGE).fit(X, Y), 6),
    "process search": (lambda: e.GaussianProcessRegressor(jk.RBF()).fit(X, Y), 6),
    "KernelRidgeCV": (lambda: e.KernelRidgeCV().fit(X, Y), 12),
    "SVC search": (lambda: e.GradientSearchCV(e.SVC()).fit(X, LABELS), 11),
}


@pytest.mark.parametrize(("work", "most"), FITS.values(), ids=FITS)
def test_a_first_call_compiles_few_programs_and_a_second_none(work, most, compilations):
    work()
    first = len(compilations)
    assert 0 < first <= most, compilations
    work()
    assert len(compilations) == first
