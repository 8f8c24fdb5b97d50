"""The part of a process that one term of its kernel explains, beside dense formulas."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.oracles import rbf, wave

pytestmark = pytest.mark.usefixtures("unoptimised")

X, Y = wave(40)
QUERIES = wave(6, seed=1)[0]
KERNEL = jk.RBF(0.1) + jk.RBF(2.0) + jk.Linear()
TERMS = [lambda A, B: rbf(A, B, 0.1), lambda A, B: rbf(A, B, 2.0), lambda A, B: A @ B.T]


def dense_part(*terms, targets=Y):
    def part(A, B):
        return 3 * sum(TERMS[term](A, B) for term in terms)

    inverse = np.linalg.inv(3 * sum(term(X, X) for term in TERMS) + 0.1 * np.eye(len(X)))
    cross = part(QUERIES, X)
    return cross @ inverse @ (targets - 5), np.diag(
        part(QUERIES, QUERIES) - cross @ inverse @ cross.T
    )


def fit(solver=None, targets=Y):
    return jk.GaussianProcess(KERNEL, 0.1, 3.0, 5.0, solver).fit(X, targets)


@pytest.mark.parametrize("solver", [None, jk.CG(tol=1e-11)], ids=["Cholesky", "CG"])
def test_terms_and_their_sums(solver):
    targets = np.c_[Y, Y**2]
    fitted = fit(solver, targets)
    for term, numbers in [
        (fitted.kernel.k1.k2, [1]),
        (fitted.kernel.k1, [0, 1]),
        (jk.Linear() + jk.RBF(0.1), [0, 2]),
    ]:
        mean, variance = dense_part(*numbers, targets=targets)
        assert_allclose(fitted.predict(QUERIES, kernel=term), mean, atol=1e-7)
        assert_allclose(fitted.variance(QUERIES, kernel=term), variance, atol=1e-7)


def test_a_traced_term_is_told_from_another_of_its_form():
    @jax.jit
    def part(fit, term):
        return fit.predict(QUERIES, kernel=term), fit.variance(QUERIES, kernel=term)

    for number, gamma in enumerate([0.1, 2.0]):
        assert_allclose(part(fit(), jk.RBF(gamma)), dense_part(number), atol=1e-6)
    assert np.isnan(part(fit(), jk.RBF(0.3))).all()


def test_an_untuned_term_stands_for_the_tuned_one():
    smooth, linear = jk.RBF(), 2.0 * jk.Linear()
    result = jk.tune(jk.GaussianProcess(smooth + linear), X, Y, ard=True, tol=1e-2)
    fitted = result.fitted
    parts = [fitted.predict(QUERIES, kernel=term) for term in (smooth, linear)]
    assert_allclose(parts[0], fitted.kernel.k1(QUERIES, X) @ fitted.coef, atol=1e-6)
    assert_allclose(sum(parts) + result.model.mean, fitted.predict(QUERIES), atol=1e-6)


def test_a_term_that_names_its_columns():
    frame, first, second = pd.DataFrame(X, columns=[*"abc"]), jk.RBF().on("a"), jk.RBF().on("c")
    fitted = jk.GaussianProcess(first + second).fit(frame, Y)
    expected = rbf(X[:, 2:], X[:, 2:], 1) @ fitted.coef
    assert_allclose(fitted.predict(frame, kernel=second), expected, atol=1e-9)


def test_what_is_not_one_term_is_refused():
    with pytest.raises(ValueError, match="could be several terms"):
        fit().predict(QUERIES, kernel=jk.RBF(0.3))
    with pytest.raises(ValueError, match="is not a term"):
        fit().variance(QUERIES, kernel=jk.Matern())
    with pytest.raises(TypeError, match="must be a jaxkern kernel"):
        fit().predict(QUERIES, kernel="rbf")
    fitted = jk.GaussianProcess(jk.RBF(0.1) + jk.RBF(2.0) * jk.Linear()).fit(X, Y)
    with pytest.raises(ValueError, match="is not a term"):
        fitted.predict(QUERIES, kernel=fitted.kernel.k2.k1)
