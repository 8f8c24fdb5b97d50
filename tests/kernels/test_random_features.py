"""Random Fourier features, beside the kernels that they approximate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern import random_features
from tests.oracles import wave

pytestmark = pytest.mark.usefixtures("unoptimised")

X = wave(12)[0]
KERNELS = [
    jk.RBF(np.array([0.1, 0.5, 0.02])),
    jk.Matern(0.5, 0.1),
    jk.Matern(2.5, 0.2),
    jk.RationalQuadratic(1.5, 0.3),
    jk.Laplacian(0.3),
    (jk.Periodic(2.0, 3.0).on([0]) + 0.5) * (jk.Warped(jk.RBF(), jnp.tanh) + 0.2),
    jk.Matern(1.5, 0.1) ** 2,
]


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_inner_products_approach_the_kernel(kernel):
    features = random_features(kernel, 20_001, key=0)(X)
    assert features.shape == (12, 20_001)
    assert_allclose(features @ features.T, kernel(X), atol=0.035)


def test_timestamps_and_either_precision_give_the_same_inner_products():
    features = random_features(jk.RBF(0.3), 64, jax.random.key(1))
    near, far, single = features(X), features(X + 1.7e9), jax.jit(features)(np.float32(X))
    assert single.dtype == np.float32
    assert_allclose(far @ far.T, near @ near.T, atol=1e-5)
    assert_allclose(single, near, atol=1e-5)


def test_derivatives_in_the_hyperparameters(x64):
    def total(point):
        return random_features(point[0] * jk.RationalQuadratic(*point[1:]), 16, 0)(X).sum()

    point = np.array([2.0, 1.5, 0.7])
    expected = [(total(point + h) - total(point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_allclose(jax.jit(jax.grad(total))(point), expected, rtol=1e-5)


def test_bad_arguments_are_refused():
    class Boxcar(jk.RBF):
        def profile(self, squared_distance):
            return squared_distance < 1

    for kernel in (jk.RBF() + jk.Linear(), Boxcar()):
        with pytest.raises(TypeError, match=r"no spectrum for (Linear|Boxcar)"):
            random_features(kernel, 10, 0)
    for count in (0, 2.5):
        with pytest.raises(ValueError, match="n_features"):
            random_features(jk.RBF(), count, 0)
    with pytest.raises(ValueError, match="gamma has shape"):
        random_features(jk.RBF(np.ones(2)), 10, 0)(X)
