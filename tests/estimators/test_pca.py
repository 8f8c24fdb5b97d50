import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import decomposition

import jaxkern as jk
from jaxkern.estimators import KernelPCA
from tests.oracles import rbf, wave

X, Z = wave(30)[0], wave(9, seed=1)[0]


@pytest.mark.parametrize(
    ("params", "X", "Z"),
    [
        ({}, X, Z),
        ({"n_components": 5, "remove_zero_eig": True, "kernel": "cosine"}, X, Z),
        ({"n_components": 3, "kernel": "poly"}, sparse.csr_array(X), sparse.csr_array(Z)),
        ({"n_components": 3, "kernel": "precomputed"}, rbf(X, X, 1), rbf(Z, X, 1)),
        ({"n_components": 3, "kernel": lambda x, z: np.exp(-abs(x - z).sum())}, X, Z),
    ],
)
def test_equals_scikit_learn(params, X, Z):
    ours, peer = KernelPCA(**params), decomposition.KernelPCA(**params)
    assert_allclose(ours.fit_transform(X), peer.fit_transform(X), atol=1e-9)
    assert_allclose(ours.transform(Z), peer.transform(Z), atol=1e-9)
    assert_allclose(ours.eigenvalues_, peer.eigenvalues_)


@pytest.mark.parametrize("solver", [None, jk.Nystrom(30)])
def test_inverse_transform(solver):
    params = {"n_components": 5, "kernel": "rbf", "fit_inverse_transform": True, "alpha": 0.1}
    ours, peer = KernelPCA(solver=solver, **params).fit(X), decomposition.KernelPCA(**params).fit(X)
    assert_allclose(*(m.inverse_transform(m.transform(Z)) for m in (ours, peer)), atol=1e-8)


def test_feature_names():
    frame = pd.DataFrame(X, columns=list("abc"))
    scores = KernelPCA(2).set_output(transform="pandas").fit_transform(frame)
    assert list(scores.columns) == ["kernelpca0", "kernelpca1"]


def test_constant_rows_have_no_components():
    assert KernelPCA().fit(np.ones((4, 3))).transform(Z).shape == (9, 0)


def test_rounding_of_the_mean_is_no_component():
    rows = np.c_[np.full(7, 1e6 + 0.1), np.arange(7)]
    assert KernelPCA().fit(rows).eigenvalues_.shape == (1,)


def test_indefinite_matrix_is_refused():
    with pytest.raises(ValueError, match="significant negative eigenvalues"):
        KernelPCA(kernel="precomputed").fit(np.diag([1.0, 1, -5]))
