"""`fitted_` is a whole core fit, which gives the estimator's values and their derivatives."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern import estimators as e
from tests.oracles import wave

X, Y = wave(60)
FRAME = pd.DataFrame(X, columns=list("abc"))

# The estimator, its targets, its method, and the fit's.
CASES = [
    (e.KernelRidge(kernel="rbf"), Y, "predict", "predict"),
    (e.KernelRidgeCV(), Y, "predict", "predict"),
    (e.KernelRidgeClassifier(), Y > 0, "decision_function", "predict"),
    (e.GaussianProcessRegressor(jk.RBF()), Y, "predict", "predict"),
    (e.KernelPCA(2, kernel="rbf"), Y, "transform", "transform"),
    (e.SVC(), Y > 0, "decision_function", "decision_function"),
    (e.SVR(kernel="linear"), Y, "predict", "predict"),
    (e.OneClassSVM(), Y, "decision_function", "decision_function"),
]


@pytest.mark.parametrize(
    ("estimator", "y", "method", "core_method"),
    CASES,
    ids=[type(case[0]).__name__ for case in CASES],
)
def test_values_and_derivatives(estimator, y, method, core_method, tmp_path):
    jk.save(tmp_path / "model.npz", estimator.fit(FRAME, y))
    answer = getattr(estimator, method)
    for fitted in (estimator.fitted_, jk.load(tmp_path / "model.npz").fitted_):
        function = getattr(fitted, core_method)
        assert_allclose(function(FRAME), answer(FRAME), atol=1e-10)
        with pytest.raises(ValueError, match="Column 0"):
            function(FRAME[list("cba")])
    slope = jax.grad(lambda shift: function(X[:4] + shift).sum())(0.0)
    assert_allclose(slope, (answer(FRAME[:4] + 1e-5) - answer(FRAME[:4] - 1e-5)).sum() / 2e-5, 1e-3)


@pytest.mark.parametrize("kind", [e.KernelRidge, e.SVR])
def test_a_fit_to_a_matrix_says_why_it_cannot_predict(kind):
    fitted = kind(kernel="precomputed").fit(np.asarray(jk.RBF()(X)), Y).fitted_
    with pytest.raises(TypeError, match="Predict with its estimator"):
        fitted.predict(X)
