import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition, svm

import jaxkern as jk
from tests.kernels.zoo import CASES, INDEFINITE, Cauchy
from tests.oracles import assert_gradient, wave

pytestmark = [
    pytest.mark.parametrize(("kernel", "oracle"), CASES.values(), ids=CASES),
    pytest.mark.usefixtures("unoptimised"),
]

X, Z, Y = abs(wave(20, 5)[0]), abs(wave(7, 5, seed=1)[0]), wave(20)[1]


def test_values(kernel, oracle):
    K = pickle.loads(pickle.dumps(kernel))(X)
    assert isinstance(K, np.ndarray)
    assert_allclose(K, oracle(X, X), 1e-11, 1e-14)
    assert_allclose(kernel(X, Z), oracle(X, Z), 1e-11, 1e-14)
    assert_allclose(kernel.diag(X), np.diag(K), 1e-13)


def test_symmetric_and_psd_where_claimed(kernel, oracle):
    found = jk.check_psd(kernel, X)
    assert found.is_symmetric
    assert found.is_psd != any(kernel is other for other in INDEFINITE)


def test_float32_under_jit_and_vmap(kernel, oracle):
    K = jax.vmap(jax.jit(kernel))(np.stack([X, 2 * X]).astype(np.float32))
    assert K.dtype == np.float32
    assert_allclose(K[1], oracle(2 * X, 2 * X), 1e-4, 1e-4)


def test_gradient(kernel, oracle, x64):
    if isinstance(kernel, Cauchy):  # Its integer setting is a leaf that has no gradient.
        assert_gradient(lambda a: Cauchy(a[0])(a[1], Z).sum(), (np.float64(2), X))
    else:
        assert_gradient(lambda a: jnp.sin(a[0](*a[1:])).sum(), (kernel, X, Z))


def test_in_every_model(kernel, oracle):
    K, cross = oracle(X, X), oracle(Z, X)
    alpha = 0.5 - 2 * min(np.linalg.eigvalsh(K)[0], 0)
    inverse = np.linalg.inv(K + alpha * np.eye(20))
    assert_allclose(jk.Ridge(kernel, alpha).fit(X, Y).predict(Z), cross @ inverse @ Y, atol=1e-9)
    variance = np.diag(oracle(Z, Z) - cross @ inverse @ cross.T).clip(0)
    assert_allclose(jk.GaussianProcess(kernel, alpha).fit(X, Y).variance(Z), variance, atol=1e-9)
    scores = decomposition.KernelPCA(2, kernel="precomputed").fit(K).transform(cross)
    assert_allclose(jk.PCA(kernel, 2).fit(X).transform(Z), scores, atol=1e-8)
    expected = svm.SVR(kernel="precomputed", C=0.5, tol=1e-9).fit(K, Y).predict(cross)
    assert_allclose(
        jk.SVMRegressor(kernel, 0.5, tol=1e-8).fit(X, Y).predict(Z), expected, atol=1e-4
    )
