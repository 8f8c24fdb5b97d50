"""Seeded properties on untidy data, on both sides of each switch of size or precision."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import decomposition, svm

import jaxkern as jk
from jaxkern import estimators
from tests.oracles import all_duals, violation

COLUMNS = 5


def far_cells(X, rng):
    X[rng.integers(len(X), size=3), rng.integers(COLUMNS, size=3)] = 10 ** rng.uniform(2, 12)


def far_last_row(X, rng):
    X[-1, 3] = 999_999_999


def far_clusters(X, rng):
    X += 10 ** rng.uniform(1, 9) * rng.normal(size=(3, COLUMNS))[rng.integers(3, size=len(X))]


def small_far_cluster(X, rng):
    X[rng.integers(len(X), size=12), 0] += 10 ** rng.uniform(1.5, 4)


def discrete_columns(X, rng):
    X[:] = np.round(X * [1, 1, 1, 0.4, 0.4])


def odd_units(X, rng):
    X[:] = X * 10 ** rng.uniform(-6, 0.5, COLUMNS) + [1.7e12, 0, -1e6, 0, 300]


KINDS = [far_cells, far_last_row, far_clusters, small_far_cluster, discrete_columns, odd_units]
every_kind = pytest.mark.parametrize("spoil", KINDS)


def draw(spoil, rows, seed):
    """Rows, targets, and queries that lie among those rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, COLUMNS))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.1 * rng.normal(size=rows)
    spoil(X, rng)
    return X, y, X[-20:] + 0.3 * rng.normal(size=(20, COLUMNS))


def squares(X, Z):
    return (X[:, None].astype(float) - Z[None]) ** 2


def gram(X, Z):
    return np.exp(-0.2 * cdist(X, Z, "sqeuclidean"))


def matern(a):
    return (1 + a) * np.exp(-a)


GAMMAS = np.linspace(0.1, 0.3, COLUMNS)
PROFILES = {
    "RBF": (jk.RBF(0.2), lambda S: np.exp(-0.2 * S.sum(2))),
    "a width each": (jk.RBF(GAMMAS), lambda S: np.exp(-S @ GAMMAS)),
    "Matern": (jk.Matern(1.5, GAMMAS), lambda S: matern(np.sqrt(6 * S @ GAMMAS))),
    "rational": (jk.RationalQuadratic(), lambda S: 1 / (1 + S.sum(2) / 2)),
}


@every_kind
@pytest.mark.parametrize(("dtype", "tol"), [("f4", 5e-5), ("f8", 2e-11)])
def test_kernel_values(spoil, dtype, tol):
    for seed in range(5):
        X, _, Z = (part.astype(dtype) for part in draw(spoil, 100, seed))
        for kernel, formula in PROFILES.values():
            assert_allclose(kernel(X), formula(squares(X, X)), atol=tol)
            assert_allclose(kernel(Z, X), formula(squares(Z, X)), atol=tol)
            assert_allclose(kernel(Z[:1], X), formula(squares(Z[:1], X)), atol=tol)


@jax.jit
def slopes(gamma, X, weights):
    return jax.grad(lambda gamma, X: (weights * jk.RBF(gamma)(X, X)).sum(), (0, 1))(gamma, X)


@every_kind
@pytest.mark.parametrize("columns", [2, COLUMNS])
def test_kernel_gradients(spoil, columns, x64):
    for seed in range(5):
        X, gammas = draw(spoil, 40, seed)[0][:, :columns], GAMMAS[:columns]
        weights = np.random.default_rng(seed).normal(size=(40, 40))
        pulled = -weights * np.exp(-squares(X, X) @ gammas)
        of_gamma, of_X = slopes(gammas, X, weights)
        assert_allclose(of_gamma, np.einsum("ij,ijk->k", pulled, squares(X, X)), 1e-8, 1e-8)
        expected = np.einsum("ij,ijk->ik", pulled + pulled.T, 2 * gammas * (X[:, None] - X))
        assert_allclose(of_X, expected, atol=1e-9)
        shared = -(weights * gram(X, X) * squares(X, X).sum(2)).sum()
        assert_allclose(slopes(0.2, X, weights)[0], shared, 1e-8, 1e-8)


