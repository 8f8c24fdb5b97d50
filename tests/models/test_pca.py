import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA, KernelPCA

import jaxkern as jk
from tests.oracles import assert_gradient, wave

Z = wave(9, seed=1)[0]


@pytest.mark.parametrize("rows", [30, 700])
@pytest.mark.parametrize("gamma", [0.01, 0.5, 20])
def test_equals_scikit_learn(rows, gamma):
    X = wave(rows)[0]
    fitted = jk.PCA(jk.RBF(gamma), 6).fit(X)
    peer = KernelPCA(6, kernel="rbf", gamma=gamma, eigen_solver="dense").fit(X)
    assert_allclose(fitted.eigenvalues, peer.eigenvalues_, 1e-9)
    assert_allclose(fitted.eigenvectors, peer.eigenvectors_, atol=1e-7)
    assert_allclose(fitted.transform(Z), peer.transform(Z), atol=1e-7)


@pytest.mark.parametrize("rows", [1, 30, 700])
def test_components_past_the_rank_are_zero(rows):
    X = wave(rows)[0]
    fitted, rank = jk.PCA(jk.Linear(), 6).fit(X), min(3, rows - 1)
    singular = np.linalg.svd(X - X.mean(0), compute_uv=False)
    assert_allclose(fitted.eigenvalues[:rank], singular[:rank] ** 2)
    assert not fitted.eigenvalues[rank:].any() and not fitted.transform(Z)[:, rank:].any()


def test_integer_weights_equal_repeated_rows():
    X, counts = wave(20)[0], np.arange(20) % 3
    model = jk.PCA(jk.RBF(0.5), 6)
    found, expected = model.fit(X, None, counts), model.fit(X.repeat(counts, 0))
    assert_allclose(abs(found.transform(Z)), abs(expected.transform(Z)), atol=1e-10)


@pytest.mark.parametrize(("rows", "solver"), [(30, None), (300, None), (60, jk.Nystrom(8))])
def test_gradient_with_ties_among_discarded_eigenvalues(rows, solver, x64):
    def function(arguments):
        fitted = jk.PCA(arguments[0], 2, solver).fit(arguments[1])
        return jnp.sin(fitted.transform(Z)).sum() + jnp.log(fitted.eigenvalues).sum()

    # The kernel has rank 10, so all other eigenvalues tie at zero.
    assert_gradient(function, (jk.Polynomial(2, 0.1), wave(rows)[0] * [1, 2, 3]), 1e-4)


def test_float32_under_vmap():
    X = wave(300)[0]
    model, gammas = (lambda gamma: jk.PCA(jk.RBF(gamma), 2)), np.float32([0.1, 0.5])
    found = jax.vmap(lambda gamma: model(gamma).fit(X).eigenvalues)(gammas)
    assert_allclose(found[1], model(0.5).fit(X).eigenvalues, 1e-4)


def test_tunes_with_an_objective_and_no_targets():
    def spread(model, X, y):
        return -model.fit(X).eigenvalues[-1]

    X = wave(30)[0]
    result = jk.tune(jk.PCA(jk.RBF(50), 2), X, objective=spread)
    assert result.loss <= min(spread(jk.PCA(jk.RBF(g), 2), X, None) for g in (0.03, 0.1, 1, 3))


def test_negative_eigenvalues_are_refused():
    with pytest.raises(jk.SolveError, match="not positive semi-definite"):
        jk.PCA(jk.Sigmoid(2, -1), 30).fit(wave(30)[0])


def test_large_offset():
    X = wave(30)[0]
    shifted, expected = np.float32(1000 + X), jk.PCA(jk.Linear(), 2).fit(X).transform(X)
    assert_allclose(jk.PCA(jk.Linear(), 2).fit(shifted).transform(shifted), expected, atol=3e-3)
    with pytest.raises(jk.SolveError, match="swamps"):
        jk.PCA(jk.Polynomial(1), 2).fit(shifted)


@pytest.mark.parametrize("unit", [1e5, 1e9])
def test_linear_components_beside_a_large_column(unit):
    X, weight = wave(30)[0] * [1, unit, 3] + 5, np.arange(30) % 3
    fitted, peer = jk.PCA(jk.Linear(), 5).fit(X, None, weight), PCA(svd_solver="full")
    scores = peer.fit(X.repeat(weight, 0)).transform(X)
    assert_allclose(fitted.eigenvalues, [*peer.singular_values_**2, 0, 0], 1e-6)
    assert_allclose(abs(fitted.transform(X)), np.c_[abs(scores), np.zeros((30, 2))], 1e-6, 1e-6)
