import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

import jaxkern as jk
from tests.oracles import assert_gradient, rbf, wave

GAMMAS = np.array([0.1, 0.5, 1.0, 0.3, 0.2])


class Cauchy(jk.Kernel):
    scale: float = 2
    power: int = 2

    def pair(self, x, z):
        return (1 + jnp.sum((x - z) ** 2) / self.scale) ** -self.power


CASES = {
    "linear": (jk.Linear(), pairwise.linear_kernel),
    "poly": (jk.Polynomial(3, 0.4, 2), lambda X, Z: pairwise.polynomial_kernel(X, Z, 3, 0.4, 2)),
    "sigmoid": (jk.Sigmoid(0.2, -1), lambda X, Z: pairwise.sigmoid_kernel(X, Z, 0.2, -1)),
    "rbf": (jk.RBF(1), lambda X, Z: pairwise.rbf_kernel(X, Z, 1)),
    "rbf per feature": (jk.RBF(GAMMAS), gp.RBF((2 * GAMMAS) ** -0.5)),
    **{
        f"matern {nu}": (jk.Matern(nu, GAMMAS), gp.Matern((2 * GAMMAS) ** -0.5, nu=nu))
        for nu in (0.5, 1.5, 2.5)
    },
    "composite": (
        np.float64(2) * jk.RBF(0.3) * jk.Linear() + 0.5,
        lambda X, Z: 2 * rbf(X, Z, 0.3) * (X @ Z.T) + 0.5,
    ),
    "user": (Cauchy(), lambda X, Z: (1 + pairwise.euclidean_distances(X, Z) ** 2 / 2) ** -2),
}


@pytest.mark.parametrize(("kernel", "oracle"), CASES.values(), ids=CASES)
class TestContract:
    X, Z = wave(20, 5)[0], wave(7, 5, seed=1)[0]

    def test_values(self, kernel, oracle):
        K = pickle.loads(pickle.dumps(kernel))(self.X)
        assert isinstance(K, np.ndarray)
        assert_allclose(K, oracle(self.X, self.X), 1e-11, 1e-14)
        assert_allclose(kernel(self.X, self.Z), oracle(self.X, self.Z), 1e-11, 1e-14)
        assert_allclose(kernel.diag(self.X), np.diag(K), 1e-13)

    def test_float32_under_jit_and_vmap(self, kernel, oracle):
        batch = np.stack([self.X, 2 * self.X]).astype(np.float32)
        K = jax.vmap(jax.jit(kernel))(batch)
        assert K.dtype == np.float32
        assert_allclose(K[1], oracle(2 * self.X, 2 * self.X), 1e-4, 1e-4)

    def test_gradient(self, kernel, oracle, x64):
        if isinstance(kernel, Cauchy):  # Its integer setting is a leaf that has no gradient.
            assert_gradient(lambda a: Cauchy(a[0])(a[1], self.Z).sum(), (np.float64(2), self.X))
        else:
            assert_gradient(lambda a: jnp.sin(a[0](*a[1:])).sum(), (kernel, self.X, self.Z))


@pytest.mark.parametrize("features", [2, 10])
@pytest.mark.parametrize(("dtype", "offset", "tol"), [("f4", 1e4, 2e-6), ("f8", 1.7e9, 1e-14)])
def test_large_offset(features, dtype, offset, tol):
    X = (offset + wave(50, features)[0]).astype(dtype)
    centred = X.astype(float) - offset
    K = jk.RBF(0.2)(X)
    assert K.dtype == dtype
    assert_allclose(K, rbf(centred, centred, 0.2), atol=tol)
    assert (np.diag(K) == 1).all()


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_nearly_equal_rows(nu, x64):
    X = wave(10, 8)[0]
    X = np.vstack([X, X, X + 1e-9])
    assert_allclose(jk.Matern(nu, 0.5)(X, X), gp.Matern(1, nu=nu)(X), atol=1e-13)
    slopes = jax.grad(lambda kernel, X: kernel(X).sum(), (0, 1))(jk.Matern(nu, 0.5), X)
    assert all(np.isfinite(slope).all() for slope in jax.tree.leaves(slopes))


@pytest.mark.parametrize("features", [1, 6])
@pytest.mark.parametrize(
    ("kernel", "factor"),
    [(jk.RBF(0.7), -2), (jk.Matern(1.5, 0.7), -6), (jk.Matern(2.5, 0.7), -10 / 3)],
)
def test_second_derivative_at_zero(kernel, factor, features, x64):
    z = np.linspace(1, 2, features)
    for function in (lambda x: kernel(x[None], z[None])[0, 0], lambda x: kernel.pair(x, z)):
        assert_allclose(jax.hessian(function)(z), factor * 0.7 * np.eye(features), atol=1e-12)


def test_second_derivative_at_a_kink_is_finite(x64):
    z = np.ones(3)
    assert np.isfinite(jax.hessian(lambda x: jk.Matern(0.5)(x[None], z[None]).sum())(z)).all()


@pytest.mark.parametrize("X", [[[0, 1], [1, 1]], np.array([[False, True], [True, True]]), [3, 4]])
def test_integer_and_boolean_input(X):
    assert_allclose(jk.RBF(gamma=1)(X)[0], [1, np.exp(-1)], 1e-15)


def test_integer_hyperparameter_has_a_gradient():
    slope = jax.grad(lambda kernel: kernel([0.0], [1.0])[0, 0])(jk.RBF(gamma=1))
    assert_allclose(slope.gamma, -np.exp(-1), 1e-6)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jk.RBF(-1), "gamma must not be negative"),
        (lambda: jk.Matern(gamma=[1, np.nan]), "gamma must be finite"),
        (lambda: jk.RBF("scale"), "gamma must be numeric"),
        (lambda: jk.RBF([1, 2])(np.ones((4, 3))), "gamma has shape"),
        (lambda: jk.Matern(nu=2), "nu must be"),
        (lambda: jk.Polynomial(2.5), "degree must be"),
        (lambda: -1 * jk.RBF(), "value must not be negative"),
        (lambda: jk.RBF()(np.ones((4, 3)), np.ones((4, 2))), "Z has 2 features"),
        (lambda: jk.Polynomial(30)(1e6 * np.eye(3)), "overflow"),
    ],
)
def test_errors_name_the_cause(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_overriding_pair_overrides_the_matrix():
    class Doubled(jk.RBF):
        def pair(self, x, z):
            return 2 * super().pair(x, z)

    X = wave(5)[0]
    assert_allclose(Doubled(0.3)(X), 2 * rbf(X, X, 0.3))


def test_user_kernel_gradient_takes_bounded_memory(x64):
    X = jax.ShapeDtypeStruct((1000, 200), np.float64)
    slope = jax.jit(jax.grad(lambda scale, X: Cauchy(scale)(X).sum()))
    assert slope.lower(2.0, X).compile().memory_analysis().temp_size_in_bytes < 1000**2 * 8 * 12