# One tile, several, and for ridge a factor in float32.
@every_kind
@pytest.mark.parametrize("rows", [100, 600, 1500])
def test_ridge_and_process(spoil, rows):
    X, y, Z = draw(spoil, rows, rows)
    matrix, cross = gram(X, X) + 0.1 * np.eye(rows), gram(Z, X)
    inverse = np.linalg.inv(matrix)
    coef, ridge = inverse @ y, jk.Ridge(jk.RBF(0.2), 0.1)
    assert_allclose(ridge.fit(X, y).predict(Z), cross @ coef, atol=1e-8)
    if rows < 1000:
        process = jk.GaussianProcess(jk.RBF(0.2), 0.1)
        variance = 1 - (cross @ inverse * cross).sum(1)
        assert_allclose(process.fit(X, y).variance(Z), variance, atol=1e-8)
        loss = (y @ coef + np.linalg.slogdet(2 * np.pi * matrix)[1]) / 2
        assert_allclose(jk.marginal_loss(process, X, y), loss, 1e-9)
        assert_allclose(jk.loo_predict(ridge, X, y), y - coef / np.diag(inverse), atol=1e-8)


@every_kind
@pytest.mark.parametrize("float32_steps", [False, True])
def test_large_solvers(spoil, float32_steps, monkeypatch):
    monkeypatch.setattr("jaxkern.linalg.iterative._MANY_ROWS", 0 if float32_steps else 4000)
    X, y, Z = draw(spoil, 100, 1 + float32_steps)
    expected = gram(Z, X) @ np.linalg.solve(gram(X, X) + 0.1 * np.eye(100), y)
    for solver in (jk.CG(), jk.Nystrom(100)):
        found = jk.Ridge(jk.RBF(0.2), 0.1, solver=solver).fit(X, y).predict(Z)
        assert_allclose(found, expected, atol=1e-5)


# A full decomposition, and Lanczos.
@every_kind
@pytest.mark.parametrize("rows", [100, 300])
def test_principal_components(spoil, rows):
    X, _, Z = draw(spoil, rows, rows)
    peer = decomposition.KernelPCA(2, kernel="precomputed", eigen_solver="dense").fit(gram(X, X))
    found = jk.PCA(jk.RBF(0.2), 2).fit(X).transform(Z)
    assert_allclose(found, peer.transform(gram(Z, X)), atol=1e-7)


# One block, and working sets on a float32 view.
@every_kind
@pytest.mark.parametrize("rows", [100, 600])
def test_support_vector_machines(spoil, rows):
    for seed in range(4):
        X, y, Z = draw(spoil, rows, seed)
        kernel, K, signs, limit = jk.RBF(0.2), gram(X, X), np.sign(y), {"max_steps": 50_000}
        box = np.minimum(3 * signs, 0), np.maximum(3 * signs, 0)
        for model, targets, conditions in [
            (jk.SVMClassifier(kernel, 3, **limit), signs, (signs, *box)),
            (jk.SVMRegressor(kernel, 3, **limit), y, (y, -3, 3, 0.1)),
            (jk.OneClass(kernel, 0.3, **limit), None, (0, 0, 1)),
        ]:
            fitted = model.fit(X, targets)
            a = all_duals(fitted.support, fitted.dual_coef, rows)
            assert violation(K, a, *conditions) <= 1e-3
            found = getattr(fitted, "decision_function", fitted.predict)(Z)
            assert_allclose(found, gram(Z, X) @ a + fitted.intercept, atol=1e-8)


def test_other_queries_do_not_change_a_prediction():
    X, y, Z = draw(discrete_columns, 100, 0)
    crowd, fitted = np.vstack([Z, Z + 1.7e12]), jk.GaussianProcess(jk.RBF(0.2), 0.1).fit(X, y)
    for method in (fitted.predict, fitted.variance):
        assert_allclose(method(crowd)[:20], method(Z), atol=1e-13)
    assert_allclose(fitted.covariance(crowd)[:20, :20], fitted.covariance(Z), atol=1e-13)


@pytest.mark.parametrize("columns", [200, 600])
def test_large_values_among_sparse_columns(columns):
    rng = np.random.default_rng(0)
    X = sparse.random(200, columns, 0.02, random_state=0).toarray()
    y = X[:, 1:100].sum(1)
    X[:, 0], X[[3, 4, 199], -1] = 1.7e9 + rng.normal(size=200), 999_999_999
    K, thin = gram(X, X), sparse.csr_array(X)

    found = estimators.SVR(gamma=0.2, tol=1e-8).fit(thin, y).predict(thin)
    assert_allclose(found, svm.SVR(kernel="precomputed", tol=1e-8).fit(K, y).predict(K), atol=1e-5)
    found = estimators.KernelRidge(kernel="rbf", gamma=0.2).fit(thin, y).predict(thin)
    assert_allclose(found, K @ np.linalg.solve(K + np.eye(200), y), atol=1e-9)
    found = estimators.KernelPCA(2, kernel="rbf", gamma=0.2).fit(thin).transform(thin)
    expected = decomposition.KernelPCA(2, kernel="precomputed").fit(K).transform(K)
    assert_allclose(found, expected, atol=1e-8)
