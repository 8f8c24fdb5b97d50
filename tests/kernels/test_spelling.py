"""Length scales, powers, and columns by name."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as theirs

import jaxkern as jk
from jaxkern import estimators
from tests.oracles import wave

X, y = wave(150)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
NAMED = jk.RBF().on("c") + (jk.RBF().on("a") * jk.Linear()).on(pd.Index(["b", "a"]))
NUMBERED = jk.RBF().on(2) + (jk.RBF().on(1) * jk.Linear()).on([1, 0])


def test_length_scale_is_scikit_learns(x64):
    lengths = [0.5, 1, 3]
    assert_allclose(jk.RBF(length_scale=lengths)(X), theirs.RBF(lengths)(X), atol=1e-12)
    assert_allclose(jk.Matern(2.5, length_scale=2)(X), theirs.Matern(2, nu=2.5)(X), atol=1e-12)
    assert_allclose([jk.RBF(length_scale=2).gamma, jk.Matern(gamma=0.125).length_scale], [0.125, 2])
    slope = jax.grad(lambda length: jk.RBF(length_scale=length)(np.zeros(1), np.ones(1))[0, 0])
    assert_allclose(slope(1.0), np.exp(-0.5))
    with pytest.raises(TypeError, match="either gamma or length_scale"):
        jk.RBF(1, length_scale=1)
    with pytest.raises(ValueError, match="length_scale must be positive"):
        jk.Matern(length_scale=-1)


def test_a_subclass_still_gets_a_constructor_for_its_fields():
    class Tagged(jk.RBF):
        tag: int = 0

    assert Tagged(2, 7).tag == 7 and Tagged(2).length_scale == 0.5


def test_powers(x64):
    kernel = (jk.Linear() + 1) ** 2
    assert_allclose(kernel(X), (X @ X.T + 1) ** 2, atol=1e-12)
    assert repr(kernel) == "(Linear() + Constant(value=1)) ** 2"
    assert_allclose(
        jk.tune(jk.Ridge(jk.RBF() ** 3), X, y).loss, jk.tune(jk.Ridge(jk.RBF()), X, y).loss, 0.01
    )
    root = jax.grad(lambda gamma: (jk.RBF(gamma) ** 0.5)(np.array([0.0, 1, 100])).sum())
    assert_allclose(root(1.0), -np.exp(-0.5))
    with pytest.raises(ValueError, match="positive number"):
        jk.RBF() ** -1


@pytest.mark.parametrize(
    "use",
    [
        lambda kernel, X: kernel(X),
        lambda kernel, X: jk.GaussianProcess(kernel).fit(X, y).variance(np.asarray(X)),
        lambda kernel, X: jk.SVMClassifier(kernel).fit(X, y > 0).decision_function(X),
        lambda kernel, X: jax.grad(lambda a: jk.loo_loss(jk.Ridge(kernel, a), X, y))(0.1),
        lambda kernel, X: jk.tune(jk.Ridge(kernel), X, y).fitted.predict(X),
        lambda kernel, X: estimators.KernelRidge(kernel=kernel).fit(X, y).predict(X),
        lambda kernel, X: estimators.KernelRidgeCV(kernel=kernel).fit(X, y).predict_interval(X),
        lambda kernel, X: estimators.GaussianProcessRegressor(kernel).fit(X, y).predict(X),
        lambda kernel, X: (
            estimators.GradientSearchCV(estimators.KernelRidge(kernel=kernel)).fit(X, y).best_score_
        ),
    ],
)
def test_names_give_what_numbers_give(use):
    assert_allclose(use(NAMED, FRAME), use(NUMBERED, X), 1e-5, 1e-8)


def test_names_follow_the_frame_and_are_saved(tmp_path):
    located = NAMED.for_columns(FRAME.columns)
    assert_allclose(located(FRAME[["c", "a", "b"]]), NUMBERED(X))
    jk.save(tmp_path / "kernel.npz", located**2)
    assert_allclose(jk.load(tmp_path / "kernel.npz")(X), NUMBERED(X) ** 2)


def test_a_name_that_cannot_be_found_says_why():
    with pytest.raises(ValueError, match=r"each of \['c'\] once"):
        NAMED(FRAME[["a", "b"]])
    with pytest.raises(ValueError, match="X has no names"):
        jk.Ridge(NAMED).fit(X, y)
    with pytest.raises(ValueError, match="columns must be"):
        jk.RBF().on(["a", 1])
